"""Keeps the steps that a reader will look for, in memory that does not grow with the length of the run."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sim.core.records import CohortRows, Step, StepOutput
from sim.workload.progress import RequestProgress

_SLOWEST_REQUESTS = 5  # by each of TTFT, TPOT and end-to-end latency
SLOWEST_STEPS = 20
STEPS_OF_A_REQUEST = 2000
_RECENT_STEPS = 4096  # of each replica, up to four
_LISTED_DECODERS = 8
_MOST_PAUSES = 100_000
_NO_OUTPUT = StepOutput({}, {})


class Wanted(NamedTuple):
    """What the user asked to keep."""

    step: tuple[int, int] | None = None  # a replica, and the step's number
    request: int | None = None


class Pause(NamedTuple):
    """From a preemption until the request is scheduled again."""

    request: int
    start_ns: int
    end_ns: int


class NotableSteps:
    """The slowest steps, those with findings, and those of the slowest requests.

    Which requests are slowest is known only when they end. So recent steps wait in a list, which is pruned later.
    Of a request that lasts longer than that list, only its prefill and preemption steps are sure to stay.
    """

    def __init__(self, requests: Sequence[RequestProgress], replicas: int, wanted: Wanted) -> None:
        self.wanted = wanted
        self.steps: list[Step] = []  # in the order in which they ended
        self.requests: list[int] = []  # whose steps are kept
        self.pauses: list[Pause] = []
        self._requests = requests
        self._window = _RECENT_STEPS * min(replicas, 4)
        self._recent: list[Step] = []
        self._finished: list[int] = []  # since the last pruning
        self._marked = [wanted.step] if wanted.step else []
        self._paused: dict[int, int] = {}  # since when, by request

    def mark(self, replica: int, step: int) -> None:
        self._marked.append((replica, step))

    def on_step(self, step: Step) -> None:
        batch = step.batch
        if batch.preempted or self._paused:
            self._follow_pauses(step)
        if step.finished:
            self._finished += step.finished
        self._recent.append(_without_decoders(step) if len(batch.decodes) > _LISTED_DECODERS else step)
        if len(self._recent) == 2 * self._window:
            self._prune(self._window)

    def close(self) -> None:
        self._prune(len(self._recent))

    def _follow_pauses(self, step: Step) -> None:
        for chunk in step.batch.prefills:
            if chunk.request in self._paused:
                self.pauses.append(Pause(chunk.request, self._paused.pop(chunk.request), step.scheduled_ns))
        if len(self.pauses) + len(self._paused) < _MOST_PAUSES:
            self._paused.update(dict.fromkeys(step.batch.preempted, step.scheduled_ns))

    def _prune(self, count: int) -> None:
        """Of the `count` oldest recent steps and those that were kept before, keep only the notable ones."""
        steps = self.steps + self._recent[:count]
        del self._recent[:count]
        self._rank_requests()
        slowest_first = sorted(steps, key=_longest_ns, reverse=True)
        kept = slowest_first[:SLOWEST_STEPS]
        for replica, number in self._marked:
            kept += [s for s in steps if s.number <= number < s.number + len(s.durations) and s.replica == replica]
        for index in self.requests:
            kept += self._steps_of(self._requests[index], slowest_first)[:STEPS_OF_A_REQUEST]
        for step in steps:
            for index in _prefilled_or_preempted(step):
                if index in self.requests or not self._requests[index].ended:
                    kept.append(step)
        kept_ids = set(map(id, kept))
        self.steps = [step for step in steps if id(step) in kept_ids]

    def rank_all_requests(self) -> None:
        """For a run whose steps were not observed."""
        self._finished = [request.index for request in self._requests]
        self._rank_requests()

    def _rank_requests(self) -> None:
        candidates = [self._requests[index] for index in sorted({*self.requests, *self._finished})]
        completed = [request for request in candidates if request.completed]
        self._finished = []
        slowest = [self.wanted.request] if self.wanted.request is not None else []
        for latency in (_end_to_end_ns, _ttft_ns, _tpot_ns):
            slowest += [request.index for request in heapq.nlargest(_SLOWEST_REQUESTS, completed, key=latency)]
        self.requests = list(dict.fromkeys(slowest))

    def _steps_of(self, request: RequestProgress, steps: Sequence[Step]) -> list[Step]:
        """The steps that the request's replica ran while the request was there."""
        start_ns = request.queued_ns
        end_ns = max(request.last_token_ns, request.left_ns) if request.ended else float("inf")
        replica = request.replica
        return [s for s in steps if s.replica == replica and s.end_ns > start_ns and s.start_ns < end_ns]


def _without_decoders(step: Step) -> Step:
    """The step with a count of its decoders in place of their chunks, to save memory."""
    batch = step.batch
    decoders = len(batch.decodes) + (batch.cohort.decoders if batch.cohort else 0)
    return replace(step, batch=replace(batch, decodes=(), cohort=CohortRows(decoders, 0, 0)), output=_NO_OUTPUT)


def _prefilled_or_preempted(step: Step) -> list[int]:
    return [*[chunk.request for chunk in step.batch.prefills], *step.batch.preempted]


def _longest_ns(step: Step) -> int:
    return step.durations[0]  # of a run of steps, the later ones are all decodes


def _end_to_end_ns(request: RequestProgress) -> int:
    return request.last_token_ns - request.sent_ns


def _ttft_ns(request: RequestProgress) -> int:
    return request.first_token_ns - request.sent_ns


def _tpot_ns(request: RequestProgress) -> float:
    return (request.last_token_ns - request.first_token_ns) / max(1, request.spec.output_len - 1)
