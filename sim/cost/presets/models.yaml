# Shapes of served models, under the key names of Hugging Face's config.json.
Llama-3.1-8B:
  source: meta-llama/Llama-3.1-8B config.json
  config: &llama {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 8, intermediate_size: 14336, vocab_size: 128256, max_position_embeddings: 131072}
Llama-3.1-70B:
  source: meta-llama/Llama-3.1-70B config.json
  config: {<<: *llama, num_hidden_layers: 80, hidden_size: 8192, num_attention_heads: 64, intermediate_size: 28672}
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
  config: {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, num_attention_heads: 128,
    intermediate_size: 18432, vocab_size: 129280, max_position_embeddings: 163840, kv_lora_rank: 512,
    q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, n_routed_experts: 256,
    num_experts_per_tok: 8, n_shared_experts: 1, moe_intermediate_size: 2048, first_k_dense_replace: 3,
    num_nextn_predict_layers: 1, quantization_config: {quant_method: fp8}}
ERNIE-4.5-0.3B:
  source: shapes in FastDeploy's sources
  config: &ernie {model_type: ernie4_5, num_hidden_layers: 18, hidden_size: 1024, num_attention_heads: 16,
    num_key_value_heads: 2, head_dim: 128, intermediate_size: 3072, vocab_size: 103424,
    max_position_embeddings: 131072, tie_word_embeddings: true}
ERNIE-4.5-21B-A3B:
  source: the defaults of transformers 5.27.1
  config: &ernie21 {<<: *ernie, model_type: ernie4_5_moe, num_hidden_layers: 28, hidden_size: 2560,
    num_attention_heads: 20, num_key_value_heads: 4, intermediate_size: 12288, moe_num_experts: 64, moe_k: 6,
    moe_num_shared_experts: 2, moe_intermediate_size: 1536, moe_layer_start_index: 1}
ERNIE-4.5-VL-28B-A3B:
  source: the defaults of transformers 5.27.1
  config: {<<: *ernie21, model_type: ernie4_5_vl_moe, moe_intermediate_size: [1536, 512],
    vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 5120}}
ERNIE-4.5-300B-A47B:
  source: shapes in FastDeploy's sources
  config: {<<: *ernie21, num_hidden_layers: 54, hidden_size: 8192, num_attention_heads: 64, num_key_value_heads: 8,
    intermediate_size: 28672, moe_k: 8, moe_num_shared_experts: 0, moe_intermediate_size: 3584,
    moe_layer_start_index: 3, tie_word_embeddings: false, num_nextn_predict_layers: 1}
