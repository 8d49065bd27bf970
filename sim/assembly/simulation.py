"""Assembles arrivals, replicas and observers for a scenario, and runs them."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from simpy import Environment

from sim.assembly.cluster import connect
from sim.assembly.engines import EngineFactory
from sim.assembly.notes import has_aborts, workload_notes
from sim.assembly.screening import screen
from sim.assembly.setup import Setup
from sim.checks.findings import KEPT_FINDINGS, LISTED_FINDINGS, Finding
from sim.core.protocols import Observer
from sim.core.records import Request, Segment
from sim.core.violations import EngineStopped, Violation
from sim.cost.steps import StepPricer
from sim.engine import watchdog
from sim.engine.aborts import Aborts, IdleSpeeds
from sim.engine.arrivals import Arrivals
from sim.engine.base import ReplicaBase
from sim.engine.clock import Agenda, now_ns
from sim.engine.gaps import Gaps
from sim.engine.notable_steps import NotableSteps, Wanted
from sim.faults.catalogue import assemble
from sim.models.loading import load_model
from sim.scenario.schema import Scenario
from sim.scheduling.engines import rules_for
from sim.wholerun import applies
from sim.wholerun.loop import PoolMatters
from sim.wholerun.run import WholeRun
from sim.workload.build import Requests, build
from sim.workload.progress import NOT_YET, RequestProgress
from sim.workload.spec import ContentKind, RequestSpec, content_id, output_segment
from sim.workload.truncation import truncate_outputs

if TYPE_CHECKING:
    from sim.checks.checker import Correctness

Progress = Callable[[int, int], None]
"""Called with the number of requests that have ended, and the total."""


def build_workload(scenario: Scenario) -> Requests:
    return build(scenario.workload, scenario.seed, lambda text: load_model(scenario.numerics.model).encode(text))


class Simulation:
    """`accepted` replays a numeric run's accepted counts in timing mode. `stepwise` turns off fast-forwarding."""

    is_endless = False  # true for a live server, whose memory must not grow with its steps or requests

    def __init__(
        self,
        setup: Setup,
        workload: Requests | None = None,
        accepted: Sequence[Sequence[int]] | None = None,
        stepwise: bool = False,
        observers: Sequence[Observer] = (),
        wanted: Wanted | None = None,
    ) -> None:
        scenario = setup.scenario
        self.setup = setup
        self._parts, numeric_parts, cluster_parts = assemble(scenario.faults, scenario.mode == "numeric")
        self.workload = workload or build_workload(scenario)
        self.notes = setup.notes + workload_notes(scenario, self.workload.specs, setup.classes)
        if (scenario.engine.kv_offloading_size or scenario.engine.kv_offloading_ratio) and not setup.tier_blocks():
            self.notes.append("Not modelled: a CPU tier that is smaller than one block.")
        if scenario.engine.truncate_outputs and scenario.engine.max_model_len:
            self.workload = truncate_outputs(self.workload, scenario.engine.max_model_len, self.notes)
        self.requests = self._track(self.workload.specs)
        screen(setup, self.requests)

        self.numeric = None
        if scenario.mode == "numeric":
            from sim.assembly.numeric_run import NumericRun  # slow to import, for threadpoolctl and multiprocessing

            self.numeric = NumericRun(setup, numeric_parts, self.requests, self.is_endless)
            self.notes += self.numeric.notes
        self.env = Environment()
        self.gaps = Gaps()
        self.findings: list[Finding] = []  # of the scheduler's checks; numeric mode's verdict adds to them
        self.correctness: Correctness | None = None
        self.agenda = Agenda(self.env)
        aborts = self._aborts()
        engines = (scenario.cluster.replicas + scenario.cluster.prefill_replicas) * setup.deployment.dp
        self.notable = NotableSteps(self.requests, engines, wanted or Wanted())
        factory = EngineFactory(
            env=self.env,
            requests=self.requests,
            gaps=self.gaps,
            scheduler_parts=self._parts,
            numeric=self.numeric,
            accepted=accepted,
            stepwise=stepwise,
            report=self._report,
            on_finish=self._finished,
            observers=[*observers, self.notable, aborts] if aborts else [*observers, self.notable],
        )
        self._cluster = connect(self.env, setup, factory, cluster_parts)
        self.engines = factory.engines
        self._caches_prefixes = any(engine.replica.settings.enable_prefix_caching for engine in self.engines)
        self.arrivals = Arrivals(
            self.env,
            self.agenda,
            self.requests,
            self.workload.max_concurrency,
            scenario.frontend,
            self._deliver,
            aborts.on_send if aborts else None,
        )
        self._is_watched = bool(stepwise or observers or aborts or self.is_endless)
        self.whole_run: WholeRun | None = None
        self._progress: Progress | None = None
        self._ended = sum(bool(request.reason) for request in self.requests)

    def _track(self, specs: Sequence[RequestSpec]) -> Sequence[RequestProgress]:
        # An id is mostly its index, and one object for both saves memory.
        return [RequestProgress(spec.id if spec.id == index else index, spec) for index, spec in enumerate(specs)]

    def _aborts(self) -> Aborts | None:
        setup = self.setup
        share = setup.scenario.workload.abort_share
        if not has_aborts(setup.scenario, self.workload.specs):
            return None
        prefill_cost = StepPricer(setup.for_role("prefill").cost)
        frontend_ns = setup.scenario.frontend.latency_ns
        speeds = IdleSpeeds(prefill_cost, StepPricer(setup.cost), 1 + setup.deployment.draft_tokens, frontend_ns)
        return Aborts(self.agenda, self.requests, share, setup.scenario.seed, speeds, self._abort)

    def _report(self, replica: int, step: int, violation: Violation) -> None:
        if len(self.findings) < LISTED_FINDINGS:
            self.notable.mark(replica, step)
        if len(self.findings) < KEPT_FINDINGS or not self.is_endless:
            self.findings.append(Finding.of(violation, replica, step))

    def _deliver(self, progress: RequestProgress) -> None:
        spec = progress.spec
        content: tuple[Segment, ...] = ()
        if spec.may_share and self._caches_prefixes:
            content = (*self._parts.prefix_content(spec), output_segment(progress.index, spec.output_len))
            if spec.cache_salt:
                content = ((content_id(ContentKind.SALT, spec.cache_salt), 0), *content)
        arrival_s = progress.sent_ns / 1e9
        session = spec.turn.session if spec.turn else None
        request = Request(
            progress.index, arrival_s, spec.input_len, spec.output_len, spec.priority, spec.images, content, 0, session
        )
        progress.replica = self._cluster.deliver(request).index

    def _finished(self, replica: ReplicaBase, index: int) -> None:
        request = self.requests[index]
        request.running_on = NOT_YET
        if request.generated < request.spec.output_len:
            self.engines[replica.index].progress.on_finish(replica.steps - 1, request)
        if not self._cluster.finished(replica, index):
            return
        replica.forget(index)
        request.finished = True
        if request.aborted:
            return
        if request.generated < request.spec.output_len:
            request.reason = "the engine ended it before its last token"
        self._end(request)

    def _abort(self, request: RequestProgress) -> None:
        if request.ended:
            return
        request.aborted = True
        request.reason = "its client left"
        request.left_ns = now_ns(self.env)
        if request.load_ns:  # it does not wait for the rest of a load from the CPU tier
            request.load_ns -= max(0, request.loaded_at_ns - request.left_ns)
        if request.replica != NOT_YET:
            self.engines[request.replica].progress.on_abort(request.index)
            self._cluster.abort(self.engines[request.replica].replica, request.index)
        self._end(request)

    def _end(self, request: RequestProgress) -> None:
        self._ended += 1 + self.arrivals.answered(request)
        if self._progress:
            self._progress(self._ended, len(self.requests))

    def run(self, progress: Progress | None = None) -> "Simulation":
        self._progress = progress
        with self.numeric.running() if self.numeric else _collector_paused():
            if not self._is_watched and self._run_whole():
                return self
            ending = "stalled"
            try:
                with self._guarded():
                    self.env.run()
            except EngineStopped as stop:
                ending = self._note_stop(stop)
            else:
                self._check_rest()
            self._conclude(ending)
        return self

    def _run_whole(self) -> bool:
        """False if the run cannot be fast-forwarded whole. Nothing has changed then."""
        scenario = self.setup.scenario
        settings = self.engines[0].replica.settings
        clients = self.workload.max_concurrency
        replicas = len(self.engines)
        pricer = StepPricer(self.setup.cost)
        if not (pricer.slopes and applies.to_deployment(scenario, settings)):
            return False
        if not applies.to_workload(self.requests, clients, replicas, settings):
            return False
        try:
            self.whole_run = WholeRun(
                self.requests,
                replicas,
                clients,
                scenario.frontend.latency_ns,
                rules_for(settings),
                pricer,
                self._progress,
            )
        except PoolMatters:
            return False
        self.whole_run.fill_in([engine.log for engine in self.engines])
        self.gaps = self.whole_run.gaps
        return True

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        schedulers = [engine.replica.parts.scheduler for engine in self.engines]
        with watchdog.watching(schedulers), redirect_stdout(sys.stderr):  # a user's code may print
            yield

    def _note_stop(self, stop: EngineStopped) -> str:
        """Returns what became of the engine."""
        self.findings.append(Finding.of(stop.violation, stop.replica, stop.step, stop.stage))
        return "crashed" if stop.violation.check == "crash" else "was stopped"

    def _check_rest(self) -> None:
        """No event is left. Report requests that are stuck, and slots or blocks that were never freed."""
        unfinished = [request for request in self.requests if not (request.finished or request.aborted)]
        for replica, _, progress in self.engines:
            for violation in progress.at_rest(replica.parts.scheduler.usage(), unfinished):
                self._report(replica.index, replica.steps, violation)

    def _conclude(self, ending: str) -> None:
        """`ending` says what became of the engine, for the requests that are left."""
        self.gaps.flush()
        self.notable.close()
        for engine in self.engines:
            if fast_forward := engine.replica.parts.fast_forward:
                engine.log.count_rounds(fast_forward.unreported_departures())
            engine.log.flush()
        for (replica, limit), ns in self._cluster.held_back_ns.items():
            self.engines[replica].log.count_as_held_back(limit, ns)
        if self._ended < len(self.requests):
            for request in self.requests:
                if not request.finished:
                    request.reason = request.reason or f"the engine {ending} before it finished"
        if self.numeric:
            completed = [request.index for request in self.requests if request.completed]
            self.correctness = self.numeric.conclude(self.findings, completed)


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
