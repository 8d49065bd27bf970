"""One engine. A step goes round three SimPy processes: admission, the worker's stages, and the allocator."""

from collections.abc import Sequence

from simpy import Environment

from sim.core.records import Batch
from sim.core.settings import EngineSettings
from sim.core.violations import SchedulerOverdue
from sim.engine.base import OnFinish, Parts, ReplicaBase
from sim.engine.clock import ADMISSION, Mailbox, Process, at, is_next, now_ns
from sim.engine.flight import Flight
from sim.engine.skipping import StepSkipper
from sim.engine.stages import StageGraph


class Replica(ReplicaBase):
    def __init__(
        self,
        env: Environment,
        index: int,
        settings: EngineSettings,
        graph: StageGraph,
        parts: Parts,
        on_finish: OnFinish,
    ) -> None:
        super().__init__(index, settings, graph, parts, on_finish)
        self.env = env
        self._now_ns = 0  # when admission was last woken
        self._waking = False
        self._pipelined = settings.pipeline_stages > 1

        self._phase = ADMISSION + index
        self._wake = Mailbox(env, self._phase)
        self._ended = Mailbox(env)
        self._inboxes = {place: Mailbox(env) for place in graph.executed[:-1]}
        self._inboxes[graph.executed[-1]] = Mailbox(env, then=(self._ended, self._wake))  # it ends the step
        self._skipper = StepSkipper(env, self.in_flight, self._inboxes[graph.base], graph.base)
        self.processes = {
            "admission": env.process(self._guarded("scheduler", self._admission())),
            "allocator": env.process(self._guarded("scheduler", self._allocator())),
        }
        for place, following in zip(graph.executed, [*graph.executed[1:], None]):
            name = graph.names[place]
            self.processes[name] = env.process(self._guarded(name, self._stage(place, following)))

    # The life of a step. Up to `depth` steps are in flight at once.

    def _admission(self) -> Process:
        scheduler = self.parts.scheduler
        in_flight = self.in_flight
        while True:
            yield self._wake.message
            if self.after_scheduling or not is_next(self.env, self._phase):
                yield at(self.env, self._now_ns, self._phase)
            self._waking = False
            if self._before_scheduling:
                self._tell_scheduler()
            while len(in_flight) < self.settings.depth and (batch := scheduler.schedule()):
                for observer in self.parts.batch_observers:
                    observer.on_schedule(self.steps + len(in_flight), batch, scheduler.usage())
                self._launch(batch)
            if self.after_scheduling and len(in_flight) < self.settings.depth:
                self._after_pass()

    def _launch(self, batch: Batch) -> None:
        graph = self.graph
        now = self._now_ns
        cost = self.parts.cost_model.price(batch)
        previous_ends = self.in_flight[-1].ends if self.in_flight else graph.idle
        if self._pipelined and batch.decodes:
            previous_ends = self._with_tokens_ready(batch, previous_ends)
        flight = Flight(cost, now, previous_ends, graph.ends(cost, now, previous_ends), None, None, batch)
        self.in_flight.append(flight)
        if self.after_scheduling:
            self._after_pass()
        if self.repeats and not batch.decodes and (steady := self.repeats.find()):
            self._skipper.begin(now, self.repeats.price(steady))
        first = graph.executed[0] if batch.images else graph.base
        flight.delivery = self._inboxes[first].put(flight, flight.ends[first])

    def _stage(self, place: int, following: int | None) -> Process:
        """A flight is delivered when its time in this stage is up. The stage does the work and passes it on."""
        name = self.graph.names[place]
        inbox = self._inboxes[place]
        while True:
            flight = yield inbox.message
            flight.delivery = None  # breaks a reference cycle
            flight.output = self.parts.executor.run(name, flight.batch)
            if following:
                self._inboxes[following].put(flight, flight.ends[following])

    def _allocator(self) -> Process:
        previous_end_ns = 0
        while True:
            flight = yield self._ended.message
            self._waking = True
            self.commit(previous_end_ns)
            self._now_ns = previous_end_ns = flight.ends[-1]

    def _with_tokens_ready(self, batch: Batch, previous_ends: Sequence[int]) -> list[int]:
        """A pipeline's first stage cannot start on a decoder before the last stage has sampled its token."""
        ends = list(previous_ends)
        decoders = {chunk.request for chunk in batch.decodes}
        for flight in self.in_flight:
            if any(chunk.request in decoders for chunk in flight.batch.decodes + flight.batch.prefills):
                ends[self.graph.frees_first_gpu] = max(ends[self.graph.frees_first_gpu], flight.ends[-1])
        return ends

    def notify(self) -> None:
        """The scheduler looks now if the engine is idle or its pipeline has room, or else when a step next ends."""
        if self.in_flight and not (self._pipelined and len(self.in_flight) < self.settings.depth):
            self._skipper.cut_short()
        elif not self._waking:
            self._waking = True
            self._now_ns = now_ns(self.env)
            self._wake.put(None, self._now_ns)

    def _is_skipping(self) -> bool:
        return bool(self.in_flight and self.in_flight[0].durations)

    def _guarded(self, stage: str, process: Process) -> Process:
        try:
            yield from process
        except (Exception, SchedulerOverdue) as error:
            scheduling = self.env.active_process is self.processes["admission"]
            raise self.stopped_by(error, stage, scheduling) from error
