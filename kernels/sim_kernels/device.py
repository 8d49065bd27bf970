"""A simulated device's KV memory. Out of range, a write is dropped and a read gives zeros; the caller is told."""

import numpy as np
from numpy.typing import NDArray

from sim_kernels.arrays import Floats, Ints
from sim_kernels.cache_write import NO_SLOT
from sim_kernels.noise import uniform


class KvCache:
    """`blocks` is the size that the engine believes in. Memory is held only up to the highest block in use."""

    def __init__(self, layers: int, blocks: int, kv_heads: int, block_size: int, head_dim: int) -> None:
        self.blocks, self.block_size = blocks, block_size
        shape = (kv_heads, block_size, head_dim)
        self._junk = (8 * uniform(0, np.arange(np.prod(shape))) - 4).astype(np.float32).reshape(shape)
        self.data: Floats = np.zeros((layers, 2, 1, *shape), np.float32)
        """[layers, k or v, held + 1, kv_heads, block_size, head_dim]. The last block stays zero."""

    @property
    def held(self) -> int:
        return int(self.data.shape[2]) - 1

    def hold(self, blocks: int) -> None:
        """Make sure that ids below `blocks` have memory, as far as they are in range. New slots hold junk."""
        if (held := self.held) < min(blocks, self.blocks):
            size = min(self.blocks, max(blocks, held + held // 2))
            grown = np.empty((*self.data.shape[:2], size + 1, *self._junk.shape), np.float32)
            grown[:, :, :held], grown[:, :, held:size], grown[:, :, size] = (self.data[:, :, :held], self._junk, 0)
            self.data = grown

    def writable(self, slots: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """`slots` with those that cannot be written dropped, and which of them were out of range."""
        stored = (slots >= 0) & (slots < self.held * self.block_size)
        return np.where(stored, slots, NO_SLOT), (slots < NO_SLOT) | (slots >= self.blocks * self.block_size)

    def readable(self, block_table: Ints, seq_lens: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """`block_table` with the ids that are read and out of range led to zeros, and which those are."""
        read = np.arange(block_table.shape[1]) * self.block_size < seq_lens[:, None]
        outside = read & ((block_table < 0) | (block_table >= self.blocks))
        table = np.where(read, np.where(outside, self.held, block_table), -1)
        return table.astype(np.int32), outside

    def peek(self, slots: Ints) -> Floats:
        """What `slots` hold, as [rows, layers, k or v, kv_heads, head_dim]."""
        blocks, offsets = np.divmod(slots, self.block_size)
        return self.data[:, :, np.where((blocks < 0) | (blocks > self.held), self.held, blocks), :, offsets]

    def receive(self, blocks: Ints, source: "KvCache", source_blocks: Ints) -> None:
        """Copy whole blocks from another device."""
        self.hold(int(blocks.max()) + 1)
        stored = blocks < self.held
        self.data[:, :, blocks[stored]] = source.data[:, :, np.minimum(source_blocks[stored], source.held)]
