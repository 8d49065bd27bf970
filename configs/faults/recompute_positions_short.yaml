# A small pool preempts image requests after they have produced output.
faults: [recompute_positions_short]
model: Qwen2.5-VL-7B-Instruct
engine:
  block_size: 16
  num_gpu_blocks_override: 14
  enable_prefix_caching: false
workload:
  num_prompts: 3
  input_len: 16
  output_len: 64
  images_per_request: 1
  image_tokens: 16
