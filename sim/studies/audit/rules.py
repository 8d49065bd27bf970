"""What one sequence of a step may get wrong, and how each mistake is worded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sim.studies.audit.ledger import NOBODY, PADDING, Ledger
from sim.studies.audit.recording import Pool, Seq
from sim.studies.audit.requests import Request
from sim_kernels.arrays import Ints


class Mistake(NamedTuple):
    check: str
    message: str


class Access(NamedTuple):
    """A sequence, in the ledger's numbering of blocks and slots."""

    request: Request  # as it was before this step
    seq: Seq
    tokens: Ints
    table: Ints  # as long as its rows need
    slots: Ints  # of every position that it reads, its own rows included
    written: Ints  # where its rows go

    def blocks_kept(self) -> int:
        """The leading blocks that it has held since its last step."""
        if self.request.waiting:
            return 0
        shared = min(len(self.table), len(self.request.table))
        moved = self.table[:shared] != self.request.table[:shared]
        return int(moved.argmax()) if moved.any() else shared


class Rules:
    def __init__(self, pool: Pool, ledger: Ledger, requests: Sequence[Request]) -> None:
        self._pool = pool
        self._ledger = ledger
        self._requests = requests

    def short_table(self, seq: Seq) -> Mistake | None:
        needed = self._pool.blocks_for(seq.end)
        if len(seq.block_table) >= needed:
            return None
        return Mistake(
            "out_of_range",
            f"runs positions {seq.start} to {seq.end - 1}, which need {needed} blocks, and its block_table has "
            f"{len(seq.block_table)}",
        )

    def before_writes(self, step: int, access: Access) -> Mistake | None:
        return (
            self._preempted(step, access)
            or self.short_table(access.seq)
            or self._outside_pool(access)
            or self._other_prompt(access)
            or self._wrong_slot(access)
        )

    def after_writes(self, access: Access) -> Mistake | None:
        """All of a step's writes come before its reads, so a block may be hit in the step that fills it."""
        request, seq = access.request, access.seq
        position = self._ledger.first_wrong(access.slots, request.text)
        if position is None:
            return None
        column = position // self._pool.block_size
        slot = int(access.slots[position])
        writer = int(self._ledger.writers[slot])
        place = f"position {position} in block {seq.block_table[column]}"
        history = self._history(slot) + self._difference(slot, position, request)
        still_held = column < len(request.table) and request.table[column] == access.table[column]
        if position >= seq.start or (not request.waiting and still_held and position < request.end):
            if writer == request.index:
                return Mistake("single_owner", f"has block {seq.block_table[column]} twice in its table. {history}")
            return Mistake("single_owner", f"keeps {place}, which has been overwritten. {history}")
        if request.waiting and seq.start >= request.next_start:
            message = f"was preempted at step {request.preempted_at[-1]}, and resumes at position {seq.start}"
            return Mistake("preempted_runs", f"{message}, but {place} is not cached. {history}")
        admitted = request.last_step is None or request.waiting
        if writer == NOBODY or position >= (request.input_len if request.last_step is None else request.end):
            return Mistake("skipped_token", f"starts at position {seq.start}, and no step computed {place}. {history}")
        if not admitted and writer >= 0 and self._requests[writer].running:
            return Mistake("single_owner", f"now looks for {place}, which holds other KV. {history}")
        return Mistake("prefix_content", f"takes {place} as cached, and that holds other KV. {history}")

    def _preempted(self, step: int, access: Access) -> Mistake | None:
        request, start = access.request, access.seq.start
        if not request.waiting or start < request.next_start:
            return None
        if request.preempted_at[-1] == step:
            return Mistake("preempted_runs", f"is preempted in this step, and also runs in it from position {start}")
        column, offset = divmod(start, self._pool.block_size)
        if offset and column < len(request.table) and request.table[column] == access.table[column] >= 0:
            return Mistake(
                "preempted_runs",
                f"was preempted at step {request.preempted_at[-1]}, and goes on at position {start} with no "
                f"recompute, inside block {access.seq.block_table[column]} that it gave up",
            )
        return None

    def _outside_pool(self, access: Access) -> Mistake | None:
        if access.table.min() >= 0:
            return None
        column = int(access.table.argmin())
        return Mistake(
            "out_of_range",
            f"needs block {access.seq.block_table[column]} for position {column * self._pool.block_size}, and the "
            f"pool has blocks 0 to {self._pool.num_blocks - 1}",
        )

    def _other_prompt(self, access: Access) -> Mistake | None:
        seq = access.seq
        prompt = access.request.text.prompt[seq.start : seq.end]
        wrong = np.flatnonzero(prompt != access.tokens[: len(prompt)])
        if not len(wrong):
            return None
        row = int(wrong[0])
        return Mistake(
            "tokens",
            f"is fed token {seq.token_ids[row]} at position {seq.start + row}, where its prompt_token_ids has "
            f"{prompt[row]}",
        )

    def _wrong_slot(self, access: Access) -> Mistake | None:
        seq = access.seq
        if seq.slot_mapping is None:
            return None
        meant = access.slots[seq.start :]
        cached = self._ledger.keys[meant] == access.request.text.keys[seq.start : seq.end]
        needless = cached & (np.array(seq.slot_mapping) == -1)
        wrong = np.flatnonzero((access.written != meant) & ~needless)
        if not len(wrong):
            return None
        row = int(wrong[0])
        column, offset = divmod(seq.start + row, self._pool.block_size)
        block = seq.block_table[column]
        message = (
            f"writes position {seq.start + row} to slot {seq.slot_mapping[row]}, and its block_table puts it in slot "
            f"{block * self._pool.block_size + offset} (block {block})"
        )
        if access.written[row] < 0:
            return Mistake("slot_mapping", f"{message}. The write is outside the pool, so it is dropped")
        return Mistake("slot_mapping", f"{message}. {self._history(int(access.written[row]), 'The slot it writes')}")

    def _history(self, slot: int, subject: str = "That slot") -> str:
        writer = int(self._ledger.writers[slot])
        step = int(self._ledger.steps[slot])
        if writer == NOBODY:
            return f"{subject} was never written"
        if writer == PADDING:
            return f"{subject} was last written at step {step} by a padding row"
        request = self._requests[writer]
        return f"{subject} was last written at step {step} by {request.label}, which {request.fate_since(step)}"

    def _difference(self, slot: int, position: int, reader: Request) -> str:
        ledger = self._ledger
        if ledger.writers[slot] < 0:
            return ""
        if ledger.positions[slot] != position:
            return f". It holds position {ledger.positions[slot]}"
        if ledger.tokens[slot] != reader.text.tokens[position]:
            return f". It holds token {ledger.tokens[slot]}, not {reader.text.tokens[position]}"
        return ". It holds the same token, computed after other tokens"
