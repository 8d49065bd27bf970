"""Clients and the front end: everything that happens to a request before it reaches an engine's queue."""

import functools
import heapq
import sys
from collections import Counter
from collections.abc import Callable, Sequence

from simpy import Environment, Resource

from sim.engine.clock import ARRIVAL, Agenda, Mailbox, Process, at, now_ns
from sim.scenario.schema import Frontend
from sim.workload.progress import RequestProgress

OnRequest = Callable[[RequestProgress], None]


class Arrivals:
    """Sends each request at its time. In a closed loop, a client stays with a session until its last turn ends."""

    def __init__(
        self,
        env: Environment,
        agenda: Agenda,
        requests: Sequence[RequestProgress],
        clients: int | None,
        frontend: Frontend,
        deliver: OnRequest,
        on_send: OnRequest | None,
    ) -> None:
        """`on_send` is told of a request when its `sent_ns` is settled, which may be before that time."""
        self._env = env
        self._agenda = agenda
        self._deliver = deliver
        self._on_send = on_send
        self._latency_ns = frontend.latency_ns
        self._image_ns = round(frontend.image_ms * 1e6)
        self._workers = Resource(env, frontend.workers or sys.maxsize)
        self._free_since = [0] * min(clients, len(requests)) if clients else None  # a heap, for idle clients
        self._client_freed = Mailbox(env, ARRIVAL)
        self._waits_for_client = False
        self._next_turns: dict[int, list[RequestProgress]] = {}  # by the request that they wait for
        self._open_turns: Counter[str] = Counter()  # by session: those that have not ended
        self.process = env.process(self._send(self._first_turns(requests)))

    def _first_turns(self, requests: Sequence[RequestProgress]) -> list[RequestProgress]:
        """The requests that wait for no other."""
        first_turns = []
        for request in requests:
            turn = request.spec.turn
            if turn and not request.reason:
                self._open_turns[turn.session] += 1
            if not turn or turn.previous is None:
                first_turns.append(request)
            elif not request.reason:
                self._next_turns.setdefault(turn.previous, []).append(request)
        return first_turns

    def _send(self, requests: Sequence[RequestProgress]) -> Process:
        free_since = self._free_since
        yield at(self._env, 0, ARRIVAL)  # every other process is waiting by then
        now = 0
        for request in requests:
            if free_since is not None:
                if not free_since:
                    self._waits_for_client = True
                    yield self._client_freed.message
                    now = now_ns(self._env)
                request.sent_ns = max(request.sent_ns, free_since[0])
            if request.reason:
                continue
            if free_since is not None:
                heapq.heappop(free_since)
            if self._on_send:  # its client may leave before it is through the front end
                self.send(request)
                continue
            if request.sent_ns + self._latency_ns > now:
                now = request.sent_ns + self._latency_ns
                yield at(self._env, now, ARRIVAL)
            self._reach_frontend(request, now)

    def _reach_frontend(self, request: RequestProgress, now: int) -> None:
        if self._image_ns and request.spec.images:
            self._env.process(self._prepare_images(request))
        elif not request.aborted:
            request.queued_ns = now
            self._deliver(request)

    def _prepare_images(self, request: RequestProgress) -> Process:
        with self._workers.request() as turn:
            yield turn
            if request.aborted:
                return
            request.queued_ns = now_ns(self._env) + self._image_ns * len(request.spec.images)
            yield at(self._env, request.queued_ns, ARRIVAL)
        if not request.aborted:
            self._deliver(request)

    def answered(self, request: RequestProgress) -> int:
        """A request has ended. Returns the number of later turns that will never be sent, as it did not complete."""
        dropped = 0
        if turn := request.spec.turn:
            if request.completed:
                self._send_next_turns(request)
            else:
                dropped = self._drop_next_turns(request)
            self._open_turns[turn.session] -= 1 + dropped
            if self._open_turns[turn.session]:
                return dropped
        if self._free_since is not None:
            now = now_ns(self._env)
            heapq.heappush(self._free_since, now)
            if self._waits_for_client:
                self._waits_for_client = False
                self._client_freed.put(None, now)
        return dropped

    def _send_next_turns(self, answered: RequestProgress) -> None:
        for request in self._next_turns.pop(answered.index, ()):
            assert request.spec.turn
            request.sent_ns = max(request.sent_ns, now_ns(self._env) + request.spec.turn.think_ns)
            self.send(request)

    def send(self, request: RequestProgress) -> None:
        """Send the request at its `sent_ns`, which must not be in the past."""
        if self._on_send:
            self._on_send(request)
        arrival_ns = request.sent_ns + self._latency_ns
        self._agenda.add(arrival_ns, request.index, functools.partial(self._reach_frontend, request, arrival_ns))

    def _drop_next_turns(self, ended: RequestProgress) -> int:
        dropped = self._next_turns.pop(ended.index, [])
        for request in dropped:  # the list grows during the loop, to reach every later turn
            request.follow_failed(ended)
            dropped += self._next_turns.pop(request.index, ())
        return len(dropped)
