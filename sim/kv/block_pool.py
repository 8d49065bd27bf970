"""The pool as a user's scheduler sees it."""

from sim.core.records import BlockTable, Request
from sim.kv.pool import Allocation, KvPool


class BlockPool:
    """Numbered KV blocks, with a prefix cache that a scheduler may use or leave alone."""

    def __init__(self, pool: KvPool) -> None:
        self._pool = pool
        self._allocations: dict[int, Allocation] = {}

    @property
    def available(self) -> int:
        """Blocks that are free, or cached and held by no request."""
        return self._pool.available

    def allocate(self, request: Request, tokens: int) -> bool:
        """Give the request room for `tokens` in all. If there are too few blocks, change nothing and return False."""
        allocation = self._allocation(request)
        blocks = -(-tokens // self._pool.block_size)
        if blocks - allocation.num_blocks > self._pool.available:
            return False
        self._pool.grow(allocation, blocks)
        return True

    def block_tables(self, request: Request) -> tuple[BlockTable, ...]:
        """The request's block ids, as a `Chunk` takes them."""
        return (self._allocation(request).table,)

    def reuse_prefix(self, request: Request, limit: int) -> int:
        """Give a request that holds no blocks the cached ones for up to `limit` tokens. Returns the tokens hit."""
        allocation = self._allocation(request)
        if allocation.num_blocks:
            raise ValueError(f"request {request.index} already holds blocks; call reuse_prefix before allocate")
        hit, _ = self._pool.match(allocation, limit // self._pool.block_size)
        self._pool.attach(allocation, hit)
        return hit * self._pool.block_size

    def cache(self, request: Request, computed: int) -> None:
        """Let others reuse the blocks that the request's first `computed` tokens fill. Its table may change."""
        allocation = self._allocation(request)
        if computed > allocation.num_blocks * self._pool.block_size:
            raise ValueError(f"request {request.index} has no room for {computed} tokens, so they cannot be cached")
        self._pool.publish(allocation, computed)

    def free(self, request: Request) -> None:
        """Take back all the request's blocks. Those that were cached stay so until they are needed."""
        if allocation := self._allocations.pop(request.index, None):
            self._pool.release(allocation, 0)

    def _allocation(self, request: Request) -> Allocation:
        if request.index not in self._allocations:
            self._allocations[request.index] = Allocation(request)
        return self._allocations[request.index]
