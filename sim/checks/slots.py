"""Who last wrote each slot of one cache before a forward read it, and what happened to its block since.

It is built only after a failure, from the forwards themselves. So unlike `blocks.py` it knows the draft's cache too.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from sim.checks.prompt import shared_tokens
from sim.core.evidence import Forward
from sim.core.records import KvCopy, KvReceipt, Step
from sim.workload.spec import RequestSpec

PADDING = -1
_LATEST_EVENTS = 6


class SlotWrite(NamedTuple):
    step: int
    request: int  # or PADDING
    position: int
    stored: tuple[int, int] | None = None  # the step that copied it to host memory, and from which block
    loaded_at: int = 0


def slots_read(forward: Forward, place: int, block_size: int) -> list[int]:
    """By position, the slots that attention was given for one of the forward's pieces."""
    piece = forward.pieces[place]
    table, length = forward.misreads.get(place, (piece.table, piece.start + piece.rows))
    slots = np.add.outer(np.array(table, np.int64) * block_size, np.arange(block_size))
    return list(slots.ravel()[:length].tolist())


class SlotHistory:
    def __init__(
        self,
        origin: Forward,
        forwards: Sequence[Forward],
        steps: Sequence[Step],
        block_size: int,
        spec_of: Callable[[int], RequestSpec],
    ) -> None:
        """Of the cache that `origin` used, just after its writes."""
        self.origin = origin
        self.block_size = block_size
        self.forwards = [f for f in forwards if (f.replica, f.stage) == (origin.replica, origin.stage)]
        self.writes: dict[int, SlotWrite] = {}
        self._steps = [step for step in steps if step.replica == origin.replica and step.number <= origin.step]
        self._shared_tokens = functools.cache(functools.partial(shared_tokens, spec_of))
        self._host: dict[int, list[SlotWrite | None]] = {}  # by host block
        moves = {f.step: f.prelude.moves for f in forwards if (f.replica, f.depth) == (origin.replica, 0)}
        for forward in self.forwards:
            if forward.order > origin.order:
                break
            for move in moves.pop(forward.step, ()):
                if isinstance(move, KvReceipt):
                    self._note_receipt(forward.step, move)
                else:
                    self._note_copy(forward.step, move)
            self._note_writes(forward)

    def _note_receipt(self, step: int, receipt: KvReceipt) -> None:
        for position in range(receipt.tokens):
            column, offset = divmod(position, self.block_size)
            self.writes[receipt.block_table[column] * self.block_size + offset] = SlotWrite(
                step, receipt.request, position
            )

    def _note_copy(self, step: int, copy: KvCopy) -> None:
        for block, host_block in zip(copy.blocks, copy.host_blocks):
            slots = range(block * self.block_size, (block + 1) * self.block_size)
            if copy.to_host:
                writes = map(self.writes.get, slots)
                self._host[host_block] = [write and write._replace(stored=(step, block)) for write in writes]
                continue
            for slot, write in zip(slots, self._host.get(host_block, ())):
                self.writes.pop(slot, None)
                if write:
                    self.writes[slot] = write._replace(loaded_at=step)

    def _note_writes(self, forward: Forward) -> None:
        rows = [(p.request, position) for p in forward.pieces for position in range(p.start, p.start + p.rows)]
        dropped = set(forward.dropped_rows)
        for row, slot in enumerate(forward.slots.tolist()):
            if slot >= 0 and row not in dropped:
                request, position = rows[row] if row < len(rows) else (PADDING, 0)
                self.writes[slot] = SlotWrite(forward.step, request, position)

    def wrong_reads(self, request: int | None) -> dict[int, int]:
        """By position, the slots that the request reads and that were not written for its text at that position."""
        wrong = {}
        for place, piece in enumerate(self.origin.pieces):
            if piece.request == request:
                for position, slot in enumerate(slots_read(self.origin, place, self.block_size)):
                    if not self._suits(self.writes.get(slot), piece.request, position):
                        wrong[position] = slot
        return wrong

    def _suits(self, write: SlotWrite | None, reader: int, position: int) -> bool:
        if write is None or write.request == PADDING or write.position != position:
            return False
        tokens = position + (2 if self.origin.depth else 1)  # the draft's KV depends on the next token too
        return write.request == reader or self._shared_tokens(reader, write.request) >= tokens

    def explain(self, request: int) -> str:
        """What the request's attention found in the cache."""
        wrong = self.wrong_reads(request)
        if not wrong:
            return (
                "Each slot that the kernel was given was last written for this text and position, so the kernel "
                "itself may read other slots, or compute wrongly"
            )
        position, slot = next(iter(wrong.items()))
        block = slot // self.block_size
        read = f"For position {position} it reads {self.origin.stage} cache slot {slot} in block {block}"
        write = self.writes.get(slot)
        if write is None:
            source = "which was never written"
        elif write.request == PADDING:
            source = f"which a padding row last wrote at step {write.step}"
        else:
            source = f"which request {write.request} last wrote at step {write.step}, for its position {write.position}"
            if write.position == position:
                source += f"; their texts differ from position {self._shared_tokens(request, write.request)}"
        events = self.since(write, block)
        return f"{read}, {source}" + (f". Then {', '.join(events)}" if events else "")

    def since(self, write: SlotWrite | None, block: int) -> list[str]:
        """What the scheduler did with the block after that write, oldest first."""
        return list(self._events(write, block))[-_LATEST_EVENTS:]

    def _holders_before(self, number: int, block: int) -> dict[int, int]:
        """The requests whose tables had the block before that step, each with the step that first showed it."""
        held_from: dict[int, int] = {}
        for step in takewhile(lambda step: step.number < number, self._steps):
            for request in step.batch.preempted:
                held_from.pop(request, None)
            for chunk in step.batch.prefills + step.batch.decodes:
                if block in chunk.block_tables[0]:
                    held_from.setdefault(chunk.request, step.number)
                else:
                    held_from.pop(chunk.request, None)
        return held_from

    def _events(self, write: SlotWrite | None, block: int) -> Iterator[str]:
        holders = {write.request} if write else set()
        if write and write.stored:
            yield f"it was copied from block {write.stored[1]} to host memory before step {write.stored[0]}"
            yield f"it was loaded into block {block} before step {write.loaded_at}"
            holders.clear()
            write = write._replace(step=write.loaded_at)
        held_from = self._holders_before(write.step, block) if write else {}
        for step in self._steps:
            if write and step.number < write.step:
                continue
            batch = step.batch
            for request in batch.preempted:
                held_from.pop(request, None)
            if not write or step.number > write.step:
                for request in sorted(holders.intersection(batch.preempted)):
                    holders.remove(request)
                    yield f"request {request} was preempted at step {step.number}"
            for chunk in batch.prefills + batch.decodes:
                if chunk.request not in holders and block in (table := chunk.block_tables[0]):
                    holders.add(chunk.request)
                    if (first := held_from.get(chunk.request)) is not None:
                        yield f"request {chunk.request} still held the block, which it got at step {first}"
                    elif (table.index(block) + 1) * self.block_size <= chunk.start:
                        yield f"request {chunk.request} took the block as cached at step {step.number}"
                    else:
                        yield f"the block was given to request {chunk.request} at step {step.number}"
            if step.number < self.origin.step:
                for request in sorted(holders.intersection(step.finished)):
                    holders.remove(request)
                    yield f"request {request} finished at step {step.number}"
