"""Parameter counts against the models that transformers builds on the meta device."""

import json
import random
import re

import pytest

from sim.cost.model_config import load_shape

pytestmark = pytest.mark.peers

FAMILIES = """cohere2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5 ernie4_5_moe exaone_moe falcon_h1 gemma2 gemma3
gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss hy_v3 jamba kimi_k25 kimi_linear laguna llama llama4
mimo_v2_flash minicpm3 minimax minimax_m2 minimax_m3_vl mistral3 mistral4 mixtral nemotron_h olmoe phi phi3 qwen2
qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe starcoder2 step3p7"""
# Fields that a family's next size may double.
SIZES = """hidden_size vocab_size intermediate_size intermediate_size_mlp dense_intermediate_size moe_intermediate_size
shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size num_experts
num_local_experts n_routed_experts n_shared_experts moe_num_experts moe_num_shared_experts num_attention_heads
q_lora_rank kv_lora_rank o_lora_rank v_head_dim linear_num_value_heads mamba_num_heads ssm_state_size index_n_heads"""
NOT_LANGUAGE = re.compile("vision|visual|projector|mtp")


def assert_same_size(transformers, folder):
    import torch

    config = transformers.AutoConfig.from_pretrained(folder)
    with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    builder = transformers.AutoModelForImageTextToText if with_images else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = builder.from_config(config)
    expected = sum(tensor.numel() for name, tensor in model.named_parameters() if not NOT_LANGUAGE.search(name))
    assert load_shape(str(folder)).language_params == pytest.approx(expected, rel=0.003)


def saved(transformers, folder, family, **changes):
    transformers.AutoConfig.for_model(family, **changes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES.split())
def test_a_family_at_another_size(transformers, tmp_path, family):
    file = saved(transformers, tmp_path, family) / "config.json"
    config = json.loads(file.read_text())
    text = config.get("text_config", config)
    names = [name for name in SIZES.split() if type(text.get(name)) is int]
    text |= {name: 2 * text[name] for name in random.Random(family).sample(names, len(names) // 2)}
    file.write_text(json.dumps(config))
    assert_same_size(transformers, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm_moe_dsa", {"n_routed_experts": 8, "index_topk_freq": 4, "index_skip_topk_offset": 3}),
        ("deepseek_v3", {"n_routed_experts": 8, "q_lora_rank": None, "first_k_dense_replace": 1}),
        ("llama4_text", {"interleave_moe_layer_step": 2, "num_local_experts": 128}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [1, 3]}),
        ("qwen3_vl", {"tie_word_embeddings": True}),
        ("gemma4_text", {"num_kv_shared_layers": 10, "use_double_wide_mlp": True}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}),
        ("nemotron_h", {"moe_latent_size": 1024, "layers_block_type": ["mamba", "moe", "attention", "mlp"] * 4}),
        ("laguna", {"gating": "per-element", "num_attention_heads_per_layer": [48, 64] * 20}),
    ],
)
def test_a_family_with_other_layers(transformers, tmp_path, family, changes):
    assert_same_size(transformers, saved(transformers, tmp_path, family, **changes))
    assert load_shape(str(tmp_path)).notes == ()


@pytest.mark.parametrize(
    "name",
    """DeepSeek-V3.2 DeepSeek-V4-Pro GLM-5-FP8 Kimi-K2.5 Llama-4-Scout-17B-16E-Instruct MiniMax-M2.5
    NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 Qwen3-VL-30B-A3B-Instruct Qwen3.5-35B-A3B gemma-3-27b-it gemma-4-26B-A4B
    gpt-oss-120b""".split(),  # noqa: SIM905
)
def test_a_published_checkpoint(transformers, data, name):
    assert_same_size(transformers, data / "models/checkpoints" / name)
