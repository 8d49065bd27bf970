"""A case's arrays, and what a right kernel makes of them, worked out densely in float64."""

import zlib
from typing import NamedTuple

import numpy as np

from sim.kernelcheck.case import Case, Seq
from sim.kernelcheck.conventions import CONVENTIONS, Array

# Machine epsilon; float32's is widened for sums in another order.
_EPSILON = {"float32": 1e-6, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Options(NamedTuple):
    op: str = "attention"
    rope: str = "halves"
    dtype: str = "float32"
    convention: str = "paddle"
    tensors: str = "numpy"
    device: str = "cpu"


def rounded(x: Array, dtype: str) -> Array:
    """float32 values that `dtype` can hold."""
    single = np.asarray(x, np.float32)
    if dtype == "bfloat16":
        bits = single.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return single.astype(dtype).astype(np.float32)


def _turn(x: Array, cos: Array, sin: Array, rope: str) -> Array:
    half = x.shape[-1] // 2
    first, second = (slice(0, half), slice(half, None)) if rope == "halves" else (slice(0, None, 2), slice(1, None, 2))
    turned = (x[..., first] + 1j * x[..., second].astype(np.float64)) * (cos + 1j * sin.astype(np.float64))[:, None]
    out = np.empty(x.shape)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def _where(seq: Seq, first: int, block_size: int) -> tuple[Array, slice, Array]:
    """The index into a cache of the sequence's tokens from `first` on."""
    index = np.arange(first, seq.cached + seq.rows)
    return np.array(seq.table)[index // block_size], slice(None), index % block_size


def _draw(case: Case, dtype: str) -> tuple[Array, Array, Array, Array, float]:
    """q after RoPE, caches that hold every key and value, a cache of poison, and the scale."""
    rng, dim = np.random.default_rng(zlib.crc32(case.name.encode())), case.head_dim
    shape, scale = (case.blocks, case.kv_heads, case.block_size, dim), case.scale / dim**0.5
    poison = np.broadcast_to(
        np.float32(np.nan) if case.nan_poison else rng.choice(np.array([-24, 24], np.float32), shape[1:]), shape
    )
    k_cache, v_cache = poison.copy(), poison * 16
    q = rng.standard_normal((sum(seq.rows for seq in case.seqs), case.q_heads, dim)) * case.spread / case.scale
    offset = case.offset if dtype == "float32" else np.clip(case.offset, -120, 120)
    for seq in case.seqs:
        at = _where(seq, 0, case.block_size)
        k, v_cache[at] = rng.standard_normal((2, seq.cached + seq.rows, case.kv_heads, dim), np.float32)
        if offset:
            k[..., 0] = 8
        if case.faint:
            odd = (np.arange(len(k)) % 2)[:, None, None]
            k, v_cache[at] = -1.95 * odd * (np.arange(dim) == 0), 256 * odd * np.abs(v_cache[at])
        k_cache[at] = k
    if case.faint:
        q[:] = 2 / scale * (np.arange(dim) == 0)
    if offset:
        q[..., 0] = offset / 8 / scale
    for seq, end in zip(case.seqs, np.cumsum([seq.rows for seq in case.seqs])) if case.needles else ():
        length = seq.cached + seq.rows
        edge = 1 << (length - 1).bit_length() >> 1
        places = [
            0,
            length - 1,
            edge,
            edge - 1,
            length - 2,
            (length - 1) // case.block_size * case.block_size,
            edge // 2,
            length // 3,
        ]
        for head, place in zip(range(case.q_heads), np.clip(places, 0, length - 1)):
            key = k_cache[
                seq.table[place // case.block_size], head * case.kv_heads // case.q_heads, place % case.block_size
            ]
            key *= 1.5 * dim**0.5 / np.linalg.norm(key)
            q[end - 1, head] = key * (np.log(length) + 1) / (key @ key) / scale
    return rounded(q, dtype), rounded(k_cache, dtype), rounded(v_cache, dtype), poison, scale


def _attend(case: Case, q: Array, k_cache: Array, v_cache: Array, scale: float, dtype: str) -> tuple[Array, Array]:
    """The result, and the error that rounding can explain: it grows with the scores and with the sums' length."""
    out, allowed, first = np.empty(q.shape), np.empty(q.shape), 0
    group = case.q_heads // case.kv_heads
    for seq in case.seqs:
        k, v = (cache[_where(seq, 0, case.block_size)].astype(np.float64) for cache in (k_cache, v_cache))
        rows = slice(first, first + seq.rows)
        unseen = np.arange(len(k)) > seq.cached + np.arange(seq.rows)[:, None]
        for head in range(case.q_heads):
            queries, keys, values = q[rows, head].astype(np.float64) * scale, k[:, head // group], v[:, head // group]
            scores = np.where(unseen, -np.inf, queries @ keys.T)
            top = scores.max(1, keepdims=True)
            weights = np.exp(scores - top)
            weights /= weights.sum(1, keepdims=True)
            out[rows, head] = weights @ values
            magnitude = np.abs(top) + 2 * np.linalg.norm(queries, axis=1, keepdims=True)
            steps = 3 + magnitude + len(k) ** 0.5 / (4 if dtype == "float32" else 16)
            allowed[rows, head] = _EPSILON[dtype] * steps * (weights @ np.abs(values) + np.abs(out[rows, head]) + 0.25)
        first += seq.rows
    return out, allowed


def arrays(case: Case, options: Options) -> dict[str, Array]:
    """`arg0`... and `kw_NAME` are the call. `expected`, `allowed` and `after_argN` are what should come of it."""
    q, k_cache, v_cache, poison, scale = _draw(case, options.dtype)
    seqs = case.seqs
    table = np.full((len(seqs), max(len(seq.table) for seq in seqs) + case.spare_columns), -1, np.int32)
    for row, seq in zip(table, seqs):
        row[: len(seq.table)] = seq.table
    cached, rows, prefill, slots = np.array([seq[:4] for seq in seqs], np.int32).T.copy()
    checks: dict[str, Array] = {}
    if options.op == "attention":
        args, keywords = CONVENTIONS[options.convention](q, k_cache, v_cache, rows, cached + rows, table, scale)
    else:
        # Positions are not cache indices once there are images, so the angles are arbitrary.
        angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (len(q), case.head_dim // 2))
        cos, sin = rounded(np.cos(angles), options.dtype), rounded(np.sin(angles), options.dtype)
        places = [_where(seq, seq.cached, case.block_size) for seq in seqs]
        new = (np.concatenate([p[0] for p in places]), slice(None), np.concatenate([p[2] for p in places]))
        qk = rounded(_turn(np.hstack([q, k_cache[new]]), cos, -sin, options.rope), options.dtype)
        args = [np.hstack([qk, v_cache[new]]), k_cache.copy(), v_cache.copy()]
        args[1][new] = args[2][new] = poison[new]
        q, k_cache[new] = np.split(_turn(qk, cos, sin, options.rope), [case.q_heads], 1)
        written = np.zeros(k_cache.shape, bool)
        written[new] = True
        slack = 4 * _EPSILON[options.dtype] * np.abs(qk).max(-1, keepdims=True).clip(1)
        checks = {
            "after_arg1": k_cache,
            "after_arg2": v_cache,
            "written": written,
            "cache_allowed": slack[:, case.q_heads :].max(),
        }
        lengths = {
            "seq_lens_encoder": rows * prefill,
            "seq_lens_decoder": cached,
            "seq_lens_this_time": rows,
            "block_table": table,
        }
        keywords = {"cos": cos, "sin": sin, "scale": scale}
        for name, packed in lengths.items():
            keywords[name] = np.full(
                (slots.max() + 1 + case.spare_columns // 32, *packed.shape[1:]), -(name == "block_table"), np.int32
            )
            keywords[name][slots] = packed
    if options.op == "cache_write":
        expected, allowed = q, slack[:, : case.q_heads]
    else:
        expected, allowed = _attend(case, q, k_cache, v_cache, scale, options.dtype)
    call = {f"arg{n}": arg for n, arg in enumerate(args)} | {f"kw_{name}": value for name, value in keywords.items()}
    return {
        name: np.asarray(value, order="C")
        for name, value in (call | checks | {"expected": expected, "allowed": allowed}).items()
    }
