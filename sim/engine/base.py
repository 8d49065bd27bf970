"""What the rest of the simulation sees of an engine, whether it steps alone or with others."""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sim.core import limits
from sim.core.errors import InputError
from sim.core.protocols import BatchObserver, CanFastForward, CostModel, Executor, Observer, Scheduler
from sim.core.records import Request
from sim.core.settings import EngineSettings
from sim.core.violations import EngineStopped, Halt, SchedulerOverdue, Violation, raised_at
from sim.engine.flight import Flight
from sim.engine.skipping import RepeatFinder
from sim.engine.stages import StageGraph

OnFinish = Callable[["ReplicaBase", int], None]


@dataclass(frozen=True)
class Parts:
    scheduler: Scheduler
    cost_model: CostModel
    executor: Executor
    observers: Sequence[Observer]
    batch_observers: Sequence[BatchObserver] = ()  # those of `observers` that see a batch before it runs
    fast_forward: CanFastForward | None = None  # the scheduler again, if it has that ability


class ReplicaBase(ABC):
    def __init__(
        self, index: int, settings: EngineSettings, graph: StageGraph, parts: Parts, on_finish: OnFinish
    ) -> None:
        self.index = index
        self.settings = settings
        self.graph = graph
        self.parts = parts
        self.on_finish = on_finish
        self.after_scheduling: list[Callable[[], None]] = []  # called after every pass of the scheduler
        self._before_scheduling: list[Callable[[], None]] = []  # called once, before the next pass
        self.steps = 0  # that have ended
        self.in_flight: deque[Flight] = deque()
        self.repeats: RepeatFinder | None = None
        if parts.fast_forward:
            self.repeats = RepeatFinder(parts.fast_forward, parts.cost_model, self.in_flight, settings.depth)

    @abstractmethod
    def notify(self) -> None:
        """Something changed that the scheduler should look at."""

    @abstractmethod
    def _is_skipping(self) -> bool:
        """Whether its oldest batch in flight stands for a run of steps."""

    def submit(self, request: Request) -> None:
        for observer in self.parts.batch_observers:
            observer.on_add(request.index)
        try:
            undisturbed = self.repeats and self._is_skipping() and self.repeats.undisturbed_by(request)
            self.parts.scheduler.add(request)
        except (Exception, SchedulerOverdue) as error:
            raise self.stopped_by(error, "scheduler") from error
        if not undisturbed:
            self.notify()

    def abort(self, request: int) -> None:
        self.before_next_pass(functools.partial(self._abort, request))

    def _abort(self, request: int) -> None:
        if self.parts.scheduler.abort(request):  # else it has finished meanwhile
            for observer in self.parts.batch_observers:
                observer.on_abort(self.steps + len(self.in_flight), request)
            self.forget(request)

    def before_next_pass(self, action: Callable[[], None]) -> None:
        """As in a real engine, the scheduler hears of things only between its passes."""
        self._before_scheduling.append(action)
        self.notify()

    def _tell_scheduler(self) -> None:
        actions = self._before_scheduling
        self._before_scheduling = []
        for action in actions:
            action()

    def _after_pass(self) -> None:
        for action in self.after_scheduling:
            action()

    def forget(self, request: int) -> None:
        """Tell the executor that a request has ended, as soon as no step in flight can hold it."""
        if self.in_flight:
            self.in_flight[-1].ended_requests += (request,)
        else:
            self.parts.executor.finish(request)

    def commit(self, previous_end_ns: int) -> None:
        """End the oldest step. The scheduler settles its tokens and blocks, and then the observers see it."""
        scheduler = self.parts.scheduler
        flight = self.in_flight.popleft()
        cohort = self.repeats.commit(flight) if self.repeats and flight.batch.cohort else None
        usage = scheduler.usage()
        assert flight.output
        finished = scheduler.update(flight.batch, flight.output)
        step = flight.as_step(self.index, self.steps, previous_end_ns, cohort, usage, finished)
        for observer in self.parts.observers:
            observer.on_step(step)
        self.steps += len(step.durations)
        for request in flight.ended_requests:
            self.parts.executor.finish(request)
        for request in finished:
            self.on_finish(self, request)

    def stopped_by(self, error: BaseException, stage: str, scheduling: bool = False) -> BaseException:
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
        step = self.steps + len(self.in_flight) if scheduling else self.steps
        return EngineStopped(self.index, step, stage, violation)
