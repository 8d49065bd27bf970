"""Assembles arrivals, replicas and observers for a scenario, and runs them."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, NamedTuple

from simpy import Environment

from sim.assembly.notes import workload_notes
from sim.assembly.setup import Setup
from sim.checks.findings import Finding
from sim.checks.progress import ProgressCheck
from sim.checks.schedule import ScheduleCheck
from sim.cluster.network import Network, topology
from sim.cluster.routers import Router
from sim.cluster.split import Split, Together
from sim.core import limits
from sim.core.errors import InputError
from sim.core.protocols import BatchObserver, CanTransferKv, Observer, Scheduler
from sim.core.records import Request, Segment
from sim.core.settings import EngineSettings, Role
from sim.core.violations import EngineStopped, Violation
from sim.cost.steps import StepPricer
from sim.engine import watchdog
from sim.engine.arrivals import Arrivals
from sim.engine.gaps import Gaps
from sim.engine.replica import Parts, Replica
from sim.engine.request_log import RequestLog
from sim.engine.stages import StageGraph
from sim.engine.step_log import StepLog
from sim.executors.timing import TimingExecutor
from sim.faults.catalogue import assemble
from sim.kv.content import output_content
from sim.kv.pool import PoolRules
from sim.models.loading import load_model
from sim.scenario.schema import Scenario
from sim.scheduling.builtin import BuiltinScheduler
from sim.scheduling.engines import rules_for
from sim.scheduling.fast_forward import FastForwardScheduler
from sim.scheduling.user import UserScheduler, ordering_for
from sim.scheduling.vllm_adapter import VllmScheduler
from sim.workload.build import Requests, build
from sim.workload.progress import NOT_YET, RequestProgress
from sim.workload.truncation import truncate_outputs

if TYPE_CHECKING:
    from sim.checks.checker import Correctness

Progress = Callable[[int, int], None]
"""Told the requests that have ended, and how many there are."""


class Engine(NamedTuple):
    """A replica, with the observers that are asked about it afterwards."""

    replica: Replica
    log: StepLog
    progress: ProgressCheck


def build_workload(scenario: Scenario) -> Requests:
    return build(scenario.workload, scenario.seed, lambda text: load_model(scenario.numerics.model).encode(text))


class Simulation:
    """`accepted` replays a numeric run's accepted counts in timing mode. `stepwise` turns off fast-forwarding."""

    def __init__(
        self,
        setup: Setup,
        workload: Requests | None = None,
        accepted: Sequence[Sequence[int]] | None = None,
        stepwise: bool = False,
    ) -> None:
        scenario = setup.scenario
        self.setup = setup
        self._parts, numeric_parts = assemble(scenario.faults, scenario.mode == "numeric")
        self.workload = workload or build_workload(scenario)
        self.notes = setup.notes + workload_notes(scenario, self.workload.specs)
        if scenario.engine.truncate_outputs and scenario.engine.max_model_len:
            self.workload = truncate_outputs(self.workload, scenario.engine.max_model_len, self.notes)
        self.requests = [RequestProgress(index, spec) for index, spec in enumerate(self.workload.specs)]
        self._spec_of = self.workload.specs.__getitem__
        _screen(setup, self.requests)

        self.numeric = None
        if scenario.mode == "numeric":
            from sim.assembly.numeric_run import NumericRun  # slow to import, for threadpoolctl and multiprocessing

            self.numeric = NumericRun(setup, numeric_parts, self.requests, self._spec_of)
        self._timing = TimingExecutor(scenario.seed, setup.acceptance, self._spec_of, accepted)
        self._stepwise = stepwise
        self.graph = StageGraph.of(setup.deployment.model.vision is not None, scenario.engine.speculation is not None)
        self.env = Environment()
        self.gaps = Gaps()
        self.findings: list[Finding] = []  # of the scheduler's checks; numeric mode's verdict adds to them
        self.correctness: Correctness | None = None
        self.engines: list[Engine] = []
        self._transferring: dict[Replica, CanTransferKv] = {}
        self._cluster = self._connect()
        self.arrivals = Arrivals(
            self.env, self.requests, self.workload.max_concurrency, scenario.frontend, self._deliver
        )
        self._progress: Progress | None = None
        self._ended = sum(bool(request.reason) for request in self.requests)

    def _connect(self) -> Together | Split:
        """Make the replicas, and return the way in to them."""
        cluster = self.setup.scenario.cluster
        deployment = self.setup.deployment
        if (engines := (cluster.replicas + cluster.prefill_replicas) * deployment.dp) > limits.ENGINES:
            raise InputError(f"cluster: {engines:,} engines are over the limit of {limits.ENGINES:,}. Simulate fewer.")

        def router(name: str, role: Role, replicas: int) -> Router:
            settings = self.setup.settings(role)
            groups = [[self._add_replica(settings) for _ in range(deployment.dp)] for _ in range(replicas)]
            return Router(name, groups, rules_for(settings).pool_rules.key_lookahead)

        if not cluster.prefill_replicas:
            return Together(router(cluster.router, "both", cluster.replicas))
        # Only a prefill replica has a prefix to find.
        decode = router(
            "least_loaded" if cluster.router == "prefix_aware" else cluster.router, "decode", cluster.replicas
        )
        prefill = router(cluster.router, "prefill", cluster.prefill_replicas)
        card = deployment.hardware
        per_node = cluster.cards_per_node or card.cards_per_node
        links = topology(engines, deployment.tp, per_node, card.link_gb_s, cluster.network_gb_s or card.network_gb_s)
        bytes_per_token = deployment.kv_bytes_per_token * deployment.tp
        return Split(prefill, decode, self._transferring, Network(self.env, links), bytes_per_token)

    def _new_scheduler(self, settings: EngineSettings) -> Scheduler:
        setup = self.setup
        policy = setup.scenario.engine.scheduling_policy
        if setup.classes.vllm:
            return VllmScheduler(setup.classes.vllm, settings, policy)
        if setup.classes.scheduler:
            pool = self._parts.pool(settings, PoolRules(key_lookahead=int(settings.draft_model)), numbered=True)
            return UserScheduler(setup.classes.scheduler, settings.for_users(), pool)
        ordering = ordering_for(policy, setup.classes.policy)
        if self.numeric or self._stepwise:
            return BuiltinScheduler(settings, self._parts, ordering, numbered=self.numeric is not None)
        return FastForwardScheduler(settings, self._parts, ordering, self._timing, setup.cost)

    def _add_replica(self, settings: EngineSettings) -> Replica:
        index = len(self.engines)
        numeric = self.numeric
        report = functools.partial(self._report, index)
        has_images = self.setup.deployment.model.vision is not None
        log = StepLog(self.requests, settings.num_speculative_tokens, has_images, keep_every_step=numeric is not None)
        progress = ProgressCheck(index, settings, self.requests, report)
        observers: list[Observer] = [RequestLog(self.requests, self.gaps), log]
        batch_observers: list[BatchObserver] = []
        if numeric or self.setup.classes.any_scheduler:
            batch_observers.append(ScheduleCheck(settings, self._spec_of, report, has_tensors=numeric is not None))
        if numeric:
            observers += [numeric.checker, numeric.coverage]
        scheduler = self._new_scheduler(settings)
        if not isinstance(scheduler, FastForwardScheduler):
            observers.append(progress)
        parts = Parts(
            scheduler=scheduler,
            cost_model=StepPricer(self.setup.cost),
            executor=numeric.executor(index, settings) if numeric else self._timing,
            observers=[*observers, *batch_observers],
            batch_observers=batch_observers,
            fast_forward=scheduler if isinstance(scheduler, FastForwardScheduler) else None,
        )
        parts.executor.start(self.setup.profile_blocks, settings.num_blocks)
        replica = Replica(self.env, index, settings, self.graph, parts, self._finished)
        if isinstance(scheduler, BuiltinScheduler):
            self._transferring[replica] = scheduler
        self.engines.append(Engine(replica, log, progress))
        return replica

    def _report(self, replica: int, step: int, violation: Violation) -> None:
        self.findings.append(Finding.of(violation, replica, step))

    def _deliver(self, progress: RequestProgress) -> None:
        spec = progress.spec
        content: tuple[Segment, ...] = ()
        if spec.may_share and self.setup.scenario.engine.enable_prefix_caching:
            content = (*self._parts.prefix_content(spec), output_content(progress.index, spec.output_len))
        arrival_s = progress.sent_ns / 1e9
        request = Request(
            progress.index, arrival_s, spec.input_len, spec.output_len, spec.priority, spec.images, content
        )
        progress.replica = self._cluster.deliver(request).index

    def _finished(self, replica: Replica, index: int) -> None:
        request = self.requests[index]
        request.running_on = NOT_YET
        if request.generated < request.spec.output_len:
            self.engines[replica.index].progress.on_finish(replica.steps - 1, request)
        if not self._cluster.finished(replica, index):
            return
        replica.forget(index)
        request.finished = True
        if request.generated < request.spec.output_len:
            request.reason = "the engine ended it before its last token"
        self.arrivals.answered()
        self._ended += 1
        if self._progress:
            self._progress(self._ended, len(self.requests))

    def run(self, progress: Progress | None = None) -> "Simulation":
        self._progress = progress
        with self.numeric.running() if self.numeric else _collector_paused():
            ending = self._run_events()
            self.gaps.flush()
            for engine in self.engines:
                engine.log.flush()
            for request in self.requests if self._ended < len(self.requests) else ():
                if not request.finished:
                    request.reason = request.reason or f"the engine {ending} before it finished"
            if self.numeric:
                completed = [request.index for request in self.requests if request.completed]
                self.correctness = self.numeric.conclude(self.findings, completed)
        return self

    def _run_events(self) -> str:
        """Run until no event is left, or a part fails. Returns what became of the engine, if requests are left."""
        schedulers = [engine.replica.parts.scheduler for engine in self.engines]
        try:
            with watchdog.watching(schedulers), redirect_stdout(sys.stderr):  # a user's code may print
                self.env.run()
        except EngineStopped as stop:
            self.findings.append(Finding.of(stop.violation, stop.replica, stop.step, stop.stage))
            return "crashed" if stop.violation.check == "crash" else "was stopped"
        unfinished = [request for request in self.requests if not request.finished]
        for replica, _, progress in self.engines:
            for violation in progress.at_rest(replica.parts.scheduler.usage(), unfinished):
                self._report(replica.index, replica.steps, violation)
        return "stalled"


def _screen(setup: Setup, requests: Sequence[RequestProgress]) -> None:
    """Reject the requests that can never run."""
    model = setup.deployment.model
    limit = setup.scenario.engine.max_model_len
    assert limit
    settings = setup.settings("both")
    whole_prompts = not settings.enable_chunked_prefill and not setup.classes.any_scheduler
    for request in requests:
        spec = request.spec
        if not spec.output_len:
            request.reason = "it asks for no output tokens"
        elif not spec.input_len:
            request.reason = "its prompt is empty"
        elif spec.input_len + spec.output_len > limit:
            request.reason = f"its prompt and output exceed max_model_len ({limit:,})"
        elif whole_prompts and spec.input_len > (budget := settings.max_num_batched_tokens):
            request.reason = (
                f"its prompt exceeds max_num_batched_tokens ({budget:,}), and enable_chunked_prefill is off"
            )
        if spec.images and model.vision is None:
            raise InputError(
                f"model: the workload has images, and {model.name} has no vision tower. "
                "Serve one that has, such as Qwen2.5-VL-7B-Instruct or ERNIE-4.5-VL-28B-A3B."
            )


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
