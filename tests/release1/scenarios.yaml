# The scenarios whose release 1 results are in results.json. Names that start with a dot are shared parts.
.parts:
  - &chat {num_prompts: 24, request_rate: 30, input_len: [20, 200], output_len: [8, 48]}
  - &burst {num_prompts: 12, input_len: [30, 120], output_len: [20, 70]}
  - &traffic {num_prompts: 40, request_rate: 8, input_len: [100, 3000], output_len: [20, 600]}
  - &pictures {num_prompts: 16, request_rate: 40, input_len: [10, 80], output_len: 16, images_per_request: [0, 2],
               image_tokens: 36}
  - &tree
    hash_block_size: 32
    requests:
      - {input_len: 100, output_len: 9, hash_ids: [1, 2, 3, 4]}
      - {input_len: 90, output_len: 30, hash_ids: [1, 2, 5], arrival_s: 0.01}
      - {input_len: 64, output_len: 5, hash_ids: [1, 2], arrival_s: 0.05}
      - {input_len: 128, output_len: 20, hash_ids: [6, 7, 8, 9], arrival_s: 0.1}
      - {input_len: 128, output_len: 20, hash_ids: [1, 2, 3, 10], arrival_s: 0.4}
      - {input_len: 70, output_len: 3, hash_ids: [6, 7, 11], arrival_s: 0.6}
  - &vl Qwen2.5-VL-7B-Instruct

defaults: {workload: *chat}
vllm: {engine: {scheduler: vllm, max_num_batched_tokens: 64}, workload: *chat, slo: {ttft_ms: 60, tpot_ms: 9}}
greedy: {numerics: {temperature: 0}, seed: 7, workload: *burst}
mtp1: {engine: {max_num_batched_tokens: 128, speculative_config: {}}, workload: *chat}
mtp3_vllm:
  engine: {scheduler: vllm, max_num_batched_tokens: 50, speculative_config: {num_speculative_tokens: 3}}
  workload: *chat
ngram: {engine: {speculative_config: {method: ngram, num_speculative_tokens: 3}}, workload: *chat}
rejection: {engine: {speculative_config: {num_speculative_tokens: 2, verify_strategy: rejection}}, workload: *burst}
top_p: {engine: {speculative_config: {num_speculative_tokens: 2, verify_strategy: top_p}}, workload: *burst}
greedy_verify: {engine: {speculative_config: {verify_strategy: greedy}}, workload: *burst}
preemption: {engine: {block_size: 16, num_gpu_blocks_override: 24}, workload: *burst}
preemption_vllm_mtp:
  engine: {scheduler: vllm, num_gpu_blocks_override: 20, speculative_config: {num_speculative_tokens: 2}}
  workload: *burst
preemption_no_cache:
  engine: {scheduler: vllm, num_gpu_blocks_override: 20, enable_prefix_caching: false}
  workload: *burst
shared_prefix: {engine: {block_size: 8, speculative_config: {}}, workload: {<<: *chat, shared_prefix_len: 50}}
prefix_tree: {engine: {scheduler: vllm}, workload: *tree}
prefix_tree_evicting: {engine: {scheduler: vllm, num_gpu_blocks_override: 14, speculative_config: {}}, workload: *tree}
images: {model: *vl, engine: {max_num_batched_tokens: 100, speculative_config: {}}, workload: *pictures}
images_vllm:
  model: *vl
  engine: {scheduler: vllm, max_num_batched_tokens: 48, disable_chunked_mm_input: true}
  frontend: {image_ms: 4, workers: 1}
  workload: {<<: *pictures, distinct_images: 3}
padding: {engine: {cudagraph_capture_sizes: [4, 16, 64]}, workload: *chat}
split: {cluster: {prefill_replicas: 1, replicas: 2}, engine: {speculative_config: {num_speculative_tokens: 2}}, workload: *chat}
async: {engine: {async_scheduling: true}, workload: *chat}
async_mtp_preemption:
  engine: {scheduler: vllm, async_scheduling: true, num_gpu_blocks_override: 20, speculative_config: {num_speculative_tokens: 2}}
  workload: *burst
prompts:
  workload:
    requests:
      - {prompt: "The amber fox sleeps near the bridge. The", input_len: 1, output_len: 30}
      - {prompt: "The amber fox sleeps near the lake. One", input_len: 1, output_len: 30, arrival_s: 0.1}
  engine: {block_size: 4}
faulty_draft:
  faults: [stale_draft_cache]
  engine: {block_size: 16, max_num_batched_tokens: 64, speculative_config: {}}
  workload: *burst
faulty_text: {faults: [missing_qkv_offset], engine: {speculative_config: {}}, workload: *chat}

timing: {mode: timing, workload: *traffic, slo: {ttft_ms: 300, e2el_ms: 4000}}
timing_vllm: {mode: timing, hardware: a100, engine: {scheduler: vllm, max_num_batched_tokens: 512}, workload: *traffic}
timing_drafts:
  mode: timing
  engine: {max_num_seqs: 32, speculative_config: {num_speculative_tokens: 3, acceptance: [0.8, 0.5, 0.3]}}
  workload: *traffic
timing_eagle3:
  mode: timing
  model: Qwen3-8B
  hardware: h20
  engine: {scheduler: vllm, speculative_config: {method: eagle3, num_speculative_tokens: 2, acceptance_length: 2}}
  workload: *traffic
timing_closed_loop: {mode: timing, engine: {scheduler: vllm}, workload: {<<: *traffic, max_concurrency: 5, request_rate: .inf}}
timing_tight_pool: {mode: timing, engine: {scheduler: vllm, num_gpu_blocks_override: 500}, workload: *traffic}
timing_tight_pool_fastdeploy:
  mode: timing
  engine: {max_num_seqs: 32, num_gpu_blocks_override: 120, speculative_config: {accept_ratio: 0.4}}
  workload: *traffic
timing_long_outputs:
  mode: timing
  engine: {scheduler: vllm, num_gpu_blocks_override: 1500}
  workload: {num_prompts: 12, input_len: [100, 500], output_len: [3000, 9000]}
timing_moe:
  mode: timing
  model: Qwen3-30B-A3B
  engine: {scheduler: vllm, tensor_parallel_size: 2, data_parallel_size: 2, enable_expert_parallel: true}
  workload: *traffic
timing_launch_line:
  mode: timing
  engine: {file: "vllm serve Qwen/Qwen3-32B -tp 2 -q fp8 --kv-cache-dtype fp8 --long-prefill-token-threshold 700"}
  workload: *traffic
timing_p800:
  mode: timing
  model: ERNIE-4.5-21B-A3B
  hardware: p800
  engine: {max_prefill_batch: 1, max_prefills_per_step: 1, quantization: wint8}
  workload: {<<: *traffic, burstiness: 0.3}
timing_rtx4090: {mode: timing, hardware: rtx4090, engine: {scheduler: vllm}, workload: *traffic}
timing_rtx4090_synchronous: {mode: timing, hardware: rtx4090, engine: {scheduler: vllm, async_scheduling: false}, workload: *traffic}
timing_least_loaded: {mode: timing, cluster: {replicas: 3, router: least_loaded}, workload: *traffic}
timing_prefix_aware:
  mode: timing
  cluster: {replicas: 3, router: prefix_aware}
  engine: {scheduler: vllm}
  workload: {<<: *traffic, shared_prefix_len: 600}
timing_split:
  mode: timing
  cluster: {replicas: 2, prefill_replicas: 2, cards_per_node: 1, network_gb_s: 5}
  engine: {scheduler: vllm, num_gpu_blocks_override: 600}
  workload: *traffic
timing_images:
  mode: timing
  model: ERNIE-4.5-VL-28B-A3B
  engine: {max_num_seqs: 16, max_mm_prefills_per_step: 1}
  workload: {<<: *traffic, images_per_request: [0, 3], image_pixels: [1280x720, 448x448], distinct_images: 9}
timing_rejections: {mode: timing, engine: {max_model_len: 2000}, workload: *traffic}
timing_overloaded: {mode: timing, workload: {<<: *traffic, request_rate: 60}}
