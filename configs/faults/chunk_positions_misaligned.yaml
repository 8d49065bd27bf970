# An image request whose prompt takes several chunks.
faults: [chunk_positions_misaligned]
model: Qwen2.5-VL-7B-Instruct
engine:
  max_num_batched_tokens: 48
workload:
  num_prompts: 2
  input_len: 80
  output_len: 24
  images_per_request: 1
  image_tokens: 36
