"""A radix tree of KV blocks. A node is a run of blocks, so there is no Python object per block."""

from bisect import bisect_left

from sim.core.records import Request


class Prefix:
    """The prefix key of each of a request's blocks. A key covers all tokens up to `lookahead` past its block."""

    __slots__ = ("_block_size", "_ends", "_first_end", "_keys")

    def __init__(self, request: Request, block_size: int, lookahead: int) -> None:
        self._block_size = block_size
        self._first_end = block_size + lookahead
        self._ends: list[int] = []  # of each segment
        self._keys: list[int] = []  # for tokens that end in each segment, and then for any beyond
        key = position = 0
        for name, length in request.content:
            key = hash((key, name, position))
            position += length
            self._keys.append(key)
            self._ends.append(position)
        self._keys.append(~request.index)  # past its known content, a request matches only itself

    def key(self, block: int) -> int:
        return self._keys[bisect_left(self._ends, self._first_end + block * self._block_size)]

    def first_difference(self, other: "Prefix", start: int, end: int) -> int:
        """The first block from `start` whose keys differ, or `end`."""
        if self.key(end - 1) == other.key(end - 1):
            return end
        return start + bisect_left(range(start, end), True, key=lambda block: self.key(block) != other.key(block))


class Copy:
    """Blocks that hold a node's KV. Copies that were cached together are of one family."""

    __slots__ = ("family", "ids", "newer", "node", "older", "refs")
    older: "Copy"  # its neighbours while it is idle
    newer: "Copy"

    def __init__(self, node: "Node", family: int, ids: tuple[int, ...], refs: int) -> None:
        self.node = node
        self.family = family
        self.ids = ids  # empty where the pool does not number its blocks
        self.refs = refs


class Node:
    """Blocks `start` to `end` of every request that agrees with `prefix` that far."""

    __slots__ = ("address", "children", "copies", "end", "parent", "prefix", "start")

    def __init__(self, parent: "Node | None", prefix: Prefix, start: int, end: int) -> None:
        self.parent = parent
        self.prefix = prefix
        self.start = start
        self.end = end
        self.address = start, prefix.key(start)
        self.children = 0
        self.copies: dict[int, Copy] = {}  # by family, oldest first

    def oldest_copy(self) -> Copy:
        return next(iter(self.copies.values()))


class RadixTree:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], Node] = {}

    def path(self, prefix: Prefix, start: int, limit: int) -> list[tuple[Node, int]]:
        """The nodes that hold the prefix's blocks from `start` up to `limit`, each with where its match ends."""
        found = []
        while start < limit and (node := self._nodes.get((start, prefix.key(start)))):
            start = prefix.first_difference(node.prefix, start, min(node.end, limit))
            found.append((node, start))
            if start < node.end:
                break
        return found

    def add(self, parent: Node | None, prefix: Prefix, end: int) -> Node:
        node = Node(parent, prefix, parent.end if parent else 0, end)
        self._nodes[node.address] = node
        if parent:
            parent.children += 1
        return node

    def split(self, node: Node, at: int) -> Node:
        """Move the node's blocks before `at` to a new parent, and return that. Whoever holds `node` keeps its tail."""
        head = Node(node.parent, node.prefix, node.start, at)
        head.children = 1
        node.parent = head
        node.start = at
        node.address = at, node.prefix.key(at)
        self._nodes[head.address] = head
        self._nodes[node.address] = node
        return head

    def prune(self, node: Node | None) -> None:
        """Remove the node, and then its parents, while they have neither copies nor children."""
        while node and not node.copies and not node.children:
            del self._nodes[node.address]
            if node := node.parent:
                node.children -= 1
