# Written by tools/fit_presets.py.
h100:
  coefficients: {bandwidth_efficiency: 0.8387, kv_efficiency: 0.9805, kv_8bit_efficiency: 0.4174, compute_efficiency: 0.5092,
    compute_8bit_efficiency: 0.5173, attention_efficiency: 0.7103, link_efficiency: 0.9359, all_reduce_us: 4.814,
    layer_us: 30.57, step_us: 828.6, sequence_us: 46.66, draft_us: 200.0, frontend_ms: 17.55}
  unfixed: [attention_efficiency, draft_us]
  tpot_error: 0.0259
  ttft_error: 0.1153
  fitted_to: 75 vLLM runs of Llama-3.1-70B and Qwen3-32B on h100
rtxpro6000:
  fitted_to: vLLM 0.19 kernel tables on rtxpro6000
  coefficients: {bandwidth_efficiency: 0.848, kv_efficiency: 0.811, compute_efficiency: 0.834, attention_efficiency: 0.416,
    layer_us: 0.1, link_efficiency: 1.0, all_reduce_us: 20.0}
  host_time_hidden: true
  context_skew: 0.0543
  tpot_error: 0.1
  ttft_error: 0.25
rtx4090:
  fitted_to: vLLM 0.19 kernel tables on rtx4090
  coefficients: {bandwidth_efficiency: 0.87, kv_efficiency: 0.862, compute_efficiency: 0.971, attention_efficiency: 0.489,
    link_efficiency: 1.0, all_reduce_us: 20.0, layer_us: 0.1}
  host_time_hidden: true
  context_skew: 0.0
  tpot_error: 0.1
  ttft_error: 0.25
