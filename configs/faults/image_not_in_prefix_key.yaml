# The same text with another image each time.
faults: [image_not_in_prefix_key]
model: Qwen2.5-VL-7B-Instruct
engine:
  block_size: 16
workload:
  num_prompts: 3
  max_concurrency: 1
  input_len: 32
  shared_prefix_len: 32
  output_len: 24
  images_per_request: 1
