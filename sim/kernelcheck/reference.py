"""What a right kernel returns, worked out densely in float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sim.kernelcheck.case import Seq
from sim.kernelcheck.conventions import Array

# Machine epsilon; float32's is widened for sums in another order.
EPSILON = {"float32": 1e-6, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Problem(NamedTuple):
    """One call, in mixstep's convention."""

    seqs: tuple[Seq, ...]
    q: Array
    k_cache: Array
    v_cache: Array
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Array | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0


def cache_index(seq: Seq, first: int, block_size: int) -> tuple[Array, slice, Array]:
    """The index into a cache of the sequence's tokens from `first` on."""
    index = np.arange(first, seq.cached + seq.rows)
    return np.array(seq.table)[index // block_size], slice(None), index % block_size


def own_key(seq: Seq) -> Array:
    """For each row, the last key that it sees."""
    return seq.cached + np.arange(seq.rows)


def attend(problem: Problem, dtype: str, last_key: Callable[[Seq], Array] = own_key) -> tuple[Array, Array]:
    """The result, and the error that rounding can explain: it grows with the scores and with the sums' length."""
    q = problem.q
    _, kv_heads, block_size, value_dim = problem.v_cache.shape
    out, allowed = np.empty((2, *q.shape[:2], value_dim))
    first = 0
    for seq in problem.seqs:
        positions = np.arange(seq.cached + seq.rows)
        seen = positions <= last_key(seq)[:, None]
        if problem.window:
            seen &= positions > own_key(seq)[:, None] - problem.window
        used = seen.any(0)
        k = problem.k_cache[cache_index(seq, 0, block_size)][used].astype(np.float64) * problem.k_scale
        v = problem.v_cache[cache_index(seq, 0, block_size)][used].astype(np.float64) * problem.v_scale
        rows = slice(first, first + seq.rows)
        for head in range(q.shape[1]):
            kv_head = head // (q.shape[1] // kv_heads)
            queries = q[rows, head].astype(np.float64) * problem.scale
            values = v[:, kv_head]
            scores = queries @ k[:, kv_head].T
            if problem.softcap:
                scores = problem.softcap * np.tanh(scores / problem.softcap)
            scores = np.where(seen[:, used], scores, -np.inf)
            sink = -np.inf if problem.sinks is None else float(problem.sinks[head])
            top = scores.max(1, keepdims=True, initial=sink)
            weights = np.exp(scores - top)
            weights /= weights.sum(1, keepdims=True) + np.exp(sink - top)
            out[rows, head] = weights @ values

            magnitude = np.abs(top) + 2 * np.linalg.norm(queries, axis=1, keepdims=True)
            steps = 3 + magnitude + len(k) ** 0.5 / (4 if dtype == "float32" else 16)
            if problem.softcap and dtype == "float32":  # tanh from an exponential is rounded near 1, not near 0
                steps += problem.softcap / 4
            allowed[rows, head] = EPSILON[dtype] * steps * (weights @ np.abs(values) + np.abs(out[rows, head]) + 0.25)
        first += seq.rows
    return out, allowed
