mode: timing
workload: {num_prompts: 16, request_rate: 8.72, input_len: 24, output_len: 6}
faults: []
slo: {ttft_ms: 1000.0}
cluster: {replicas: 1}
