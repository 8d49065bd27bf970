"""Clients and the front end: everything that happens to a request before it reaches an engine's queue."""

import heapq
from collections.abc import Callable, Sequence

from simpy import Environment, Resource

from sim.engine.mailbox import ARRIVAL, Mailbox
from sim.engine.replica import Process
from sim.engine.request import Request
from sim.scenario.schema import Frontend


class Arrivals:
    def __init__(
        self,
        env: Environment,
        requests: Sequence[Request],
        clients: int | None,
        frontend: Frontend,
        deliver: Callable[[Request], None],
    ) -> None:
        self._env, self._deliver = env, deliver
        self._latency_ns, self._image_ns = round((frontend.latency_ms or 0) * 1e6), round(frontend.image_ms * 1e6)
        self._workers = Resource(env, frontend.workers or len(requests))
        self._free_since = [0] * min(clients, len(requests)) if clients else None  # a heap, for idle clients
        self._client_freed = Mailbox(env, ARRIVAL)
        self._starved = False
        self.process = env.process(self._send(requests))

    def _send(self, requests: Sequence[Request]) -> Process:
        env, free_since = self._env, self._free_since
        for request in requests:
            if free_since is not None:
                if not free_since:
                    self._starved = True
                    yield self._client_freed.get()
                request.sent_ns = max(request.sent_ns, free_since[0])
            if request.reason:
                continue
            if free_since is not None:
                heapq.heappop(free_since)
            if (wait_ns := request.sent_ns + self._latency_ns - env.now) > 0:
                yield env.timeout(wait_ns)
            if self._image_ns and request.spec.images:
                env.process(self._prepare_images(request))
            else:
                self._deliver(request)

    def _prepare_images(self, request: Request) -> Process:
        with self._workers.request() as turn:
            yield turn
            yield self._env.timeout(self._image_ns * len(request.spec.images))
        self._deliver(request)

    def answered(self) -> None:
        """A request has ended, so in a closed loop its client may send another."""
        if self._free_since is not None:
            heapq.heappush(self._free_since, int(self._env.now))
            if self._starved:
                self._starved = False
                self._client_freed.put(None)
