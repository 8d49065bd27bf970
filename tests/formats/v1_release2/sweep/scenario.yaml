mode: timing
workload: {num_prompts: 4, request_rate: 5.0, input_len: 24, output_len: 6}
slo: {ttft_ms: 1000.0}
sweep:
  grid:
    engine.max_num_seqs: [1, 4]
  seeds: 1
