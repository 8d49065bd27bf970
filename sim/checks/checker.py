"""Watches a numeric run, and gives its verdict."""

import hashlib
import json
import os
import traceback
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from typing import Any

from sim.checks import distribution, invariants
from sim.checks.accesses import stray_accesses
from sim.checks.comparison import Comparison, Verdict
from sim.checks.findings import STAGES, Finding
from sim.core.errors import InputError
from sim.engine.request import Batch
from sim.engine.scheduler import Scheduler
from sim.executors.evidence import Forward, Transcript
from sim.io import processes
from sim.models.loading import load_model
from sim.scenario.schema import Scenario
from sim.workload.spec import RequestSpec

_LISTED_FINDINGS = 200
_BACKLOG = 16  # finished requests whose evidence may wait in memory


def _compare(scenario: Scenario, transcript: Transcript) -> Verdict:
    return Comparison(scenario, load_model(scenario.numerics.model), transcript).verdict()


@contextmanager
def _reference_alive() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise InputError("The reference's process was killed, perhaps for memory. Lower workload.limit.") from None


class Checker:
    """With `apart`, the reference runs in a process of its own while the simulation goes on."""

    def __init__(self, scenario: Scenario, apart: bool) -> None:
        self._scenario = scenario.model_copy(update={"workload": None})  # it is sent with every request
        self.forwards: list[Forward] = []
        self.verdicts: dict[int, Verdict] = {}
        self.findings: list[Finding] = []  # earliest first, after `conclude`
        self.violations: list[Finding] = []  # every one, with the repeats that `findings` leaves out
        self._writers: dict[int, dict[int, RequestSpec]] = {}  # by replica: whose prompt each block holds
        self._now = (0, 0)
        self._pool = processes.start_pool(1) if apart else None
        self._pending: list[Future[Verdict]] = []

    def batch(self, replica: int, scheduler: Scheduler, batch: Batch) -> None:
        self._now = replica, batch.step
        writers, size = self._writers.setdefault(replica, {}), scheduler.pool.block_size
        found = [*invariants.conservation(scheduler), *invariants.ownership(scheduler, batch)]
        found += invariants.budgets(scheduler, batch)
        for chunk in batch.prefills:
            found += invariants.prefix_content(chunk.request, writers, size)
        for request, start, rows, _ in batch.prefills + batch.decodes:
            writers.update(dict.fromkeys(request.table[start // size : (start + rows) // size + 1], request.spec))
        self.report(replica, batch.step, found)

    def received(self, replica: int, blocks: Iterable[int], spec: RequestSpec) -> None:
        """Blocks were filled by a copy from another replica."""
        self._writers.setdefault(replica, {}).update(dict.fromkeys(blocks, spec))

    def report(self, replica: int, step: int, violations: Iterable[invariants.Violation]) -> None:
        for check, request, message in violations:
            self.violations.append(
                Finding(check, "scheduler", replica, step, request, message, len(self.forwards) - 0.5)
            )

    def kernel_failed(self, message: str) -> None:
        """A user's kernel raised, or returned something unusable, in the forward now running."""
        self.violations.append(
            Finding("kernel", "base", *self._now, None, message, len(self.forwards), kernel="attention")
        )

    def crashed(self, error: BaseException) -> None:
        """The engine's own code raised, as it may while somebody is changing it."""
        frames = traceback.extract_tb(error.__traceback__)
        stage = next((frame.name for frame in frames if frame.name in STAGES), "scheduler")
        calls = ", from ".join(f"{os.path.basename(f.filename)} line {f.lineno}" for f in reversed(frames[-3:]))
        message = f"the engine raised {type(error).__name__}: {error} (at {calls})"
        self.violations.append(Finding("crash", stage, *self._now, None, message, len(self.forwards)))

    def forward(self, forward: Forward) -> None:
        self.forwards.append(forward)
        self.violations += stray_accesses(forward)

    def finish(self, transcript: Transcript) -> None:
        if self._pool is None:
            self.verdicts[transcript.index] = _compare(self._scenario, transcript)
            return
        with _reference_alive():
            self._pending.append(self._pool.submit(_compare, self._scenario, transcript))
            if len(self._pending) > _BACKLOG:
                self._pending[-_BACKLOG].result()

    def close(self) -> None:
        if self._pool:
            processes.stop_pool(self._pool, abandon=not all(future.done() for future in self._pending))

    def conclude(self) -> dict[str, Any]:
        """The summary's `correctness`."""
        with _reference_alive():
            verdicts = [*self.verdicts.values(), *(future.result() for future in self._pending)]
        verdicts.sort(key=lambda verdict: verdict.request)
        self.verdicts = {verdict.request: verdict for verdict in verdicts}
        found = self.violations + [finding for verdict in verdicts for finding in verdict.findings]
        evidence = [verdict.evidence for verdict in verdicts if verdict.evidence]
        test = distribution.conclude(evidence) if evidence else None
        if test and test["differs"] and test["top_p_shift"] is None:
            message = (
                f"over {test['tokens']} tokens, the output does not follow the base's distribution: it leans on "
                f"{test['leans_on']} (evidence 1e{test['log10_evidence']:.0f} to 1)"
            )
            last = max((item.last for item in evidence), key=lambda forward: forward.order)
            found.append(Finding.in_forward(last, "distribution", None, message, stage="verify", kernel="sampling"))
        firsts: dict[tuple[str, str, int | None], Finding] = {}
        for finding in sorted(found, key=lambda finding: finding.rank):
            firsts.setdefault((finding.check, finding.stage, finding.request), finding)
        self.findings = list(firsts.values())
        outputs = json.dumps([verdict.token_ids for verdict in verdicts])
        return {
            "passed": not self.findings,
            "checked_requests": len(verdicts),
            "diverged_requests": sum(verdict.diverged for verdict in verdicts),
            "max_logit_error": max((error for verdict in verdicts for *_, error in verdict.errors), default=0.0),
            "max_draft_logit_error": max((verdict.max_draft_error for verdict in verdicts), default=0.0),
            "near_ties": sum(verdict.near_ties for verdict in verdicts),
            "output_digest": hashlib.sha256(outputs.encode()).hexdigest(),
            "distribution": test,
            "finding_count": len(self.findings),
            "findings": [finding.summary() for finding in self.findings[:_LISTED_FINDINGS]],
        }
