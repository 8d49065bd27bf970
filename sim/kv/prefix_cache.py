"""Full blocks that requests may share. It learns of a request only when that request is admitted."""

from collections import OrderedDict

from sim.kv.radix_tree import Node, Prefix, RadixTree


class PrefixCache:
    """A request refers to a path from the root, and names it by its last node. Idle nodes have no references."""

    def __init__(self) -> None:
        self.idle_blocks = 0
        self._tree = RadixTree()
        self._idle: OrderedDict[Node, None] = OrderedDict()  # least recently used first, so leaves before parents

    def match(self, prefix: Prefix, limit: int) -> tuple[int, int]:
        """Leading blocks that are cached, up to `limit`, and how many of them are idle."""
        hit = idle = 0
        for node, hit in self._tree.path(prefix, 0, limit):
            if not node.refs:
                idle += hit - node.start
        return hit, idle

    def pin(self, tip: Node | None, prefix: Prefix, limit: int) -> tuple[Node | None, tuple[int, ...]]:
        """Extend a path over cached blocks, up to `limit`. Returns its new tip, and the ids that it gained."""
        ids: list[int] = []
        for node, end in self._tree.path(prefix, tip.end if tip else 0, limit):
            tip = self._tree.split(node, end) if end < node.end else node
            if not tip.refs:
                self._idle.pop(tip, None)
                self.idle_blocks -= tip.end - tip.start
            tip.refs += 1
            ids += tip.ids
        return tip, tuple(ids)

    def extend(self, tip: Node | None, prefix: Prefix, end: int, ids: tuple[int, ...]) -> Node:
        """Extend a path to `end` with blocks that are not cached yet. Returns its new tip."""
        if tip and tip.refs == 1 and not tip.children:
            tip.prefix = prefix
            tip.end = end
            tip.ids += ids
            return tip
        node = self._tree.add(tip, prefix, end, ids)
        node.refs = 1
        return node

    def unpin(self, node: Node | None) -> None:
        """Give up the path that ends at `node`."""
        while node:
            node.refs -= 1
            if not node.refs:
                self._idle[node] = None
                self.idle_blocks += node.end - node.start
            node = node.parent

    def evict(self, blocks: int) -> list[int]:
        """Drop this many idle blocks, last blocks first. Returns their ids, if they have any."""
        self.idle_blocks -= blocks
        ids: list[int] = []
        while blocks:
            node = next(iter(self._idle))
            kept = node.end - node.start - blocks
            if kept > 0:
                node.end -= blocks
                ids += node.ids[kept:]
                node.ids = node.ids[:kept]
                break
            blocks = -kept
            ids += node.ids
            del self._idle[node]
            self._tree.remove(node)
        return ids
