"""A simulated device's KV memory. Out of range, a write is dropped and a read gives zeros; the caller is told."""

import math
from collections.abc import Sequence

import numpy as np

from sim_kernels.arrays import Floats, Ints
from sim_kernels.cache_write import NO_SLOT
from sim_kernels.noise import uniform

_LINE_VALUES = 16


def _aligned(shape: tuple[int, ...]) -> Floats:
    """An empty array that starts on a cache line. A key of 16 values then lies in one line, not two."""
    size = math.prod(shape)
    memory = np.empty(size + _LINE_VALUES, np.float32)
    first = -(memory.ctypes.data // memory.itemsize) % _LINE_VALUES
    return memory[first : first + size].reshape(shape)


class KvCache:
    """`blocks` is the size that the engine believes in. Memory is held only up to the highest block in use."""

    def __init__(self, kv_heads: Sequence[int], blocks: int, block_size: int, head_dim: int) -> None:
        """`kv_heads` has an entry for each layer."""
        self.blocks, self.block_size, self.held = blocks, block_size, 0
        junk = 8 * uniform(0, np.arange(max(kv_heads, default=0) * block_size * head_dim)) - 4
        self._junk = junk.astype(np.float32).reshape(-1, block_size, head_dim)
        self.data: list[Floats] = [np.zeros((2, 1, heads, block_size, head_dim), np.float32) for heads in kv_heads]
        """For each layer, [k or v, held + 1, kv_heads, block_size, head_dim]. The last block stays zero."""
        self._reserved = list(self.data)  # what lies past `data` is untouched, and so costs no memory

    def hold(self, blocks: int) -> None:
        """Make sure that ids below `blocks` have memory, as far as they are in range. New slots hold junk."""
        if (held := self.held) >= (size := min(blocks, self.blocks)):
            return
        for layer, old in enumerate(self.data):
            if size >= self._reserved[layer].shape[1]:
                self._reserved[layer] = _aligned((2, min(self.blocks, 8 * size) + 1, *old.shape[2:]))
                self._reserved[layer][:, :held] = old[:, :held]
            grown = self.data[layer] = self._reserved[layer][:, : size + 1]
            grown[:, held:size], grown[:, size] = self._junk[: old.shape[2]], 0
        self.held = size

    def writable(self, slots: Ints) -> tuple[Ints, list[int]]:
        """`slots` with those that cannot be written dropped, and the rows whose slots were out of range."""
        listed, stored = slots.tolist(), self.held * self.block_size
        if min(listed) >= NO_SLOT and max(listed) < stored:
            return slots, []
        outside = (slots < NO_SLOT) | (slots >= self.blocks * self.block_size)
        return np.where(outside | (slots >= stored), NO_SLOT, slots), np.flatnonzero(outside).tolist()

    def readable(self, block_table: Ints, seq_lens: Ints) -> tuple[Ints, list[tuple[int, int]]]:
        """`block_table` with the ids that are read and out of range led to zeros, and each one's sequence and id."""
        is_read = np.arange(0, block_table.shape[1] * self.block_size, self.block_size) < seq_lens[:, None]
        table = np.where(is_read, block_table, -1)
        outside = is_read & ((table < 0) | (table >= self.blocks))
        if not np.count_nonzero(outside):
            return table, []
        stray = list(zip(np.nonzero(outside)[0].tolist(), table[outside].tolist()))
        table[outside] = self.held
        return table, stray

    def locate(self, slots: Ints) -> tuple[slice, Ints, slice, Ints]:
        """The index that reads `slots` from one layer of `data`, as [rows, k or v, kv_heads, head_dim]."""
        blocks, offsets = np.divmod(slots, self.block_size)
        return slice(None), np.minimum(blocks, self.held), slice(None), offsets  # no block, -1, is the zero one too

    def copy_out(self, blocks: Ints) -> list[Floats]:
        """Whole blocks of each layer, for another device's `copy_in`."""
        return [layer[:, np.minimum(blocks, self.held)] for layer in self.data]

    def copy_in(self, blocks: Ints, copied: list[Floats]) -> None:
        self.hold(int(blocks.max()) + 1)
        stored = blocks < self.held
        for layer, values in zip(self.data, copied):
            layer[:, blocks[stored]] = values[:, stored]
