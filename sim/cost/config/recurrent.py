"""Layers that keep a state of fixed size: linear attention and Mamba."""

from sim.cost.config.fields import Fields
from sim.cost.shape import ANY_SPLIT, Matrix, Mixer, State


def _matrix(blocks: tuple[str, ...], names: tuple[str, ...], params: int, parts: int = ANY_SPLIT) -> Matrix:
    return Matrix(tuple(f"{block}.{name}" for block in blocks for name in names), params, parts)


def recurrent(config: Fields) -> Mixer:
    is_float32 = config.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    if config.get("linear_num_value_heads"):
        return _gated_delta(config, is_float32)
    if config.section("linear_attn_config") or config.get("linear_num_heads"):
        return _kimi_delta(config)
    if config.get("mamba_dt_rank"):
        return _mamba1(config, is_float32)
    if config.get("mamba_d_state", "ssm_state_size"):
        return _mamba2(config, is_float32)
    if config.switch("lightning_attention"):
        return _lightning(config)
    raise config.error(
        "it has recurrent layers, and no field that sizes them, such as linear_num_value_heads or mamba_d_state. "
        "Give the model's own config.json."
    )


def _gated_delta(config: Fields, is_float32: bool) -> Mixer:
    hidden = config.number("hidden_size")
    key_dim = config.number("linear_key_head_dim")
    value_dim = config.number("linear_value_head_dim")
    heads = config.number("linear_num_value_heads")
    channels = 2 * config.number("linear_num_key_heads") * key_dim + heads * value_dim
    block = ("linear_attn",)
    matrices = (
        _matrix(block, ("in_proj_qkv", "in_proj_qkvz"), hidden * channels),
        _matrix(block, ("in_proj_z", "in_proj_qkvz"), hidden * heads * value_dim),
        _matrix(block, ("in_proj_a", "in_proj_ba"), hidden * 2 * heads),
        _matrix(block, ("out_proj",), heads * value_dim * hidden),
    )
    state = State(heads * key_dim * value_dim, channels * (config.number("linear_conv_kernel_dim") - 1), is_float32)
    return Mixer("linear", matrices, heads, value_dim, state=state)


def _kimi_delta(config: Fields) -> Mixer:
    hidden = config.number("hidden_size")
    if linear := config.section("linear_attn_config"):
        heads, head_dim, kernel = map(linear.number, ("num_heads", "head_dim", "short_conv_kernel_size"))
        config.get("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim")  # the same again
    else:
        heads, head_dim, kernel = map(config.number, ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"))
    width = heads * head_dim
    low_rank_gate = head_dim * (hidden + width)
    block = ("self_attn",)
    matrices = (
        *(_matrix(block, (f"{name}_proj",), hidden * width) for name in "qkvo"),
        _matrix(block, ("f_a_proj",), low_rank_gate + hidden * heads),
        _matrix(
            block, ("g_proj", "g_a_proj"), hidden * width if linear.switch("use_full_rank_gate") else low_rank_gate
        ),
    )
    return Mixer("linear", matrices, heads, head_dim, state=State(width * head_dim, 3 * width * (kernel - 1), True))


def _lightning(config: Fields) -> Mixer:
    hidden = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    head_dim = config.number("head_dim", default=0) or max(1, hidden // heads)
    width = heads * head_dim
    sizes = {"qkv_proj": 3 * width, "output_gate": width, "out_proj": width}
    matrices = tuple(_matrix(("self_attn",), (name,), hidden * size) for name, size in sizes.items())
    return Mixer("linear", matrices, heads, head_dim, state=State(width * head_dim, 0, False))


def _mamba2(config: Fields, is_float32: bool) -> Mixer:
    hidden = config.number("hidden_size")
    state_size = config.number("ssm_state_size", "mamba_d_state")
    heads = config.number("mamba_num_heads", "mamba_n_heads")
    inner = config.number("mamba_d_ssm", default=config.number("mamba_expand", "expand", default=2) * hidden) or hidden
    if config.get("mamba_head_dim", "mamba_d_head") not in (None, "auto"):
        inner = heads * config.number("mamba_head_dim", "mamba_d_head")
    channels = inner + 2 * config.number("n_groups", "mamba_n_groups") * state_size
    blocks = ("mixer", "mamba")
    matrices = (
        _matrix(blocks, ("in_proj",), hidden * (inner + channels + heads)),
        _matrix(blocks, ("out_proj",), inner * hidden),
    )
    state = State(inner * state_size, channels * (config.number("conv_kernel", "mamba_d_conv") - 1), is_float32)
    return Mixer("mamba", matrices, heads, inner // heads, state=state)


def _mamba1(config: Fields, is_float32: bool) -> Mixer:
    hidden = config.number("hidden_size")
    state_size = config.number("mamba_d_state")
    inner = config.number("mamba_expand") * hidden
    rank = -(-hidden // 16) if config.get("mamba_dt_rank") == "auto" else config.number("mamba_dt_rank")
    sizes = {"in_proj": 2 * hidden, "x_proj": rank + 2 * state_size, "dt_proj": rank, "out_proj": hidden}
    matrices = tuple(_matrix(("mixer", "mamba"), (name,), inner * size) for name, size in sizes.items())
    state = State(inner * state_size, inner * (config.number("mamba_d_conv") - 1), is_float32)
    return Mixer("mamba", matrices, inner, 1, state=state)
