"""One engine. A step goes round three SimPy processes: admission, the worker's stages, and the allocator."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from simpy import Environment

from sim.core import limits
from sim.core.errors import InputError
from sim.core.protocols import BatchObserver, CanFastForward, CostModel, Executor, Observer, Scheduler
from sim.core.records import Batch, Request
from sim.core.settings import EngineSettings
from sim.core.violations import EngineStopped, Halt, SchedulerOverdue, Violation, raised_at
from sim.engine.clock import ADMISSION, Mailbox, Process, at, is_next, now_ns
from sim.engine.flight import Flight
from sim.engine.skipping import Skipper
from sim.engine.stages import StageGraph


@dataclass(frozen=True)
class Parts:
    scheduler: Scheduler
    cost_model: CostModel
    executor: Executor
    observers: Sequence[Observer]
    batch_observers: Sequence[BatchObserver] = ()  # those of `observers` that see a batch before it runs
    fast_forward: CanFastForward | None = None  # the scheduler again, if it has that ability


class Replica:
    def __init__(
        self,
        env: Environment,
        index: int,
        settings: EngineSettings,
        graph: StageGraph,
        parts: Parts,
        on_finish: Callable[["Replica", int], None],
    ) -> None:
        self.env = env
        self.index = index
        self.settings = settings
        self.graph = graph
        self.parts = parts
        self.on_finish = on_finish
        self.after_scheduling: Callable[[], None] | None = None
        self.steps = 0  # that have ended
        self._now_ns = 0  # when admission was last woken
        self._last_end_ns = 0
        self._in_flight: deque[Flight] = deque()
        self._waking = False

        self._phase = ADMISSION + index
        self._wake = Mailbox(env, self._phase)
        self._ended = Mailbox(env)
        self._inboxes = [Mailbox(env) for _ in graph.names[:-1]]
        self._inboxes.append(Mailbox(env, then=(self._ended, self._wake)))  # the last stage ends the step
        self._base = graph.names.index("base")
        self._vision = graph.names.index("vision") if "vision" in graph.names else self._base
        self._skipper = parts.fast_forward and Skipper(
            env,
            parts.fast_forward,
            parts.cost_model,
            self._in_flight,
            settings.depth,
            self._inboxes[self._base],
            self._base,
        )
        self.processes = {
            "admission": env.process(self._guarded("scheduler", self._admission())),
            "allocator": env.process(self._guarded("scheduler", self._allocator())),
        }
        for place, name in enumerate(graph.names[1:], 1):  # the host's stage only takes time
            self.processes[name] = env.process(self._guarded(name, self._stage(place)))

    # The life of a step. Up to `depth` steps are in flight at once.

    def _admission(self) -> Process:
        scheduler = self.parts.scheduler
        in_flight = self._in_flight
        while True:
            yield self._wake.message
            if self.after_scheduling or not is_next(self.env, self._phase):
                yield at(self.env, self._now_ns, self._phase)
            self._waking = False
            while len(in_flight) < self.settings.depth and (batch := scheduler.schedule()):
                for observer in self.parts.batch_observers:
                    observer.on_schedule(self.steps + len(in_flight), batch, scheduler.usage())
                self._launch(batch)
            if self.after_scheduling and len(in_flight) < self.settings.depth:
                self.after_scheduling()

    def _launch(self, batch: Batch) -> None:
        cost = self.parts.cost_model.price(batch)
        previous_ends = self._in_flight[-1].ends if self._in_flight else self.graph.idle
        flight = Flight(batch, cost, self._now_ns, previous_ends, self.graph.ends(cost, self._now_ns, previous_ends))
        self._in_flight.append(flight)
        if self.after_scheduling:
            self.after_scheduling()
        if self._skipper and not batch.decodes:
            self._skipper.skip_ahead(self._now_ns)
        first = self._vision if batch.images else self._base
        flight.delivery = self._inboxes[first].put(flight, flight.ends[first])

    def _stage(self, place: int) -> Process:
        """A flight is delivered when its time in this stage is up. The stage does the work and passes it on."""
        name = self.graph.names[place]
        inbox, *later_inboxes = self._inboxes[place:]
        while True:
            flight = yield inbox.message
            flight.delivery = None  # it refers back to the flight
            flight.output = self.parts.executor.run(name, flight.batch)
            if later_inboxes:
                later_inboxes[0].put(flight, flight.ends[place + 1])

    def _allocator(self) -> Process:
        """Gives each step's output to the scheduler, which settles tokens and blocks, and then to the observers."""
        scheduler = self.parts.scheduler
        while True:
            flight = yield self._ended.message
            self._waking = True
            self._in_flight.popleft()
            cohort = self._skipper.commit(flight) if self._skipper and flight.batch.cohort else None
            usage = scheduler.usage()
            finished = scheduler.update(flight.batch, flight.output)
            step = flight.as_step(self.index, self.steps, self._last_end_ns, cohort, usage, finished)
            for observer in self.parts.observers:
                observer.on_step(step)
            self.steps += len(step.durations)
            self._now_ns = self._last_end_ns = step.end_ns
            for request in flight.ended_requests:
                self.parts.executor.finish(request)
            for request in finished:
                self.on_finish(self, request)

    # What the rest of the simulation calls.

    def submit(self, request: Request) -> None:
        for observer in self.parts.batch_observers:
            observer.on_add(request.index)
        try:
            undisturbed = self._skipper and self._skipper.undisturbed_by(request)
            self.parts.scheduler.add(request)
        except (Exception, SchedulerOverdue) as error:
            raise self._stop("scheduler", error) from error
        if not undisturbed:
            self.notify()

    def notify(self) -> None:
        """Something changed. The scheduler looks now if the engine is idle, or else when a step next ends."""
        if self._in_flight:
            if self._skipper:
                self._skipper.cut_short()
        elif not self._waking:
            self._waking = True
            self._now_ns = now_ns(self.env)
            self._wake.put(None, self._now_ns)

    def forget(self, request: int) -> None:
        """Tell the executor that a request has ended, as soon as no step in flight can hold it."""
        if self._in_flight:
            self._in_flight[-1].ended_requests += (request,)
        else:
            self.parts.executor.finish(request)

    def _guarded(self, stage: str, process: Process) -> Process:
        try:
            yield from process
        except (Exception, SchedulerOverdue) as error:
            raise self._stop(stage, error) from error

    def _stop(self, stage: str, error: BaseException) -> BaseException:
        """What to raise for an error in one of the parts: a finding, unless the machine or the input is to blame."""
        if isinstance(error, InputError | MemoryError | OSError | EngineStopped):
            return error
        if isinstance(error, Halt):
            violation = error.violation
        elif isinstance(error, SchedulerOverdue):
            message = f"the scheduler did not return within {limits.SCHEDULER_SECONDS} s (at {raised_at(error)})"
            violation = Violation("hang", None, message)
        else:
            message = f"the engine raised {type(error).__name__}: {error} (at {raised_at(error)})"
            violation = Violation("crash", None, message)
        scheduling = self.env.active_process is self.processes["admission"]
        return EngineStopped(self.index, self.steps + (len(self._in_flight) if scheduling else 0), stage, violation)
