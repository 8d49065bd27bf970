"""From a failed run's evidence to where it first went wrong, and where that spread."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from sim.checks.findings import Finding, ListedFinding
from sim.checks.pattern import Pattern, find_pattern
from sim.checks.slots import PADDING, SlotHistory, slots_read
from sim.workload.spec import RequestSpec

if TYPE_CHECKING:
    import networkx as nx

    from sim.checks.checker import Checker

_MOST_LINKS = 8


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
    since: list[str]  # what the scheduler did with the first of the blocks, from the write to the finding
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
    forward = checker.forward_of(first)
    pieces = forward.pieces if forward else []
    chain = []
    if forward:
        history = checker.slot_history(forward)
        chain = _chain(_provenance(history, first), history)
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


def _suspect_slots(history: SlotHistory, first: Finding) -> set[int]:
    """The slots that the wrong rows wrote or should have written, or else those that they misread."""
    origin = history.origin
    rows = list(first.rows)
    suspects = set(origin.slots[rows].tolist())
    suspects |= {int(origin.meant_slots[row]) for row in rows if row < len(origin.meant_slots)}
    if first.kernel in ("attention", None):  # its inputs were right, so look at what it read
        misread = set(history.wrong_reads(first.request).values())
        own = {slot for slot in misread if slot in history.writes and history.writes[slot].request == first.request}
        suspects = (misread - own) or misread or suspects  # its own old values may still be right
    return suspects


def _provenance(history: SlotHistory, first: Finding) -> "nx.DiGraph[Any]":
    """Writes, the suspect KV slots, and the reads that saw them, in the cache of the first finding."""
    import networkx as nx

    origin = history.origin
    block_size = history.block_size
    graph: nx.DiGraph[Any] = nx.DiGraph()
    live = {}  # the node of each suspect slot, until a later forward overwrites it
    for slot in _suspect_slots(history, first):
        if slot < 0:
            continue
        write = history.writes.get(slot)
        source = (write.step, write.request) if write else None
        group = ("slots", source)
        live[slot] = group
        graph.add_edge(("write", source), group)
        graph.nodes[group].setdefault("slots", []).append(slot)
    for forward in history.forwards:
        if forward.order > origin.order:
            for slot in live.keys() & set(np.delete(forward.slots, forward.dropped_rows).tolist()):
                del live[slot]
        if forward.order >= origin.order and live:
            blocks = {slot // block_size for slot in live}
            for place, reader in enumerate(forward.pieces):
                if place in forward.misreads or not blocks.isdisjoint(reader.table):
                    for group in {live[slot] for slot in live.keys() & set(slots_read(forward, place, block_size))}:
                        graph.add_edge(group, ("read", reader.request, forward.step))
    return graph


def _chain(graph: "nx.DiGraph[Any]", history: SlotHistory) -> list[Link]:
    """A link for each group of slots that one write filled, with those who read it."""
    links: list[Link] = []
    writes = sorted((node for node in graph if node[0] == "write"), key=lambda node: node[1] or (-1, -1))
    for write in writes[:_MOST_LINKS]:
        (group,) = graph.successors(write)
        readers: dict[int, list[int]] = {}
        for _, request, step in sorted(graph.successors(group)):
            readers.setdefault(request, []).append(step)
        slots = sorted(graph.nodes[group]["slots"])
        blocks = sorted({slot // history.block_size for slot in slots})
        written = None
        if write[1]:
            step, writer = write[1]
            written = Write(step=step, request=None if writer == PADDING else writer)
        links.append(
            {
                "cache": history.origin.stage,
                "slots": slots,
                "blocks": blocks,
                "written": written,
                "since": history.since(history.writes.get(slots[0]), blocks[0]),
                "read": [{"request": r, "first_step": s[0], "last_step": s[-1]} for r, s in readers.items()],
            }
        )
    return links
