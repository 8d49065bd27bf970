"""Assembles arrivals, replicas and observers for a scenario, and runs them."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from simpy import Environment

from sim.assembly.cluster import connect
from sim.assembly.engines import EngineFactory
from sim.assembly.notes import workload_notes
from sim.assembly.screening import screen
from sim.assembly.setup import Setup
from sim.checks.findings import Finding
from sim.core.protocols import Observer
from sim.core.records import Request, Segment
from sim.core.violations import EngineStopped, Violation
from sim.engine import watchdog
from sim.engine.arrivals import Arrivals
from sim.engine.base import ReplicaBase
from sim.engine.gaps import Gaps
from sim.faults.catalogue import assemble
from sim.kv.content import output_content
from sim.models.loading import load_model
from sim.scenario.schema import Scenario
from sim.workload.build import Requests, build
from sim.workload.progress import NOT_YET, RequestProgress
from sim.workload.truncation import truncate_outputs

if TYPE_CHECKING:
    from sim.checks.checker import Correctness

Progress = Callable[[int, int], None]
"""Told the requests that have ended, and how many there are."""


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
        observers: Sequence[Observer] = (),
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
        screen(setup, self.requests)

        self.numeric = None
        if scenario.mode == "numeric":
            from sim.assembly.numeric_run import NumericRun  # slow to import, for threadpoolctl and multiprocessing

            self.numeric = NumericRun(setup, numeric_parts, self.requests, self._spec_of)
        self.env = Environment()
        self.gaps = Gaps()
        self.findings: list[Finding] = []  # of the scheduler's checks; numeric mode's verdict adds to them
        self.correctness: Correctness | None = None
        factory = EngineFactory(
            self.env,
            self.requests,
            self.gaps,
            self._parts,
            self.numeric,
            accepted,
            stepwise,
            self._report,
            self._finished,
            observers,
        )
        self._cluster = connect(self.env, setup, factory)
        self.engines = factory.engines
        self._caches_prefixes = any(engine.replica.settings.enable_prefix_caching for engine in self.engines)
        self.arrivals = Arrivals(
            self.env, self.requests, self.workload.max_concurrency, scenario.frontend, self._deliver
        )
        self._progress: Progress | None = None
        self._ended = sum(bool(request.reason) for request in self.requests)

    def _report(self, replica: int, step: int, violation: Violation) -> None:
        self.findings.append(Finding.of(violation, replica, step))

    def _deliver(self, progress: RequestProgress) -> None:
        spec = progress.spec
        content: tuple[Segment, ...] = ()
        if spec.may_share and self._caches_prefixes:
            content = (*self._parts.prefix_content(spec), output_content(progress.index, spec.output_len))
        arrival_s = progress.sent_ns / 1e9
        request = Request(
            progress.index, arrival_s, spec.input_len, spec.output_len, spec.priority, spec.images, content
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
