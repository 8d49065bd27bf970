# The coefficients that release 1 shipped for the RTX 4090.
format_version: 1
coefficients: {bandwidth_efficiency: 0.87, kv_efficiency: 0.862, kv_8bit_efficiency: 0.4174, compute_efficiency: 0.971,
  compute_8bit_efficiency: 0.6, attention_efficiency: 0.489, link_efficiency: 1.0, all_reduce_us: 20.0, layer_us: 0.1,
  step_us: 828.6, sequence_us: 46.66, draft_us: 200.0, frontend_ms: 17.55}
host_time_hidden: true
