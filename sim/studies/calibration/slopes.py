"""How a run's mean latencies depend on the coefficients, from one simulation.

A latency is the sum of the steps that its requests sat through. A few of those steps are kept, each with the number
of times that it counts. Pricing them again gives the latency by coefficient, for any coefficients that would leave the
schedule about the same.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from sim.assembly.setup import Setup
from sim.assembly.simulation import Simulation
from sim.core.records import Batch, Step
from sim.core.settings import Role
from sim.cost.frontend import frontend_times
from sim.cost.steps import StepPricer
from sim.cost.terms import TERMS, Times, no_time
from sim.results.latencies import Doubles

_MOMENTS = 400  # at which the running step is looked up
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples spread evenly between 0 and 1
_IS_HOST = np.isin(TERMS, ["step_us", "sequence_us"])


class RankStep(NamedTuple):
    start_ns: int
    end_ns: int
    tokens: int
    batch: Batch


class Sample(NamedTuple):
    role: Role
    steps: Sequence[RankStep]  # one, or one for each busy rank of engines that step together
    times: float  # that it counts in the mean


class Slopes(NamedTuple):
    """Of one latency."""

    samples: Sequence[Sample]
    has_frontend: bool
    rest_ms: float  # that no coefficient sets, such as a transfer


class StepRecorder:
    def __init__(self) -> None:
        self.steps: dict[int, list[RankStep]] = {}  # by replica
        self.prefilled_on: dict[int, int] = {}  # by request

    def on_step(self, step: Step) -> None:
        batch = step.batch
        for chunk in batch.prefills:
            self.prefilled_on.setdefault(chunk.request, step.replica)
        if batch.cohort and len(step.durations) > 2:  # the middle step stands for the run
            grown = batch.cohort.decoders * (len(step.durations) // 2)
            batch = replace(batch, cohort=replace(batch.cohort, context=batch.cohort.context + grown))
        tokens = step.cost.decode_rows + step.cost.prefill_rows
        self.steps.setdefault(step.replica, []).append(RankStep(step.start_ns, step.end_ns, tokens, batch))


def slopes_of(
    run: Simulation, recorder: StepRecorder, weights: NDArray[np.int64], has_frontend: bool
) -> dict[str, Slopes]:
    """Each request counts `weights` times in a mean. `has_frontend` says that coefficients set the front end's time."""
    done = [request for request in run.requests if request.completed]
    decoding = [request for request in done if request.spec.output_len > 1]
    sampler = _Sampler(run, recorder)

    spans = [(recorder.prefilled_on[r.index], r.queued_ns, r.first_token_ns) for r in done]
    shares = weights[[r.index for r in done]] / weights[[r.index for r in done]].sum()
    samples, rest_ms = sampler.sample(spans, shares)
    rest_ms += float(shares @ [r.queued_ns - r.sent_ns for r in done]) / 1e6
    if has_frontend:
        rest_ms -= run.setup.scenario.frontend.latency_ms or 0
    slopes = {"mean_ttft_ms": Slopes(samples, has_frontend, max(0, rest_ms))}
    if decoding:
        spans = [(r.replica, r.first_token_ns, r.last_token_ns) for r in decoding]
        shares = weights[[r.index for r in decoding]] / weights[[r.index for r in decoding]].sum()
        samples, rest_ms = sampler.sample(spans, shares / [r.spec.output_len - 1 for r in decoding])
        slopes["mean_tpot_ms"] = Slopes(samples, False, rest_ms)
    return slopes


class _Sampler:
    def __init__(self, run: Simulation, recorder: StepRecorder) -> None:
        self._run = run
        self._steps = recorder.steps

    def sample(self, spans: list[tuple[int, int, int]], weights: Doubles) -> tuple[list[Sample], float]:
        """The steps within spans of time on replicas, and the milliseconds in which none ran."""
        ends = np.cumsum(weights * [end - start for _, start, end in spans])
        each_ns = float(ends[-1]) / _MOMENTS
        alike: dict[tuple[Role, int, int], list[list[RankStep]]] = {}
        idle = 0
        for n, index in enumerate(np.searchsorted(ends, (np.arange(_MOMENTS) + 0.5) * each_ns)):
            replica, start, end = spans[index]
            if steps := self._running(replica, start + (end - start) * ((n + 1) * _GOLDEN_RATIO % 1)):
                size = round(1.5 * math.log2(1 + max(step.tokens for step in steps)))
                prefills = sum(bool(step.batch.prefills) for step in steps).bit_length()
                alike.setdefault((self._role(replica), size, prefills), []).append(steps)
            else:
                idle += 1
        samples = []
        for (role, _, _), found in alike.items():
            middle = sorted(found, key=lambda steps: sum(step.tokens for step in steps))[len(found) // 2]
            step_ns = float(_step_times(self._run.setup.for_role(role), middle).sum())
            samples.append(Sample(role, middle, len(found) * each_ns / step_ns))
        return samples, idle * each_ns / 1e6

    def _role(self, replica: int) -> Role:
        return self._run.engines[replica].replica.settings.role

    def _running(self, replica: int, time_ns: float) -> list[RankStep]:
        role = self._role(replica)
        deployment = self._run.setup.for_role(role).deployment
        ranks = deployment.dp if deployment.steps_together else 1
        first_of_role = next(n for n in range(replica + 1) if self._role(n) == role)
        first = replica - (replica - first_of_role) % ranks
        running = []
        for rank in range(first, first + ranks):
            steps = self._steps.get(rank, [])
            place = bisect_left(steps, time_ns, key=lambda step: step.end_ns)
            if place < len(steps) and steps[place].start_ns <= time_ns:
                running.append(steps[place])
        return running


def _step_times(setup: Setup, steps: Sequence[RankStep]) -> Times:
    cost, deployment = setup.cost, setup.deployment
    largest = max(steps, key=lambda step: step.tokens)
    times = StepPricer(cost).times(largest.batch)
    if deployment.steps_together:
        group_tokens = sum(step.tokens for step in steps) + deployment.dp - len(steps)
        times += cost.shared_experts(group_tokens) - cost.shared_experts(largest.tokens * deployment.dp)
    if not setup.scenario.engine.async_scheduling:
        return times
    return max(times * _IS_HOST, times * ~_IS_HOST, key=np.sum)


def ms_by_term(setup: Setup, slopes: Slopes) -> Times:
    """With `slopes.rest_ms`, these add up to the latency under that setup's coefficients."""
    total = no_time()
    for role, steps, times in slopes.samples:
        total += times * _step_times(setup.for_role(role), steps)
    if slopes.has_frontend:
        total += frontend_times(setup.cost, is_split=setup.scenario.cluster.prefill_replicas > 0)
    return total / 1e6
