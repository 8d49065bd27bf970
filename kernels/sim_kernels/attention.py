"""Paged causal attention with grouped heads."""

import functools

import numpy as np

from sim_kernels.arrays import Floats, Ints

_TILE_ROWS = 64
# Short decodes go faster padded into one batch; longer ones lose more to the padding than they save in calls.
_PADDED_ROWS, _PADDED_VALUES, _PADDED_SEQS = 8, 16_384, 3
SAFE_TOTALS = 1e-25, 1e30  # sums of weights between which float32 has lost nothing


@np.errstate(all="ignore")
def paged_attention(
    q: Floats, k_cache: Floats, v_cache: Floats, *, cu_seqlens_q: Ints, seq_lens: Ints, block_table: Ints, scale: float
) -> Floats:
    """q and the result are [tokens, q_heads, head_dim]; caches are [blocks, kv_heads, block_size, head_dim].

    The caches already hold this step's keys and values, and a sequence's last row sees all `seq_lens` of them.
    """
    _, kv_heads, block_size, head_dim = k_cache.shape
    q = q.astype(np.result_type(q, np.float32), copy=False)
    by_head = np.multiply(q.reshape(len(q), kv_heads, -1).swapaxes(0, 1), q.dtype.type(scale), order="C")
    # One head's part of one block is a page, so that a single gather yields [kv_heads, keys, head_dim].
    keys, values = k_cache.reshape(-1, block_size, head_dim), v_cache.reshape(-1, block_size, head_dim)
    pages = block_table[:, None, :] * kv_heads + np.arange(kv_heads)[:, None]
    # Taking each row's largest score off costs a fifth of the time, and matters only if exp leaves float32's range.
    for shift in (False, True):
        sums = _Sums(by_head.reshape(kv_heads, -1, head_dim), q.shape[1] // kv_heads, shift)
        sums.fill(keys, values, pages, cu_seqlens_q.tolist(), seq_lens.tolist())
        out = sums.mixed / sums.totals[..., None]
        if SAFE_TOTALS[0] < sums.totals.min() and sums.totals.max() < SAFE_TOTALS[1]:
            break
    return out.reshape(by_head.shape).swapaxes(0, 1).reshape(q.shape)


@functools.cache
def _future(rows: int, group: int) -> Floats:
    return np.triu(np.full((rows, rows), -np.inf, np.float32), 1).repeat(group, 0)


@functools.cache
def _ones(bits: int) -> Floats:
    return np.ones(1 << bits, np.float32)


class _Sums:
    """Softmax's weighted values and total weight for q [kv_heads, tokens * group, head_dim]."""

    def __init__(self, q: Floats, group: int, shift: bool) -> None:
        self._q, self._group, self._shift = q, group, shift
        self.mixed, self.totals = np.empty(q.shape, q.dtype), np.empty(q.shape[:2], q.dtype)

    def fill(self, keys: Floats, values: Floats, pages: Ints, starts: list[int], lengths: list[int]) -> None:
        """keys and values are [pages, block_size, head_dim], and pages [seqs, kv_heads, blocks]."""
        (kv_heads, _, head_dim), block_size = self._q.shape, keys.shape[1]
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
            own_lengths = [lengths[seq] for seq in seqs]
            own = np.maximum(pages[seqs, :, : -(-max(own_lengths) // block_size)], 0).swapaxes(0, 1)
            k, v = (cache.take(own, 0).reshape(kv_heads, len(seqs), -1, head_dim) for cache in (keys, values))
            self._padded([starts[seq] for seq in seqs], rows, k, v, own_lengths)
        for seq in alone:
            length = lengths[seq]
            self._tiled(starts[seq], starts[seq + 1], keys, values, pages[seq, :, : -(-length // block_size)], length)

    def _tiled(self, first: int, end: int, keys: Floats, values: Floats, pages: Ints, length: int) -> None:
        """One sequence, whose `pages` are [kv_heads, blocks]."""
        group, ones, shape = self._group, _ones(length.bit_length()), (len(pages), -1, keys.shape[2])
        k, v = keys.take(pages, 0).reshape(shape).swapaxes(1, 2), None
        if end - first > 4 * _TILE_ROWS:
            k = np.ascontiguousarray(k)
        for row in range(first, end, _TILE_ROWS):
            stop = min(row + _TILE_ROWS, end)
            at, seen = slice(row * group, stop * group), length - (end - stop)
            if end - first <= _PADDED_ROWS:  # BLAS is a third quicker with the long side first
                scores = (k.swapaxes(1, 2)[:, :seen] @ self._q[:, at].swapaxes(1, 2).copy()).swapaxes(1, 2)
            else:
                scores = self._q[:, at] @ k[:, :, :seen]
            if stop - row > 1:
                scores[:, :, row - stop :] += _future(stop - row, group)
            _weigh(scores, self._shift)
            if stop == end:
                del k  # a decode's values then land in memory that the processor has at hand
            if v is None:
                v = values.take(pages, 0).reshape(shape)
            np.matmul(scores, v[:, :seen], out=self.mixed[:, at])
            np.matmul(scores, ones[:seen], out=self.totals[:, at])

    def _padded(self, firsts: list[int], rows: int, k: Floats, v: Floats, lengths: list[int]) -> None:
        """Sequences of equally many rows. k and v are [kv_heads, seqs, keys, head_dim]."""
        longest = max(lengths)
        k, v = k[:, :, :longest], v[:, :, :longest]
        for seq, length in enumerate(lengths):  # a weight of 0 would not cancel a NaN there
            v[:, seq, length:] = 0
        at = np.array(firsts)[:, None] * self._group + np.arange(rows * self._group)
        scores = self._q[:, at] @ k.swapaxes(2, 3)
        last_seen = np.array(lengths)[:, None] + np.arange(-rows, 0).repeat(self._group)
        np.copyto(scores, -np.inf, where=np.arange(longest) > last_seen[..., None])
        _weigh(scores, self._shift)
        self.mixed[:, at], self.totals[:, at] = scores @ v, scores @ _ones(longest.bit_length())[:longest]


def _weigh(scores: Floats, shift: bool) -> None:
    """Turn scores into softmax's weights, in place and not yet normalised."""
    if shift:
        scores -= scores.max(-1, keepdims=True)
        np.maximum(scores, -80, out=scores)  # below that, weights are denormal and slow
    np.exp(scores, out=scores)
