mode: timing
engine: {scheduler: vllm, max_num_seqs: 8}
workload: {num_prompts: 30, request_rate: 40.0}
faults: []
slo: {ttft_ms: 300.0}
cluster: {replicas: 3}
plan:
  search:
    cluster.replicas: [1, 2, 3, 4]
  prices: {h100: 2.5}
