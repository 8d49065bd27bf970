"""Finds which keys a kernel lets one row see.

With all scores equal, attention is the mean of the values that a row sees. So each key's value is made a unit vector of
its own, and the output's dimensions that are not zero name the keys.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sim.kernelcheck.case import Case
from sim.kernelcheck.conventions import Array
from sim.kernelcheck.reference import Problem

_SECONDS = 4
_LEAST_WEIGHT = 1e-7


class KeysSeen(NamedTuple):
    """Keys are named by their positions in the row's sequence."""

    row: int  # of the batch
    head: int
    first: int  # the keys that it should see
    last: int
    missed: tuple[int, ...]
    extra: tuple[int, ...]  # in its own blocks
    reads_elsewhere: bool  # other blocks, or another KV head

    @property
    def wrong(self) -> int:
        return len(self.missed) + len(self.extra)


def keys_seen(case: Case, problem: Problem, row: int, head: int, run: Callable[[Problem], Array]) -> KeysSeen | None:
    """`run` gives the kernel's output. None if that takes too long, or is not finite."""
    ends = np.cumsum([seq.rows for seq in case.seqs])
    number = int(np.searchsorted(ends, row, side="right"))
    seq = case.seqs[number]
    last = seq.cached + seq.rows - int(ends[number] - row)
    first = max(0, last + 1 - case.window) if case.window else 0

    table = np.array(seq.table)
    kv_head = head * case.kv_heads // case.q_heads
    slots = len(table) * case.block_size
    width = problem.v_cache.shape[3] - 1  # the last dimension is for all other slots
    level = problem._replace(q=np.zeros_like(problem.q), k_cache=np.zeros_like(problem.k_cache))
    if problem.sinks is not None:
        level = level._replace(sinks=np.zeros_like(problem.sinks))
    deadline = time.monotonic() + _SECONDS
    seen: set[int] = set()
    for start in range(0, slots, width):
        positions = np.arange(start, min(start + width, slots))
        values = np.zeros_like(problem.v_cache)
        values[..., width] = 1
        values[table, kv_head] = 0
        values[table[positions // case.block_size], kv_head, positions % case.block_size, positions - start] = 1
        weights = run(level._replace(v_cache=values))[row, head]
        if time.monotonic() > deadline or not np.isfinite(weights).all():
            return None
        seen.update(positions[weights[: len(positions)] > _LEAST_WEIGHT].tolist())

    wanted = set(range(first, last + 1))
    missed, extra = tuple(sorted(wanted - seen)), tuple(sorted(seen - wanted))
    return KeysSeen(row, head, first, last, missed, extra, bool(weights[width] > _LEAST_WEIGHT))
