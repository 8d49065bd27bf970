"""A case as a batch: the arguments of one call, and what should come of it. `harness` names a batch's arrays."""

import numpy as np

from sim.kernelcheck.case import Case
from sim.kernelcheck.conventions import CONVENTIONS, Array, Call
from sim.kernelcheck.drawing import draw, rounded
from sim.kernelcheck.options import KEYWORDS, Options
from sim.kernelcheck.reference import EPSILON, Problem, attend, cache_index

Batch = dict[str, Array]
_INT32_RANGE = 2**31
_GAP = 16  # values, which keeps the alignment that kernels may assume


def batch_of(case: Case, options: Options) -> tuple[Batch, Problem]:
    problem, poison = draw(case, options.dtype)
    if options.op == "attention":
        batch = attention_batch(case, problem, options)
    else:
        batch, problem = _fused(case, problem, poison, options)
    if options.op != "cache_write":
        batch["expected"], batch["allowed"] = attend(problem, options.dtype)
    return as_arrays(batch), problem


def as_arrays(batch: Batch) -> Batch:
    return {name: np.asarray(value, order="C") for name, value in batch.items()}


def _named(call: Call) -> Batch:
    arrays, keywords = call
    return {f"arg{n}": array for n, array in enumerate(arrays)} | {f"kw_{name}": x for name, x in keywords.items()}


def _block_table(case: Case) -> Array:
    width = max(len(seq.table) for seq in case.seqs) + case.spare_columns
    table = np.full((len(case.seqs) + case.empty_seqs, width), -1, np.int32)
    for row, seq in zip(table, case.seqs):
        row[: len(seq.table)] = seq.table
    return table


def attention_batch(case: Case, problem: Problem, options: Options) -> Batch:
    """Only the arguments."""
    table = _block_table(case)
    rows, lengths = np.zeros((2, len(table)), np.int32)
    rows[: len(case.seqs)] = [seq.rows for seq in case.seqs]
    lengths[: len(case.seqs)] = [seq.cached + seq.rows for seq in case.seqs]
    q = np.concatenate([problem.q, np.full((case.padded_rows, *problem.q.shape[1:]), np.nan, np.float32)])
    places = np.arange(case.blocks, dtype=np.int32)
    if case.big_pool:  # every second block lies past the offsets that 32 bits can hold
        places[::-2] += _INT32_RANGE // problem.v_cache[0].size
        table = np.where(table < 0, table, places[table])

    call = CONVENTIONS[options.convention](q, problem.k_cache, problem.v_cache, rows, lengths, table, problem.scale)
    batch = _named(call) | {f"kw_{name}": getattr(problem, name) for name in KEYWORDS if name in case.needs}
    caches = [f"arg{n}" for n in range(1, len(call[0]))]
    if case.big_pool:
        batch |= {f"pool_{name}": places for name in caches}
    if case.strided:
        for n, name in enumerate(["arg0", *caches, *batch.keys() & {"kw_block_table"}]):
            batch[f"strides_{name}"] = _strides(batch[name].shape, case.strided, n)
    return batch


def _strides(shape: tuple[int, ...], kind: str, number: int) -> Array:
    """No two arguments get the same ones, and the last axis stays contiguous.

    With `gaps`, an argument is a slice along its second axis, as q is of qkv. With `permuted`, its vectors are spaced
    out, and the first cache's last two axes but one lie the other way round in memory.
    """
    order = list(range(len(shape)))
    room = list(shape)
    if kind == "gaps":
        room[1] += 1 + number
    else:
        room[-1] += _GAP * (1 + number)
        if number == 1 and len(shape) > 3:
            order[-3], order[-2] = order[-2], order[-3]
    strides = np.ones(len(shape), np.int64)
    for outer, inner in zip(order[-2::-1], order[::-1]):
        strides[outer] = strides[inner] * room[inner]
    return strides


def _apply_rope(x: Array, cos: Array, sin: Array, rope: str) -> Array:
    half = x.shape[-1] // 2
    first, second = (slice(0, half), slice(half, None)) if rope == "halves" else (slice(0, None, 2), slice(1, None, 2))
    rotated = (x[..., first] + 1j * x[..., second].astype(np.float64)) * (cos + 1j * sin.astype(np.float64))[:, None]
    out = np.empty(x.shape)
    out[..., first], out[..., second] = rotated.real, rotated.imag
    return out


def _fused(case: Case, problem: Problem, poison: Array, options: Options) -> tuple[Batch, Problem]:
    """Also the problem that is left once the kernel has applied RoPE and written the cache."""
    q, k_cache, v_cache, dtype = problem.q, problem.k_cache, problem.v_cache, options.dtype
    # Positions are not cache indices once there are images, so the angles are arbitrary.
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (len(q), case.head_dim // 2))
    cos, sin = rounded(np.cos(angles), dtype), rounded(np.sin(angles), dtype)
    places = [cache_index(seq, seq.cached, case.block_size) for seq in case.seqs]
    new = (np.concatenate([p[0] for p in places]), slice(None), np.concatenate([p[2] for p in places]))
    qk = rounded(_apply_rope(np.hstack([q, k_cache[new]]), cos, -sin, options.rope), dtype)
    arrays = [np.hstack([qk, v_cache[new]]), k_cache.copy(), v_cache.copy()]
    arrays[1][new] = arrays[2][new] = poison[new]
    q, k_cache[new] = np.split(_apply_rope(qk, cos, sin, options.rope), [case.q_heads], 1)
    written = np.zeros(k_cache.shape, bool)
    written[new] = True
    slack = 4 * EPSILON[dtype] * np.abs(qk).max(-1, keepdims=True).clip(1)

    batch = _named((arrays, {"cos": cos, "sin": sin, "scale": problem.scale, **_by_slot(case)}))
    batch |= {"after_arg1": k_cache, "after_arg2": v_cache, "written": written}
    batch |= {"cache_allowed": slack[:, case.q_heads :].max(), "expected": q, "allowed": slack[:, : case.q_heads]}
    return batch, problem._replace(q=q)


def _by_slot(case: Case) -> Batch:
    cached, rows, prefill, slots = np.array([seq[:4] for seq in case.seqs], np.int32).T.copy()
    packed = {"seq_lens_encoder": rows * prefill, "seq_lens_decoder": cached, "seq_lens_this_time": rows}
    packed["block_table"] = _block_table(case)
    spare_slots = case.spare_columns // 32  # a wide table gets idle rows too
    by_slot = {}
    for name, values in packed.items():
        shape = (slots.max() + 1 + spare_slots, *values.shape[1:])
        by_slot[name] = np.full(shape, -1 if name == "block_table" else 0, np.int32)
        by_slot[name][slots] = values
    return by_slot
