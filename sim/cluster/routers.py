"""Which replica a request goes to."""

import heapq
from collections.abc import Sequence
from itertools import count

from sim.core.records import Request
from sim.engine.base import ReplicaBase
from sim.kv.radix_tree import Prefix, RadixTree

# `prefix_aware` passes over a replica with more than this many times the least load, and this many requests more.
_LOAD_RATIO, _LOAD_SLACK = 1.5, 4


class _Loads:
    """Requests that have not finished, by place. Finding the least takes no longer with more places."""

    def __init__(self, places: int) -> None:
        self.counts = [0] * places
        self._heap = [(0, place) for place in range(places)]  # with entries that are out of date

    def add(self, place: int, change: int) -> None:
        self.counts[place] += change
        if len(self._heap) < 4 * len(self.counts):
            heapq.heappush(self._heap, (self.counts[place], place))
        else:
            self._heap = sorted(zip(self.counts, count()))

    def least(self) -> int:
        """The first place with the least load."""
        while True:
            load, place = self._heap[0]
            if load == self.counts[place]:
                return place
            heapq.heappop(self._heap)


class Router:
    """Chooses among replicas, each a group of data-parallel engines, and then the group's least loaded engine."""

    def __init__(self, name: str, groups: Sequence[Sequence[ReplicaBase]], key_lookahead: int) -> None:
        self._groups = groups
        self._only = groups[0][0] if len(groups) == len(groups[0]) == 1 else None
        self._choose = getattr(self, f"_{name}")
        self._block_size = groups[0][0].settings.block_size
        self._key_lookahead = key_lookahead
        self._turns = count()
        self._places = {
            engine: (number, rank) for number, group in enumerate(groups) for rank, engine in enumerate(group)
        }
        self._loads = _Loads(len(groups))
        self._rank_loads = [_Loads(len(group)) for group in groups]
        self._sent = [RadixTree() for _ in groups]

    def route(self, request: Request) -> ReplicaBase:
        if self._only:
            return self._only
        number: int = self._choose(request)
        replica = self._groups[number][self._rank_loads[number].least()]
        self._count(replica, 1)
        return replica

    def finished(self, replica: ReplicaBase) -> None:
        if not self._only:
            self._count(replica, -1)

    def _count(self, replica: ReplicaBase, change: int) -> None:
        number, rank = self._places[replica]
        if len(self._groups) > 1:
            self._loads.add(number, change)
        if len(self._groups[number]) > 1:
            self._rank_loads[number].add(rank, change)

    def _round_robin(self, request: Request) -> int:
        return next(self._turns) % len(self._groups)

    def _least_loaded(self, request: Request) -> int:
        return self._loads.least()

    def _prefix_aware(self, request: Request) -> int:
        """Like a real router, it knows where it sent each prefix and not what has since been evicted."""
        if not request.content:
            return self._least_loaded(request)
        loads = self._loads.counts
        bound = _LOAD_RATIO * min(loads) + _LOAD_SLACK
        prefix = Prefix(request, self._block_size, self._key_lookahead)
        blocks = (request.input_len - self._key_lookahead) // self._block_size

        def merit(index: int) -> tuple[int, int]:
            return self._sent[index].matched_blocks(prefix, blocks), -loads[index]

        best = max((index for index, load in enumerate(loads) if load <= bound), key=merit)
        self._sent[best].insert(prefix, blocks)
        return best
