"""What each KV slot holds and who wrote it, by the recording's real token ids."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sim.studies.audit.recording import Pool, Seq
from sim.studies.audit.requests import Request
from sim_kernels.arrays import Ints
from sim_kernels.cache_write import NO_SLOT


class Access(NamedTuple):
    """A sequence, in the ledger's numbering of blocks and slots."""

    request: Request
    seq: Seq
    table: tuple[int, ...]
    read: Ints  # the slot of every position, its own rows included
    written: Ints  # where its rows go


class Ledger:
    """It numbers the blocks that the recording uses from 0, so that the rest of the pool takes no memory."""

    def __init__(self, pool: Pool, blocks: Collection[int], requests: Sequence[Request]) -> None:
        self._pool = pool
        self._requests = requests
        self._own = {block: number for number, block in enumerate(sorted(blocks))}
        slots = len(blocks) * pool.block_size
        self._keys = np.zeros(slots, np.uint64)
        self._tokens = np.zeros(slots, np.int64)
        self._positions = np.zeros(slots, np.int32)
        self._writers = np.full(slots, -1, np.int32)
        self._steps = np.zeros(slots, np.int64)

    def access(self, request: Request, seq: Seq) -> Access:
        size = self._pool.block_size
        table = tuple(map(self._own.__getitem__, seq.blocks(self._pool)))
        read = (np.array(table)[:, None] * size + np.arange(size)).ravel()[: seq.end]
        if seq.slot_mapping is None:
            return Access(request, seq, table, read, read[seq.start :])
        places = (divmod(slot, size) for slot in seq.slot_mapping)
        written = [self._own[block] * size + offset if block in self._own else NO_SLOT for block, offset in places]
        return Access(request, seq, table, read, np.array(written))

    def write(self, step: int, access: Access) -> None:
        rows = np.flatnonzero(access.written != NO_SLOT)
        slots = access.written[rows]
        positions = access.seq.start + rows
        self._keys[slots] = access.request.keys[positions]
        self._tokens[slots] = access.request.tokens[positions]
        self._positions[slots] = positions
        self._writers[slots] = access.request.index
        self._steps[slots] = step

    def first_wrong(self, access: Access) -> int | None:
        """The first position whose slot was not computed from the reader's text up to there."""
        wrong = self._keys[access.read] != access.request.keys[: len(access.read)]
        return int(wrong.argmax()) if wrong.any() else None

    def writer(self, slot: int) -> Request | None:
        return self._requests[self._writers[slot]] if self._writers[slot] >= 0 else None

    def history(self, slot: int, reader: Request, position: int) -> str:
        """Who last wrote a slot, what became of them, and how its KV differs from what the reader needs."""
        if (writer := self.writer(slot)) is None:
            return "That slot was never written"
        step = self._steps[slot]
        events = [f"was preempted at step {at}" for at in writer.preempted_at if at > step][:1]
        if writer.finished_at is not None:
            events.append(f"finished at step {writer.finished_at}")
        fate = " and ".join(events) or "is not listed as finished or preempted since"
        written = f"That slot was last written at step {step} by {writer.label}, which {fate}"
        if self._positions[slot] != position:
            return f"{written}. It holds position {self._positions[slot]}"
        if writer is reader:
            return f"{written}. It holds a row that was rolled back"
        if self._tokens[slot] != reader.tokens[position]:
            return f"{written}. It holds token {self._tokens[slot]}, not {reader.tokens[position]}"
        return f"{written}. It holds the same token, computed after other tokens"
