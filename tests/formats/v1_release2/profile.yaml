format_version: 1
fitted_to: 3 measurements on h100
hardware: h100
models: [Llama-3.1-8B]
schedulers: [vllm]
deployments: [bf16]
loads:
  input_len: [229, 910]
  output_len: [14, 15]
  concurrency: [1, 8]
coefficients: {bandwidth_efficiency: 0.8922, compute_efficiency: 0.7444, compute_8bit_efficiency: 0.555, compute_4bit_efficiency: 0.4477,
  weight_only_efficiency: 0.7631, activation_efficiency: 0.6571, overlap_norm: 2.5, expert_bandwidth_efficiency: 0.8512,
  expert_compute_efficiency: 0.379, expert_8bit_efficiency: 0.2684, expert_4bit_efficiency: 0.3059, expert_row_passes: 10.09,
  routing_skew: 1.2, kv_efficiency: 0.8578, kv_8bit_efficiency: 0.5686, latent_kv_efficiency: 0.6851, attention_efficiency: 0.5469,
  attention_8bit_efficiency: 0.6059, sparse_attention_efficiency: 0.4053, recurrent_efficiency: 0.04995, link_efficiency: 0.5657,
  all_reduce_us: 1.486, collective_us: 2.95, large_collective_us: 4.406, all_to_all_efficiency: 0.5003, all_to_all_us: 31.55,
  layer_us: 28.46, quantise_8bit_us: 13.06, quantise_4bit_us: 25.83, qk_norm_us: 7.819, expert_layer_us: 11.09,
  expert_8bit_us: 25.55, expert_4bit_us: 9.154, expert_weight_only_us: 21.97, expert_us: 0.1501, shared_expert_us: 8.667,
  latent_layer_us: 19.75, sparse_layer_us: 60.2, recurrent_layer_us: 9.875, eager_layer_us: 212.8, eager_experts_us: 169.8,
  eager_mixer_us: 768.8, step_us: 801.5, sequence_us: 24.31, gap_us: 264.0, sample_us: 13.39, draft_us: 200.0, draft_sequence_us: 2.0,
  verify_us: 2.0, ngram_us: 20.0, frontend_ms: 59.32, frontend_steps: 1.024, handover_ms: 88.68}
host_time_hidden: false
context_skew: 0.0
unfixed: [compute_8bit_efficiency, compute_4bit_efficiency, weight_only_efficiency, activation_efficiency, overlap_norm,
  expert_bandwidth_efficiency, expert_compute_efficiency, expert_8bit_efficiency, expert_4bit_efficiency, expert_row_passes,
  routing_skew, kv_efficiency, kv_8bit_efficiency, latent_kv_efficiency, attention_efficiency, attention_8bit_efficiency,
  sparse_attention_efficiency, recurrent_efficiency, link_efficiency, all_reduce_us, collective_us, large_collective_us,
  all_to_all_efficiency, all_to_all_us, layer_us, quantise_8bit_us, quantise_4bit_us, qk_norm_us, expert_layer_us,
  expert_8bit_us, expert_4bit_us, expert_weight_only_us, expert_us, shared_expert_us, latent_layer_us, sparse_layer_us,
  recurrent_layer_us, eager_layer_us, eager_experts_us, eager_mixer_us, step_us, sequence_us, gap_us, sample_us,
  draft_us, draft_sequence_us, verify_us, ngram_us, frontend_steps, handover_ms]
tpot_error: 0.0071
ttft_error: 0.5861
