"""Attention layers: grouped-query, latent (MLA), sparse and compressed."""

from dataclasses import replace

from sim.cost.config.fields import Fields
from sim.cost.shape import ANY_SPLIT, Cache, Matrix, Mixer, MixerKind

_COPIED = 1  # as a matrix's `parts`: every rank holds all of it
_SPARSE_RATIO = 4  # of the compressed layers that also choose their entries
_COMPRESS_RATIOS = {"compressed_sparse_attention": _SPARSE_RATIO, "heavily_compressed_attention": 128}
# In 8 bits these caches keep the RoPE part in 16 bits, and have scales: 656 and 584 bytes in DeepSeek's models.
_SPARSE_LATENT_SCALE_BYTES = 16
_COMPRESSED_SCALE_BYTES = 8


def _matrix(name: str, params: int, parts: int = ANY_SPLIT) -> Matrix:
    return Matrix((f"self_attn.{name}", f"attn.{name}", f"mixer.{name}"), params, parts)


def attention(config: Fields, kind: str, index: int) -> Mixer:
    if config.get("o_lora_rank"):
        return _compressed(config, index)
    if config.get("kv_lora_rank"):
        return _latent(config, index)
    return _grouped_query(config, kind)


def _grouped_query(config: Fields, kind: str) -> Mixer:
    hidden = config.number("hidden_size")
    is_local = kind in ("sliding", "chunked")
    prefix = "swa" if is_local else "global"  # some families give the two kinds of layer their own sizes
    heads = config.number("num_attention_heads")
    heads = config.number(f"{prefix}_num_attention_heads", default=0) or heads
    sliding_heads = config.number("num_sliding_attention_heads", default=0)
    heads = sliding_heads if is_local and sliding_heads else heads
    head_dim = config.number("head_dim", "attention_head_dim", default=0) or max(1, hidden // heads)
    head_dim = config.number(f"{prefix}_head_dim", default=0) or head_dim
    value_dim = config.number(f"{prefix}_v_head_dim", "v_head_dim", default=0) or head_dim
    kv_heads = config.number("num_key_value_heads", default=0) or heads
    kv_heads = config.number(f"num_{prefix}_key_value_heads", f"{prefix}_num_key_value_heads", default=0) or kv_heads
    has_gate = config.switch("attn_output_gate", "attention_output_gate") or config.get("gating") == "per-element"
    keys_are_values = config.switch("attention_k_eq_v") and not is_local  # one projection, and still two caches

    matrices = [
        _matrix("q_proj", hidden * heads * head_dim * (2 if has_gate else 1)),
        _matrix("k_proj", hidden * kv_heads * head_dim, kv_heads),
        _matrix("v_proj", 0 if keys_are_values else hidden * kv_heads * value_dim, kv_heads),
        _matrix("o_proj", heads * value_dim * hidden),
    ]
    width = head_dim + value_dim
    cache = Cache(kv_heads, width, heads * width, heads * width)
    mixer_kind: MixerKind = "full"
    caches = [cache]
    if kind == "sliding" and config.get("sliding_window") and config.get("use_sliding_window") is not False:
        mixer_kind = "sliding"
        caches = [replace(cache, window=config.number("sliding_window"))]
    elif kind == "chunked":
        mixer_kind = "chunked"
        caches = [replace(cache, window=config.number("attention_chunk_size"), chunked=True)]
    elif kind == "sparse":
        mixer_kind = "sparse"
        index_heads, index_dim, top_k = _block_indexer(config)
        matrices.append(_matrix("indexer.q_proj", hidden * index_heads * index_dim, index_heads))
        matrices.append(_matrix("indexer.k_proj", hidden * index_dim, _COPIED))
        caches = [replace(cache, top_k=top_k), Cache(1, index_dim, index_heads * index_dim, index_heads * index_dim)]
    has_qk_norm = bool(config.get("use_qk_norm", "qk_layernorm"))
    return Mixer(mixer_kind, tuple(matrices), heads, head_dim, tuple(caches), has_qk_norm=has_qk_norm)


def _block_indexer(config: Fields) -> tuple[int, int, int]:
    """Its heads, their size, and the tokens in the blocks that it chooses."""
    if sparse := config.section("sparse_attention_config"):
        names = ("sparse_num_index_heads", "sparse_index_dim", "sparse_block_size", "sparse_topk_blocks")
        heads, size, block, blocks = map(sparse.number, names)
    else:
        names = ("index_n_heads", "index_head_dim", "index_block_size", "index_topk_blocks")
        heads, size, block, blocks = map(config.number, names)
    return heads, size, block * blocks


def _latent(config: Fields, index: int) -> Mixer:
    hidden = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    q_rank = config.number("q_lora_rank", default=0)
    kv_rank = config.number("kv_lora_rank")
    nope_dim = config.number("qk_nope_head_dim")
    rope_dim = config.number("qk_rope_head_dim", default=0)
    value_dim = config.number("v_head_dim")
    config.get("num_key_value_heads", "head_dim", "qk_head_dim")  # these follow from the others

    matrices = [
        _matrix("q_a_proj", hidden * q_rank, _COPIED),
        _matrix("q_b_proj" if q_rank else "q_proj", (q_rank or hidden) * heads * (nope_dim + rope_dim)),
        _matrix("kv_a_proj_with_mqa", hidden * (kv_rank + rope_dim), _COPIED),
        _matrix("kv_b_proj", kv_rank * heads * (nope_dim + value_dim)),
        _matrix("o_proj", heads * value_dim * hidden),
    ]
    if config.switch("mla_use_output_gate"):
        matrices.append(_matrix("g_proj", hidden * heads * value_dim))
    # It decodes in the latent space, and prefills outside it.
    decode_width = heads * (2 * kv_rank + rope_dim)
    cache = Cache(1, kv_rank + rope_dim, decode_width, heads * (nope_dim + rope_dim + value_dim))
    if not (top_k := config.number("index_topk", default=0)):
        return Mixer("latent", tuple(matrices), heads, nope_dim, (cache,))
    cache = replace(cache, prefill_width=decode_width, top_k=top_k, scale_bytes=rope_dim + _SPARSE_LATENT_SCALE_BYTES)
    if _shares_indexer(config, index):
        return Mixer("sparse", tuple(matrices), heads, nope_dim, (cache,))
    index_matrices, index_cache = _indexer(config, q_rank or hidden, tokens_per_entry=1)
    return Mixer("sparse", (*matrices, *index_matrices), heads, nope_dim, (cache, index_cache))


def _shares_indexer(config: Fields, index: int) -> bool:
    """Whether the layer reads what an earlier one chose."""
    period = config.number("index_topk_freq", default=1) or 1
    offset = config.number("index_skip_topk_offset", default=2)
    listed = config.get("indexer_types", "index_topk_pattern")
    if isinstance(listed, list | str) and index < len(listed):
        return listed[index] in ("shared", "S")
    return max(index - offset + 1, 0) % period != 0


def _indexer(config: Fields, q_rank: int, tokens_per_entry: int) -> tuple[list[Matrix], Cache]:
    """It scores every entry with small FP8 keys, and each rank runs all of it."""
    hidden = config.number("hidden_size")
    heads = config.number("index_n_heads")
    size = config.number("index_head_dim")
    key_projections = 1 if tokens_per_entry == 1 else 4  # values and gates, for two overlapping spans
    matrices = [
        _matrix("indexer.wq_b", q_rank * heads * size, _COPIED),
        _matrix("indexer.wk", hidden * size * key_projections, _COPIED),
        _matrix("indexer.weights_proj", hidden * heads, _COPIED),
    ]
    width = heads * size
    cache = Cache(1, size, width, width, tokens_per_entry=tokens_per_entry, value_bytes=1, scale_bytes=4, copied=True)
    return matrices, cache


def _compressed(config: Fields, index: int) -> Mixer:
    """One head is both key and value. A query reads a short window, and entries that each stand for many tokens."""
    hidden = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    head_dim = config.number("head_dim")
    q_rank = config.number("q_lora_rank")
    out_rank = config.number("o_lora_rank")
    out_groups = config.number("o_groups")
    scale_bytes = config.number("qk_rope_head_dim", default=64) + _COMPRESSED_SCALE_BYTES
    config.get("num_key_value_heads", "qk_nope_head_dim")  # these follow from the others

    matrices = [
        _matrix("wq_a", hidden * q_rank, _COPIED),
        _matrix("wq_b", q_rank * heads * head_dim),
        _matrix("wkv", hidden * head_dim, _COPIED),
        _matrix("wo_a", heads * head_dim * out_rank, out_groups),
        _matrix("wo_b", out_groups * out_rank * hidden, out_groups),
    ]
    cache = Cache(1, head_dim, 2 * heads * head_dim, 2 * heads * head_dim, scale_bytes=scale_bytes)
    caches = [replace(cache, window=config.number("sliding_window"))]
    ratio = _compress_ratio(config, index)
    if not ratio:
        return Mixer("sliding", tuple(matrices), heads, head_dim, tuple(caches))
    is_sparse = ratio == _SPARSE_RATIO
    compressor = _matrix("compressor.wkv", hidden * head_dim * (4 if is_sparse else 2), _COPIED)
    matrices.append(replace(compressor, quantizable=False))
    caches.append(replace(cache, tokens_per_entry=ratio, top_k=config.number("index_topk") if is_sparse else 0))
    if is_sparse:
        index_matrices, index_cache = _indexer(config, q_rank, ratio)
        matrices += index_matrices
        caches.append(index_cache)
    return Mixer("compressed", tuple(matrices), heads, head_dim, tuple(caches))


def _compress_ratio(config: Fields, index: int) -> int:
    if ratios := config.listed("compress_ratios"):
        return config.whole("compress_ratios", ratios[index])
    layer_type = config.listed("layer_types")[index : index + 1]
    if not layer_type:
        raise config.error("compress_ratios is missing. Add it, as in the model's own config.json.")
    return config.section("compress_rates").number(layer_type[0], default=_COMPRESS_RATIOS.get(layer_type[0], 0))


def sharing_kv(mixer: Mixer) -> Mixer:
    """The same layer, reading the keys and values of an earlier one."""
    matrices = tuple(matrix for matrix in mixer.matrices if not matrix.names[0].endswith(("k_proj", "v_proj")))
    return replace(mixer, matrices=matrices, caches=tuple(replace(cache, stored=False) for cache in mixer.caches))
