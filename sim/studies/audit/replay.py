"""Replays a recording, one step at a time, and collects the findings."""

from typing import NamedTuple

import numpy as np

from sim.core.evidence import Piece
from sim.models.weights import Model
from sim.studies.audit.device import Device, Rows
from sim.studies.audit.ledger import Ledger
from sim.studies.audit.recording import Pool, Seq, Step
from sim.studies.audit.requests import Request, Requests
from sim.studies.audit.rules import Access, Mistake, Rules
from sim.studies.audit.survey import MAX_LENGTH, Survey
from sim_kernels.arrays import Ints

PENDING_ROWS = 400_000  # that wait for the reference; past it, the requests that ran longest ago are compared


class Found(NamedTuple):
    request: Request
    step: int
    line: int
    stage: str
    mistake: Mistake


class Replay:
    def __init__(self, pool: Pool, survey: Survey, model: Model, tolerance: float) -> None:
        self._pool = pool
        self._tolerance = tolerance
        self._ledger = Ledger(survey.blocks, pool.block_size)
        self._device = Device(model, len(survey.blocks), pool.block_size)
        self.requests = Requests(self._compare)
        self._rules = Rules(pool, self._ledger, self.requests.all)
        self._pending: dict[Request, list[Rows]] = {}  # the request that ran longest ago is first
        self._pending_rows = 0
        # A request's later mistakes mostly follow from its first, so each of these keeps only that.
        self.mistakes: dict[Request, Found] = {}
        self.divergences: dict[Request, Found] = {}
        self.compared_rows = 0
        self.inexact: set[Request] = set()

    def step(self, step: Step) -> list[tuple[Request, Seq]]:
        """Returns the sequences that have rows, in the file's order."""
        listed = [(request, seq) for request, seq in zip(self.requests.begin(step), step.seqs) if seq.token_ids]
        # Lowest start first, so that a hit on a block that this step fills finds the block filled.
        accesses = sorted(self._runnable(step, listed), key=lambda access: access.seq.start)
        for access in accesses:
            self._write(step, access)
        padding = self._ledger.own_slots(np.array(step.padding_slots, np.int64))
        self._ledger.write_padding(padding, step.number)
        for access in accesses:
            if access.request not in self.mistakes:
                self._report(step, access.request, self._rules.after_writes(access))
        if accesses:
            self._forward(step, accesses, padding)
        for access in accesses:
            access.request.ran(step.number, access.seq, access.table)
        self.requests.end(step)
        while self._pending_rows > PENDING_ROWS:
            self._compare(next(iter(self._pending)))
        return listed

    def conclude(self) -> list[Found]:
        """Every finding, earliest first. In a step, a mistake comes before the wrong values that it causes."""
        for request in list(self._pending):
            self._compare(request)
        return sorted([*self.mistakes.values(), *self.divergences.values()], key=lambda found: found.step)

    def _report(self, step: Step, request: Request, mistake: Mistake | None) -> None:
        if mistake:
            self.mistakes.setdefault(request, Found(request, step.number, step.line, "scheduler", mistake))

    def _runnable(self, step: Step, listed: list[tuple[Request, Seq]]) -> list[Access]:
        accesses: dict[Request, Access] = {}
        for request, seq in listed:
            if request in accesses:
                self._report(step, request, Mistake("invalid_batch", "is listed twice in this step"))
            elif request.retired:
                message = f"finished at step {request.finished_at}, and runs again with no new prompt_token_ids"
                self._report(step, request, Mistake("output_length", message))
            elif seq.end > MAX_LENGTH:
                self._report(step, request, self._rules.short_table(seq))
            else:
                accesses[request] = self._access(request, seq)
        return list(accesses.values())

    def _access(self, request: Request, seq: Seq) -> Access:
        ledger = self._ledger
        needed = self._pool.blocks_for(seq.end)
        recorded = seq.block_table[:needed] + [-1] * (needed - len(seq.block_table))
        table = ledger.own_blocks(np.array(recorded, np.int64))
        slots = ledger.slots_of(table, seq.end)
        if seq.slot_mapping is None:
            written = np.maximum(slots[seq.start :], -1)
        else:
            written = ledger.own_slots(np.array(seq.slot_mapping, np.int64))
        return Access(request, seq, np.array(seq.token_ids, np.int64), table, slots, written)

    def _write(self, step: Step, access: Access) -> None:
        request, start = access.request, access.seq.start
        self._learn_from_hit(access)
        self._compare_before_change(request, start, access.tokens)
        request.text.place(start, access.tokens)
        self._report(step, request, self._rules.before_writes(step.number, access))
        self._ledger.write(access.written, start, request.text, request.index, step.number)

    def _learn_from_hit(self, access: Access) -> None:
        """A cache hit may cover tokens that the recording never showed: placeholders, or output not yet fed back."""
        request, text = access.request, access.request.text
        start = access.seq.start
        kept = access.blocks_kept() * self._pool.block_size
        if kept >= start:
            return
        has_output = request.last_step is not None
        open_from = max(text.certain, kept) if has_output else start
        slots = access.slots[: self._ledger.could_be(access.slots[:start], text, open_from)]
        tokens, keys = self._ledger.tokens[slots], self._ledger.keys[slots]
        if not np.array_equal(keys, text.keys[: len(keys)]):
            self._compare(request)
            text.adopt(tokens, keys)

    def _compare_before_change(self, request: Request, start: int, tokens: Ints) -> None:
        change = request.text.first_change(start, tokens)
        if change is not None and change < request.text.certain:
            self._compare(request)

    def _forward(self, step: Step, accesses: list[Access], padding: Ints) -> None:
        # The decode kernels take only a batch's last rows, and the ledger's order must hold.
        prefill = any(access.seq.start < access.request.input_len for access in accesses)
        pieces = [
            Piece(access.request.index, access.seq.start, len(access.tokens), prefill, tuple(access.table.tolist()))
            for access in accesses
        ]
        tokens = np.concatenate([access.tokens for access in accesses])
        slots = np.concatenate([*(access.written for access in accesses), padding])
        for access, hidden in zip(accesses, self._device.forward(step.number, pieces, tokens, slots)):
            request, seq = access.request, access.seq
            if not request.text.exact:
                self.inexact.add(request)
                continue
            pending = self._pending.pop(request, [])
            pending.append(
                Rows(step.number, step.line, seq.start, request.text.keys[seq.start : seq.end].copy(), hidden)
            )
            self._pending[request] = pending
            self._pending_rows += len(hidden)

    def _compare(self, request: Request) -> None:
        if not (pending := self._pending.pop(request, None)):
            return
        self._pending_rows -= sum(len(rows.hidden) for rows in pending)
        for rows, errors in self._device.errors(request.text, pending):
            self.compared_rows += len(errors)
            worst = float(errors.max())
            request.max_logit_error = max(worst, request.max_logit_error or 0.0)
            if worst > self._tolerance and request not in self.divergences:
                position = rows.start + int((errors > self._tolerance).argmax())
                message = f"has logits that differ from the reference by up to {worst:.3g}, from position {position}"
                self.divergences[request] = Found(request, rows.step, rows.line, "base", Mistake("logits", message))
