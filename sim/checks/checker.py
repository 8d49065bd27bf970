"""Watches a numeric run, has each finished request compared with the reference, and gives the verdict."""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from dataclasses import replace
from typing import TypedDict

import numpy as np

from sim.checks import distribution
from sim.checks.accesses import stray_accesses
from sim.checks.comparison import Comparison, Verdict
from sim.checks.findings import KEPT_FINDINGS, LISTED_FINDINGS, Finding, ListedFinding, first_of_each
from sim.checks.packing import Packed, pack, unpack
from sim.checks.prompt import reference_prompt
from sim.checks.slots import SlotHistory
from sim.core.errors import InputError
from sim.core.evidence import Forward, Transcript
from sim.core.records import Step
from sim.io import processes
from sim.models.loading import load_model
from sim.models.prompts import Prompts
from sim.scenario.schema import Scenario
from sim.workload.answers import Answers
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Ints

_KEPT_FORWARDS = 10_000
_TRACED_FINDINGS = 6  # the earliest, whose reads are followed back to a write
_BACKLOG = 16  # finished requests whose evidence may wait in memory


class Correctness(TypedDict):
    passed: bool
    checked_requests: int
    diverged_requests: int
    max_logit_error: float
    max_draft_logit_error: float
    near_ties: int
    output_digest: str
    distribution: distribution.Outcome | None
    not_covered: list[str]
    finding_count: int
    findings: list[ListedFinding]


def _compare(scenario: Scenario, spec: RequestSpec, tokens: Ints, transcript: Transcript) -> Verdict:
    model = load_model(scenario.numerics.model, scenario.numerics.kv_cache_dtype)
    return Comparison(scenario, model, spec, tokens, transcript).verdict()


def _compare_packed(scenario: Scenario, spec: RequestSpec, tokens: Ints, packed: Packed) -> Verdict:
    return _compare(scenario, spec, tokens, unpack(packed))


@contextmanager
def _reference_alive() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise InputError("The reference's process was killed, perhaps for memory. Lower workload.limit.") from None


class Checker:
    """It takes prompts from the workload and tokens from the steps' outputs, never from the executor's buffers."""

    def __init__(
        self,
        scenario: Scenario,
        spec_of: Callable[[int], RequestSpec],
        answers: Answers,
        prompts: Prompts,
        own_process: bool,
        is_endless: bool,
    ) -> None:
        """With `own_process`, the reference runs in another process while the simulation goes on.

        If the run `is_endless`, every request is checked, but only the first steps are kept to explain a finding.
        """
        self._most_forwards = _KEPT_FORWARDS if is_endless else math.inf
        self._most_violations = KEPT_FINDINGS if is_endless else math.inf
        self._scenario = scenario.model_copy(update={"workload": None})  # it is sent with every request
        self._spec_of = spec_of
        self.forwards: list[Forward] = []
        self.verdicts: MutableMapping[int, Verdict] = {}
        self.findings: list[Finding] = []  # earliest first, after `conclude`
        self.violations: list[Finding] = []  # every one, with the repeats that `findings` leaves out
        self.steps: list[Step] = []
        self._answers = answers
        self._prompts = prompts
        self._kernel_failure = ""
        self._pool = processes.start_pool(1) if own_process else None
        self._pending: list[Future[Verdict]] = []

    def start(self) -> None:
        """Fork the reference's process now, before the run starts a thread."""
        if self._pool:
            self._pool.submit(int)

    def on_step(self, step: Step) -> None:
        if len(self.forwards) < self._most_forwards:
            self.steps.append(step)

    def kernel_failed(self, message: str) -> None:
        """A user's kernel raised, or returned something unusable, in the forward now running."""
        self._kernel_failure = self._kernel_failure or message

    def on_forward(self, forward: Forward) -> None:
        if len(self.forwards) < self._most_forwards:
            self.forwards.append(forward)
        if len(self.violations) >= self._most_violations:
            return
        if self._kernel_failure:
            self.violations.append(
                Finding.in_forward(forward, "kernel", None, self._kernel_failure, kernel="attention")
            )
            self._kernel_failure = ""
        self.violations += stray_accesses(forward)

    def on_transcript(self, transcript: Transcript) -> None:
        request = transcript.request
        if not (emitted := self._answers.take(request)):  # aborted before its first token, or a finding already
            return
        spec = self._spec_of(request)
        tokens = np.concatenate([reference_prompt(spec, self._prompts), emitted])
        arguments = (self._scenario, replace(spec, turn=None), tokens)  # a turn refers to all before it
        if self._pool is None:
            self.verdicts[request] = _compare(*arguments, transcript)
            return
        with _reference_alive():
            self._pending.append(self._pool.submit(_compare_packed, *arguments, pack(transcript)))
            if len(self._pending) > _BACKLOG:
                self._pending[-_BACKLOG].result()

    def close(self) -> None:
        if self._pool:
            processes.stop_pool(self._pool, abandon=not all(future.done() for future in self._pending))

    def conclude(
        self, engine_findings: Sequence[Finding], completed: Collection[int], not_covered: list[str]
    ) -> Correctness:
        with _reference_alive():
            verdicts = [*self.verdicts.values(), *(future.result() for future in self._pending)]
        verdicts.sort(key=lambda verdict: verdict.request)
        self.verdicts = {verdict.request: verdict for verdict in verdicts}
        self.violations += self._among_the_forwards(engine_findings)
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
        found.sort(key=lambda finding: finding.rank)
        self.findings = first_of_each([*found, *self._unchecked(completed)])
        self.findings[:_TRACED_FINDINGS] = map(self._with_what_it_read, self.findings[:_TRACED_FINDINGS])
        outputs = json.dumps([verdict.token_ids for verdict in verdicts])
        return Correctness(
            passed=not self.findings,
            checked_requests=len(verdicts),
            diverged_requests=sum(verdict.diverged for verdict in verdicts),
            max_logit_error=max((error for verdict in verdicts for *_, error in verdict.errors), default=0.0),
            max_draft_logit_error=max((verdict.max_draft_error for verdict in verdicts), default=0.0),
            near_ties=sum(verdict.near_ties for verdict in verdicts),
            output_digest=hashlib.sha256(outputs.encode()).hexdigest(),
            distribution=test,
            not_covered=not_covered,
            finding_count=len(self.findings),
            findings=[finding.listed() for finding in self.findings[:LISTED_FINDINGS]],
        )

    def forward_of(self, finding: Finding) -> Forward | None:
        """None if its step never ran, or if it belongs to no one batch."""
        if not self.forwards or finding.check in ("distribution", "coverage"):
            return None
        forward = self.forwards[int(min(finding.order + 0.5, len(self.forwards) - 1))]
        return forward if (forward.replica, forward.step) == (finding.replica, finding.step) else None

    def slot_history(self, origin: Forward) -> SlotHistory:
        assert self._scenario.engine.block_size
        return SlotHistory(origin, self.forwards, self.steps, self._scenario.engine.block_size, self._spec_of)

    def _with_what_it_read(self, finding: Finding) -> Finding:
        """Attention that goes wrong on right inputs has mostly read a wrong slot."""
        forward = self.forward_of(finding)
        if not forward or finding.kernel != "attention" or finding.request is None or finding.check == "out_of_range":
            return finding
        history = self.slot_history(forward)
        if finding.check == "block_table" and not history.wrong_reads(finding.request):
            return finding
        return replace(finding, message=f"{finding.message}. {history.explain(finding.request)}")

    def _among_the_forwards(self, findings: Sequence[Finding]) -> Iterator[Finding]:
        """A scheduler's mistake comes just before its step's first forward. If there was none, it comes last."""
        first_forward = {(forward.replica, forward.step): forward.order for forward in reversed(self.forwards)}
        for finding in findings:
            order = first_forward.get((finding.replica, finding.step), math.inf)
            yield replace(finding, order=order - 0.5) if finding.stage == "scheduler" else finding

    def _unchecked(self, completed: Collection[int]) -> Iterator[Finding]:
        if missing := sorted(set(completed) - self.verdicts.keys()):
            message = (
                f"{len(missing)} of {len(completed)} completed requests were never checked: the executor was not "
                "told that they had finished, or kept their evidence"
            )
            theirs = (f for f in reversed(self.forwards) if any(piece.request == missing[0] for piece in f.pieces))
            last = next(theirs, None)
            yield Finding(
                "coverage", "scheduler", last.replica if last else 0, last.step if last else 0, missing[0], message
            )
