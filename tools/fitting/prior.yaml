# What the coefficients are expected to be before any serving run is seen. Efficiencies and the times of small kernels
# follow aiconfigurator's kernel tables, and the engines' times follow their sources.
common:
  {bandwidth_efficiency: 0.85, compute_efficiency: 0.65, compute_8bit_efficiency: 0.55, compute_4bit_efficiency: 0.45,
  weight_only_efficiency: 0.65, activation_efficiency: 0.7, overlap_norm: 2.5,
  expert_bandwidth_efficiency: 0.8, expert_compute_efficiency: 0.45, expert_8bit_efficiency: 0.35,
  expert_4bit_efficiency: 0.3, expert_row_passes: 5, routing_skew: 1.2,
  kv_efficiency: 0.87, kv_8bit_efficiency: 0.75, latent_kv_efficiency: 0.7, attention_efficiency: 0.55,
  attention_8bit_efficiency: 0.55, sparse_attention_efficiency: 0.4, recurrent_efficiency: 0.05,
  link_efficiency: 0.65, all_reduce_us: 2, collective_us: 3, large_collective_us: 4, all_to_all_efficiency: 0.5,
  all_to_all_us: 30,
  layer_us: 30, quantise_8bit_us: 12, quantise_4bit_us: 25, qk_norm_us: 8, expert_layer_us: 12, expert_8bit_us: 20,
  expert_4bit_us: 10, expert_weight_only_us: 15, expert_us: 0.2, shared_expert_us: 10, latent_layer_us: 25,
  sparse_layer_us: 60, recurrent_layer_us: 10,
  eager_layer_us: 400, eager_experts_us: 400, eager_mixer_us: 800, step_us: 1000, sequence_us: 35, gap_us: 200,
  sample_us: 5, draft_us: 200, draft_sequence_us: 2, verify_us: 2, ngram_us: 20,
  frontend_ms: 15, frontend_steps: 1.5, handover_ms: 80}
factors:
  vllm: {eager_layer_us: 0.6, eager_experts_us: 0.6}  # it compiles the model
  sglang: {eager_layer_us: 1.5, eager_experts_us: 1.5}
  trtllm: {frontend_steps: 3}  # it sends tokens in groups
