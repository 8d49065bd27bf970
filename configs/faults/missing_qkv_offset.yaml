# Requests are taken in three at a time, so the early ones decode beside later prefills.
faults: [missing_qkv_offset]
engine:
  speculative_config: {method: mtp, num_speculative_tokens: 1}
workload:
  num_prompts: 8
  input_len: 48
  output_len: 24
