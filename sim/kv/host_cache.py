"""The CPU tier: blocks that the GPU's prefix cache has evicted, least recently used first."""

from collections.abc import Iterator
from contextlib import contextmanager

from sim.core.records import BlockTable, KvCopy
from sim.kv.block_ids import BlockIds
from sim.kv.prefix_cache import PrefixCache
from sim.kv.radix_tree import Copy, Node, Prefix


class HostCache(PrefixCache):
    """It holds a block at most once, and may hold it without those before it, which can still be on the GPU.

    A block stays here after it is loaded, so evicting it again needs no copy.
    """

    def __init__(self, capacity: int, numbered: bool) -> None:
        super().__init__()
        self.stored_blocks = 0  # in the whole run
        self.copies: list[KvCopy] = []  # for the next batch
        self._room = capacity  # without the blocks that are being loaded
        self._ids = BlockIds(capacity, 0) if numbered else None

    def reach(self, prefix: Prefix, start: int, limit: int) -> int:
        """The first block from `start` that this tier does not hold for the prefix, or `limit`."""
        for node, end in self._tree.path(prefix, 0, limit):
            if end > start:
                if not node.copies:
                    break
                start = end
        return start

    def store(self, prefix: Prefix, start: int, end: int, ids: BlockTable) -> None:
        """Keep blocks that the GPU evicts. As on the GPU, a prefix's last blocks will be evicted first."""
        end = min(end, start + self._room)
        if end <= start:
            return
        added = []
        for node in reversed(self._nodes(prefix, start, end)):
            if not node.copies:
                node.copies[0] = Copy(node, 0, (), refs=0)
                self.idle_blocks += node.end - node.start
                self.stored_blocks += node.end - node.start
                added.append(node)
            elif node.copies[0].refs:
                continue
            else:
                self._idle.remove(node.copies[0])
            self._idle.append(node.copies[0])
        dropped = self.evict(max(0, self.idle_blocks - self._room))
        if self._ids:
            self._ids.give(dropped)
            for node in added:
                node.copies[0].ids = host_ids = tuple(self._ids.take(node.end - node.start))
                self.copies.append(KvCopy(True, ids[node.start - start : node.end - start], host_ids))

    @contextmanager
    def pinned(self, prefix: Prefix, start: int, end: int) -> Iterator[BlockTable]:
        """Yields the host ids of these blocks, and protects them from eviction while the GPU makes room for them."""
        ids: BlockTable = ()
        for node in self._nodes(prefix, start, end):
            node.copies[0].refs = 1
            self._idle.remove(node.copies[0])
            ids += node.copies[0].ids
        self.idle_blocks -= end - start
        self._room -= end - start
        yield ids
        for node in reversed(self._nodes(prefix, start, end)):
            node.copies[0].refs = 0
            self._idle.append(node.copies[0])
        self.idle_blocks += end - start
        self._room += end - start

    def _nodes(self, prefix: Prefix, start: int, end: int) -> list[Node]:
        """The nodes that cover exactly these blocks. Nodes are split or added as needed."""
        nodes = [self._cut(node, at) for node, at in self._tree.path(prefix, 0, end)]
        if not nodes or nodes[-1].end < end:
            nodes.append(self._tree.add(nodes[-1] if nodes else None, prefix, end))
        nodes = [node for node in nodes if node.end > start]
        if nodes[0].start < start:
            self._cut(nodes[0], start)
        return nodes
