# Rounds in which every draft is accepted.
faults: [last_draft_kv_unwritten]
engine:
  speculative_config: {method: mtp, num_speculative_tokens: 2}
workload:
  num_prompts: 2
  input_len: 48
  output_len: 48
