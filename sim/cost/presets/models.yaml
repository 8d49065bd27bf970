# Shapes of served models, under the key names of Hugging Face's config.json.
Llama-3.1-8B:
  source: meta-llama/Llama-3.1-8B config.json
  config: &llama {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 8, intermediate_size: 14336, vocab_size: 128256, max_position_embeddings: 131072}
Llama-3.1-70B:
  source: meta-llama/Llama-3.1-70B config.json
  config: &llama70 {<<: *llama, num_hidden_layers: 80, hidden_size: 8192, num_attention_heads: 64,
    intermediate_size: 28672}
Llama-3.3-70B-Instruct:
  source: meta-llama/Llama-3.3-70B-Instruct config.json
  config: *llama70
Mixtral-8x7B-v0.1:
  source: mistralai/Mixtral-8x7B-v0.1 config.json
  config: {<<: *llama, model_type: mixtral, vocab_size: 32000, max_position_embeddings: 32768,
    num_local_experts: 8, num_experts_per_tok: 2}
Qwen3-8B:
  source: Qwen/Qwen3-8B config.json
  config: &qwen3 {model_type: qwen3, num_hidden_layers: 36, hidden_size: 4096, num_attention_heads: 32, head_dim: 128,
    num_key_value_heads: 8, intermediate_size: 12288, vocab_size: 151936, max_position_embeddings: 40960}
Qwen3-14B:
  source: Qwen/Qwen3-14B config.json
  config: {<<: *qwen3, num_hidden_layers: 40, hidden_size: 5120, num_attention_heads: 40, intermediate_size: 17408}
Qwen3-32B:
  source: Qwen/Qwen3-32B config.json
  config: {<<: *qwen3, num_hidden_layers: 64, hidden_size: 5120, num_attention_heads: 64, intermediate_size: 25600}
Qwen3-30B-A3B-Instruct-2507:
  source: Qwen/Qwen3-30B-A3B-Instruct-2507 config.json
  config: {<<: *qwen3, model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, num_key_value_heads: 4,
    intermediate_size: 6144, max_position_embeddings: 262144, num_experts: 128, num_experts_per_tok: 8,
    moe_intermediate_size: 768}
Qwen2.5-VL-7B-Instruct:
  source: Qwen/Qwen2.5-VL-7B-Instruct config.json
  config: {model_type: qwen2_5_vl, num_hidden_layers: 28, hidden_size: 3584, num_attention_heads: 28,
    num_key_value_heads: 4, intermediate_size: 18944, vocab_size: 152064, max_position_embeddings: 128000,
    vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3420, hidden_act: silu, window_size: 112,
      fullatt_block_indexes: [7, 15, 23, 31]}}
DeepSeek-V3:
  source: deepseek-ai/DeepSeek-V3 config.json
  config: &deepseek {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, num_attention_heads: 128,
    intermediate_size: 18432, vocab_size: 129280, max_position_embeddings: 163840, kv_lora_rank: 512,
    q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, n_routed_experts: 256,
    num_experts_per_tok: 8, n_shared_experts: 1, moe_intermediate_size: 2048, first_k_dense_replace: 3,
    num_nextn_predict_layers: 1, quantization_config: {quant_method: fp8}}
DeepSeek-R1:
  source: deepseek-ai/DeepSeek-R1 config.json
  config: *deepseek
DeepSeek-V3.1:
  source: deepseek-ai/DeepSeek-V3.1 config.json
  config: *deepseek
DeepSeek-V3.2:
  source: deepseek-ai/DeepSeek-V3.2 config.json
  config: {<<: *deepseek, model_type: deepseek_v32, index_n_heads: 64, index_head_dim: 128, index_topk: 2048}
ERNIE-4.5-0.3B:
  source: shapes in FastDeploy's sources
  config: &ernie {model_type: ernie4_5, num_hidden_layers: 18, hidden_size: 1024, num_attention_heads: 16,
    num_key_value_heads: 2, head_dim: 128, intermediate_size: 3072, vocab_size: 103424,
    max_position_embeddings: 131072, tie_word_embeddings: true}
ERNIE-4.5-21B-A3B:
  source: the defaults of transformers 5.27.1; its checkpoint has the MTP layer in a folder of its own
  config: &ernie21 {<<: *ernie, model_type: ernie4_5_moe, num_hidden_layers: 28, hidden_size: 2560,
    num_attention_heads: 20, num_key_value_heads: 4, intermediate_size: 12288, moe_num_experts: 64, moe_k: 6,
    moe_num_shared_experts: 2, moe_intermediate_size: 1536, moe_layer_start_index: 1, num_nextn_predict_layers: 1}
ERNIE-4.5-VL-28B-A3B:
  source: the defaults of transformers 5.27.1
  config: {<<: *ernie21, model_type: ernie4_5_vl_moe, moe_intermediate_size: [1536, 512], num_nextn_predict_layers: 0,
    vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 5120}}
ERNIE-4.5-300B-A47B:
  source: shapes in FastDeploy's sources
  config: {<<: *ernie21, num_hidden_layers: 54, hidden_size: 8192, num_attention_heads: 64, num_key_value_heads: 8,
    intermediate_size: 28672, moe_k: 8, moe_num_shared_experts: 0, moe_intermediate_size: 3584,
    moe_layer_start_index: 3, tie_word_embeddings: false}
DeepSeek-V4-Pro:
  source: deepseek-ai/DeepSeek-V4-Pro config.json
  config: {model_type: deepseek_v4, expert_dtype: fp4, hc_mult: 4, head_dim: 512, hidden_size: 7168,
    index_head_dim: 128, index_n_heads: 64, index_topk: 1024, max_position_embeddings: 1048576,
    moe_intermediate_size: 3072, n_routed_experts: 384, n_shared_experts: 1, num_attention_heads: 128,
    num_experts_per_tok: 6, num_hidden_layers: 61, num_key_value_heads: 1, num_nextn_predict_layers: 1, o_groups: 16,
    o_lora_rank: 1024, q_lora_rank: 1536, qk_rope_head_dim: 64, sliding_window: 128, vocab_size: 129280,
    compress_ratios: [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
    128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
    128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0], quantization_config: {quant_method: fp8}}
GLM-5:
  source: zai-org/GLM-5 config.json
  config: {model_type: glm_moe_dsa, first_k_dense_replace: 3, head_dim: 64, hidden_size: 6144, index_head_dim: 128,
    index_n_heads: 32, index_topk: 2048, intermediate_size: 12288, kv_lora_rank: 512, max_position_embeddings: 202752,
    moe_intermediate_size: 2048, n_routed_experts: 256, n_shared_experts: 1, num_attention_heads: 64,
    num_experts_per_tok: 8, num_hidden_layers: 78, num_key_value_heads: 64, num_nextn_predict_layers: 1,
    q_lora_rank: 2048, qk_nope_head_dim: 192, qk_rope_head_dim: 64, v_head_dim: 256, vocab_size: 154880}
Kimi-K2.5:
  source: moonshotai/Kimi-K2.5 config.json
  config: {model_type: kimi_k2, first_k_dense_replace: 1, hidden_size: 7168, intermediate_size: 18432,
    kv_lora_rank: 512, max_position_embeddings: 262144, moe_intermediate_size: 2048, n_routed_experts: 384,
    n_shared_experts: 1, num_attention_heads: 64, num_experts_per_tok: 8, num_hidden_layers: 61,
    num_key_value_heads: 64, q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
    vocab_size: 163840, vision_config: {patch_size: 14, vt_hidden_size: 1152, vt_intermediate_size: 4304,
    vt_num_hidden_layers: 27}, quantization_config: {config_groups: {group_0: {weights: {num_bits: 4, type: int,
    group_size: 32}}}, ignore: [self_attn, shared_experts, 're:.*mlp\.(gate|up|down)_proj']}}
Kimi-K3:
  source: moonshotai/Kimi-K3 config.json
  config: {model_type: kimi_linear, first_k_dense_replace: 1, hidden_size: 7168, intermediate_size: 33792,
    kv_lora_rank: 512, linear_attn_config: {num_heads: 96, head_dim: 128, short_conv_kernel_size: 4,
    use_full_rank_gate: true, kda_layers: [1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 14, 15, 17, 18, 19, 21, 22, 23, 25, 26,
    27, 29, 30, 31, 33, 34, 35, 37, 38, 39, 41, 42, 43, 45, 46, 47, 49, 50, 51, 53, 54, 55, 57, 58, 59, 61, 62, 63,
    65, 66, 67, 69, 70, 71, 73, 74, 75, 77, 78, 79, 81, 82, 83, 85, 86, 87, 89, 90, 91]},
    max_position_embeddings: 1048576, mla_use_nope: true, mla_use_output_gate: true, moe_intermediate_size: 3072,
    num_attention_heads: 96, num_experts: 896, num_experts_per_token: 16, num_hidden_layers: 93,
    num_key_value_heads: 96, num_shared_experts: 2, q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64,
    routed_expert_hidden_size: 3584, v_head_dim: 128, vocab_size: 163840, vision_config: {patch_size: 14,
    qkv_hidden_size: 1536, vt_hidden_size: 1024, vt_intermediate_size: 4096, vt_num_hidden_layers: 27},
    quantization_config: {config_groups: {group_0: {weights: {num_bits: 4, type: float, group_size: 32}}},
    ignore: [self_attn, shared_experts, 're:.*mlp\.(gate|up|down)_proj']}}
Llama-4-Scout-17B-16E-Instruct:
  source: meta-llama/Llama-4-Scout-17B-16E-Instruct config.json
  config: {model_type: llama4, attention_chunk_size: 8192, head_dim: 128, hidden_size: 5120, intermediate_size: 8192,
    intermediate_size_mlp: 16384, max_position_embeddings: 10485760, num_attention_heads: 40, num_experts_per_tok: 1,
    num_hidden_layers: 48, num_key_value_heads: 8, num_local_experts: 16, vocab_size: 202048}
MiniMax-M2.5:
  source: MiniMaxAI/MiniMax-M2.5 config.json
  config: {model_type: minimax_m2, num_hidden_layers: 62, hidden_size: 3072, num_attention_heads: 48,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 1536, vocab_size: 200064, num_experts_per_tok: 8,
    num_local_experts: 256, max_position_embeddings: 196608, rotary_dim: 64, num_mtp_modules: 3,
    quantization_config: {quant_method: fp8}}
MiniMax-M3:
  source: MiniMaxAI/MiniMax-M3 config.json
  config: {model_type: minimax_m3, dense_intermediate_size: 12288, first_k_dense_replace: 3, head_dim: 128,
    hidden_size: 6144, intermediate_size: 3072, max_position_embeddings: 1048576, moe_intermediate_size: 3072,
    n_shared_experts: 1, num_attention_heads: 64, num_experts_per_tok: 4, num_hidden_layers: 60,
    num_key_value_heads: 4, num_local_experts: 128, num_mtp_modules: 7, num_nextn_predict_layers: 1, rotary_dim: 64,
    shared_intermediate_size: 3072, sparse_attention_config: {sparse_num_index_heads: 4, sparse_index_dim: 128,
    sparse_block_size: 128, sparse_topk_blocks: 16, sparse_attention_freq: [0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
    1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
    1, 1, 1, 1, 1, 1, 1, 1]}, vocab_size: 200064}
NVIDIA-Nemotron-3-Nano-30B-A3B:
  source: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 config.json
  config: {model_type: nemotron_h, conv_kernel: 4, expand: 2, head_dim: 128, hidden_size: 2688,
    hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME, intermediate_size: 1856,
    mamba_head_dim: 64, mamba_num_heads: 64, mamba_ssm_cache_dtype: float32, max_position_embeddings: 262144,
    moe_intermediate_size: 1856, moe_shared_expert_intermediate_size: 3712, n_groups: 8, n_routed_experts: 128,
    n_shared_experts: 1, num_attention_heads: 32, num_experts_per_tok: 6, num_hidden_layers: 52,
    num_key_value_heads: 2, ssm_state_size: 128, vocab_size: 131072}
Qwen2.5-7B-Instruct:
  source: Qwen/Qwen2.5-7B-Instruct config.json
  config: {model_type: qwen2, hidden_size: 3584, intermediate_size: 18944, max_position_embeddings: 131072,
    num_attention_heads: 28, num_hidden_layers: 28, num_key_value_heads: 4, vocab_size: 152064}
Qwen3-235B-A22B:
  source: Qwen/Qwen3-235B-A22B config.json
  config: &qwen235 {model_type: qwen3_moe, head_dim: 128, hidden_size: 4096, intermediate_size: 12288,
    max_position_embeddings: 40960, moe_intermediate_size: 1536, num_attention_heads: 64, num_experts: 128,
    num_experts_per_tok: 8, num_hidden_layers: 94, num_key_value_heads: 4, vocab_size: 151936}
Qwen3-VL-30B-A3B-Instruct:
  source: Qwen/Qwen3-VL-30B-A3B-Instruct config.json
  config: {model_type: qwen3_vl_moe, head_dim: 128, hidden_size: 2048, intermediate_size: 6144,
    max_position_embeddings: 262144, moe_intermediate_size: 768, num_attention_heads: 32, num_experts: 128,
    num_experts_per_tok: 8, num_hidden_layers: 48, num_key_value_heads: 4, vocab_size: 151936,
    vision_config: {deepstack_visual_indexes: [8, 16, 24], depth: 27, hidden_size: 1152, intermediate_size: 4304,
    patch_size: 16}}
Qwen3.5-35B-A3B:
  source: Qwen/Qwen3.5-35B-A3B config.json
  config: {model_type: qwen3_5_moe, attn_output_gate: true, full_attention_interval: 4, head_dim: 256,
    hidden_size: 2048, linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_num_key_heads: 16,
    linear_num_value_heads: 32, linear_value_head_dim: 128, max_position_embeddings: 262144,
    moe_intermediate_size: 512, mtp_num_hidden_layers: 1, num_attention_heads: 16, num_experts: 256,
    num_experts_per_tok: 8, num_hidden_layers: 40, num_key_value_heads: 2, shared_expert_intermediate_size: 512,
    vocab_size: 248320, mamba_ssm_dtype: float32, vision_config: {depth: 27, hidden_size: 1152,
    intermediate_size: 4304, patch_size: 16}}
Qwen3.5-397B-A17B:
  source: Qwen/Qwen3.5-397B-A17B config.json
  config: {model_type: qwen3_5_moe, attn_output_gate: true, full_attention_interval: 4, head_dim: 256,
    hidden_size: 4096, linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_num_key_heads: 16,
    linear_num_value_heads: 64, linear_value_head_dim: 128, max_position_embeddings: 262144,
    moe_intermediate_size: 1024, mtp_num_hidden_layers: 1, num_attention_heads: 32, num_experts: 512,
    num_experts_per_tok: 10, num_hidden_layers: 60, num_key_value_heads: 2, shared_expert_intermediate_size: 1024,
    vocab_size: 248320, mamba_ssm_dtype: float32, vision_config: {depth: 27, hidden_size: 1152,
    intermediate_size: 4304, patch_size: 16}}
gemma-2-9b:
  source: google/gemma-2-9b config.json
  config: {model_type: gemma2, head_dim: 256, hidden_size: 3584, intermediate_size: 14336,
    max_position_embeddings: 8192, num_attention_heads: 16, num_hidden_layers: 42, num_key_value_heads: 8,
    sliding_window: 4096, vocab_size: 256000}
gemma-3-27b-it:
  source: google/gemma-3-27b-it config.json
  config: {model_type: gemma3, mm_tokens_per_image: 256, head_dim: 128, hidden_size: 5376, intermediate_size: 21504,
    num_attention_heads: 32, num_hidden_layers: 62, num_key_value_heads: 16, sliding_window: 1024,
    vision_config: {hidden_size: 1152, image_size: 896, intermediate_size: 4304, num_hidden_layers: 27,
    patch_size: 14}, rope_scaling: {rope_type: linear, factor: 8}}
gemma-4-26B-A4B:
  source: google/gemma-4-26B-A4B config.json
  config: {model_type: gemma4, tie_word_embeddings: true, attention_k_eq_v: true, enable_moe_block: true,
    global_head_dim: 512, head_dim: 256, hidden_size: 2816, intermediate_size: 2112, max_position_embeddings: 262144,
    moe_intermediate_size: 704, num_attention_heads: 16, num_experts: 128, num_global_key_value_heads: 2,
    num_hidden_layers: 30, num_key_value_heads: 8, sliding_window: 1024, top_k_experts: 8, vocab_size: 262144,
    vision_config: {hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27, patch_size: 16,
    pooling_kernel_size: 3}}
gpt-oss-120b:
  source: openai/gpt-oss-120b config.json
  config: &gpt_oss {model_type: gpt_oss, head_dim: 64, hidden_size: 2880, intermediate_size: 2880,
    max_position_embeddings: 131072, num_attention_heads: 64, num_experts_per_tok: 4, num_hidden_layers: 36,
    num_key_value_heads: 8, num_local_experts: 128, sliding_window: 128, vocab_size: 201088,
    quantization_config: {quant_method: mxfp4}}
gpt-oss-20b:
  source: openai/gpt-oss-20b config.json
  config: {<<: *gpt_oss, num_hidden_layers: 24, num_local_experts: 32}
Qwen3-235B-A22B-Instruct-2507:
  source: Qwen/Qwen3-235B-A22B-Instruct-2507 config.json
  config: {<<: *qwen235, max_position_embeddings: 262144}

# Quantised checkpoints that differ from what their name alone would give.
DeepSeek-V3.1-NVFP4:
  source: nvidia/DeepSeek-V3.1-NVFP4 hf_quant_config.json
  of: DeepSeek-V3.1
  quantization: {quant_algo: NVFP4, kv_cache_quant_algo: FP8,
    exclude_modules: [q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, model.layers.61]}
Llama-3.1-70B-Instruct-FP8:
  source: nvidia/Llama-3.1-70B-Instruct-FP8 hf_quant_config.json
  of: Llama-3.1-70B
  quantization: {quant_algo: FP8, kv_cache_quant_algo: FP8}
MiniMax-M2.5-NVFP4:
  source: nvidia/MiniMax-M2.5-NVFP4 hf_quant_config.json
  of: MiniMax-M2.5
  quantization: {quant_algo: NVFP4, kv_cache_quant_algo: FP8, exclude_modules: [self_attn]}
