"""The KV of layers with a sliding window. The worker allocates it, so it needs nothing from the scheduler."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sim.core.evidence import Piece
from sim.core.records import BlockTable
from sim.kv.block_ids import BlockIds
from sim_kernels.arrays import Floats, Ints
from sim_kernels.device import KvCache


class WindowTables(NamedTuple):
    """Each piece's blocks from the first that its rows can see, and the tokens before that block."""

    table: Ints
    skipped: Ints


class WindowCache:
    """A window block stands beside the full-attention block of the same tokens, while a request can see it.

    Behind the window it is freed. With `keeps_cached` it stays as an idle block does in the prefix cache, since a hit
    may end anywhere and needs the window before that point.
    """

    def __init__(self, cache: KvCache, tokens: int, keeps_cached: bool) -> None:
        self.cache = cache
        self.peak_blocks = 0  # that running requests held
        self.tokens = tokens
        self._keeps_cached = keeps_cached
        self._ids = BlockIds(0, 0)
        self._beside: dict[int, int] = {}  # by full-attention block
        self._writers: dict[int, int] = {}  # by that block too
        self._held: dict[int, BlockTable] = {}  # by request: the full-attention blocks in its window

    def tables(self, pieces: Sequence[Piece]) -> WindowTables:
        size = self.cache.block_size
        firsts = [max(0, piece.start - self.tokens + 1) // size for piece in pieces]
        ends = [-(-(piece.start + piece.rows) // size) for piece in pieces]
        for piece, first, end in zip(pieces, firsts, ends):
            self._hold(piece.request, piece.table[first:end])
        for piece, end in zip(pieces, ends):
            for block in piece.table[piece.start // size : end]:
                self._allocate(block, piece.request)
        self.peak_blocks = max(self.peak_blocks, len(set().union(*self._held.values())))
        table = np.full((len(pieces), max(np.subtract(ends, firsts))), -1, np.int32)
        for row, piece in zip(table, pieces):
            held = self._held[piece.request]
            row[: len(held)] = [self._beside.get(block, -1) for block in held]
        return WindowTables(table, np.array(firsts) * size)

    def _hold(self, request: int, blocks: BlockTable) -> None:
        self._free(request, set(self._held.get(request, ())).difference(blocks))
        self._held[request] = blocks

    def _allocate(self, block: int, request: int | None) -> int:
        if block not in self._beside:
            (self._beside[block],) = self._ids.take(1)
            self.cache.hold(self._beside[block] + 1)
        if request is not None:
            self._writers[block] = request
        return self._beside[block]

    def _free(self, request: int, blocks: Iterable[int]) -> None:
        """A finished request is told late, so one of its blocks may be another's by now."""
        if not self._keeps_cached:
            for block in sorted(blocks):
                if self._writers.get(block) == request:
                    del self._writers[block]
                    self._ids.give([self._beside.pop(block)])

    def release(self, request: int) -> None:
        self._free(request, self._held.pop(request, ()))

    def copy_out(self, block: int) -> list[Floats] | None:
        return self.cache.copy_out(np.array([self._beside[block]])) if block in self._beside else None

    def copy_in(self, block: int, copied: list[Floats], request: int | None) -> None:
        """`request` holds the block from now on, if it is not only cached."""
        self.cache.copy_in(np.array([self._allocate(block, request)]), copied)
        if request is not None:
            self._held[request] = (*self._held.get(request, ()), block)
