"""Paged attention within a sliding window."""

import numpy as np

from sim_kernels.arrays import Floats, Ints

_TILE_ROWS = 64


def window_attention(
    q: Floats,
    k_cache: Floats,
    v_cache: Floats,
    *,
    cu_seqlens_q: Ints,
    seq_lens: Ints,
    block_table: Ints,
    scale: float,
    window: int | None = None,
) -> Floats:
    """As `paged_attention`, but a row sees `window` keys, itself included. No key outside a tile's window is read."""
    _, kv_heads, block_size, head_dim = k_cache.shape
    out = np.empty_like(q)
    starts = cu_seqlens_q.tolist()
    for seq, length in enumerate(seq_lens.tolist()):
        cached = length - (starts[seq + 1] - starts[seq])
        reach = window or length
        for first in range(cached, length, _TILE_ROWS):
            queries = np.arange(first, min(first + _TILE_ROWS, length))
            keys = np.arange(max(0, first - reach + 1), queries[-1] + 1)
            slots = block_table[seq, keys // block_size], slice(None), keys % block_size
            rows = queries + (starts[seq] - cached)
            grouped = q[rows].reshape(len(rows), kv_heads, -1, head_dim).transpose(1, 2, 0, 3)
            scores = grouped @ k_cache[slots].transpose(1, 2, 0)[:, None] * scale
            distance = queries[:, None] - keys
            scores[..., (distance < 0) | (distance >= reach)] = -np.inf
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = weights @ v_cache[slots].swapaxes(0, 1)[:, None] / weights.sum(-1, keepdims=True)
            out[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1, head_dim)
    return out
