mode: timing
workload: {num_prompts: 4, request_rate: 5.0, input_len: 24, output_len: 6}
faults: []
slo: {ttft_ms: 1000.0}
cluster: {replicas: 1}
plan: {max_gpus: 2}
