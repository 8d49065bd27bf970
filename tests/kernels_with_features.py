"""Kernels that take every keyword. `tiled` has a switch for each mistake, and names that start `bad_` are wrong."""

import functools

import numpy as np


def dense(q, k_cache, v_cache, *, cu_seqlens_q, seq_lens, block_table, scale, window, softcap, sinks, k_scale, v_scale):
    """Its keywords have no defaults. It joins the sinks as one more column of scores."""
    out = np.empty((*q.shape[:2], v_cache.shape[3]), np.float32)
    size, group = k_cache.shape[2], q.shape[1] // k_cache.shape[1]
    for first, end, length, table in zip(cu_seqlens_q, cu_seqlens_q[1:], seq_lens, block_table):
        own = np.arange(length - end + first, length)[:, None]
        at = np.arange(max(0, length - end + first + 1 - window) if window else 0, length)
        k, v = (cache[table[at // size], :, at % size] for cache in (k_cache, v_cache))
        for head in range(q.shape[1] if end > first else 0):
            scores = q[first:end, head] @ (k[:, head // group] * k_scale).T * scale
            scores = softcap * np.tanh(scores / softcap) if softcap else scores
            scores[(at > own) | (at <= own - (window or length))] = -np.inf
            scores = np.c_[scores, np.full(len(own), -np.inf if sinks is None else sinks[head], np.float32)]
            weights = np.exp(scores - scores.max(1, keepdims=True))
            out[first:end, head] = weights[:, :-1] / weights.sum(1, keepdims=True) @ (v[:, head // group] * v_scale)
    return out


def tiled(
    q, k_cache, v_cache, *, cu_seqlens_q, seq_lens, block_table, scale,
    window=None, softcap=None, sinks=None, k_scale=1.0, v_scale=1.0, bug="", dtype=np.float32,
):  # fmt: skip
    """An online softmax over tiles, last tile first. Products are in `dtype`, and sums in float32."""

    def unless(name, right, wrong):
        return wrong if bug == name else right

    heads, (_, kv_heads, size, value_dim) = np.arange(q.shape[1]), v_cache.shape
    kv_head = heads // unless("group_of_32_at_most", len(heads) // kv_heads, min(32, len(heads) // kv_heads)) % kv_heads
    if bug == "assumes_contiguous":
        k_cache = np.lib.stride_tricks.as_strided(k_cache, strides=np.empty((2, *k_cache.shape[1:]), "f4").strides)
    if bug == "int32_offsets":
        block_table = block_table * np.int32(v_cache[0].size) // v_cache[0].size
    if bug == "values_from_keys" and value_dim < q.shape[2]:
        v_cache = k_cache[..., :value_dim]
    scale = unless("scale_from_value_dim", scale, scale * (q.shape[2] / value_dim) ** 0.5)
    out = np.zeros((*q.shape[:2], value_dim), dtype)
    ends = unless("last_sequence_takes_padding", cu_seqlens_q[1:], [*cu_seqlens_q[1:-1], len(q)])
    for first, end, length, table in zip(cu_seqlens_q, ends, seq_lens, block_table):
        own = np.arange(length - end + first, length)[:, None]
        reach = window and window + unless("window_too_long", 0, 1) - unless("window_too_short", 0, 1)
        oldest = unless("window_from_last_row", own, own[-1:]) + 1 - (reach if window else length)
        start = max(0, int(oldest.min(initial=length)))
        start = unless("reads_freed_blocks", start, 0) + unless("skips_an_aligned_key", 0, start % 32 == 31)
        top = np.full((len(heads), len(own), 1), -1e30, np.float32)
        total, mixed = np.zeros_like(top), 0
        for tile in reversed(range(start, length, 128)):
            at = np.arange(tile, min(tile + 128, length))
            k, v = (
                c[table[at // size], :, at % size][:, kv_head].swapaxes(0, 1).astype(dtype) for c in (k_cache, v_cache)
            )
            scores = (q[first:end].swapaxes(0, 1).astype(dtype) @ k.swapaxes(1, 2)).astype(np.float32)
            scores *= unless("cap_before_scale", scale, 1) * unless("cap_before_k_scale", k_scale, 1)
            if softcap and not (bug == "no_cap_in_decode" and len(own) == 1):
                grown = np.exp(2 * scores / softcap)
                scores = softcap * unless("tanh_overflows", 1 - 2 / (grown + 1), (grown - 1) / (grown + 1))
            scores *= unless("cap_before_scale", 1, scale) * unless("cap_before_k_scale", 1, k_scale)
            scores = np.where(at >= oldest, scores, unless("finite_window_mask", -np.inf, -1e4))
            scores = np.where(at <= own, scores, -np.inf)
            before, top = top, np.maximum(top, scores.max(-1, keepdims=True))
            weights, fade = np.exp(scores - top), np.exp(before - top)
            total = total * fade + weights.sum(-1, keepdims=True)
            mixed = mixed * fade + weights.astype(dtype).astype(np.float32) @ v
            if sinks is not None and bug == "sink_in_every_tile" and tile > start:
                total += np.exp(sinks[:, None, None] - top)
        if sinks is not None:
            logits = unless("sinks_by_kv_head", sinks, sinks[kv_head]) * unless("sinks_scaled", 1, scale)
            total += np.exp(logits[:, None, None] - unless("sinks_not_shifted", top, 0))
        out[first:end] = (mixed / total * unless("v_scale_is_k_scale", v_scale, k_scale)).swapaxes(0, 1)
    return out


# Each with words that the report must have.
BUGS = {
    "window_too_long": "a key too long",
    "window_too_short": "a key too short",
    "window_from_last_row": "a window",
    "reads_freed_blocks": "NaN in unused slots",
    "skips_an_aligned_key": "a window",
    "finite_window_mask": "scores far from zero",
    "cap_before_scale": "the soft cap comes before the scale",
    "cap_before_k_scale": "the soft cap comes before k_scale",
    "no_cap_in_decode": "the soft cap is ignored",
    "tanh_overflows": "a soft cap",
    "sink_in_every_tile": "sinks",
    "sinks_by_kv_head": "the sinks are indexed by KV head",
    "sinks_scaled": "the sinks are multiplied by the scale",
    "sinks_not_shifted": "sinks",
    "v_scale_is_k_scale": "the values get k_scale",
    "values_from_keys": "the values are read from the key cache",
    "scale_from_value_dim": "the scale is taken from the values' width",
    "assumes_contiguous": "strided tensors",
    "int32_offsets": "offsets past 2^31",
    "last_sequence_takes_padding": "padded rows",
    "group_of_32_at_most": "more than 16 query heads",
}
globals().update({f"bad_{bug}": functools.partial(tiled, bug=bug) for bug in BUGS})
half = functools.partial(tiled, dtype=np.float16)


def two_mistakes(*arrays, window=None, sinks=None, **keywords):
    return tiled(*arrays, window=window and window + 1, **keywords)


def converts_the_pool(q, k_cache, v_cache, **keywords):
    return tiled(q, k_cache.astype(np.float64), v_cache.astype(np.float64), **keywords)


class Wrapper:
    """As FlashInfer's BatchPrefillWithPagedKVCacheWrapper is called."""

    def __init__(self, float_workspace_buffer, kv_layout="NHD"):
        self._layout = kv_layout

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len,
        num_qo_heads, num_kv_heads, head_dim_qk, page_size, causal=False, sm_scale=None, window_left=-1, slack=0,
    ):  # fmt: skip
        assert causal
        pages = np.diff(paged_kv_indptr)
        self._sizes = (num_qo_heads, head_dim_qk, num_kv_heads, page_size)
        self._plan = {
            "cu_seqlens_q": qo_indptr,
            "seq_lens": (pages - 1) * page_size + paged_kv_last_page_len,
            "block_table": np.array(
                [np.resize(own, pages.max()) for own in np.split(paged_kv_indices, paged_kv_indptr[1:-1])]
            ),
            "scale": sm_scale,
            "window": window_left + 1 + slack if window_left >= 0 else None,
        }

    def run(self, q, paged_kv_cache, k_scale=1.0):
        k, v = paged_kv_cache.transpose((1, 0, 3, 2, 4) if self._layout == "NHD" else (1, 0, 2, 3, 4))
        assert self._sizes == (*q.shape[1:], *k.shape[1:3])
        return tiled(q, k, v, **self._plan, k_scale=k_scale)
