"""What a forward pass is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sim.core.evidence import NO_PRELUDE, Piece, Prelude
from sim.executors.state_cache import Member, StateCache
from sim.executors.window_cache import WindowCache
from sim_kernels.arrays import Floats, Ints


def table_width(pieces: list[Piece], block_size: int, spare: int) -> int:
    """Enough columns to look up `spare` slots past each piece."""
    return max([max(len(p.table), -(-(p.start + p.rows + spare) // block_size)) for p in pieces])


class Layout:
    """The arrays that kernels need for pieces in packed order."""

    def __init__(self, pieces: list[Piece], table: Ints) -> None:
        self.pieces, self.table = pieces, table
        _, starts, self.rows, prefill, _ = zip(*pieces)
        self.prefills = sum(prefill)
        self.firsts = [0, *accumulate(self.rows)]
        self.offsets = np.array(self.firsts, np.int32)
        self.lengths = np.array([start + rows for start, rows in zip(starts, self.rows)], np.int32)
        self.owner = np.arange(len(pieces)).repeat(self.rows)
        self.index = np.arange(self.firsts[-1]) + (self.lengths - self.offsets[1:])[self.owner]

    def rows_in_order(self, order: list[int]) -> list[slice]:
        """Where each piece's rows lie, if the pieces are laid end to end in this order."""
        places = [slice(0)] * len(order)
        first = 0
        for piece in order:
            places[piece] = slice(first, first + self.rows[piece])
            first += self.rows[piece]
        return places


class Recurrence(NamedTuple):
    """What recurrent layers need."""

    states: StateCache
    members: Sequence[Member]
    dummies: Ints  # the state slot of each sequence that only pads the batch


@dataclass
class Pass:
    """What a forward is given. `table`, `lengths` and `slots` are what its kernels will use."""

    step: int
    depth: int
    layout: Layout
    x: Floats  # [rows, hidden]
    residual: Floats
    positions: Ints
    table: Ints
    lengths: Ints
    slots: Ints
    embedded: Floats  # `x` as it was before regrouping, for the evidence
    prelude: Prelude = NO_PRELUDE
    window: WindowCache | None = None
    recurrence: Recurrence | None = None
