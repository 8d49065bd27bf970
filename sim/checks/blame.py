"""From a failed run's evidence to where it first went wrong, and where that spread."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from sim.checks.findings import Finding, ListedFinding
from sim.checks.pattern import Pattern, find_pattern
from sim.core.evidence import Forward, Piece
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Ints

if TYPE_CHECKING:
    import networkx as nx

    from sim.checks.checker import Checker

_CHAIN_LINES = 8
_NOBODY = -1


class BatchEntry(TypedDict):
    request: int
    prefill: bool
    start: int
    rows: int


class Write(TypedDict):
    step: int
    request: int | None  # None for a padding row


class Read(TypedDict):
    request: int
    first_step: int
    last_step: int


class Link(TypedDict):
    cache: str
    slots: list[int]
    blocks: list[int]
    written: Write | None
    read: list[Read]


class Blame(ListedFinding):
    layer: int | None
    kernel: str | None
    rows: Sequence[int]
    positions: Sequence[int]
    draft_forward: int | None
    layout: list[BatchEntry]
    chain: list[Link]
    pattern: Pattern


def blame(checker: "Checker", specs: Sequence[RequestSpec], block_size: int, k: int) -> Blame:
    first = checker.findings[0]
    forwards = checker.forwards
    forward = forwards[int(min(first.order + 0.5, len(forwards) - 1))] if forwards else None
    pieces = forward.pieces if forward and (forward.replica, forward.step) == (first.replica, first.step) else []
    if first.check in ("distribution", "coverage"):  # it belongs to no one batch
        pieces = []
    chain = _chain(provenance(forwards, forward, first, block_size)) if forward and pieces else []
    return {
        **first.listed(),
        "layer": first.layer,
        "kernel": first.kernel,
        "rows": first.rows,
        "positions": first.positions,
        "draft_forward": forward.depth if forward and first.stage == "draft" else None,
        "layout": [BatchEntry(request=p.request, prefill=p.prefill, start=p.start, rows=p.rows) for p in pieces],
        "chain": chain,
        "pattern": find_pattern(checker, specs, block_size, k),
    }


def _slots_read(piece: Piece, block_size: int) -> Ints:
    slots: Ints = (np.array(piece.table, np.int64)[:, None] * block_size + np.arange(block_size)).ravel()
    return slots[: piece.start + piece.rows]


def _row_requests(forward: Forward) -> list[int]:
    requests = [piece.request for piece in forward.pieces for _ in range(piece.rows)]
    return requests + [_NOBODY] * (len(forward.slots) - len(requests))


def provenance(forwards: list[Forward], origin: Forward, first: Finding, block_size: int) -> "nx.DiGraph[Any]":
    """Writes, the suspect KV slots, and the reads that saw them, in the cache of the first finding."""
    import networkx as nx

    history = [f for f in forwards if (f.replica, f.stage) == (origin.replica, origin.stage)]
    wrote: dict[int, tuple[int, int]] = {}  # slot: step and request
    for forward in history:
        if forward.order <= origin.order:
            stored = np.delete(np.arange(len(forward.slots)), forward.dropped_rows).tolist()
            slots, owners = forward.slots.tolist(), _row_requests(forward)
            wrote.update((slots[row], (forward.step, owners[row])) for row in stored if slots[row] >= 0)
    piece = next((p for p in origin.pieces if p.request == first.request), None)
    rows = list(first.rows)
    suspects = set(origin.slots[rows].tolist()) | {
        int(origin.meant_slots[r]) for r in rows if r < len(origin.meant_slots)
    }
    if piece and first.kernel in ("attention", None):  # its inputs were right, so look at what it read
        read = _slots_read(piece, block_size).tolist()
        suspects = {slot for slot in read if wrote.get(slot, (0, _NOBODY))[1] != piece.request} or suspects
    graph: nx.DiGraph[Any] = nx.DiGraph(cache=origin.stage, block_size=block_size)
    live = {slot: ("slots", wrote.get(slot)) for slot in suspects if slot >= 0}
    for slot, group in live.items():
        graph.add_edge(("write", group[1]), group)
        graph.nodes[group].setdefault("slots", []).append(slot)
    for forward in history:
        if forward.order > origin.order:
            for slot in live.keys() & set(np.delete(forward.slots, forward.dropped_rows).tolist()):
                del live[slot]
        if forward.order >= origin.order and live:
            blocks = {slot // block_size for slot in live}
            for reader in (p for p in forward.pieces if not blocks.isdisjoint(p.table)):
                for group in {live[slot] for slot in live.keys() & set(_slots_read(reader, block_size).tolist())}:
                    graph.add_edge(group, ("read", reader.request, forward.step))
    return graph


def _chain(graph: "nx.DiGraph[Any]") -> list[Link]:
    """A link for each group of slots that one write filled, with those who read it."""
    links: list[Link] = []
    for write in sorted((node for node in graph if node[0] == "write"), key=lambda node: node[1] or (-1, -1)):
        (group,) = graph.successors(write)
        readers: dict[int, list[int]] = {}
        for _, request, step in sorted(graph.successors(group)):
            readers.setdefault(request, []).append(step)
        slots = sorted(graph.nodes[group]["slots"])
        written = None
        if write[1]:
            step, writer = write[1]
            written = Write(step=step, request=None if writer == _NOBODY else writer)
        links.append(
            {
                "cache": graph.graph["cache"],
                "slots": slots,
                "blocks": sorted({slot // graph.graph["block_size"] for slot in slots}),
                "written": written,
                "read": [{"request": r, "first_step": s[0], "last_step": s[-1]} for r, s in readers.items()],
            }
        )
    return links[:_CHAIN_LINES]
