"""Says where an output is wrong, and which known slips would give it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sim.kernelcheck.case import Seq
from sim.kernelcheck.conventions import Array
from sim.kernelcheck.data import Batch
from sim.kernelcheck.keys_seen import KeysSeen
from sim.kernelcheck.reference import Problem, attend, own_key

_MOST_SCORES = 2e7  # in a case whose slips are worth working out
_FEWEST_IN_PROPORTION = 8  # values. Fewer may be so by chance.
_MOST_UNEXPLAINED = 0.3  # of the error. In bfloat16, a slip's own tolerance can be wider than the error.
_AS_GOOD = 2  # a slip may leave this many times as much of it as the best one
_MATCHING_SHARE = 0.9  # of the wrong rows and heads


class Diagnosis(NamedTuple):
    rows: tuple[int, ...] = ()  # that are wrong
    heads: tuple[int, ...] = ()
    dims: tuple[int, ...] = ()
    slips: tuple[str, ...] = ()
    wrong_values: int = 0
    values: int = 0
    largest_error: float = 0.0  # of the values that are finite
    keys: KeysSeen | None = None  # by a wrong row and head


def diagnose(problem: Problem | None, batch: Batch, out: Array, dtype: str) -> Diagnosis:
    """`problem` is None if the output is not that of attention."""
    errors = abs(out - batch["expected"])
    wrong = ~(errors <= batch["allowed"])  # NaN is wrong too
    rows, heads, dims = (tuple(np.unique(index).tolist()) for index in np.nonzero(wrong))
    wrong_rows_and_heads = np.nonzero(wrong.any(2))
    right_heads = np.isin(np.arange(len(out)), rows)[:, None] & ~wrong.any(2)  # of the wrong rows
    largest_error = float(errors[np.isfinite(errors)].max(initial=0))
    found = Diagnosis(rows, heads, dims, (), int(wrong.sum()), wrong.size, largest_error)

    def unexplained(result: Array, allowed: Array) -> float:
        """The share of the error that is left if this is what the kernel computes. Infinite if it is not."""
        left = abs(out - result)
        is_near = (left <= allowed) & np.isfinite(allowed)  # a row that sees no key allows anything
        if np.all(is_near[wrong_rows_and_heads], 1).mean() < _MATCHING_SHARE:
            return math.inf
        if np.any(left[right_heads] > _AS_GOOD * batch["allowed"][right_heads]):  # it would have spoiled them too
            return math.inf
        return float(np.nanmedian((left.sum(2) / errors.sum(2))[wrong_rows_and_heads]))

    if not out[wrong].any():
        return found._replace(slips=("those values are left at zero",))
    slips = []
    if problem and sum(seq.rows * (seq.cached + seq.rows) for seq in problem.seqs) * out.shape[1] < _MOST_SCORES:
        shares = {name: unexplained(*attend(slipped, dtype)) for name, slipped in _slipped(problem)}
        shares |= {name: unexplained(*attend(problem, dtype, last_key)) for name, last_key in _MASKS.items()}
        loops = {name: unexplained(*attend(problem, dtype, last_key)) for name, last_key in _short_loops(problem)}
        if _AS_GOOD * min(loops.values()) < min(shares.values()):  # where a mask fits as well, it is the likelier
            shares = loops
        bound = min(_MOST_UNEXPLAINED, _AS_GOOD * min(shares.values()))
        slips = [name for name, share in shares.items() if share <= bound]
    factor = float(np.median(out[wrong] / batch["expected"][wrong]))
    in_proportion = abs(out - factor * batch["expected"]) <= abs(factor) * batch["allowed"]
    if not slips and wrong.sum() >= _FEWEST_IN_PROPORTION and in_proportion[wrong].all():
        slips.append(f"those values are multiplied by {factor:.4g}")
    return found._replace(slips=tuple(slips))


_MASKS: dict[str, Callable[[Seq], Array]] = {
    "the mask is off by one: a row sees the key after its own": lambda seq: own_key(seq) + 1,
    "the mask is off by one: a row does not see its own key": lambda seq: own_key(seq) - 1,
    "there is no causal mask": lambda seq: np.full(seq.rows, seq.cached + seq.rows),
    "the mask leaves out the cached length": lambda seq: np.arange(seq.rows),
}


def _short_loops(problem: Problem) -> Iterator[tuple[str, Callable[[Seq], Array]]]:
    """A loop over the blocks that ends too soon."""
    size = problem.k_cache.shape[2]

    def up_to(keys: int, seq: Seq) -> Array:
        return np.minimum(own_key(seq), keys - 1)

    def full_blocks(seq: Seq) -> Array:
        return up_to((seq.cached + seq.rows) // size * size, seq)

    yield "a last block that is not full is left out", full_blocks
    last_block = max(seq.cached + seq.rows - 1 for seq in problem.seqs) // size
    for blocks in sorted({1, last_block} - {0}):
        yield f"keys past the first {blocks * size:,} are left out", functools.partial(up_to, blocks * size)


def _slipped(p: Problem) -> Iterator[tuple[str, Problem]]:
    """The problem that a kernel with each slip solves."""
    q_heads, head_dim = p.q.shape[1:]
    kv_heads = p.k_cache.shape[1]
    yield "the scale is missing", p._replace(scale=1.0)
    yield "the scale is applied twice", p._replace(scale=p.scale**2)
    yield "the scale is taken as 1 / sqrt(head_dim)", p._replace(scale=head_dim**-0.5)
    yield "exp2 is used without the factor log2(e)", p._replace(scale=p.scale * math.log(2))
    yield "the factor log2(e) is used with exp", p._replace(scale=p.scale / math.log(2))
    in_order = tuple(seq._replace(table=tuple(sorted(seq.table))) for seq in p.seqs)
    yield "blocks are read in the order of their ids", p._replace(seqs=in_order)
    longest = max(p.seqs, key=lambda seq: seq.cached + seq.rows)
    if (last := (longest.cached + longest.rows - 1) // p.k_cache.shape[2]) > 0:
        for column in sorted({0, last - 1}):
            repeated = tuple(seq._replace(table=_repeating(seq.table, column, last)) for seq in p.seqs)
            yield f"column {last} of the block table is read as column {column}", p._replace(seqs=repeated)
    if kv_heads > 1:
        by_turns = np.arange(q_heads) % kv_heads
        interleaved = p._replace(k_cache=p.k_cache[:, by_turns], v_cache=p.v_cache[:, by_turns])
        yield "query heads take KV heads by turns, not in consecutive groups", interleaved
        yield "every query head reads KV head 0", p._replace(k_cache=p.k_cache[:, :1], v_cache=p.v_cache[:, :1])
    if (value_dim := p.v_cache.shape[3]) < head_dim:
        yield "the scale is taken from the values' width", p._replace(scale=value_dim**-0.5)
        yield (
            "keys are cut to the values' width",
            p._replace(q=p.q[..., :value_dim], k_cache=p.k_cache[..., :value_dim]),
        )
    yield "the values are read from the key cache", p._replace(v_cache=p.k_cache[..., :value_dim])
    yield from _keyword_slips(p)


def _repeating(table: tuple[int, ...], column: int, at: int) -> tuple[int, ...]:
    return tuple(table[column] if place == at else block for place, block in enumerate(table))


def _keyword_slips(p: Problem) -> Iterator[tuple[str, Problem]]:
    if p.window:
        yield "the window is off by one: it is a key too long", p._replace(window=p.window + 1)
        if p.window > 1:
            yield "the window is off by one: it is a key too short", p._replace(window=p.window - 1)
        yield "the window is ignored", p._replace(window=None)
    if p.softcap:
        yield "the soft cap is ignored", p._replace(softcap=None)
        yield "the soft cap comes before the scale", p._replace(softcap=p.softcap * p.scale)
        if p.k_scale != 1:
            yield "the soft cap comes before k_scale", p._replace(softcap=p.softcap * p.k_scale)
    if p.sinks is not None:
        yield "the sinks are ignored", p._replace(sinks=None)
        yield "the sinks are multiplied by the scale", p._replace(sinks=p.sinks * p.scale)
        yield "every head takes the first sink", p._replace(sinks=np.full_like(p.sinks, p.sinks[0]))
        group = p.q.shape[1] // p.k_cache.shape[1]
        yield "the sinks are indexed by KV head", p._replace(sinks=p.sinks[np.arange(len(p.sinks)) // group])
    if p.k_scale != 1:
        yield "k_scale is missing", p._replace(k_scale=1.0)
        yield "the keys are divided by k_scale", p._replace(k_scale=1 / p.k_scale)
        yield "the keys get v_scale", p._replace(k_scale=p.v_scale)
    if p.v_scale != 1:
        yield "v_scale is missing", p._replace(v_scale=1.0)
        yield "the values are divided by v_scale", p._replace(v_scale=1 / p.v_scale)
        yield "the values get k_scale", p._replace(v_scale=p.k_scale)
    if p.k_scale != 1 and p.v_scale != 1:
        yield "k_scale and v_scale are missing", p._replace(k_scale=1.0, v_scale=1.0)
        yield "k_scale and v_scale are swapped", p._replace(k_scale=p.v_scale, v_scale=p.k_scale)
