"""The link from host memory to an engine's GPUs. Loads cross it one at a time, while steps go on."""

import functools
from collections.abc import Callable, Sequence

from simpy import Environment

from sim.core.protocols import CanLoadKv
from sim.core.records import KvLoad
from sim.engine.base import ReplicaBase
from sim.engine.clock import ARRIVAL, Process, at, now_ns
from sim.workload.progress import NOT_YET, RequestProgress


class HostLink:
    def __init__(
        self,
        env: Environment,
        replica: ReplicaBase,
        scheduler: CanLoadKv,
        load_ns: Callable[[int], int],
        requests: Sequence[RequestProgress],
    ) -> None:
        """`load_ns` gives the time for a number of tokens."""
        self._env = env
        self._replica = replica
        self._scheduler = scheduler
        self._load_ns = load_ns
        self._requests = requests
        self._free_at_ns = 0

    def start_loads(self) -> None:
        for load in self._scheduler.take_loads():
            now = now_ns(self._env)
            self._free_at_ns = max(now, self._free_at_ns) + self._load_ns(load.end - load.start)
            self._record(load, self._free_at_ns - now)
            self._env.process(self._carry(load, self._free_at_ns))

    def _record(self, load: KvLoad, wait_ns: int) -> None:
        request = self._requests[load.request]
        if request.scheduled_ns == NOT_YET:
            earlier = request.loaded or range(load.start, load.end)  # it loads again what is evicted while it waits
            request.loaded = range(min(load.start, earlier.start), max(load.end, earlier.stop))
            request.load_ns += wait_ns
            request.loaded_at_ns = self._free_at_ns

    def _carry(self, load: KvLoad, end_ns: int) -> Process:
        yield at(self._env, end_ns, ARRIVAL)
        self._replica.before_next_pass(functools.partial(self._scheduler.loaded, load.request))
