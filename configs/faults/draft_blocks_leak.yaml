# Each request leaks a block or two, until the small pool can hold nobody.
faults: [draft_blocks_leak]
engine:
  block_size: 16
  num_gpu_blocks_override: 12
  speculative_config: {method: mtp, num_speculative_tokens: 2}
workload:
  num_prompts: 16
  input_len: [32, 96]
  output_len: 16
  max_concurrency: 1
