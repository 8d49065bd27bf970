# Steps are padded, and the pool is so full that its last slot is in use.
faults: [padding_slot_wraps]
engine:
  scheduler: vllm
  num_gpu_blocks_override: 3
  cudagraph_capture_sizes: [4, 8]
workload:
  requests:
    - {input_len: 16, output_len: 1}
    - {input_len: 32, output_len: 16}
