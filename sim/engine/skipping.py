"""Lets one flight stand for a run of equal steps, so that the run costs the events of a single step."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from msgspec.structs import replace
from simpy import Environment

from sim.core.protocols import CanFastForward, CostModel, SteadySteps
from sim.core.records import CohortOutput, Request
from sim.engine.clock import Mailbox, now_ns
from sim.engine.flight import Flight, Timeline


class StepSkipper:
    """Stretches the oldest flight over the skipped steps. A second flight is moved to follow the last of them."""

    def __init__(self, env: Environment, in_flight: Sequence[Timeline], inbox: Mailbox, stage: int) -> None:
        """A flight is delivered to `inbox` when stage number `stage` ends."""
        self._env = env
        self._in_flight = in_flight
        self._inbox = inbox
        self._stage = stage
        self._start_ns = 0
        self._durations: list[int] = []  # of each step that the flights may come to stand for

    def begin(self, now: int, repeats: list[int]) -> None:
        """Start a run. `repeats` has the price, host time included, of each step after the newest flight."""
        oldest = self._in_flight[0]
        newest = self._in_flight[-1]
        durations = [oldest.ends[-1] - now]
        if newest is not oldest:
            # Each step's host time must pass wholly during the step before, or the steps would not be equal.
            host_ns = newest.cost.host_ns
            durations.append(newest.ends[-1] - oldest.ends[-1])
            repeats = [total - host_ns for total in repeats]
            if oldest.ends[0] > now or newest.ends[0] > oldest.ends[-1] or host_ns > min(durations[1], *repeats):
                return
        self._start_ns = now
        self._durations = durations + repeats
        self._stretch(1 + len(repeats))

    def cut_short(self) -> None:
        """End the run, if there is one, with the step that is running now."""
        if durations := self._in_flight[0].durations:
            steps = 1 + bisect_left(list(accumulate(durations)), now_ns(self._env) - self._start_ns)
            if steps < len(durations):
                self._stretch(steps)

    def _stretch(self, steps: int) -> None:
        oldest = self._in_flight[0]
        oldest.durations = self._durations[:steps]
        end_ns = self._start_ns + sum(oldest.durations)
        self._move_end(oldest, end_ns)
        if len(self._in_flight) > 1:
            self._move_end(self._in_flight[1], end_ns + self._durations[steps])

    def _move_end(self, flight: Timeline, end_ns: int) -> None:
        shift = end_ns - flight.ends[-1]
        flight.ends = ends = flight.ends.copy()  # the step behind it keeps the old ones
        for place in range(self._stage, len(ends)):
            ends[place] += shift
        if flight.delivery:  # else it is still being launched
            self._inbox.cancel(flight.delivery)
            flight.delivery = self._inbox.put(flight, ends[self._stage])


class RepeatFinder:
    """Finds and prices the passes of one scheduler that would repeat its newest batch, and commits them."""

    def __init__(self, scheduler: CanFastForward, cost_model: CostModel, in_flight: deque[Flight], depth: int) -> None:
        self._scheduler = scheduler
        self._cost_model = cost_model
        self._in_flight = in_flight
        self._depth = depth
        self._prefill_attention_ns: list[int] = []  # in each step of the run but the first

    def find(self) -> SteadySteps | None:
        """The steps that would repeat the newest batch, if any. The caller has checked that it has no decode chunk."""
        newest = self._in_flight[-1]
        batch = newest.batch
        if len(batch.prefills) > 1 or batch.preempted or batch.received or not (batch.cohort and batch.cohort.decoders):
            return None
        if self._depth > 1 and not _equal_decodes(self._in_flight[0], newest):
            return None
        return self._scheduler.steady_steps(batch)

    def price(self, steady: SteadySteps) -> list[int]:
        totals, self._prefill_attention_ns = self._cost_model.price_repeats(self._in_flight[-1].batch, steady)
        return totals

    def undisturbed_by(self, request: Request) -> bool:
        """Whether the run of steps that is under way can go on after this arrival."""
        return self._scheduler.stays_steady(self._in_flight[0].batch, request)

    def commit(self, flight: Flight) -> CohortOutput:
        if not flight.durations:
            return self._scheduler.commit_cohort(flight.batch, 1)
        steps = len(flight.durations)
        if flight.batch.prefills:
            total_ns = flight.cost.prefill_attention_ns + sum(self._prefill_attention_ns[: steps - 1])
            flight.cost = replace(flight.cost, prefill_attention_ns=total_ns)
        return self._scheduler.commit_cohort(flight.batch, steps)


def _equal_decodes(oldest: Flight, newest: Flight) -> bool:
    """Whether two steps in flight hold the same cohort and nothing else."""
    if oldest is newest or newest.batch.prefills:
        return False
    batch = oldest.batch
    if batch.prefills or batch.decodes or batch.preempted or batch.received:
        return False
    return batch.limit == newest.batch.limit and oldest.cost.decoders == newest.cost.decoders
