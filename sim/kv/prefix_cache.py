"""Full blocks that requests may share. It learns of a request only when that request is admitted."""

from collections.abc import Callable
from itertools import count

from sim.kv.radix_tree import Copy, Node, Prefix, RadixTree

Spill = Callable[[Prefix, int, int, tuple[int, ...]], None]
"""Called for evicted blocks, with their prefix, their start and end, and their ids."""


class Path:
    """The cached blocks that one request refers to: one copy of each node, from the root to `tip`."""

    __slots__ = ("families", "tip")

    def __init__(self) -> None:
        self.tip: Node | None = None
        self.families: list[tuple[int, int]] = []  # a first block, and the family of the copies from there on

    @property
    def end(self) -> int:
        return self.tip.end if self.tip else 0

    def append(self, copy: Copy) -> None:
        self.tip = copy.node
        self.families.append((copy.node.start, copy.family))


class IdleList:
    """Copies that nobody refers to, least recently used first: a circular linked list with a sentinel."""

    def __init__(self) -> None:
        self._ring = Copy.__new__(Copy)
        self._ring.older = self._ring.newer = self._ring

    def oldest(self) -> Copy:
        return self._ring.newer

    def append(self, copy: Copy) -> None:
        self.insert(copy, after=self._ring.older)

    def insert(self, copy: Copy, after: Copy) -> None:
        copy.older = after
        copy.newer = after.newer
        after.newer = copy.newer.older = copy

    def remove(self, copy: Copy) -> None:
        copy.older.newer = copy.newer
        copy.newer.older = copy.older


class PrefixCache:
    """Equal blocks may be cached more than once. A hit takes the oldest copy, and ends at a node that has none."""

    def __init__(self) -> None:
        self.idle_blocks = 0
        self._tree = RadixTree()
        self._idle = IdleList()
        self._families = count()

    def match(self, prefix: Prefix, limit: int) -> tuple[int, int]:
        """Leading blocks that are cached, up to `limit`, and how many of them are idle."""
        hit = idle = 0
        for node, end in self._tree.path(prefix, 0, limit):
            if not node.copies:
                break
            hit = end
            if not node.oldest_copy().refs:
                idle += end - node.start
        return hit, idle

    def pin(self, path: Path, prefix: Prefix, limit: int) -> tuple[int, ...]:
        """Extend a path over cached blocks, up to `limit`. Returns the ids that it gained."""
        ids: list[int] = []
        for node, end in self._tree.path(prefix, path.end, limit):
            if not node.copies:
                break
            copy = self._cut(node, end).oldest_copy()
            if not copy.refs:
                self._idle.remove(copy)
                self.idle_blocks -= end - copy.node.start
            copy.refs += 1
            path.append(copy)
            ids += copy.ids
        return tuple(ids)

    def extend(self, path: Path, prefix: Prefix, end: int, ids: tuple[int, ...]) -> None:
        """Extend a path to `end` with the request's own blocks."""
        tip = path.tip
        if tip and not tip.children and len(tip.copies) == 1 and (copy := tip.oldest_copy()).refs == 1:
            tip.prefix = prefix
            tip.end = end
            copy.ids += ids
            return
        first = path.end
        nodes = [self._cut(node, at) for node, at in self._tree.path(prefix, first, end)]
        if not nodes or nodes[-1].end < end:
            nodes.append(self._tree.add(nodes[-1] if nodes else tip, prefix, end))
        family = next(self._families)
        for node in nodes:
            node.copies[family] = copy = Copy(node, family, ids[node.start - first : node.end - first], refs=1)
            path.append(copy)

    def unpin(self, path: Path) -> None:
        """Drop a path's references. Its last blocks will be evicted first."""
        node = path.tip
        for start, family in reversed(path.families):
            while node and node.start >= start:
                copy = node.copies[family]
                copy.refs -= 1
                if not copy.refs:
                    self._idle.append(copy)
                    self.idle_blocks += node.end - node.start
                node = node.parent

    def evict(self, blocks: int, spill: Spill | None = None) -> list[int]:
        """Drop this many idle blocks. Returns their ids, if they have any."""
        self.idle_blocks -= blocks
        ids: list[int] = []
        while blocks:
            copy = self._idle.oldest()
            node = copy.node
            kept = node.end - node.start - blocks
            if kept > 0 and not node.children and len(node.copies) == 1:  # a leaf can simply be shortened
                if spill:
                    spill(node.prefix, node.end - blocks, node.end, copy.ids[kept:])
                node.end -= blocks
                ids += copy.ids[kept:]
                copy.ids = copy.ids[:kept]
                break
            if kept > 0:
                self._cut(node, node.start + kept)
            if spill:
                spill(node.prefix, node.start, node.end, copy.ids)
            blocks -= node.end - node.start
            ids += copy.ids
            self._idle.remove(copy)
            del node.copies[copy.family]
            self._tree.prune(node)
        return ids

    def _cut(self, node: Node, at: int) -> Node:
        """The part of a node before block `at`. Whoever holds the node or one of its copies keeps the rest."""
        if at == node.end:
            return node
        kept = at - node.start
        head = self._tree.split(node, at)
        for family, tail in node.copies.items():
            head.copies[family] = copy = Copy(head, family, tail.ids[:kept], tail.refs)
            tail.ids = tail.ids[kept:]
            if not tail.refs:
                self._idle.insert(copy, after=tail)
        return head
