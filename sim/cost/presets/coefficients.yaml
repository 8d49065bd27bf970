# Written by tools/fit_presets.py.
h100:
  coefficients: {bandwidth_efficiency: 0.9419, kv_efficiency: 0.4157, compute_efficiency: 0.5246, compute_8bit_efficiency: 0.5189,
    attention_efficiency: 0.6281, link_efficiency: 0.8296, all_reduce_us: 2.328, layer_us: 58.37, step_us: 262.5,
    sequence_us: 31.64, draft_us: 200.0, frontend_ms: 16.09}
  unfixed: [attention_efficiency, step_us, draft_us]
  tpot_error: 0.0336
  ttft_error: 0.1299
  fitted_to: 75 vLLM runs of Llama-3.1-70B and Qwen3-32B on h100
rtx4090:
  fitted_to: kernel tables of Llama-3.1-8B on rtx4090 under vLLM 0.19
  coefficients: {bandwidth_efficiency: 0.929, kv_efficiency: 0.827, compute_efficiency: 1.0, attention_efficiency: 0.457,
    layer_us: 40.915, link_efficiency: 1.0, all_reduce_us: 20.0}
  host_time_hidden: true
  tpot_error: 0.1
  ttft_error: 0.25
rtxpro6000:
  fitted_to: kernel tables of Llama-3.1-8B on rtxpro6000 under vLLM 0.19
  coefficients: {bandwidth_efficiency: 1.0, kv_efficiency: 0.865, compute_efficiency: 0.88, attention_efficiency: 0.39,
    layer_us: 70.184, link_efficiency: 1.0, all_reduce_us: 20.0}
  host_time_hidden: true
  tpot_error: 0.1
  ttft_error: 0.25
