# Several requests, with more than one draft token.
faults: [draft_rows_mismapped]
engine:
  speculative_config: {method: mtp, num_speculative_tokens: 3}
workload:
  num_prompts: 6
  input_len: 48
  output_len: 32
