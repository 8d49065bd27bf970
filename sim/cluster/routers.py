"""Which replica a request goes to."""

import heapq
from collections.abc import Sequence
from itertools import count

from sim.core.records import Request
from sim.engine.base import ReplicaBase
from sim.kv.radix_tree import Node, Prefix, RadixTree

# To `prefix_aware`, each unfinished request on a replica is as bad as computing this share of a mean prompt.
_LOAD_WEIGHT = 0.5
_REMEMBERED_NODES = 50_000  # for a replica; far more prompts than its cache holds
_MOST_REMEMBERED_NODES = 400_000  # for all replicas, which bounds memory
# To `session_aware`, an engine is overloaded past this multiple of the mean load, plus these requests.
_OVERLOAD_RATIO = 1.25
_OVERLOAD_SLACK = 4


class _Loads:
    """Counts the unfinished requests of each replica or engine, and finds the least loaded without a scan."""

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
        """The lowest index among those with the least load."""
        while True:
            load, place = self._heap[0]
            if load == self.counts[place]:
                return place
            heapq.heappop(self._heap)


class _Sessions:
    """Keeps each session on one engine, since a replica's data-parallel engines share no cache."""

    def __init__(self, engines: int) -> None:
        self.loads = _Loads(engines)
        self._homes: dict[str, int] = {}
        self._turns = count()

    def choose(self, session: str | None, total_load: int) -> int:
        """New sessions go round robin, since a session between two turns shows as no load."""
        engines = len(self.loads.counts)
        engine = self._homes[session] if session in self._homes else next(self._turns) % engines
        if self.loads.counts[engine] >= _OVERLOAD_RATIO * total_load / engines + _OVERLOAD_SLACK:
            engine = self.loads.least()
        if session is not None:
            self._homes[session] = engine
        return engine


class _SentPrefixes:
    """The replicas that each prefix was sent to. A replica that is listed for a node was sent all of that node."""

    def __init__(self, most_nodes: int) -> None:
        self._most_nodes = most_nodes
        self._tree = RadixTree()
        self._replicas: dict[Node, set[int]] = {}

    def matches(self, prefix: Prefix, blocks: int) -> list[tuple[int, set[int]]]:
        """A number of leading blocks, and the replicas that have at least those."""
        return [(end, self._replicas[node]) for node, end in self._tree.path(prefix, 0, blocks)]

    def add(self, prefix: Prefix, blocks: int, replica: int) -> None:
        if len(self._replicas) > self._most_nodes:
            self._tree = RadixTree()
            self._replicas = {}
        last = None
        for node, end in self._tree.path(prefix, 0, blocks):
            last = node
            if end < node.end:
                last = self._tree.split(node, end)
                self._replicas[last] = set(self._replicas[node])
            self._replicas[last].add(replica)
        if (last.end if last else 0) < blocks:
            self._replicas[self._tree.add(last, prefix, blocks)] = {replica}


class Router:
    """Chooses among replicas, each a group of data-parallel engines, and then the group's least loaded engine."""

    def __init__(self, name: str, groups: Sequence[Sequence[ReplicaBase]], key_lookahead: int) -> None:
        self._groups = groups
        self._only = groups[0][0] if len(groups) == len(groups[0]) == 1 else None
        self._engines = [engine for group in groups for engine in group]
        self._sessions = _Sessions(len(self._engines)) if name == "session_aware" else None
        by_name = {"round_robin": self._round_robin, "prefix_aware": self._prefix_aware}
        self._choose_group = by_name.get(name, self._least_loaded)
        self._block_size = groups[0][0].settings.block_size
        self._key_lookahead = key_lookahead
        self._turns = count()
        self._places = {
            engine: (number, rank) for number, group in enumerate(groups) for rank, engine in enumerate(group)
        }
        self._loads = _Loads(len(groups))
        self._rank_loads = [_Loads(len(group)) for group in groups]
        self._sent = _SentPrefixes(min(_REMEMBERED_NODES * len(groups), _MOST_REMEMBERED_NODES))
        self._routed: dict[int, ReplicaBase] = {}  # by unfinished request
        self._prompts = 0
        self._prompt_tokens = 0

    def route(self, request: Request) -> ReplicaBase:
        if self._only:
            return self._only
        replica = self._routed[request.index] = self._engine_for(request)
        self._count(replica, 1)
        return replica

    def _engine_for(self, request: Request) -> ReplicaBase:
        if self._sessions:
            return self._engines[self._sessions.choose(request.session, len(self._routed))]
        number = self._choose_group(request)
        return self._groups[number][self._rank_loads[number].least()]

    def finished(self, request: int) -> None:
        """The request has finished or was aborted. A second call for it does nothing."""
        if replica := self._routed.pop(request, None):
            self._count(replica, -1)

    def _count(self, replica: ReplicaBase, change: int) -> None:
        number, rank = self._places[replica]
        if self._sessions:
            self._sessions.loads.add(number * len(self._groups[0]) + rank, change)
        if len(self._groups) > 1:
            self._loads.add(number, change)
        if len(self._groups[number]) > 1:
            self._rank_loads[number].add(rank, change)

    def _round_robin(self, request: Request) -> int:
        return next(self._turns) % len(self._groups)

    def _least_loaded(self, request: Request) -> int:
        return self._loads.least()

    def _prefix_aware(self, request: Request) -> int:
        """Weighs the tokens that a replica would not have to compute against its load.

        Like a real router, it knows where it sent each prefix and not what has since been evicted.
        """
        if not request.content:
            return self._least_loaded(request)
        self._prompts += 1
        self._prompt_tokens += request.input_len
        tokens_per_request = _LOAD_WEIGHT * self._prompt_tokens / self._prompts
        loads = self._loads.counts
        prefix = Prefix(request, self._block_size, self._key_lookahead)
        blocks = (request.input_len - self._key_lookahead) // self._block_size
        idlest = self._loads.least()
        costs = [(tokens_per_request * loads[idlest], idlest)]
        for matched_blocks, replicas in self._sent.matches(prefix, blocks):
            replica = idlest if idlest in replicas else min(zip(map(loads.__getitem__, replicas), replicas))[1]
            costs.append((tokens_per_request * loads[replica] - self._block_size * matched_blocks, replica))
        _, best = min(costs)
        self._sent.add(prefix, blocks, best)
        return best
