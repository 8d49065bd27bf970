"""Which replica a request goes to."""

from collections.abc import Sequence
from itertools import count

from sim.engine.replica import Replica
from sim.engine.request import Request

# `prefix_aware` passes over a replica with more than this many times the least load, and this many requests more.
_LOAD_RATIO, _LOAD_SLACK = 1.5, 4


class Router:
    """Chooses among replicas, each a group of data-parallel engines, and then the group's least loaded engine."""

    def __init__(self, name: str, groups: Sequence[Sequence[Replica]]) -> None:
        self._groups = groups
        self._only = groups[0][0] if len(groups) == len(groups[0]) == 1 else None
        self._choose = getattr(self, f"_{name}")
        self._turns = count()
        self._sent: list[set[int]] = [set() for _ in groups]

    def route(self, request: Request) -> Replica:
        replica = self._only or min(self._groups[self._choose(request)], key=lambda engine: engine.load)
        replica.load += 1
        return replica

    def _loads(self) -> list[int]:
        return [sum(engine.load for engine in group) for group in self._groups]

    def _round_robin(self, request: Request) -> int:
        return next(self._turns) % len(self._groups)

    def _least_loaded(self, request: Request) -> int:
        loads = self._loads()
        return loads.index(min(loads))

    def _prefix_aware(self, request: Request) -> int:
        """Like a real router, it knows where it sent each prefix and not what has since been evicted."""
        loads = self._loads()
        bound = _LOAD_RATIO * min(loads) + _LOAD_SLACK

        def merit(index: int) -> tuple[int, int]:
            return next((end for key, end in reversed(request.spans) if key in self._sent[index]), 0), -loads[index]

        best = max((index for index, load in enumerate(loads) if load <= bound), key=merit)
        self._sent[best].update(key for key, _ in request.spans)
        return best
