"""Draws a case's values. The same case always gives the same ones."""

import zlib

import numpy as np

from sim.kernelcheck.case import Case
from sim.kernelcheck.conventions import Array
from sim.kernelcheck.reference import Problem, cache_index

_FP8_MANTISSA_BITS = 3
_FP8_LEAST_EXPONENT = -6
_FP8_LARGEST = 448


def rounded(x: Array, dtype: str) -> Array:
    """float32 values that `dtype` can hold."""
    single = np.asarray(x, np.float32)
    if dtype == "bfloat16":
        bits = single.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return single.astype(dtype).astype(np.float32)


def _as_fp8(x: Array) -> Array:
    """float32 values that E4M3 can hold."""
    _, exponent = np.frexp(x)
    step = 2.0 ** (np.maximum(exponent - 1, _FP8_LEAST_EXPONENT) - _FP8_MANTISSA_BITS)
    return np.asarray(np.clip(np.round(x / step) * step, -_FP8_LARGEST, _FP8_LARGEST), np.float32)


def draw(case: Case, dtype: str) -> tuple[Problem, Array]:
    """The problem, with q after RoPE and caches that hold every key and value; and a cache of poison."""
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    dim = case.head_dim
    shape = (case.blocks, case.kv_heads, case.block_size, dim)
    scale = case.scale / dim**0.5
    poison = np.broadcast_to(
        np.float32(np.nan) if case.nan_poison else rng.choice(np.array([-24, 24], np.float32), shape[1:]), shape
    )
    k_cache, v_cache = poison.copy(), poison * 16
    q = rng.standard_normal((sum(seq.rows for seq in case.seqs), case.q_heads, dim)) * case.spread / case.scale
    offset = case.offset if dtype == "float32" else np.clip(case.offset, -120, 120)
    for seq in case.seqs:
        k, v = rng.standard_normal((2, seq.cached + seq.rows, case.kv_heads, dim), np.float32)
        if offset:
            k[..., 0] = 8
        if case.faint:
            odd = (np.arange(len(k)) % 2)[:, None, None]
            k, v = -1.95 * odd * (np.arange(dim) == 0), 256 * odd * np.abs(v)
        if case.is_quantised:
            k, v = _as_fp8(k / case.k_scale), _as_fp8(v / case.v_scale)
        at = cache_index(seq, 0, case.block_size)
        k_cache[at], v_cache[at] = k, v
    if case.faint:
        q[:] = 2 / scale * (np.arange(dim) == 0)
    if offset:
        q[..., 0] = offset / 8 / scale
    if case.needles:
        _aim_at_boundaries(case, q, k_cache, scale)
    for block in case.blocks_behind_window() if case.frees_blocks else ():
        k_cache[block], v_cache[block] = poison[block], 16 * poison[block]
    if case.value_dim:
        v_cache = (k_cache if case.is_latent else v_cache)[..., : case.value_dim]
    sinks = rounded(offset + rng.normal(case.sinks, 1.5, case.q_heads), dtype) if case.sinks is not None else None
    q, k_cache, v_cache = (rounded(x, dtype) for x in (q, k_cache, v_cache))
    problem = Problem(
        case.seqs, q, k_cache, v_cache, scale, case.window, case.softcap, sinks, case.k_scale, case.v_scale
    )
    return problem, poison


def _aim_at_boundaries(case: Case, q: Array, k_cache: Array, scale: float) -> None:
    """Each head of a sequence's last row looks hard at one key."""
    size = case.block_size
    for seq, end in zip(case.seqs, np.cumsum([seq.rows for seq in case.seqs])):
        length = seq.cached + seq.rows
        edge = 1 << (length - 1).bit_length() >> 1  # the largest power of two below the length
        places = [0, length - 1, edge, edge - 1, length - 2, (length - 1) // size * size, edge // 2, length // 3]
        if case.window:
            places[:2] = length - case.window, length - case.window - 1
        for head, place in zip(range(case.q_heads), np.clip(places, 0, length - 1)):
            key = k_cache[seq.table[place // size], head * case.kv_heads // case.q_heads, place % size]
            key *= 1.5 * case.head_dim**0.5 / np.linalg.norm(key)
            q[end - 1, head] = key * (np.log(length) + 1) / (key @ key) / scale
