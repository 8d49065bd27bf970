"""The kernels that treat each row alone, compiled by Numba. Each is one pass where numpy makes several.

They take float32, with widths that are multiples of 16.
"""

import math

import numpy as np
from numba import njit

from sim_kernels.arrays import Floats, Ints
from sim_kernels.cache_write import Group
from sim_kernels.dense import MLP_ROWS
from sim_kernels.vectors import LANES, add, divide, exp2, full, load, multiply, store

_ANY_ORDER = {"reassoc", "contract"}  # of sums. NaN and infinity keep their meaning.


@njit(cache=True, error_model="numpy", fastmath=_ANY_ORDER)
def rms_norm(x: Floats, weight: Floats, eps: float) -> Floats:
    rows, width = x.shape
    out = np.empty((rows, width), np.float32)
    for row in range(rows):
        squares = np.float32(0)
        for column in range(width):
            squares += x[row, column] * x[row, column]
        scale = np.float32(1 / math.sqrt(squares / width + eps))
        for column in range(width):
            out[row, column] = x[row, column] * scale * weight[column]
    return out


def write_group(qkv: Floats, group: Group, k_cache: Floats, v_cache: Floats) -> Floats:
    """Serves as each of the three write paths, for a cache that is not quantised."""
    rows = qkv[group.first_row : group.first_row + len(group.slots)]
    q: Floats = _split_rope_store(rows, group.cos, group.sin, group.slots, k_cache, v_cache)
    return q


@njit(cache=True, error_model="numpy")
def _split_rope_store(qkv: Floats, cos: Floats, sin: Floats, slots: Ints, k_cache: Floats, v_cache: Floats) -> Floats:
    blocks, kv_heads, block_size, head_dim = k_cache.shape
    q_heads = qkv.shape[1] - 2 * kv_heads
    q = np.empty((len(qkv), q_heads, head_dim), np.float32)
    for row in range(len(qkv)):
        for head in range(q_heads):
            _rotate(qkv[row, head], cos[row], sin[row], q[row, head])
        block, offset = divmod(slots[row], block_size)
        if block >= blocks:
            raise IndexError("a slot lies past the end of the cache")
        if block >= 0:
            for head in range(kv_heads):
                _rotate(qkv[row, q_heads + head], cos[row], sin[row], k_cache[block, head, offset])
                for dim in range(head_dim):
                    v_cache[block, head, offset, dim] = qkv[row, q_heads + kv_heads + head, dim]
    return q


@njit(inline="always")
def _rotate(head: Floats, cos: Floats, sin: Floats, out: Floats) -> None:
    half = len(cos)
    for dim in range(half):
        first, second = head[dim], head[half + dim]
        out[dim] = first * cos[dim] - second * sin[dim]
        out[half + dim] = second * cos[dim] + first * sin[dim]


def gated_mlp(x: Floats, gate_up: Floats, down: Floats) -> Floats:
    if len(x) > MLP_ROWS:
        return np.concatenate([gated_mlp(x[at : at + MLP_ROWS], gate_up, down) for at in range(0, len(x), MLP_ROWS)])
    result: Floats = _silu_and_multiply(x.dot(gate_up)).dot(down)
    return result


@njit(cache=True, error_model="numpy")
def _silu_and_multiply(gate_up: Floats) -> Floats:
    width = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), width), np.float32)
    for row in range(len(out)):
        for column in range(0, width, LANES):
            gate = load(gate_up, 2 * width * row + column)
            up = load(gate_up, 2 * width * row + width + column)
            denominator = add(full(1), exp2(multiply(gate, full(-1 / math.log(2)))))
            store(out, width * row + column, divide(multiply(gate, up), denominator))
    return out
