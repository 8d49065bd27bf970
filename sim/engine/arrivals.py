"""Clients and the front end: everything that happens to a request before it reaches an engine's queue."""

import heapq
import sys
from collections.abc import Callable, Sequence

from simpy import Environment, Resource

from sim.engine.clock import ARRIVAL, Mailbox, Process, at, now_ns
from sim.scenario.schema import Frontend
from sim.workload.progress import RequestProgress


class Arrivals:
    def __init__(
        self,
        env: Environment,
        requests: Sequence[RequestProgress],
        clients: int | None,
        frontend: Frontend,
        deliver: Callable[[RequestProgress], None],
    ) -> None:
        self._env = env
        self._deliver = deliver
        self._latency_ns = round((frontend.latency_ms or 0) * 1e6)
        self._image_ns = round(frontend.image_ms * 1e6)
        self._workers = Resource(env, frontend.workers or sys.maxsize)
        self._free_since = [0] * min(clients, len(requests)) if clients else None  # a heap, for idle clients
        self._client_freed = Mailbox(env, ARRIVAL)
        self._starved = False
        self.process = env.process(self._send(requests))

    def _send(self, requests: Sequence[RequestProgress]) -> Process:
        free_since = self._free_since
        yield at(self._env, 0, ARRIVAL)  # every other process is waiting by then
        now = 0
        for request in requests:
            if free_since is not None:
                if not free_since:
                    self._starved = True
                    yield self._client_freed.message
                    now = now_ns(self._env)
                request.sent_ns = max(request.sent_ns, free_since[0])
            if request.reason:
                continue
            if free_since is not None:
                heapq.heappop(free_since)
            if request.sent_ns + self._latency_ns > now:
                now = request.sent_ns + self._latency_ns
                yield at(self._env, now, ARRIVAL)
            if self._image_ns and request.spec.images:
                self._env.process(self._prepare_images(request))
            else:
                request.queued_ns = now
                self._deliver(request)

    def _prepare_images(self, request: RequestProgress) -> Process:
        with self._workers.request() as turn:
            yield turn
            request.queued_ns = now_ns(self._env) + self._image_ns * len(request.spec.images)
            yield at(self._env, request.queued_ns, ARRIVAL)
        self._deliver(request)

    def answered(self) -> None:
        """A request has ended, so in a closed loop its client may send another."""
        if self._free_since is not None:
            now = now_ns(self._env)
            heapq.heappush(self._free_since, now)
            if self._starved:
                self._starved = False
                self._client_freed.put(None, now)
