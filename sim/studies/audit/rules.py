"""What one sequence of a step may get wrong, and how each mistake is worded."""

from typing import NamedTuple

import numpy as np

from sim.studies.audit.ledger import Access, Ledger
from sim.studies.audit.recording import Pool, Seq
from sim.studies.audit.requests import Request


class Mistake(NamedTuple):
    check: str
    message: str


class Rules:
    """Each request is as it was before the step, except that its text has the step's rows."""

    def __init__(self, pool: Pool, ledger: Ledger) -> None:
        self._pool = pool
        self._ledger = ledger

    def cannot_run(self, request: Request, seq: Seq) -> Mistake | None:
        table = seq.blocks(self._pool)
        room = len(table) * self._pool.block_size
        if room < seq.end and seq.start > len(request.tokens):
            message = f"starts at position {seq.start}, and no step computed position {len(request.tokens)}"
            return Mistake("skipped_token", message)
        if room < seq.end:
            return Mistake("out_of_range", f"runs position {seq.end - 1}, and its table has room for {room} tokens")
        if min(table) < 0 or max(table) >= self._pool.num_blocks:
            block = min(table) if min(table) < 0 else max(table)
            return Mistake("out_of_range", f"uses block {block}, and the pool has {self._pool.num_blocks} blocks")
        return None

    def first_mistake(self, step: int, access: Access) -> Mistake | None:
        """All of a step's writes come before its reads, so a block may be hit in the step that fills it."""
        return (
            self._after_its_end(step, access.request)
            or self._without_recompute(step, access)
            or self._other_prompt(access.request, access.seq)
            or self._wrong_write(access)
            or self._wrong_read(access)
        )

    def _after_its_end(self, step: int, request: Request) -> Mistake | None:
        """An asynchronous engine may run one step too many."""
        if request.finished_at is None or step <= request.finished_at + 1:
            return None
        return Mistake("output_length", f"finished at step {request.finished_at}, and still runs")

    def _without_recompute(self, step: int, access: Access) -> Mistake | None:
        request, start = access.request, access.seq.start
        if not (request.waiting and request.preempted_at) or start < request.next_start:
            return None
        if request.preempted_at[-1] == step:
            return Mistake("preempted_runs", f"is preempted in this step, and also runs in it from position {start}")
        if start % self._pool.block_size and self._ledger.writer(access.read[start - 1]) is request:
            message = f"was preempted at step {request.preempted_at[-1]}, and goes on at position {start}"
            return Mistake("preempted_runs", f"{message} with no recompute, inside a block that it gave up")
        return None

    def _other_prompt(self, request: Request, seq: Seq) -> Mistake | None:
        prompt = request.prompt[seq.start : seq.end].tolist()
        for position, (fed, given) in enumerate(zip(seq.token_ids, prompt), seq.start):
            if fed != given:
                return Mistake("tokens", f"is fed token {fed} at position {position}, where its prompt has {given}")
        return None

    def _wrong_write(self, access: Access) -> Mistake | None:
        """A row may skip its write, with slot -1, if its KV is there already."""
        seq = access.seq
        if seq.slot_mapping is None:
            return None
        first_wrong = self._ledger.first_wrong(access)
        for row in np.flatnonzero(access.written != access.read[seq.start :]).tolist():
            position = seq.start + row
            if seq.slot_mapping[row] != -1 or position == first_wrong:
                column, offset = divmod(position, self._pool.block_size)
                meant = seq.block_table[column] * self._pool.block_size + offset
                message = f"writes position {position} to slot {seq.slot_mapping[row]}"
                return Mistake("slot_mapping", f"{message}, and its block_table puts it in slot {meant}")
        return None

    def _wrong_read(self, access: Access) -> Mistake | None:
        request, seq = access.request, access.seq
        if (position := self._ledger.first_wrong(access)) is None:
            return None
        slot = access.read[position]
        writer = self._ledger.writer(slot)
        place = f"position {position} in block {seq.block_table[position // self._pool.block_size]}"
        history = self._ledger.history(slot, request, position)
        resumed = ""
        if request.waiting and request.preempted_at:
            resumed = f"was preempted at step {request.preempted_at[-1]}. Now it "

        computed = request.input_len if request.last_step is None else request.computed
        if position < seq.start and (writer is None or position >= computed):
            message = f"{resumed}starts at position {seq.start}, and no step computed {place}. {history}"
            return Mistake("skipped_token", message)
        if position >= seq.start or request.goes_on(seq):
            return Mistake("single_owner", f"keeps {place}, and other KV was written there. {history}")
        return Mistake("prefix_content", f"{resumed}takes {place} as cached, and that holds other KV. {history}")
