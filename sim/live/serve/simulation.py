"""A simulation whose requests come one by one, from outside."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from sim.assembly.screening import screen
from sim.assembly.setup import Setup
from sim.assembly.simulation import Simulation
from sim.core.protocols import Observer
from sim.core.violations import EngineStopped
from sim.engine.clock import now_ns, peek_ns
from sim.live.serve.store import DiskMap, RequestStore
from sim.workload.build import Requests
from sim.workload.progress import RequestProgress
from sim.workload.spec import RequestSpec


class LiveSimulation(Simulation):
    is_endless = True

    def __init__(self, setup: Setup, observers: Sequence[Observer]) -> None:
        self._store = RequestStore()
        super().__init__(setup, Requests([], None), stepwise=True, observers=observers)
        if self.numeric:
            self.numeric.checker.verdicts = DiskMap()
        self._stopped: DiskMap[tuple[int, int]] = DiskMap()  # by request: its tokens, and when the last came
        self.has_crashed = False
        self._ending = "was stopped"

    def _track(self, specs: Sequence[RequestSpec]) -> Sequence[RequestProgress]:
        return self._store

    def submit(self, spec: RequestSpec) -> RequestProgress:
        """It is sent at its arrival time, or now if that has passed. One that can never run has a `reason`."""
        spec.arrival_ns = max(spec.arrival_ns, now_ns(self.env))
        request = RequestProgress(len(self._store), spec)
        screen(self.setup, [request])
        if not request.reason:
            self._store.append(request)
            self.arrivals.send(request)
        return request

    def abort(self, request: RequestProgress, time_ns: int) -> None:
        time_ns = max(time_ns, now_ns(self.env), request.sent_ns)
        self.agenda.add(time_ns, request.index, functools.partial(self._abort, request))

    def count_as_completed(self, request: RequestProgress) -> None:
        """The engine only sees an abort when a stop string ends an answer."""
        self._stopped[request.index] = request.generated, request.last_token_ns

    def _end(self, request: RequestProgress) -> None:
        super()._end(request)
        self._store.retire(request.index)

    @property
    def next_event_ns(self) -> int | None:
        return None if self.has_crashed else peek_ns(self.env)

    def step(self) -> None:
        try:
            self.env.step()
        except EngineStopped as stop:
            self.has_crashed = True
            self._ending = self._note_stop(stop)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """After this, it is a finished run like any other."""
        with self.numeric.running() if self.numeric else nullcontext():
            with self._guarded():
                yield
                while self.next_event_ns is not None:
                    self.step()
            self.requests = list(self._store)
            self.workload = Requests([request.spec for request in self.requests], None)
            if not self.has_crashed:
                self._check_rest()
            self._conclude(self._ending)
        for index, (tokens, last_token_ns) in self._stopped.items():
            request = self.requests[index]
            request.spec.output_len = tokens
            request.last_token_ns = last_token_ns
            request.finished = True
            request.aborted = False
            request.reason = ""
