# How many cards, and which? Run with: mixstep plan configs/plan.yaml
mode: timing
model: Qwen3-8B
engine: {scheduler: vllm}
workload: {num_prompts: 1000, request_rate: 40, input_len: [500, 3000], output_len: [50, 300]}
slo: {ttft_ms: 600, tpot_ms: 30}
cluster: {replicas: 8, router: least_loaded}
plan:
  search:
    hardware: [h100, h20]
    engine.max_num_batched_tokens: [1024, 8192]
    cluster.replicas: [1, 2, 3, 4, 5, 6, 8, 12, 16]
  prices: {h100: 2.5, h20: 1.0}  # examples: use your own
