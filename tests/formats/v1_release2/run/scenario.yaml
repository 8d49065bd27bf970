mode: numeric
seed: 0
model: Llama-3.1-8B
hardware: h100
profile: null
engine:
  file: null
  scheduler: fastdeploy
  scheduler_cls: null
  policy: null
  scheduling_policy: fcfs
  max_model_len: 131072
  truncate_outputs: false
  max_num_seqs: 8
  max_num_batched_tokens: 8192
  max_prefill_batch: 3
  max_prefills_per_step: null
  max_mm_prefills_per_step: null
  long_prefill_token_threshold: 0
  disable_chunked_mm_input: false
  enable_chunked_prefill: null
  scheduler_recv_interval: 1
  enable_output_caching: true
  enc_dec_block_num: 2
  prealloc_dec_block_slot_num_threshold: 12
  block_size: 64
  gpu_memory_utilization: 0.9
  num_gpu_blocks_override: null
  kv_cache_memory_bytes: null
  kv_offloading_size: null
  kv_offloading_ratio: null
  enable_prefix_caching: true
  encoder_cache_size: null
  async_scheduling: false
  cudagraph_capture_sizes: []
  enforce_eager: false
  tensor_parallel_size: 1
  pipeline_parallel_size: 1
  data_parallel_size: 1
  enable_expert_parallel: false
  expert_parallel_size: null
  dtype: auto
  quantization: null
  kv_cache_dtype: auto
  speculative_config: {method: mtp, num_speculative_tokens: 1, num_model_steps: null, verify_strategy: target_match,
    top_p: 0.8, max_candidate_len: 5, max_ngram_size: 5, acceptance: null, acceptance_length: null, accept_ratio: null,
    accept_ratio_per_head: null}
frontend: {latency_ms: 48.476156, image_ms: 0.0, workers: null}
workload:
  trace: null
  limit: null
  time_scale: 1.0
  hash_block_size: null
  columns: {}
  time_unit: null
  date_order: null
  skip_bad_rows: false
  prompts: null
  requests: []
  num_prompts: 5
  request_rate: .inf
  burstiness: 1.0
  max_concurrency: null
  input_len: 24
  output_len: 6
  shared_prefix_len: 0
  images_per_request: 0
  image_tokens: 64
  image_pixels: []
  distinct_images: null
  turns: 1
  think_time_s: 0.0
  abort_share: 0.0
numerics: {model: embedded, temperature: 0.7, kv_cache_dtype: null, attention: null, compiled: null, logit_tolerance: 0.001,
  max_minutes: 60.0}
faults: [missing_qkv_offset]
slo: {ttft_ms: null, tpot_ms: null, e2el_ms: null, attainment: 0.99}
cluster:
  replicas: 1
  prefill_replicas: 0
  prefill: {}
  router: round_robin
  cards_per_node: null
  network_gb_s: null
  host_link_gb_s: null
sweep:
  grid: {}
  seeds: 1
plan:
  search: {}
  max_gpus: null
  prices: {}
