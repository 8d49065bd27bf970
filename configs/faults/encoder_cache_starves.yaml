# A waiting request keeps the encoder cache, which a running one needs for its own image.
faults: [encoder_cache_starves]
model: Qwen2.5-VL-7B-Instruct
engine:
  scheduler: vllm
  max_num_batched_tokens: 64
  long_prefill_token_threshold: 32
  num_gpu_blocks_override: 12
workload:
  requests:
    - {input_len: 160, output_len: 8, image_tokens: [48], image_offsets: [96]}
    - {input_len: 170, output_len: 8, image_tokens: [48]}
