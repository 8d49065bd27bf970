"""Split qkv, apply RoPE and write the cache, by the three paths that FastDeploy has.

qkv is [rows, q_heads + 2 * kv_heads, head_dim], for the whole batch with prefill rows first. Caches are
[blocks, kv_heads, block_size, head_dim]. Each path handles one group of rows and returns its rotated q.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sim_kernels.arrays import Floats, Ints
from sim_kernels.quantise import Quantiser
from sim_kernels.rope import rotate

NO_SLOT = -1


class Group(NamedTuple):
    """The prefill rows or the decode rows of a batch. Its arrays count rows from 0."""

    first_row: int  # in qkv
    cos: Floats
    sin: Floats
    slots: Ints
    quantiser: Quantiser | None = None


WritePath = Callable[[Floats, Group, Floats, Floats], Floats]


def slot_mapping(block_table: Ints, sequence: Ints, index: Ints, block_size: int) -> Ints:
    """The cache slot of token `index` [rows] of `sequence` [rows]. Negative where the table has no block."""
    columns, offsets = np.divmod(index, block_size)
    slots: Ints = block_table[sequence, columns] * np.int64(block_size) + offsets
    return slots


def _split_rope_store(rows: Floats, group: Group, k_cache: Floats, v_cache: Floats) -> Floats:
    _, kv_heads, block_size, _ = k_cache.shape
    rotated = rotate(rows[:, :-kv_heads], group.cos, group.sin)
    k, v, slots = rotated[:, -kv_heads:], rows[:, -kv_heads:], group.slots
    if min(slots.tolist()) < 0:  # numpy would wrap it to the cache's end
        k, v, slots = k[slots >= 0], v[slots >= 0], slots[slots >= 0]
    if group.quantiser:
        k, v = group.quantiser.encode(k, v)
    blocks, offsets = np.divmod(slots, block_size)
    k_cache[blocks, :, offsets] = k
    v_cache[blocks, :, offsets] = v
    return rotated[:, :-kv_heads]


def write_prefill(qkv: Floats, group: Group, k_cache: Floats, v_cache: Floats) -> Floats:
    """Any number of rows a request, from the start of qkv."""
    return _split_rope_store(qkv[: len(group.slots)], group, k_cache, v_cache)


def write_decode(qkv: Floats, group: Group, k_cache: Floats, v_cache: Floats) -> Floats:
    """One row a request."""
    return _split_rope_store(qkv[group.first_row : group.first_row + len(group.slots)], group, k_cache, v_cache)


def write_multi_decode(qkv: Floats, group: Group, k_cache: Floats, v_cache: Floats) -> Floats:
    """A token and its drafts a request: the prefill kernel, moved past the prefill rows."""
    return write_prefill(qkv[group.first_row :], group, k_cache, v_cache)


class WritePaths(NamedTuple):
    prefill: WritePath = write_prefill
    decode: WritePath = write_decode
    multi_decode: WritePath = write_multi_decode

    def plan(
        self, rows: Sequence[int], prefills: int, cos: Floats, sin: Floats, slots: Ints
    ) -> list[tuple[WritePath, Group]]:
        """The path for each group, given each sequence's `rows`. Rows beyond their sum are padding."""
        split, end = sum(rows[:prefills]), sum(rows)
        decode = self.multi_decode if end - split > len(rows) - prefills else self.decode
        spans = ((self.prefill, 0, split), (decode, split, end), (self.decode, end, len(slots)))
        return [(path, Group(a, cos[a:b], sin[a:b], slots[a:b])) for path, a, b in spans if b > a]
