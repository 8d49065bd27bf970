# What a config.json leaves unsaid: the defaults of its family's class, and facts that only its code holds.
# A family that is not listed is read from its fields alone.
families:
  llama: {}
  mistral: {}
  mixtral: {}
  ministral: {}
  ministral3: {}
  mistral3: {gated_vision_mlp: true}
  mistral4: {}
  llama4_text: &llama4 {num_shared_experts: 1, attention_chunk_size: 8192, use_qk_norm: true}
  llama4: {<<: *llama4, vision_config: {num_hidden_layers: 34, hidden_size: 1408, intermediate_size: 5632}}
  llava: &llava {num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32, intermediate_size: 11008,
    vocab_size: 32000, max_position_embeddings: 2048, spatial_merge_size: 1}
  llava_next: *llava
  qwen2: &qwen {use_sliding_window: false}
  qwen2_moe: *qwen
  qwen2_vl: *qwen
  qwen2_5_vl: *qwen
  qwen3: &qwen3 {<<: *qwen, use_qk_norm: true}
  qwen3_moe: *qwen3
  qwen3_vl: *qwen3
  qwen3_vl_moe: *qwen3
  qwen3_next: &qwen_hybrid {attn_output_gate: true, full_attention_interval: 4, use_qk_norm: true}
  qwen3_5: *qwen_hybrid
  qwen3_5_moe: *qwen_hybrid
  deepseek_v2: {}
  deepseek_v3: {}
  deepseek_v32: {}
  deepseek_v4: {}
  deepseek_ref: {}
  kimi_k2: {}
  kimi_linear: {}
  glm: {}
  glm4: {}
  glm4v: &glm4v {vision_ffn_field: out_hidden_size}
  glm4_moe: {}
  glm4v_moe: *glm4v
  glm4_moe_lite: {}
  glm_moe_dsa: {}
  minimax: &lightning {lightning_attention: true}
  minimax_m1: *lightning
  minimax_text_01: *lightning
  minimax_m2: {use_qk_norm: true}
  minimax_m3: {use_qk_norm: true}
  minimax_m3_vl: {use_qk_norm: true}
  ernie4_5: {}
  ernie4_5_moe: {}
  # ERNIE resamples in space and in time before it projects.
  ernie4_5_vl_moe: &ernie_vl {vision_projector_layers: 5}
  ernie4_5_moe_vl: *ernie_vl
  gemma: {tie_word_embeddings: true}
  gemma2: {tie_word_embeddings: true, sliding_window_pattern: 2}
  gemma3: {use_qk_norm: true, tie_word_embeddings: true, sliding_window_pattern: 6, sliding_window: 4096, vocab_size: 262208,
    max_position_embeddings: 131072, num_attention_heads: 8, num_key_value_heads: 4, head_dim: 256}
  gemma4: &gemma4 {tie_word_embeddings: true, sliding_window_pattern: 6, global_head_dim: 512, gated_vision_mlp: true,
    use_qk_norm: true}
  gemma4_unified: *gemma4
  gpt_oss: {sliding_window_pattern: 2}
  nemotron-nas: {}
  nemotron: {gated_mlp: false}
  nemotron_h: {gated_mlp: false}
  phi: {gated_mlp: false}
  phi3: {}
  phimoe: {}
  granite: {}
  granitemoe: {}
  granitemoeshared: {}
  granitemoehybrid: {shared_mlp_only: true}
  jamba: {attn_layer_period: 8, attn_layer_offset: 4}
  bamba: {}
  falcon_h1: {parallel_mamba: true}
  cohere: {tie_word_embeddings: true}
  cohere2: {tie_word_embeddings: true}
  exaone4: {}
  exaone_moe: {}
  olmo: {}
  olmo2: {use_qk_norm: true}
  olmo3: {use_qk_norm: true}
  olmoe: {use_qk_norm: true}
  internlm2: {}
  internlm3: {}
  smollm3: {}
  seed_oss: {}
  starcoder2: {gated_mlp: false, tie_word_embeddings: true}
  apertus: {gated_mlp: false}
  bitnet: {gated_mlp: true}
  mimo: *qwen
  mimo_v2_flash: {}
  minicpm3: {tie_word_embeddings: true}
  minicpm5_moe: {attn_output_gate: true}
  step3p5: {}
  laguna: {}
  hy_v3: {}

# Fields that change neither the weights nor the work by more than a trace, or that repeat another field.
no_cost: >-
  _name_or_path _attn_implementation _attn_implementation_autoset _commit_hash architectures auto_map model_type
  transformers_version torch_dtype dtype use_cache cache_implementation return_dict id2label label2id is_decoder
  for_llm_compressor language_model_only unsloth_fixed unsloth_version pretraining_tp ep_size tokenizer_class num_logits_to_keep logits_to_keep

  max_length length_penalty num_beams num_beam_groups num_return_sequences repetition_penalty temperature top_k top_p
  typical_p do_sample ignore_index image_placeholder video_placeholder

  initializer_range attention_dropout hidden_dropout embd_pdrop resid_pdrop residual_dropout embedding_dropout
  aux_loss_alpha router_aux_loss_coef router_jitter_noise input_jitter_noise seq_aux output_router_logits
  rescale_prenorm_residual gradient_checkpointing

  rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon layernorm_epsilon qk_norm_type
  use_qk_norm qk_layernorm use_gemma_norm latent_moe_use_norm residual_in_fp32 clip_qkv

  attention_bias attention_out_bias qkv_bias mlp_bias bias use_bias lm_head_bias use_conv_bias mamba_conv_bias
  mamba_proj_bias

  swa_rope_theta layer_rope_theta compress_rope_parameters
  rope_theta rope_parameters rope_local_base_freq compress_rope_theta partial_rotary_factor rope_interleave
  indexer_rope_interleave use_mrope original_max_position_embeddings initial_context_length position_embedding_type
  is_llama_config rope_interleaved attn_temperature_tuning floor_scale attn_scale

  query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping attention_multiplier embedding_multiplier
  residual_multiplier logits_scaling logit_scale attention_in_multiplier attention_out_multiplier key_multiplier
  lm_head_multiplier mlp_multipliers ssm_in_multiplier ssm_multipliers ssm_out_multiplier full_attn_alpha_factor
  full_attn_beta_factor linear_attn_alpha_factor linear_attn_beta_factor mlp_alpha_factor mlp_beta_factor swiglu_limit swiglu_alpha activation_situ_beta
  activation_situ_linear_beta hc_eps hc_sinkhorn_iters attn_res_block_size sliding_window_size

  attention_value_scale add_swa_attention_sink_bias add_full_attention_sink_bias output_gate_type scale_emb
  scale_depth dim_model_base swiglu_limits swiglu_limits_shared

  router_scaling_factor moe_router_scaling_factor moe_routed_scaling_factor enable_moe_fp32_combine
  n_group num_expert_group topk_group topk_method use_grouped_topk norm_topk_prob moe_renormalize scoring_func
  moe_router_activation_func routed_scaling_factor use_routing_bias moe_norm_min num_hash_layers moe_capacity
  moe_gate moe_use_aux_free moe_shared_expert_overlap

  use_mtp mtp_use_dedicated_embeddings index_share_for_mtp_iteration mtp_transformer_layers mtp_layers_block_type mtp_hybrid_override_pattern

  block_size use_associative_scan mamba_norm_before_gate
  chunk_size mamba_chunk_size mamba_hidden_act use_mamba_kernels time_step_min time_step_max time_step_floor
  time_step_limit time_step_rank linear_attn_config.full_attn_layers linear_attn_config.gate_lower_bound

  index_local_blocks sparse_attention_config.use_sparse_attention sparse_attention_config.sparse_local_block
  sparse_attention_config.sparse_score_type sparse_attention_config.sparse_disable_index_value

  use_unified_vision_chunk vision_soft_tokens_per_image use_bidirectional_attention vision_feature_layer
  vision_feature_select_strategy projector_hidden_act projector_hidden_size multimodal_projector_bias image_seq_length
  image_grid_pinpoints use_image_newline_parameter projection_hidden_size projection_layer_norm_eps merged_hidden_size
