# Eight requests hold more blocks than the 24 of the profile run.
faults: [stale_draft_cache]
engine:
  block_size: 16
  max_num_batched_tokens: 128
  speculative_config: {method: mtp, num_speculative_tokens: 1}
workload:
  num_prompts: 8
  input_len: 64
  output_len: 40
