"""Which replica a request goes to."""

from collections.abc import Sequence
from itertools import count

from sim.core.records import Request
from sim.engine.replica import Replica
from sim.kv.radix_tree import Prefix, RadixTree

# `prefix_aware` passes over a replica with more than this many times the least load, and this many requests more.
_LOAD_RATIO, _LOAD_SLACK = 1.5, 4


class Router:
    """Chooses among replicas, each a group of data-parallel engines, and then the group's least loaded engine."""

    def __init__(self, name: str, groups: Sequence[Sequence[Replica]], key_lookahead: int) -> None:
        self._groups = groups
        self._only = groups[0][0] if len(groups) == len(groups[0]) == 1 else None
        self._choose = getattr(self, f"_{name}")
        self._block_size = groups[0][0].settings.block_size
        self._key_lookahead = key_lookahead
        self._turns = count()
        self._load = {engine: 0 for group in groups for engine in group}  # requests that have not finished there
        self._sent = [RadixTree() for _ in groups]

    def route(self, request: Request) -> Replica:
        replica = self._only or min(self._groups[self._choose(request)], key=self._load.__getitem__)
        self._load[replica] += 1
        return replica

    def finished(self, replica: Replica) -> None:
        self._load[replica] -= 1

    def _loads(self) -> list[int]:
        return [sum(self._load[engine] for engine in group) for group in self._groups]

    def _round_robin(self, request: Request) -> int:
        return next(self._turns) % len(self._groups)

    def _least_loaded(self, request: Request) -> int:
        loads = self._loads()
        return loads.index(min(loads))

    def _prefix_aware(self, request: Request) -> int:
        """Like a real router, it knows where it sent each prefix and not what has since been evicted."""
        if not request.content:
            return self._least_loaded(request)
        loads = self._loads()
        bound = _LOAD_RATIO * min(loads) + _LOAD_SLACK
        prefix = Prefix(request, self._block_size, self._key_lookahead)
        blocks = (request.input_len - self._key_lookahead) // self._block_size

        def merit(index: int) -> tuple[int, int]:
            return self._sent[index].matched_blocks(prefix, blocks), -loads[index]

        best = max((index for index, load in enumerate(loads) if load <= bound), key=merit)
        self._sent[best].insert(prefix, blocks)
        return best
