"""Replays a recording, one step at a time, and collects the findings."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from sim.scenario.schema import Numerics
from sim.studies.audit.device import Device, Rows
from sim.studies.audit.ledger import Access, Ledger
from sim.studies.audit.recording import Recording, Step
from sim.studies.audit.requests import Request, Requests
from sim.studies.audit.rules import Mistake, Rules
from sim.studies.audit.steps import StepLog
from sim.studies.audit.survey import survey

PENDING_ROWS = 400_000  # that wait for the reference; past it, the requests that ran longest ago are compared


class Found(NamedTuple):
    request: Request
    step: int
    line: int
    stage: str
    mistake: Mistake


class Replay:
    def __init__(self, recording: Recording, numerics: Numerics) -> None:
        self.recording = recording
        self.survey = survey(recording, numerics.max_minutes)
        self.requests = Requests()
        self.log = StepLog(recording.pool, self.survey)
        self.compared_rows = 0
        # A request's later mistakes mostly follow from its first, so each of these keeps only that.
        self.mistakes: dict[Request, Found] = {}
        self.divergences: dict[Request, Found] = {}

        self._tolerance = numerics.logit_tolerance
        self._ledger = Ledger(recording.pool, self.survey.blocks, self.requests.all)
        self._rules = Rules(recording.pool, self._ledger)
        self._device = Device(len(self.survey.blocks), recording.pool.block_size)
        self._pending: dict[Request, list[Rows]] = {}  # the request that ran longest ago is first
        self._pending_rows = 0

    @property
    def findings(self) -> list[Found]:
        """Earliest first. In a step, a mistake comes before the wrong values that it causes."""
        return sorted([*self.mistakes.values(), *self.divergences.values()], key=lambda found: found.step)

    def run(self, progress: Callable[[int, int], None] | None) -> None:
        with threadpool_limits(1, "blas"), np.errstate(all="ignore"):  # a NaN is for the checks to report
            # An engine that is still running may have added lines since the survey.
            for number, step in zip(range(self.survey.steps), self.recording.steps()):
                self._step(step)
                if progress:
                    progress(number + 1, self.survey.steps)
            while self._pending:
                self._compare_oldest()

    def _step(self, step: Step) -> None:
        mistakes_before = len(self.mistakes)
        requests = self.requests.begin(step)
        accesses = self._write(step, requests)
        for access in accesses:
            if access.request not in self.mistakes:
                self._report(step, access.request, self._rules.first_mistake(step.number, access))
        outputs = self._device.forward(step.number, accesses) if accesses else []
        for (request, seq, *_), hidden in zip(accesses, outputs):
            pending = self._pending.pop(request, [])
            self._pending[request] = pending  # moved to the end
            pending.append(Rows(step.number, step.line, seq.start, request.keys[seq.start : seq.end].copy(), hidden))
            self._pending_rows += len(hidden)
            request.ran(step.number, seq)
        self.log.add(step, requests, failing=len(self.mistakes) > mistakes_before)
        while self._pending_rows > PENDING_ROWS:
            self._compare_oldest()

    def _write(self, step: Step, requests: list[Request]) -> list[Access]:
        """Enters the step's rows in the ledger. A sequence that no worker could run is reported and left out."""
        accesses: dict[Request, Access] = {}
        for request, seq in zip(requests, step.seqs):
            if request in accesses:
                self._report(step, request, Mistake("invalid_batch", "is listed twice in this step"))
            elif mistake := self._rules.cannot_run(request, seq):
                self._report(step, request, mistake)
            else:
                request.feed(seq)
                accesses[request] = self._ledger.access(request, seq)
                self._ledger.write(step.number, accesses[request])
        return list(accesses.values())

    def _report(self, step: Step, request: Request, mistake: Mistake | None) -> None:
        if mistake:
            self.mistakes.setdefault(request, Found(request, step.number, step.line, "scheduler", mistake))

    def _compare_oldest(self) -> None:
        request = next(iter(self._pending))
        pending = self._pending.pop(request)
        self._pending_rows -= sum(len(rows.hidden) for rows in pending)
        for rows, errors in self._device.errors(request, pending):
            self.compared_rows += len(errors)
            worst = float(errors.max())
            request.max_logit_error = max(worst, request.max_logit_error or 0.0)
            if worst > self._tolerance and request not in self.divergences:
                position = rows.start + int((errors > self._tolerance).argmax())
                message = f"has logits that differ from the reference by up to {worst:.3g}, from position {position}"
                self.divergences[request] = Found(request, rows.step, rows.line, "base", Mistake("logits", message))
