"""The KV block pool. Decisions rest on counts alone, so a timing run need not number its blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from sim.core.records import BlockTable, KvCopy, Request
from sim.core.settings import SchedulerConfig, SideBlocks
from sim.kv.block_ids import BlockIds
from sim.kv.host_cache import HostCache
from sim.kv.prefix_cache import Path, PrefixCache
from sim.kv.radix_tree import Prefix


class Allocation:
    """The blocks that one request holds."""

    __slots__ = ("cacheable", "may_be_hit", "num_blocks", "num_shared_blocks", "path", "prefix", "request", "table")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.prefix: Prefix | None = None  # made when the cache first needs it
        self.may_be_hit = True  # false once a request that shares nothing has finished
        self.num_blocks = 0
        self.num_shared_blocks = 0  # leading blocks that belong to the prefix cache
        self.table: BlockTable = ()  # empty where the pool does not number its blocks
        self.path: Path | None = None  # to those shared blocks
        self.cacheable = 0  # tokens that may be cached although their step has not ended


def unschedule(allocation: Allocation, start: int) -> None:
    """The chunk from `start` was taken out of the batch. No step will compute it, so it must not be cached."""
    allocation.cacheable = min(allocation.cacheable, start)


class PoolRules(NamedTuple):
    key_lookahead: int = 0  # tokens after a block that its prefix key covers
    null_blocks: int = 0  # set aside by the engine. Only a request that needs the whole pool may take them.
    keeps_duplicates: bool = False  # else a block that the cache already has replaces the request's own
    side_blocks: SideBlocks = SideBlocks()  # these are counted, and have no ids
    host_blocks: int = 0


class KvPool:
    """A block is free, held by requests, or idle: cached and held by none. Only a `numbered` pool gives out ids."""

    def __init__(self, config: SchedulerConfig, rules: PoolRules, numbered: bool) -> None:
        self.config = config
        self._rules = rules
        self._num_blocks = config.num_blocks - rules.null_blocks
        self.available = self._num_blocks  # free, or cached and idle
        self.block_size = config.block_size
        self.side_blocks = 0  # of those in use; only a numbered pool keeps this count
        self._side = rules.side_blocks or None
        self._cache = PrefixCache()
        self._ids = BlockIds(config.num_blocks, rules.null_blocks) if numbered else None
        self.host = HostCache(rules.host_blocks, numbered) if rules.host_blocks else None

    @property
    def used(self) -> int:
        """Blocks that requests hold. The count and the free list differ only after a leak; the larger is given."""
        counted = self._num_blocks - self.available
        if not self._ids:
            return counted
        return max(counted, self._ids.taken - self._cache.idle_blocks + self.side_blocks)

    @property
    def free(self) -> int:
        """Blocks that can be taken without an eviction."""
        return max(0, self.available - self._cache.idle_blocks)

    def needed(self, allocation: Allocation, blocks: int) -> int:
        """The blocks, side blocks included, that the allocation must take for its table to reach `blocks`."""
        if self._side:
            return self._side.footprint(blocks) - self._side.footprint(allocation.num_blocks)
        return blocks - allocation.num_blocks

    def _resize(self, allocation: Allocation, blocks: int) -> None:
        """Set the length of a table, and take or give back the side blocks that go with it."""
        if self._side:
            more = self.needed(allocation, blocks) - (blocks - allocation.num_blocks)
            self.side_blocks += more if self._ids else 0
            self.available -= more
        allocation.num_blocks = blocks

    def _prefix(self, allocation: Allocation) -> Prefix:
        if allocation.prefix is None:
            allocation.prefix = Prefix(allocation.request, self.block_size, self._rules.key_lookahead)
        return allocation.prefix

    def match(self, allocation: Allocation, limit: int) -> tuple[int, int]:
        """Leading blocks that are cached, up to `limit`, and how many of them count as available."""
        self._evict()
        return self._cache.match(self._prefix(allocation), limit)

    def match_in_host(self, allocation: Allocation, hit: int, limit: int) -> int:
        """The leading blocks that are cached if the CPU tier counts too, after `match` has found `hit`."""
        return self.host.reach(self._prefix(allocation), hit, limit) if self.host else hit

    def load(self, allocation: Allocation, hit: int, end: int, blocks: int) -> None:
        """Give an empty allocation `blocks`. The first `hit` are cached, and those up to `end` come from the host."""
        assert self.host
        with self.host.pinned(self._prefix(allocation), hit, end) as host_ids:
            self.attach(allocation, hit)
            self.grow(allocation, blocks)
            self._evict()
        if host_ids:
            self.host.copies.append(KvCopy(False, allocation.table[hit:end], host_ids))

    def attach(self, allocation: Allocation, hit: int) -> None:
        """Start an empty allocation with the `hit` blocks that `match` has just found."""
        allocation.table = self._pin(allocation, hit)
        self._resize(allocation, hit)

    def grow(self, allocation: Allocation, blocks: int) -> None:
        """Bring the allocation up to `blocks`. The caller has checked that enough are available."""
        if (more := blocks - allocation.num_blocks) > 0:
            self.available -= more
            self._resize(allocation, blocks)
            if self._ids:
                self._evict()
                allocation.table += tuple(self._ids.take(more))

    def take(self, blocks: int) -> None:
        """Hand out blocks of an unnumbered pool. The caller adds them to `num_blocks` of their allocations."""
        self.available -= blocks

    def publish(self, allocation: Allocation, computed: int) -> None:
        """Give the cache the blocks that `computed` tokens fill, and those that are cacheable ahead of their step."""
        first = allocation.num_shared_blocks
        full = max(computed, allocation.cacheable) // self.block_size
        if full <= first or not self.config.enable_prefix_caching:
            return
        self._evict()
        table = allocation.table
        if not self._rules.keeps_duplicates:
            cached_ids = self._pin(allocation, full)
            known = allocation.num_shared_blocks
            self._free(known - first, table[first:known])
            allocation.table = table[:first] + cached_ids + table[known:]
        if (known := allocation.num_shared_blocks) < full:
            self._cache.extend(self._path(allocation), self._prefix(allocation), full, table[known:full])
            allocation.num_shared_blocks = full

    def release(self, allocation: Allocation, computed: int) -> None:
        """Take back all its blocks. Those that `computed` tokens fill stay cached until they are evicted."""
        # Fast path: skip caching blocks that nobody can hit and that would be evicted first. That changes
        # nothing, unless blocks have ids or evicted ones go to host memory.
        if allocation.may_be_hit or self._cache.idle_blocks or self._ids or self.host:
            self._evict()
            self.publish(allocation, computed)
        if allocation.path:
            idle_before = self._cache.idle_blocks
            self._cache.unpin(allocation.path)
            self.available += self._cache.idle_blocks - idle_before
        shared = allocation.num_shared_blocks
        self._free(allocation.num_blocks - shared, allocation.table[shared:])
        self._resize(allocation, 0)
        allocation.num_shared_blocks = allocation.cacheable = 0
        allocation.table = ()
        allocation.path = None

    def _path(self, allocation: Allocation) -> Path:
        if allocation.path is None:
            allocation.path = Path()
        return allocation.path

    def _pin(self, allocation: Allocation, limit: int) -> BlockTable:
        path = self._path(allocation)
        idle_before = self._cache.idle_blocks
        ids = self._cache.pin(path, self._prefix(allocation), limit)
        self.available -= idle_before - self._cache.idle_blocks
        allocation.num_shared_blocks = path.end
        return ids

    def _evict(self) -> None:
        """Evict the idle blocks that allocations have claimed. It is put off until the cache is next used."""
        if (owed := self._cache.idle_blocks - max(self.available, 0)) > 0:
            evicted = self._cache.evict(owed, self.host.store if self.host else None)
            if self._ids:
                self._ids.give(evicted)

    def _free(self, blocks: int, ids: Sequence[int]) -> None:
        self.available += blocks
        if self._ids:
            self._ids.give(ids)
