"""What each layer of a model holds. Families have many ways to say it."""

from typing import Any

from sim.core.errors import brief
from sim.cost.config.fields import Fields

MOST_LAYERS = 4096
_KINDS = {
    "full": ("full_attention", "attention", "global", "*"),
    "sliding": ("sliding_attention", "local"),
    "chunked": ("chunked_attention",),
    "sparse": ("deepseek_sparse_attention", "indexed_attention", "minimax_m3_sparse"),
    "compressed": ("compressed_sparse_attention", "heavily_compressed_attention"),
    "recurrent": ("linear_attention", "mamba", "M"),
    "parallel": ("hybrid",),  # attention and Mamba side by side
    "dense": ("mlp", "-"),  # these two have an MLP and no mixer
    "moe": ("moe", "E"),
}
_KIND_OF = {spelling: kind for kind, spellings in _KINDS.items() for spelling in spellings}


def layer_kinds(config: Fields) -> list[str]:
    """For each layer, one of the keys of `_KINDS`."""
    pattern = config.get("hybrid_override_pattern")
    listed = list(str(pattern)) if pattern else config.listed("layer_types", "layers_block_type")
    layers = config.number("num_hidden_layers", default=len(listed) or None)
    if not 0 < layers <= MOST_LAYERS:
        raise config.error(f"num_hidden_layers is {layers:,}, and the limit is 1 to {MOST_LAYERS}. Check it.")
    by_rule = _by_rule(config, layers)
    if not listed:
        return by_rule
    if len(listed) < layers:
        raise config.error(f"layer_types has {len(listed)} entries for {layers} layers. Give one for each layer.")
    return [_kind(config, spelling) for spelling in listed[:layers]]


def _kind(config: Fields, spelling: Any) -> str:
    if not isinstance(spelling, str) or spelling not in _KIND_OF:
        raise config.error(
            f"layers of the type {brief(spelling)} are not modelled. These are: full, sliding, chunked, latent and "
            "sparse attention, linear attention and Mamba."
        )
    return _KIND_OF[spelling]


def _by_rule(config: Fields, layers: int) -> list[str]:
    attends = _attention_layers(config, layers)
    window = _windowed_layers(config, layers)
    chunked = _chunked_layers(config, layers)
    sparse = config.section("sparse_attention_config").by_layer(layers, "sparse_attention_freq")
    ratios = config.by_layer(layers, "compress_ratios")
    is_parallel = config.switch("parallel_mamba")

    def kind(index: int) -> str:
        if is_parallel:
            return "parallel"
        if index not in attends:
            return "recurrent"
        if ratios:
            return "compressed" if ratios[index] else "sliding"
        if sparse and sparse[index]:
            return "sparse"
        if index in chunked:
            return "chunked"
        return "sliding" if index in window else "full"

    return [kind(index) for index in range(layers)]


def _every(period: int, layers: int) -> set[int]:
    """The last layer of each period."""
    return set(range(period - 1, layers, period))


def _attention_layers(config: Fields, layers: int) -> set[int]:
    linear = config.section("linear_attn_config")
    interval = config.number("full_attention_interval", default=0)
    period = config.number("attn_layer_period", default=0)
    offset = config.number("attn_layer_offset", default=0)
    indices = config.listed("attn_layer_indices")
    flags = config.by_layer(layers, "attn_type_list")
    if counted_from_one := linear.listed("kda_layers"):
        return {index for index in range(layers) if index + 1 not in counted_from_one}
    if interval:
        return _every(interval, layers)
    if period:
        return set(range(offset, layers, period))
    if indices or (config.get("mamba_d_state", "ssm_state_size") and not flags):
        return {index for index in range(layers) if index in indices}
    return {index for index in range(layers) if not flags or flags[index]}


def _windowed_layers(config: Fields, layers: int) -> set[int]:
    is_switched_off = config.get("use_sliding_window") is False
    first = config.number("max_window_layers", default=0)
    pattern = config.get("sliding_window_pattern", "_sliding_window_pattern")
    flags = config.by_layer(layers, "hybrid_layer_pattern")
    if not config.get("sliding_window") or is_switched_off:
        return set()
    if flags:
        return {index for index in range(layers) if flags[index]}
    if isinstance(pattern, str) and set(pattern) == {"L", "G"}:
        return {index for index in range(layers) if pattern[index % len(pattern)] == "L"}
    if pattern:
        return set(range(layers)) - _every(config.whole("sliding_window_pattern", pattern, 1), layers)
    return set(range(first, layers))


def _chunked_layers(config: Fields, layers: int) -> set[int]:
    has_rope = config.by_layer(layers, "no_rope_layers")  # despite its name
    interval = config.number("no_rope_layer_interval", "nope_layer_interval", default=4) or 4
    if not config.get("attention_chunk_size") or config.get("sliding_window"):
        return set()
    if has_rope:
        return {index for index in range(layers) if has_rope[index]}
    return set(range(layers)) - _every(interval, layers)


def expert_layers(config: Fields, layers: int) -> set[int]:
    """The layers whose MLP has experts, in a model that has any."""
    first = config.number("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers", default=0)
    last = config.get("moe_layer_end_index")
    last = config.number("moe_layer_end_index") if last not in (None, -1, 0) else layers
    flags = config.by_layer(layers, "moe_layer_freq")
    types = config.by_layer(layers, "mlp_layer_types")
    indices = config.listed("moe_layers")
    dense = config.listed("mlp_only_layers")
    step = config.number("decoder_sparse_step", "moe_layer_interval", "interleave_moe_layer_step", default=1) or 1
    period = 1 if flags else config.number("expert_layer_period", "moe_layer_freq", default=1) or 1
    offset = config.number("expert_layer_offset", default=0)
    if types:
        return {index for index in range(layers) if types[index] != "dense"}
    if flags:
        return {index for index in range(layers) if flags[index]}
    if indices:
        return {index for index in range(layers) if index in indices}
    periodic = _every(step, layers) & set(range(offset, layers, period))
    return {index for index in periodic if first <= index <= last and index not in dense}
