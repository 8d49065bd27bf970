# Steps are padded, and the pool is so full that its last slot is in use.
faults: [padding_slot_wraps]
engine:
  scheduler: vllm
  num_gpu_blocks_override: 9
  cudagraph_capture_sizes: [4, 8]
workload:
  num_prompts: 3
  input_len: 20
  output_len: 28
