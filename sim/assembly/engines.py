"""Makes each engine from its scheduler, cost model, executor and observers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from simpy import Environment

from sim.assembly.setup import Setup
from sim.checks.progress import ProgressCheck
from sim.checks.schedule import ScheduleCheck
from sim.core.protocols import BatchObserver, CanTransferKv, CostModel, Observer, Scheduler
from sim.core.settings import EngineSettings, Role
from sim.core.violations import Violation
from sim.cost.steps import PipelinePricer, StepPricer
from sim.engine.base import OnFinish, Parts, ReplicaBase
from sim.engine.gaps import Gaps
from sim.engine.host_link import HostLink
from sim.engine.rank_group import RankGroup
from sim.engine.replica import Replica
from sim.engine.request_log import RequestLog
from sim.engine.stages import StageGraph
from sim.engine.step_log import StepLog
from sim.executors.timing import TimingExecutor
from sim.kv.pool import PoolRules
from sim.scheduling.builtin import BuiltinScheduler
from sim.scheduling.fast_forward import FastForwardScheduler
from sim.scheduling.micro_batches import MicroBatchScheduler
from sim.scheduling.parts import SchedulerParts
from sim.scheduling.pipeline import VllmPipelineScheduler
from sim.scheduling.user import UserScheduler
from sim.scheduling.user_policy import ordering_for
from sim.scheduling.vllm_adapter import VllmScheduler
from sim.workload.progress import RequestProgress
from sim.workload.spec import RequestSpec

if TYPE_CHECKING:
    from sim.assembly.numeric_run import NumericRun

_FOR_PIPELINES: dict[str, type[BuiltinScheduler]] = {"vllm": VllmPipelineScheduler, "sglang": MicroBatchScheduler}


class Engine(NamedTuple):
    """A replica, with the observers that are asked about it afterwards."""

    replica: ReplicaBase
    log: StepLog
    progress: ProgressCheck


class _RoleParts(NamedTuple):
    """What the engines of one role have in common."""

    setup: Setup
    settings: EngineSettings
    graph: StageGraph
    pricer: CostModel
    timing: TimingExecutor


@dataclass
class EngineFactory:
    env: Environment
    requests: Sequence[RequestProgress]
    gaps: Gaps
    scheduler_parts: SchedulerParts
    numeric: "NumericRun | None"
    accepted: Sequence[Sequence[int]] | None
    stepwise: bool
    report: Callable[[int, int, Violation], None]
    on_finish: OnFinish
    observers: Sequence[Observer]  # of every engine, beside its own
    engines: list[Engine] = field(default_factory=list)
    transferring: dict[ReplicaBase, CanTransferKv] = field(default_factory=dict)

    def add_replicas(self, setup: Setup, role: Role, replicas: int) -> list[Sequence[ReplicaBase]]:
        """`setup` is that role's. Returns the data-parallel engines of each replica."""
        deployment = setup.deployment
        scenario = setup.scenario
        graph = StageGraph.of(
            deployment.model.vision is not None, scenario.engine.speculation is not None, deployment.pp
        )
        pricer = PipelinePricer(setup.cost) if deployment.pp > 1 else StepPricer(setup.cost)
        timing = TimingExecutor(scenario.seed, setup.acceptance, self._spec_of, self.accepted)
        common = _RoleParts(setup, setup.settings(role), graph, pricer, timing)
        return [self._add_replica(common) for _ in range(replicas)]

    def _add_replica(self, role: _RoleParts) -> Sequence[ReplicaBase]:
        setup, settings, graph, _, _ = role
        indexes = range(len(self.engines), len(self.engines) + setup.deployment.dp)
        has_images = setup.deployment.model.vision is not None
        keep_every_step = self.numeric is not None and not self.numeric.is_endless
        k = settings.num_speculative_tokens
        logs = [StepLog(self.requests, k, has_images, keep_every_step) for _ in indexes]
        checks = [ProgressCheck(n, settings, self.requests, functools.partial(self.report, n)) for n in indexes]
        parts = [self._parts(role, *own) for own in zip(indexes, logs, checks)]
        replicas: Sequence[ReplicaBase]
        if setup.deployment.steps_together:
            replicas = RankGroup(self.env, indexes[0], settings, graph, parts, setup.cost, self.on_finish).ranks
        else:
            replicas = [Replica(self.env, n, settings, graph, own, self.on_finish) for n, own in zip(indexes, parts)]
        for replica in replicas:
            if isinstance(scheduler := replica.parts.scheduler, BuiltinScheduler):
                self.transferring[replica] = scheduler
                if settings.host_blocks:
                    link = HostLink(self.env, replica, scheduler, setup.deployment.host_load_ns, self.requests)
                    replica.after_scheduling.append(link.start_loads)
        self.engines += map(Engine, replicas, logs, checks)
        return replicas

    def _parts(self, role: _RoleParts, index: int, log: StepLog, progress: ProgressCheck) -> Parts:
        numeric = self.numeric
        settings = role.settings
        observers: list[Observer] = [RequestLog(self.requests, self.gaps), log, *self.observers]
        batch_observers: list[BatchObserver] = []
        if numeric or role.setup.classes.any_scheduler:
            report = functools.partial(self.report, index)
            batch_observers.append(ScheduleCheck(settings, self._spec_of, report, has_tensors=numeric is not None))
        if numeric:
            observers += [numeric.answers, numeric.checker, numeric.coverage]
        scheduler = self._scheduler(role)
        if not isinstance(scheduler, FastForwardScheduler):
            observers.append(progress)
        executor = numeric.executor(index, settings) if numeric else role.timing
        executor.start(role.setup.profile_blocks, settings.num_blocks)
        return Parts(
            scheduler=scheduler,
            cost_model=role.pricer,
            executor=executor,
            observers=[*observers, *batch_observers],
            batch_observers=batch_observers,
            fast_forward=scheduler if isinstance(scheduler, FastForwardScheduler) else None,
        )

    def _scheduler(self, role: _RoleParts) -> Scheduler:
        setup, settings, _, _, timing = role
        parts = self.scheduler_parts
        policy = setup.scenario.engine.scheduling_policy
        if setup.classes.vllm:
            return VllmScheduler(setup.classes.vllm, settings, policy)
        if setup.classes.scheduler:
            pool = parts.pool(settings, PoolRules(key_lookahead=int(settings.draft_model)), numbered=True)
            return UserScheduler(setup.classes.scheduler, settings.for_users(), pool)
        ordering = ordering_for(policy, setup.classes.policy)
        if settings.pipeline_stages > 1:
            cls = _FOR_PIPELINES.get(settings.rules, BuiltinScheduler)
            return cls(settings, parts, ordering, numbered=self.numeric is not None)
        if self.numeric or self.stepwise:
            return BuiltinScheduler(settings, parts, ordering, numbered=self.numeric is not None)
        return FastForwardScheduler(settings, parts, ordering, timing, setup.cost)

    def _spec_of(self, request: int) -> RequestSpec:
        return self.requests[request].spec
