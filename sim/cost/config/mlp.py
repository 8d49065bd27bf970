"""Dense MLPs, and mixtures of experts."""

from sim.cost.config.fields import Fields
from sim.cost.shape import Experts, Matrix, Mlp

_BLOCKS = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "mixer")
_SHARED_FFN = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    *("share_expert_dim", "shared_experts_intermediate_size"),
)


def expert_count(config: Fields) -> int:
    count = config.number("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", default=0)
    return 0 if config.get("enable_moe_block") is False else count


def _matrices(config: Fields, modules: list[str], width: int, ffn: int) -> tuple[Matrix, ...]:
    activation = config.get("mlp_hidden_act", "hidden_activation", "hidden_act")
    is_gated = activation != "relu2" if config.get("gated_mlp") is None else config.switch("gated_mlp")
    spellings = [("up_proj", "gate_up_proj", "w3", "fc1"), ("down_proj", "w2", "fc2")]
    if is_gated:
        spellings.append(("gate_proj", "gate_up_proj", "w1"))
    return tuple(
        Matrix(tuple(f"{module}.{name}" for module in modules for name in names), width * ffn) for names in spellings
    )


def dense_mlp(config: Fields, scale: int = 1) -> Mlp:
    ffn = scale * config.number("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
    if config.get("shared_mlp_only"):
        ffn = config.number("shared_intermediate_size", default=0) or ffn
    return Mlp(ffn, _matrices(config, list(_BLOCKS), config.number("hidden_size"), ffn))


def expert_mlp(config: Fields) -> Mlp:
    hidden = config.number("hidden_size")
    count = expert_count(config)
    if not count:
        raise config.error("it has layers of experts, and num_experts is missing. Add it.")
    active = config.number(
        "num_experts_per_tok", "num_experts_per_token", "moe_k", "experts_per_token", "top_k_experts", "moe_topk"
    )
    ffn = config.number("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    width = config.number("moe_latent_size", "routed_expert_hidden_size", default=0) or hidden
    by_modality = config.listed("moe_intermediate_size")
    vision_ffn = config.whole("moe_intermediate_size", by_modality[1]) if len(by_modality) == 2 else 0
    shared = config.number(
        "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert", default=0
    )
    shared_ffn = config.number(*_SHARED_FFN, default=shared * ffn)

    expert_modules = [f"{block}.experts{number}" for block in _BLOCKS for number in ("", ".0")]
    shared_modules = [f"{block}.{name}" for block in _BLOCKS for name in ("shared_experts", "shared_expert")]
    if config.switch("enable_moe_block"):  # the experts run beside the layer's dense MLP
        shared_ffn = config.number("intermediate_size")
        expert_modules = ["experts", "experts.0", "moe.experts.0"]
        shared_modules = ["mlp"]
    matrices = [Matrix(("router",), hidden * count, parts=1, quantizable=False)]
    matrices += _matrices(config, shared_modules, hidden, shared_ffn)
    if width != hidden:  # the experts work in a narrower space
        matrices.append(Matrix(("latent_proj",), 2 * hidden * width, parts=1, quantizable=False))
    experts = Experts(count, min(count, active), ffn, width, _matrices(config, expert_modules, width, ffn), vision_ffn)
    return Mlp(shared_ffn, tuple(matrices), experts)
