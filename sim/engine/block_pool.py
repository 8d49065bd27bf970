"""The KV block pool. Decisions rest on counts alone; ids are kept only for runs that touch real caches."""

import heapq
from collections.abc import Sequence

from sim.engine.prefix_cache import CachedRun, PrefixCache, path
from sim.engine.request import Request


class BlockIds:
    """The free list: lowest id first."""

    def __init__(self) -> None:
        self.issued = 0  # ids from here up have never been used
        self.returned: list[int] = []

    def take(self, blocks: int) -> list[int]:
        ids = [heapq.heappop(self.returned) for _ in range(min(blocks, len(self.returned)))]
        first, self.issued = self.issued, self.issued + blocks - len(ids)
        return [*ids, *range(first, self.issued)]

    def give(self, ids: Sequence[int]) -> None:
        for block in ids:
            heapq.heappush(self.returned, block)


class BlockPool:
    def __init__(self, blocks: int, block_size: int, caching: bool, numbered: bool) -> None:
        self.total = blocks
        self.available = blocks  # free, or cached with nobody referring to them
        self.block_size, self.caching = block_size, caching
        self.cache = PrefixCache()
        self.ids = BlockIds() if numbered else None

    @property
    def free(self) -> int:
        self.evict()
        return self.available - self.cache.evictable

    def resize(self, blocks: int) -> None:
        """Start-up's second phase, before any block is handed out."""
        assert self.available == self.total
        self.total = self.available = blocks

    def evict(self) -> None:
        """Evict what allocations have claimed. That can wait until the cache is next looked at or changed."""
        if (owed := self.cache.evictable - self.available) > 0:
            evicted = self.cache.evict(owed)
            if self.ids:
                self.ids.give(evicted)

    def match(self, request: Request, most: int) -> tuple[int, int]:
        self.evict()
        return self.cache.match(request, most)

    def _pin(self, key: int) -> CachedRun:
        run = self.cache.pin(key)
        self.available -= run.blocks if run.refs == 1 else 0
        return run

    def grow(self, request: Request, blocks: int) -> None:
        """Bring the request up to `blocks`, of which enough are available."""
        if (more := blocks - request.blocks) > 0:
            self.available -= more
            request.blocks = blocks
            if self.ids:
                self.evict()
                request.table = [*request.table, *self.ids.take(more)]

    def attach(self, request: Request, hit: int) -> None:
        """Start the request's table with `hit` cached blocks."""
        table: list[int] = []
        for key, _ in path(request):
            if request.public == hit:
                break
            run = self._pin(key)
            used = min(run.blocks, hit - request.public)
            if run.refs == 1:  # the rest is about to be recomputed, and may be the pool's last room
                self._give(run.blocks - used, run.ids[used:])
                run.blocks, run.ids = used, run.ids[:used]
            table += run.ids[:used]
            request.pinned += (run,)
            request.public += used
        request.blocks, request.table = hit, table

    def publish(self, request: Request, leaving: bool = False) -> None:
        """Hand the cache the full blocks that base and draft have written. Duplicates give way to its own."""
        self.evict()
        full = request.computed // self.block_size
        spans = path(request) if leaving else request.spans
        for depth in range(max(0, len(request.pinned) - 1), len(spans)):
            key, end = spans[depth]
            start, public, upto = spans[depth - 1].end if depth else 0, request.public, min(end, full)
            if public >= upto:
                continue
            if depth == len(request.pinned):
                request.pinned += (self._pin(key),)
            run, table = request.pinned[depth], request.table
            known = min(start + run.blocks, upto)
            if known > public:
                self._give(known - public, table[public:known])
                request.table = [*table[:public], *run.ids[public - start : known - start], *table[known:]]
            run.blocks += upto - known
            run.ids += table[known:upto]
            request.public = upto

    def release(self, request: Request) -> None:
        """Take back everything that the request holds. Its full blocks stay cached until evicted."""
        if self.caching:
            self.evict()
            if request.spans or request.pinned or ~request.index in self.cache.runs:
                self.publish(request, leaving=True)
                for run in reversed(request.pinned):
                    self.cache.unpin(run)
                    self.available += 0 if run.refs else run.blocks
            elif full := request.computed // self.block_size:
                self.cache.retire(CachedRun(~request.index, full, list(request.table[:full])))
                self.available += full
                request.public = full
        self._give(request.blocks - request.public, request.table[request.public :])
        request.blocks = request.public = 0
        request.table = request.pinned = ()

    def _give(self, blocks: int, ids: Sequence[int]) -> None:
        self.available += blocks
        if self.ids:
            self.ids.give(ids)
