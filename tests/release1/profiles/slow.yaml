# The coefficients that release 1 shipped for cards under 500 TFLOPS.
format_version: 1
coefficients: {bandwidth_efficiency: 0.8387, kv_efficiency: 0.9805, kv_8bit_efficiency: 0.4174, compute_efficiency: 0.7,
  compute_8bit_efficiency: 0.6, attention_efficiency: 0.7103, link_efficiency: 0.9359, all_reduce_us: 4.814, layer_us: 30.57,
  step_us: 828.6, sequence_us: 46.66, draft_us: 200.0, frontend_ms: 17.55}
