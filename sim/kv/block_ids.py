"""The ids of free blocks."""

import heapq
from collections.abc import Sequence
from itertools import chain, count, islice


class BlockIds:
    """The free list: lowest id first."""

    def __init__(self, num_blocks: int, null_blocks: int) -> None:
        # The null block is number 0, and the last to be used. Only a faulty engine gets ids past the pool's end.
        self._unused = chain(range(null_blocks, num_blocks), range(null_blocks), count(num_blocks))
        self._issued = 0
        self._returned: list[int] = []

    @property
    def taken(self) -> int:
        return self._issued - len(self._returned)

    def take(self, blocks: int) -> list[int]:
        ids = [heapq.heappop(self._returned) for _ in range(min(blocks, len(self._returned)))]
        new = blocks - len(ids)
        self._issued += new
        return [*ids, *islice(self._unused, new)]

    def give(self, ids: Sequence[int]) -> None:
        for block in ids:
            heapq.heappush(self._returned, block)
