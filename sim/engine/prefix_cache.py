"""Which blocks requests can share, and which of those are cached now.

Keys come from the workload's content ids, so all sharing is known before the run. It is worked out once, as spans:
runs of blocks that the same requests share. The cache then keeps one object a span, never one a block.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from sim.engine.request import Request
from sim.workload.spec import RequestSpec, Segment


class Span(NamedTuple):
    key: int
    end: int  # in blocks from the start of the prompt


def _common_tokens(a: list[Segment], b: list[Segment]) -> int:
    total = 0
    for (name, length), (other_name, other_length) in zip(a, b):
        if name == other_name:
            total += min(length, other_length)
        if name != other_name or length != other_length:
            break
    return total


def assign_spans(
    requests: Sequence[Request], content: Callable[[RequestSpec], list[Segment]], block_size: int, lookahead: int
) -> None:
    """Give each request its shared spans. A block's key covers the `lookahead` tokens after it too."""
    ordered = sorted(((content(r.spec), r.index, r) for r in requests if r.spec.may_share), key=lambda e: e[:2])
    shared = [max(0, _common_tokens(a[0], b[0]) - lookahead) // block_size for a, b in pairwise(ordered)]
    # In sorted order, the requests that share a span are neighbours. Each open span has its first member.
    keys = count()
    open_spans: list[tuple[int, int]] = []
    closed: list[tuple[int, int, Span]] = []
    for place, depth in enumerate([*shared, 0]):
        first = place
        while open_spans and open_spans[-1][0] > depth:
            end, first = open_spans.pop()
            closed.append((first, place, Span(next(keys), end)))
        if depth > (open_spans[-1][0] if open_spans else 0):
            open_spans.append((depth, first))
    for first, last, span in reversed(closed):  # outer spans close last
        for _, _, request in ordered[first : last + 1]:
            request.spans += (span,)


def path(request: Request) -> tuple[Span, ...]:
    """A request's shared spans, then its own: the rest of its prompt, and its output."""
    return *request.spans, Span(~request.index, sys.maxsize)


class CachedRun:
    """The leading `blocks` of a span. All of them stay while any request refers to it."""

    __slots__ = ("blocks", "ids", "key", "refs")

    def __init__(self, key: int, blocks: int, ids: list[int]) -> None:
        self.key, self.blocks, self.ids, self.refs = key, blocks, ids, 0


class PrefixCache:
    def __init__(self) -> None:
        self.runs: dict[int, CachedRun] = {}
        self.idle: OrderedDict[int, CachedRun] = OrderedDict()  # least recently used first; leaves before parents
        self.evictable = 0

    def match(self, request: Request, most: int) -> tuple[int, int]:
        """Leading blocks that are cached, up to `most`, and how many of them nobody refers to."""
        hit = idle = 0
        for key, end in path(request):
            run = self.runs.get(key)
            if run is None or hit >= most:
                break
            blocks = min(run.blocks, most - hit)
            hit += blocks
            idle += 0 if run.refs else blocks
            if hit < end:
                break
        return hit, idle

    def pin(self, key: int) -> CachedRun:
        run = self.runs.get(key)
        if run is None:
            run = self.runs[key] = CachedRun(key, 0, [])
        elif not run.refs:
            del self.idle[key]
            self.evictable -= run.blocks
        run.refs += 1
        return run

    def unpin(self, run: CachedRun) -> None:
        run.refs -= 1
        if not run.refs:
            self.retire(run)

    def retire(self, run: CachedRun) -> None:
        """Keep a run that nobody refers to, as the most recently used."""
        self.runs[run.key] = self.idle[run.key] = run
        self.evictable += run.blocks

    def evict(self, blocks: int) -> list[int]:
        """Drop this many idle blocks, last blocks first. Returns their ids, if they have any."""
        self.evictable -= blocks
        ids: list[int] = []
        while blocks:
            run = next(iter(self.idle.values()))
            if run.blocks > blocks:
                run.blocks -= blocks
                if run.ids:
                    ids += run.ids[run.blocks :]
                    del run.ids[run.blocks :]
                break
            blocks -= run.blocks
            ids += run.ids
            del self.idle[run.key], self.runs[run.key]
        return ids
