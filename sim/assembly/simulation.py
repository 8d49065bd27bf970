"""Assembles arrivals, replicas and executors for a scenario, and runs them."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from simpy import Environment

from sim.assembly.setup import Setup
from sim.checks import invariants
from sim.cluster.routers import Router
from sim.core import limits
from sim.core.errors import InputError
from sim.engine.arrivals import Arrivals
from sim.engine.cohort import Cohort
from sim.engine.gaps import Gaps
from sim.engine.parts import EngineParts
from sim.engine.policies import POLICIES
from sim.engine.prefix_cache import assign_spans
from sim.engine.replica import Replica
from sim.engine.request import Request
from sim.engine.scheduler import Scheduler
from sim.engine.stages import Executor, stage_order
from sim.engine.step_log import StepLog
from sim.executors.timing import TimingExecutor
from sim.scenario.schema import Scenario
from sim.workload.build import Requests, build

if TYPE_CHECKING:
    from sim.assembly.numeric_run import NumericRun

Progress = Callable[[int, int], None]
"""Told the requests that have ended, and how many there are."""


def build_workload(scenario: Scenario) -> Requests:
    def tokenise(text: str) -> Sequence[int]:
        from sim.models.loading import load_model

        return load_model(scenario.numerics.model).encode(text)

    return build(scenario.workload, scenario.seed, tokenise)


class Simulation:
    """`accepted` replays a numeric run's accepted counts in timing mode. `stepwise` turns off step skipping."""

    def __init__(
        self,
        setup: Setup,
        workload: Requests | None = None,
        accepted: Sequence[Sequence[int]] | None = None,
        stepwise: bool = False,
    ) -> None:
        self.setup, scenario = setup, setup.scenario
        self._parts = EngineParts()
        if scenario.faults or scenario.mode == "numeric":  # a plain timing run need not load the kernels
            from sim.faults.catalogue import assemble

            self._parts, numeric_parts = assemble(scenario.faults, scenario.mode == "numeric")
        self.workload = workload or build_workload(scenario)
        self.requests = [Request(index, spec) for index, spec in enumerate(self.workload.specs)]
        self._policy = policy = POLICIES[scenario.engine.scheduler](scenario.engine)
        largest_image = self._screen()
        self._encoder_tokens = max(scenario.engine.encoder_cache_size or policy.budget, largest_image)
        self._stages = stage_order(vision=largest_image > 0, speculation=policy.k > 0)
        if scenario.engine.enable_prefix_caching:
            assign_spans(self.requests, self._parts.prefix_content, policy.block_size, policy.lookahead)

        self.numeric: NumericRun | None = None
        if scenario.mode == "numeric":
            from sim.assembly import numeric_run

            self.numeric = numeric_run.NumericRun(setup, numeric_parts, self.requests)
        self._timing, self._stepwise = TimingExecutor(scenario.seed, setup.acceptance, accepted), stepwise
        self.env, self.gaps = Environment(), Gaps()
        self.replicas: list[Replica] = []
        self.arrivals = Arrivals(
            self.env, self.requests, self.workload.max_concurrency, scenario.frontend, self._connect()
        )
        self.correctness: dict[str, Any] | None = None
        self.engine_findings: list[dict[str, Any]] = []  # timing mode's: leaks and stalls
        self._progress: Progress | None = None
        self._ended = sum(bool(request.reason) for request in self.requests)

    def _screen(self) -> int:
        """Reject the requests that can never run. Returns the size of the largest image."""
        model, limit, largest = self.setup.deployment.model, self.setup.scenario.engine.max_model_len, 0
        assert limit
        for request in self.requests:
            spec = request.spec
            if not spec.output_len:
                request.reason = "it asks for no output tokens"
            elif not spec.input_len:
                request.reason = "its prompt is empty"
            elif spec.input_len + spec.output_len > limit:
                request.reason = f"its prompt and output exceed max_model_len ({limit:,})"
            if spec.images:
                largest = max(largest, *(image.tokens for image in spec.images))
        if largest and model.vision is None:
            raise InputError(
                f"model: the workload has images, and {model.name} has no vision tower. "
                "Serve one that has, such as Qwen2.5-VL-7B-Instruct or ERNIE-4.5-VL-28B-A3B."
            )
        return largest

    def _connect(self) -> Callable[[Request], None]:
        """Make the replicas, and return the way in to them."""
        scenario, deployment = self.setup.scenario, self.setup.deployment
        cluster = scenario.cluster
        if (engines := (cluster.replicas + cluster.prefill_replicas) * deployment.dp) > limits.ENGINES:
            raise InputError(f"cluster: {engines:,} engines are over the limit of {limits.ENGINES:,}. Simulate fewer.")
        serving, prefilling = (
            [[self._add_replica() for _ in range(deployment.dp)] for _ in range(count)]
            for count in (cluster.replicas, cluster.prefill_replicas)
        )
        if not prefilling:
            return functools.partial(self._deliver, Router(cluster.router, serving))
        from sim.cluster.network import Network, topology
        from sim.cluster.split import Split

        card = deployment.hardware
        per_node, network_gb_s = (
            cluster.cards_per_node or card.cards_per_node,
            cluster.network_gb_s or card.network_gb_s,
        )
        # Only a prefill replica has a prefix to find.
        decode_router = "least_loaded" if cluster.router == "prefix_aware" else cluster.router
        self._split = Split(
            Router(cluster.router, prefilling),
            Router(decode_router, serving),
            Network(self.env, topology(engines, deployment.tp, per_node, card.link_gb_s, network_gb_s)),
            deployment.kv_bytes_per_token * deployment.tp,
            self.numeric.copy_kv if self.numeric else None,
        )
        for replica in self.replicas:
            replica.on_reserve = self._split.reserved
            replica.scheduler.reserve_prompts = replica.index >= cluster.replicas * deployment.dp
        return self._split.deliver

    def _add_replica(self) -> Replica:
        setup, policy, index, numeric = self.setup, self._policy, len(self.replicas), self.numeric
        caching, cost = setup.scenario.engine.enable_prefix_caching, setup.cost
        pool = self._parts.pool(setup.profile_blocks, policy.block_size, caching, numbered=numeric is not None)
        encoder = self._parts.encoder_cache(self._encoder_tokens)
        log = StepLog(policy.k, self.gaps, keep_every_step=numeric is not None)
        executor: Executor = numeric.executor(index, encoder) if numeric else self._timing
        cohort = None
        if not numeric and not self._stepwise:
            cohort = Cohort(
                policy, self._timing.forecast, log.count_rounds, cost.reach if cost.windowed else None, cost.skew
            )
        scheduler = Scheduler(policy, pool, encoder, cohort)
        replica = Replica(self.env, index, scheduler, executor, cost, log, self._stages, setup.blocks)
        replica.on_finish = functools.partial(self._finished, replica)
        if numeric:
            numeric.watch(replica)
        self.replicas.append(replica)
        return replica

    @staticmethod
    def _deliver(router: Router, request: Request) -> None:
        replica = router.route(request)
        request.replica = replica.index
        replica.submit(request)

    def _finished(self, replica: Replica, request: Request) -> None:
        if request.generated < request.spec.output_len:
            return self._split.prefilled(replica, request)
        self.arrivals.answered()
        self._ended += 1
        if self._progress:
            self._progress(self._ended, len(self.requests))

    def run(self, progress: Progress | None = None) -> "Simulation":
        self._progress = progress
        with self.numeric.running() if self.numeric else _collector_paused():
            crashed = self._run_events()
            for replica in self.replicas:
                replica.log.flush()
                step, violations = (
                    replica.scheduler.step,
                    [] if crashed else list(invariants.at_rest(replica.scheduler)),
                )
                if self.numeric:
                    self.numeric.checker.report(replica.index, step, violations)
                else:
                    place = {"stage": "scheduler", "step": step, "replica": replica.index}
                    self.engine_findings += [{"check": c, "request": r, "message": m} | place for c, r, m in violations]
            if self.numeric:
                self.correctness = self.numeric.checker.conclude()
        if self._ended < len(self.requests):
            for request in self.requests:
                if not request.completed:
                    request.reason = (
                        request.reason or f"the engine {'crashed' if crashed else 'stalled'} before it finished"
                    )
        return self

    def _run_events(self) -> bool:
        """Whether the engine crashed. In numeric mode that is a finding, so that the evidence so far is kept."""
        try:
            self.env.run()
        except (InputError, MemoryError, OSError):
            raise
        except Exception as error:
            if not self.numeric:
                raise
            self.numeric.checker.crashed(error.__cause__ or error)  # SimPy raises a copy
            return True
        return False


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A timing run makes no garbage cycles, and the collector would walk every request again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
