# Written by tools/fit_presets.py.
common: {bandwidth_efficiency: 0.801, compute_efficiency: 0.6986, compute_8bit_efficiency: 0.5387, compute_4bit_efficiency: 0.4477,
  weight_only_efficiency: 0.6725, activation_efficiency: 0.6571, overlap_norm: 2.5, expert_bandwidth_efficiency: 0.8642,
  expert_compute_efficiency: 0.3879, expert_8bit_efficiency: 0.3188, expert_4bit_efficiency: 0.3059, expert_row_passes: 9.328,
  routing_skew: 1.2, kv_efficiency: 0.8578, kv_8bit_efficiency: 0.7033, latent_kv_efficiency: 0.6851, attention_efficiency: 0.5469,
  attention_8bit_efficiency: 0.6059, sparse_attention_efficiency: 0.4053, recurrent_efficiency: 0.04995, link_efficiency: 0.5648,
  all_reduce_us: 1.486, collective_us: 2.892, large_collective_us: 4.32, all_to_all_efficiency: 0.5003, all_to_all_us: 31.55,
  layer_us: 27.09, quantise_8bit_us: 10.89, quantise_4bit_us: 25.32, qk_norm_us: 8.026, expert_layer_us: 11.09,
  expert_8bit_us: 22.81, expert_4bit_us: 9.303, expert_weight_only_us: 19.03, expert_us: 0.1501, shared_expert_us: 8.763,
  latent_layer_us: 20.05, sparse_layer_us: 61.62, recurrent_layer_us: 9.875, eager_layer_us: 397.3, eager_experts_us: 323.4,
  eager_mixer_us: 768.8, step_us: 904.4, sequence_us: 29.34, gap_us: 229.6, sample_us: 8.951, draft_us: 200.0, draft_sequence_us: 2.0,
  verify_us: 2.0, ngram_us: 20.0, frontend_ms: 33.89, frontend_steps: 1.29, handover_ms: 88.68}
factors:
  b200: {expert_8bit_us: 1.01}
  b300: {}
  blackwell: {bandwidth_efficiency: 0.969, compute_8bit_efficiency: 0.977, expert_bandwidth_efficiency: 1.03, expert_8bit_efficiency: 0.845,
    expert_4bit_efficiency: 1.05, expert_row_passes: 1.03, kv_8bit_efficiency: 1.03, latent_kv_efficiency: 0.948,
    link_efficiency: 0.959, all_reduce_us: 0.976, layer_us: 0.977, quantise_8bit_us: 0.92, quantise_4bit_us: 1.02,
    qk_norm_us: 1.01, expert_8bit_us: 1.18, expert_4bit_us: 0.91, expert_us: 0.973, shared_expert_us: 0.851, latent_layer_us: 0.761,
    sparse_layer_us: 1.06, recurrent_layer_us: 0.984, eager_layer_us: 0.959, eager_experts_us: 0.978, sample_us: 0.984,
    frontend_ms: 1.02}
  blackwell sglang: {expert_8bit_efficiency: 0.959, expert_row_passes: 1.01, latent_kv_efficiency: 0.984, quantise_4bit_us: 1.02,
    expert_8bit_us: 1.07, expert_4bit_us: 1.02, shared_expert_us: 0.97, latent_layer_us: 0.962, sparse_layer_us: 1.04,
    recurrent_layer_us: 0.989, frontend_ms: 1.18, frontend_steps: 1.01, handover_ms: 1.02}
  blackwell trtllm: {expert_8bit_efficiency: 1.02, expert_4bit_efficiency: 1.02, kv_8bit_efficiency: 0.96, all_reduce_us: 0.981,
    collective_us: 0.985, layer_us: 0.971, quantise_8bit_us: 0.939, quantise_4bit_us: 0.977, expert_8bit_us: 0.97,
    expert_4bit_us: 0.932, shared_expert_us: 0.922, latent_layer_us: 0.859, eager_layer_us: 0.885, eager_experts_us: 0.953,
    gap_us: 0.963, sample_us: 0.897, frontend_ms: 0.878, frontend_steps: 0.968}
  blackwell vllm: {compute_8bit_efficiency: 0.989, expert_bandwidth_efficiency: 1.01, expert_8bit_efficiency: 0.966,
    expert_row_passes: 1.01, kv_8bit_efficiency: 1.06, link_efficiency: 0.985, collective_us: 1.01, layer_us: 1.02,
    quantise_8bit_us: 1.01, quantise_4bit_us: 1.01, expert_8bit_us: 1.08, expert_4bit_us: 0.989, eager_layer_us: 0.962,
    eager_experts_us: 0.967, gap_us: 1.04, sample_us: 1.04, frontend_ms: 1.03}
  gb200: {}
  gb300: {}
  h100: {kv_8bit_efficiency: 0.986}
  h200: {expert_weight_only_us: 1.01}
  hopper: {bandwidth_efficiency: 1.02, compute_8bit_efficiency: 1.02, weight_only_efficiency: 1.08, expert_bandwidth_efficiency: 0.985,
    expert_compute_efficiency: 0.977, expert_8bit_efficiency: 0.953, expert_row_passes: 1.03, kv_8bit_efficiency: 0.84,
    link_efficiency: 1.02, large_collective_us: 1.02, layer_us: 1.02, quantise_8bit_us: 0.957, expert_weight_only_us: 1.36,
    shared_expert_us: 0.989, latent_layer_us: 0.985, sparse_layer_us: 0.977, eager_layer_us: 1.04, sequence_us: 0.989,
    sample_us: 1.05, frontend_ms: 1.03}
  hopper sglang: {compute_efficiency: 1.01, expert_8bit_efficiency: 1.02, kv_8bit_efficiency: 0.864, link_efficiency: 1.01,
    quantise_8bit_us: 0.978, qk_norm_us: 1.01, expert_8bit_us: 0.923, shared_expert_us: 0.97, latent_layer_us: 0.937,
    sparse_layer_us: 0.984, eager_layer_us: 1.01, sample_us: 1.04, frontend_ms: 1.08}
  hopper trtllm: {expert_8bit_efficiency: 0.99, expert_row_passes: 1.01, kv_8bit_efficiency: 1.14, quantise_8bit_us: 0.91,
    expert_8bit_us: 1.08, expert_weight_only_us: 1.33, shared_expert_us: 1.02, latent_layer_us: 1.06, eager_layer_us: 1.17,
    eager_experts_us: 1.03, gap_us: 1.04, sample_us: 1.14, frontend_ms: 1.13, frontend_steps: 1.04}
  hopper vllm: {compute_8bit_efficiency: 1.01, weight_only_efficiency: 1.02, expert_8bit_efficiency: 0.973, expert_row_passes: 1.01,
    kv_8bit_efficiency: 0.957, quantise_8bit_us: 1.09, qk_norm_us: 0.985, expert_weight_only_us: 0.935, step_us: 0.976,
    sequence_us: 0.965, sample_us: 1.04, frontend_ms: 0.935, frontend_steps: 0.959}
  sglang: {compute_efficiency: 1.02, compute_8bit_efficiency: 0.985, expert_8bit_efficiency: 0.966, kv_8bit_efficiency: 0.79,
    latent_kv_efficiency: 0.986, layer_us: 0.989, quantise_8bit_us: 0.958, quantise_4bit_us: 1.03, qk_norm_us: 1.01,
    expert_8bit_us: 0.985, expert_4bit_us: 1.02, expert_us: 0.987, shared_expert_us: 0.916, latent_layer_us: 0.861,
    sparse_layer_us: 1.04, recurrent_layer_us: 0.984, eager_layer_us: 1.51, eager_experts_us: 1.48, sequence_us: 0.966,
    gap_us: 0.973, sample_us: 1.18, frontend_ms: 2.66, frontend_steps: 1.03, handover_ms: 1.09}
  trtllm: {weight_only_efficiency: 1.01, expert_8bit_efficiency: 1.01, expert_4bit_efficiency: 1.03, kv_8bit_efficiency: 1.14,
    latent_kv_efficiency: 0.986, attention_8bit_efficiency: 1.01, all_reduce_us: 0.975, collective_us: 0.983, layer_us: 0.97,
    quantise_8bit_us: 0.798, quantise_4bit_us: 0.967, expert_8bit_us: 1.07, expert_4bit_us: 0.903, expert_weight_only_us: 1.5,
    shared_expert_us: 0.919, latent_layer_us: 0.87, eager_layer_us: 1.15, eager_experts_us: 0.937, eager_mixer_us: 0.97,
    gap_us: 1.02, sample_us: 1.11, frontend_ms: 0.974, frontend_steps: 3.03, handover_ms: 1.01}
  vllm: {weight_only_efficiency: 1.03, expert_8bit_efficiency: 0.908, expert_row_passes: 1.04, kv_8bit_efficiency: 1.02,
    link_efficiency: 0.982, collective_us: 1.02, layer_us: 1.03, quantise_8bit_us: 1.15, quantise_4bit_us: 1.02,
    qk_norm_us: 0.989, expert_8bit_us: 1.12, expert_4bit_us: 0.984, expert_weight_only_us: 0.908, eager_layer_us: 0.515,
    eager_experts_us: 0.525, step_us: 0.908, sequence_us: 0.868, gap_us: 1.15, sample_us: 1.37, frontend_ms: 0.873,
    frontend_steps: 0.828}
  fastdeploy: {weight_only_efficiency: 0.382, sample_us: 10.5, draft_us: 14.0, draft_sequence_us: 13.7, verify_us: 24.1,
    ngram_us: 1.29}
runs: 1695
parameters: {DeepSeek-R1: 671025397760, GLM-5: 743910014976, Llama-3.1-70B: 70552387584, Llama-3.1-8B: 8029995008,
  MiniMax-M2.5: 228688920576, Qwen3-32B: 32761446400, Qwen3.5-397B-A17B: 396343377920, gpt-oss-120b: 116788838400}
pairs:
  DeepSeek-R1:
    b200: [sglang, trtllm]
    gb200: [sglang, trtllm]
    gb300: [trtllm]
    h100: [trtllm]
    h200: [sglang]
  GLM-5:
    b200: [sglang]
    h200: [sglang]
  Llama-3.1-70B:
    b200: [trtllm, vllm]
    h100: [vllm]
    h200: [trtllm]
  Llama-3.1-8B:
    h100: [trtllm]
    h200: [sglang, vllm]
  MiniMax-M2.5:
    b200: [vllm]
    h100: [vllm]
    h200: [vllm]
  Qwen3-32B:
    b200: [trtllm]
    gb200: [trtllm]
    h100: [sglang, trtllm, vllm]
  Qwen3.5-397B-A17B:
    b200: [sglang]
    b300: [sglang]
  gpt-oss-120b:
    b200: [trtllm, vllm]
    h100: [trtllm, vllm]
    h200: [trtllm]
loads:
  input_len: [899, 13490]
  output_len: [89, 7376]
  concurrency: [1, 934]
spreads:
  dense: [0.402, 0.863, 0.12, 0.161]
  dense sglang: [0.437, 1.855, 0.131, 0.21]
  dense trtllm: [0.402, 0.971, 0.12, 0.161]
  dense vllm: [0.39, 0.432, 0.102, 0.117]
  moe: [0.371, 1.054, 0.325, 0.255]
  moe sglang: [0.302, 2.493, 0.166, 0.265]
  moe trtllm: [0.458, 0.901, 0.51, 0.259]
  moe vllm: [0.338, 0.617, 0.165, 0.231]
  split: [0.5, 2.578, 0.458, 0.232]
widenings:
  pair: [0.196, 0.196, 0.115, 0.115]
  model: [0.234, 0.234, 0.117, 0.117]
  card: [0.231, 0.231, 0.121, 0.121]
  engine: [0.188, 0.188, 0.132, 0.132]
profiles:
  rtxpro6000:
    fitted_to: vLLM 0.19 kernel tables on rtxpro6000
    schedulers: [vllm]
    coefficients: {bandwidth_efficiency: 0.846, kv_efficiency: 0.814, compute_efficiency: 0.836, attention_efficiency: 0.416,
      layer_us: 0.1, link_efficiency: 1.0, all_reduce_us: 20.0}
    host_time_hidden: true
    context_skew: 0.0543
    tpot_error: 0.1
    ttft_error: 0.25
  rtx4090:
    fitted_to: vLLM 0.19 kernel tables on rtx4090
    schedulers: [vllm]
    coefficients: {bandwidth_efficiency: 0.869, kv_efficiency: 0.863, compute_efficiency: 0.972, attention_efficiency: 0.487,
      link_efficiency: 1.0, all_reduce_us: 20.0, layer_us: 0.1}
    host_time_hidden: true
    context_skew: 0.0
    tpot_error: 0.1
    ttft_error: 0.25
