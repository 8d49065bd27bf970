# A small pool preempts requests after they have produced output.
faults: [recompute_as_decode]
engine:
  block_size: 16
  num_gpu_blocks_override: 14
  enable_prefix_caching: false
workload:
  num_prompts: 3
  input_len: 32
  output_len: 64
