format_version: 1
fitted_to: 2 measurements on h100
hardware: h100
coefficients: {bandwidth_efficiency: 0.8831, kv_efficiency: 0.8837, kv_8bit_efficiency: 0.4174, compute_efficiency: 0.3914,
  compute_8bit_efficiency: 0.5173, attention_efficiency: 0.7089, link_efficiency: 0.9359, all_reduce_us: 4.814,
  layer_us: 31.78, step_us: 856.1, sequence_us: 78.37, draft_us: 200.0, frontend_ms: 22.29}
host_time_hidden: false
context_skew: 0.0
unfixed: [bandwidth_efficiency, kv_efficiency, kv_8bit_efficiency, compute_8bit_efficiency, attention_efficiency,
  link_efficiency, all_reduce_us, layer_us, step_us, sequence_us, draft_us]
tpot_error: 0.1754
ttft_error: 0.2292
