"""All that one worker keeps on its device, and copies of its blocks in other memories."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sim.core.records import KvCopy, KvReceipt
from sim.executors.state_cache import StateCache
from sim.executors.window_cache import WindowCache
from sim_kernels.arrays import Floats
from sim_kernels.device import KvCache

Move = KvCopy | KvReceipt


class BlockData(NamedTuple):
    """One block's tokens in every kind of layer."""

    base: list[Floats]
    draft: list[Floats]
    window: list[Floats] | None
    checkpoint: Floats | None


class Caches(NamedTuple):
    base: KvCache
    draft: KvCache
    window: WindowCache | None
    states: StateCache | None

    def copy_out(self, block: int) -> BlockData:
        ids = np.array([block])
        return BlockData(
            base=self.base.copy_out(ids),
            draft=self.draft.copy_out(ids),
            window=self.window.copy_out(block) if self.window else None,
            checkpoint=self.states.checkpoints.get(block) if self.states else None,
        )

    def copy_in(self, block: int, data: BlockData, request: int | None) -> None:
        ids = np.array([block])
        self.base.copy_in(ids, data.base)
        self.draft.copy_in(ids, data.draft)
        if self.window and data.window:
            self.window.copy_in(block, data.window, request)
        if self.states and data.checkpoint is not None:
            self.states.checkpoints[block] = data.checkpoint


class KvMover:
    """Carries out a batch's copies to and from host memory, and writes what other replicas have sent."""

    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self._host: dict[int, BlockData] = {}
        self.arrived: dict[int, list[BlockData]] = {}  # by request, until its receipt

    def run(self, moves: Sequence[Move]) -> Sequence[Move]:
        """Returns what it did."""
        for move in moves:
            if isinstance(move, KvReceipt):
                for block, data in zip(move.block_table, self.arrived.pop(move.request)):
                    self._caches.copy_in(block, data, move.request)
            elif move.to_host:
                self._host.update(zip(move.host_blocks, map(self._caches.copy_out, move.blocks)))
            else:
                for block, host_block in zip(move.blocks, move.host_blocks):
                    if host_block in self._host:
                        self._caches.copy_in(block, self._host[host_block], None)
        return moves
