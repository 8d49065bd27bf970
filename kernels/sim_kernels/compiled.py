"""`paged_attention` compiled by Numba, for float32 heads of size 16. It gathers no pages, and keeps few scores.

A tile has up to 16 queries that share a KV head, one in each lane of a vector. Loops work on four keys or four
queries at once, so that no sum waits for the one before it.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from sim_kernels import attention
from sim_kernels.arrays import Floats, Ints
from sim_kernels.vectors import LANES, add, broadcast, exp2, fold, full, load, multiply, multiply_add, prefetch, store

HEAD_DIM = LANES
_KEYS_AT_A_TIME = 128
_LEAST_TOTAL, _MOST_TOTAL = attention.SAFE_TOTALS


def paged_attention(
    q: Floats, k_cache: Floats, v_cache: Floats, *, cu_seqlens_q: Ints, seq_lens: Ints, block_table: Ints, scale: float
) -> Floats:
    """As the numpy kernel, which also does any batch whose scores are too large or too small for this one."""
    q = np.ascontiguousarray(q)
    out = np.empty_like(q)
    if _attend(q, k_cache, v_cache, cu_seqlens_q, seq_lens, block_table, scale / math.log(2), out):
        return out
    return attention.paged_attention(
        q, k_cache, v_cache, cu_seqlens_q=cu_seqlens_q, seq_lens=seq_lens, block_table=block_table, scale=scale
    )


@njit(cache=True, error_model="numpy")
def _attend(
    q: Floats, keys: Floats, values: Floats, starts: Ints, lengths: Ints, table: Ints, scale: float, out: Floats
) -> bool:
    """False if `out` is not the answer."""
    blocks, kv_heads, block_size, head_dim = keys.shape
    if head_dim != HEAD_DIM or not (keys.flags.c_contiguous and values.flags.c_contiguous):
        return False
    group = q.shape[1] // kv_heads
    queries = _vectors(HEAD_DIM)
    weights = _vectors(_KEYS_AT_A_TIME)
    mixed = _vectors(LANES)
    totals = np.empty(LANES, np.float32)
    places = np.zeros(table.shape[1] * block_size + 3, np.int64)  # of each key of KV head 0, in a cache's values
    for seq in range(len(lengths)):
        rows = starts[seq + 1] - starts[seq]
        columns = -(-lengths[seq] // block_size)
        if columns > table.shape[1] or rows > lengths[seq]:
            return False
        for column in range(columns):
            if not 0 <= table[seq, column] < blocks:
                return False
            for offset in range(block_size):
                places[column * block_size + offset] = (table[seq, column] * kv_heads * block_size + offset) * HEAD_DIM

        for kv_head in range(kv_heads):
            head_place = kv_head * block_size * HEAD_DIM
            for first in range(0, rows * group, LANES):
                lanes = min(LANES, rows * group - first)
                for lane in range(lanes):
                    row, head = divmod(first + lane, group)
                    for dim in range(HEAD_DIM):
                        queries[dim, lane] = scale * q[starts[seq] + row, kv_head * group + head, dim]
                cached = lengths[seq] - rows
                seen_by_all = cached + first // group + 1
                seen_by_last = cached + (first + lanes - 1) // group + 1
                mixed[:] = 0
                totals[:] = 0
                done = seen_by_all // 4 * 4 if lanes <= 4 else 0
                if done:
                    _few_queries(queries, keys, values, head_place, places[:done], weights, mixed, totals)
                for key in range(done, seen_by_last, _KEYS_AT_A_TIME):
                    count = min(_KEYS_AT_A_TIME, seen_by_last - key)
                    _score(queries, keys, head_place, places[key:], count, weights)
                    for later in range(max(key, seen_by_all), key + count):
                        weights[later - key, : (later - cached) * group - first] = -np.inf
                    _weigh(weights, count, totals)
                    _mix(weights, lanes, values, head_place, places[key:], count, mixed)
                for lane in range(lanes):
                    if not _LEAST_TOTAL < totals[lane] < _MOST_TOTAL:
                        return False
                    row, head = divmod(first + lane, group)
                    for dim in range(HEAD_DIM):
                        out[starts[seq] + row, kv_head * group + head, dim] = mixed[lane, dim] / totals[lane]
    return True


@njit(inline="always")
def _vectors(count: int) -> Floats:
    """Zeros that start on a cache line, so that no vector lies across two."""
    memory = np.zeros((count + 1) * LANES, np.float32)
    first = -(np.int64(memory.ctypes.data) // memory.itemsize) % LANES
    return memory[first : first + count * LANES].reshape(count, LANES)


@njit(inline="always")
def _few_queries(
    queries: Floats,
    keys: Floats,
    values: Floats,
    head_place: int,
    places: Ints,
    weights: Floats,
    mixed: Floats,
    totals: Floats,
) -> None:
    """A decode would leave most lanes idle. So here a vector holds the scores of four keys for four queries."""
    by_query = _vectors(4)
    by_query[:] = queries[:, :4].T
    total = a = b = c = d = full(0)
    for first in range(0, len(places), _KEYS_AT_A_TIME):
        count = min(_KEYS_AT_A_TIME, len(places) - first)
        own = places[first:]
        for key in range(0, count, 4):
            left = _partial_scores(by_query, keys, head_place + own[key], head_place + own[key + 1])
            right = _partial_scores(by_query, keys, head_place + own[key + 2], head_place + own[key + 3])
            store(weights, 4 * key, fold(left, right, 2))
            for n in range(4):
                prefetch(values, head_place + own[key + n])
        for key in range(0, count, 4):
            weight = exp2(load(weights, 4 * key))
            store(weights, 4 * key, weight)
            total = add(total, weight)
        for key in range(count):
            value = load(values, head_place + own[key])
            prefetch(keys, head_place + own[min(key + count, len(own) - 1)])
            a = multiply_add(broadcast(weights, 4 * key), value, a)
            b = multiply_add(broadcast(weights, 4 * key + 1), value, b)
            c = multiply_add(broadcast(weights, 4 * key + 2), value, c)
            d = multiply_add(broadcast(weights, 4 * key + 3), value, d)
    store(weights, 0, total)
    for lane, part in enumerate((a, b, c, d)):
        store(mixed, lane * HEAD_DIM, part)
        totals[lane] = weights[0, lane::4].sum()


@njit(inline="always")
def _partial_scores(by_query: Floats, keys: Floats, place_a: int, place_b: int) -> Any:
    """For two keys and four queries, two lanes that add up to the score."""
    return fold(_products(by_query, load(keys, place_a)), _products(by_query, load(keys, place_b)), 4)


@njit(inline="always")
def _products(by_query: Floats, key: Any) -> Any:
    left = fold(multiply(key, load(by_query, 0)), multiply(key, load(by_query, HEAD_DIM)), 16)
    right = fold(multiply(key, load(by_query, 2 * HEAD_DIM)), multiply(key, load(by_query, 3 * HEAD_DIM)), 16)
    return fold(left, right, 8)


@njit(inline="always")
def _score(queries: Floats, keys: Floats, head_place: int, places: Ints, count: int, scores: Floats) -> None:
    """It may score up to three keys more, which are not used."""
    for key in range(0, count, 4):
        place_a = head_place + places[key]
        place_b = head_place + places[key + 1]
        place_c = head_place + places[key + 2]
        place_d = head_place + places[key + 3]
        a = b = c = d = full(0)
        for dim in range(HEAD_DIM):
            query = load(queries, dim * LANES)
            a = multiply_add(query, broadcast(keys, place_a + dim), a)
            b = multiply_add(query, broadcast(keys, place_b + dim), b)
            c = multiply_add(query, broadcast(keys, place_c + dim), c)
            d = multiply_add(query, broadcast(keys, place_d + dim), d)
        store(scores, key * LANES, a)
        store(scores, (key + 1) * LANES, b)
        store(scores, (key + 2) * LANES, c)
        store(scores, (key + 3) * LANES, d)


@njit(inline="always")
def _weigh(scores: Floats, count: int, totals: Floats) -> None:
    """Turns scores into softmax's weights, not yet normalised."""
    total = full(0)
    for key in range(count):
        weight = exp2(load(scores, key * LANES))
        store(scores, key * LANES, weight)
        total = add(total, weight)
    store(totals, 0, add(load(totals, 0), total))


@njit(inline="always")
def _mix(weights: Floats, lanes: int, values: Floats, head_place: int, places: Ints, count: int, mixed: Floats) -> None:
    for lane in range(0, lanes, 4):
        a = b = c = d = full(0)
        for key in range(count):
            value = load(values, head_place + places[key])
            a = multiply_add(broadcast(weights, key * LANES + lane), value, a)
            b = multiply_add(broadcast(weights, key * LANES + lane + 1), value, b)
            c = multiply_add(broadcast(weights, key * LANES + lane + 2), value, c)
            d = multiply_add(broadcast(weights, key * LANES + lane + 3), value, d)
        for n, part in enumerate((a, b, c, d)):
            store(mixed, (lane + n) * HEAD_DIM, add(load(mixed, (lane + n) * HEAD_DIM), part))
