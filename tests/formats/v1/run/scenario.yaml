mode: numeric
seed: 0
model: Llama-3.1-8B
hardware: h100
profile: null
engine:
  file: null
  scheduler: fastdeploy
  max_model_len: 131072
  max_num_seqs: 8
  max_num_batched_tokens: 8192
  max_prefill_batch: 3
  max_prefills_per_step: null
  max_mm_prefills_per_step: null
  long_prefill_token_threshold: 0
  disable_chunked_mm_input: false
  enc_dec_block_num: 2
  prealloc_dec_block_slot_num_threshold: 12
  block_size: 16
  gpu_memory_utilization: 0.9
  num_gpu_blocks_override: null
  enable_prefix_caching: true
  encoder_cache_size: null
  async_scheduling: false
  cudagraph_capture_sizes: []
  tensor_parallel_size: 1
  data_parallel_size: 1
  enable_expert_parallel: false
  quantization: null
  kv_cache_dtype: auto
  speculative_config: null
frontend: {latency_ms: 17.55, image_ms: 0.0, workers: null}
workload:
  trace: null
  limit: null
  time_scale: 1.0
  hash_block_size: null
  columns: {}
  time_unit: null
  date_order: null
  prompts: null
  requests: []
  num_prompts: 2
  request_rate: .inf
  burstiness: 1.0
  max_concurrency: null
  input_len: 40
  output_len: 3
  shared_prefix_len: 0
  images_per_request: 0
  image_tokens: 64
  image_pixels: []
  distinct_images: null
numerics: {model: embedded, temperature: 0.7, attention: null, logit_tolerance: 0.001, max_minutes: 60.0}
faults: [slot_block_size_mismatch]
slo: {ttft_ms: null, tpot_ms: null, e2el_ms: null, attainment: 0.99}
cluster: {replicas: 1, prefill_replicas: 0, router: round_robin, cards_per_node: null, network_gb_s: null}
sweep:
  grid: {}
  seeds: 1
plan:
  search: {}
  prices: {}
