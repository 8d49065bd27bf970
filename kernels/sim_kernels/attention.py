"""Paged causal attention with grouped heads."""

import functools

import numpy as np
from numpy.typing import NDArray

from sim_kernels.arrays import Floats, Ints

_TILE_ROWS = 64
# Short decodes go faster padded into one batch; longer ones lose more to the padding than they save in calls.
_PADDED_ROWS, _PADDED_VALUES, _PADDED_SEQS = 8, 16_384, 3


def paged_attention(
    q: Floats, k_cache: Floats, v_cache: Floats, *, cu_seqlens_q: Ints, seq_lens: Ints, block_table: Ints, scale: float
) -> Floats:
    """q and the result are [tokens, q_heads, head_dim]; caches are [blocks, kv_heads, block_size, head_dim].

    The caches already hold this step's keys and values, and a sequence's last row sees all `seq_lens` of them.
    """
    _, kv_heads, block_size, head_dim = k_cache.shape
    grouped = (q * np.float32(scale)).reshape(len(q), kv_heads, -1, head_dim)
    out = np.zeros(grouped.shape, np.float32)
    # One head's part of one block is a page, so that a single gather yields [kv_heads, keys, head_dim].
    keys, values = k_cache.reshape(-1, block_size, head_dim), v_cache.reshape(-1, block_size, head_dim)
    pages = block_table[:, None, :] * kv_heads + np.arange(kv_heads)[:, None]
    starts, lengths = cu_seqlens_q.tolist(), seq_lens.tolist()
    alone: list[int] = []
    short: dict[int, list[int]] = {}
    for seq, length in enumerate(lengths):
        if rows := starts[seq + 1] - starts[seq]:
            small = rows <= _PADDED_ROWS and length * kv_heads * head_dim <= _PADDED_VALUES
            (short.setdefault(rows, []) if small else alone).append(seq)
    for rows, seqs in short.items():
        if len(seqs) < _PADDED_SEQS:
            alone += seqs
            continue
        at = cu_seqlens_q[seqs, None] + np.arange(rows)
        own = np.maximum(pages[seqs, :, : -(-max(lengths[seq] for seq in seqs) // block_size)], 0)
        out[at] = _padded(grouped[at], keys.take(own, 0), values.take(own, 0), seq_lens[seqs])
    for seq in alone:
        first, end, length = starts[seq], starts[seq + 1], lengths[seq]
        own = pages[seq, :, : -(-length // block_size)]
        k, v = (cache.take(own, 0).reshape(kv_heads, -1, head_dim) for cache in (keys, values))
        for row in range(first, end, _TILE_ROWS):
            stop = min(row + _TILE_ROWS, end)
            seen = length - (end - stop)
            out[row:stop] = _tile(grouped[row:stop], k[:, :seen], v[:, :seen])
    return out.reshape(q.shape)


@functools.cache
def _future(rows: int, group: int) -> NDArray[np.bool_]:
    return np.triu(np.ones((rows, rows), bool), 1).repeat(group, 0)


def _tile(q: Floats, k: Floats, v: Floats) -> Floats:
    """q [rows, kv_heads, group, head_dim] holds the last rows of k and v [kv_heads, keys, head_dim]."""
    rows, kv_heads, group, head_dim = q.shape
    scores = q.transpose(1, 0, 2, 3).reshape(kv_heads, -1, head_dim) @ k.transpose(0, 2, 1)
    if rows > 1:
        np.copyto(scores[:, :, -rows:], -np.inf, where=_future(rows, group))
    return _weigh(scores, v).reshape(kv_heads, rows, group, head_dim).transpose(1, 0, 2, 3)


def _padded(q: Floats, k: Floats, v: Floats, lengths: Ints) -> Floats:
    """q [seqs, rows, kv_heads, group, head_dim]; k and v [seqs, kv_heads, blocks, block_size, head_dim]."""
    seqs, rows, kv_heads, group, head_dim = q.shape
    longest = int(lengths.max())
    k, v = (x.reshape(seqs, kv_heads, -1, head_dim)[:, :, :longest] for x in (k, v))
    for seq, length in enumerate(lengths.tolist()):  # a weight of 0 would not cancel a NaN there
        k[seq, :, length:] = v[seq, :, length:] = 0
    scores = q.transpose(0, 2, 1, 3, 4).reshape(seqs, kv_heads, -1, head_dim) @ k.transpose(0, 1, 3, 2)
    last_seen = lengths[:, None] + np.arange(-rows, 0).repeat(group)
    np.copyto(scores, -np.inf, where=np.arange(longest) > last_seen[:, None, :, None])
    return _weigh(scores, v).reshape(seqs, kv_heads, rows, group, head_dim).transpose(0, 2, 1, 3, 4)


def _weigh(scores: Floats, v: Floats) -> Floats:
    """softmax(scores) @ v, in the scores' own memory."""
    scores -= scores.max(-1, keepdims=True)
    keys = scores.shape[-1]
    # exp takes twice as long where it underflows, and a weight of e^-60 is as good as none.
    np.exp(np.maximum(scores, np.full(keys, -60, np.float32), out=scores), out=scores)
    result: Floats = scores @ v / (scores @ np.ones(keys, np.float32))[..., None]
    return result
