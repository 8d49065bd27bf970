"""From a failed run's evidence to where it first went wrong, where that spread, and what its bad steps share."""

from collections import Counter
from itertools import combinations
from typing import Any

import networkx as nx
import numpy as np

from sim.checks.checker import Checker
from sim.checks.findings import Finding
from sim.engine.request import Request
from sim.executors.evidence import Forward, Piece
from sim_kernels.arrays import Ints

_CHAIN_LINES = 8
_NOBODY = -1
StepId = tuple[int, int]


def blame(checker: Checker, requests: list[Request], block_size: int, k: int) -> dict[str, Any]:
    first = checker.findings[0]
    forwards = checker.forwards
    forward = forwards[min(int(first.order + 0.5), len(forwards) - 1)] if forwards else None
    pieces = forward.pieces if forward and (forward.replica, forward.step) == (first.replica, first.step) else []
    graph = provenance(forwards, forward, first, block_size) if forward and pieces else nx.DiGraph()
    return {
        **first.summary(),
        **{name: getattr(first, name) for name in ("layer", "kernel", "rows", "positions")},
        "draft_forward": forward.depth if forward and first.stage == "draft" else None,
        "layout": [{"request": p.request, "prefill": p.prefill, "start": p.start, "rows": p.rows} for p in pieces],
        "chain": _chain(graph),
        "pattern": _pattern(checker, requests, block_size, k),
    }


def _slots_read(piece: Piece, block_size: int) -> Ints:
    slots: Ints = (np.array(piece.table, np.int64)[:, None] * block_size + np.arange(block_size)).ravel()
    return slots[: piece.start + piece.rows]


def _row_requests(forward: Forward) -> list[int]:
    requests = [piece.request for piece in forward.pieces for _ in range(piece.rows)]
    return requests + [_NOBODY] * (len(forward.slots) - len(requests))


def provenance(forwards: list[Forward], origin: Forward, first: Finding, block_size: int) -> "nx.DiGraph[Any]":
    """Writes, the suspect KV slots, and the reads that saw them, in the cache of the first finding."""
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


def _chain(graph: "nx.DiGraph[Any]") -> list[dict[str, Any]]:
    """A link for each group of slots that one write filled, with those who read it."""
    links = []
    for write in sorted((node for node in graph if node[0] == "write"), key=lambda node: node[1] or (-1, -1)):
        (group,) = graph.successors(write)
        readers: dict[int, list[int]] = {}
        for _, request, step in sorted(graph.successors(group)):
            readers.setdefault(request, []).append(step)
        slots = sorted(graph.nodes[group]["slots"])
        links.append(
            {
                "cache": graph.graph["cache"],
                "slots": slots,
                "blocks": sorted({slot // graph.graph["block_size"] for slot in slots}),
                "written": write[1]
                and {"step": write[1][0], "request": None if write[1][1] == _NOBODY else write[1][1]},
                "read": [{"request": r, "first_step": s[0], "last_step": s[-1]} for r, s in readers.items()],
            }
        )
    return links[:_CHAIN_LINES]


def _traits(forwards: list[Forward], requests: list[Request], seen: Counter[int], k: int) -> set[str]:
    """What is true of one step. `seen` is how far each request had got before it."""
    base = forwards[0]
    prefills, decodes = ([p for p in base.pieces if p.prefill == kind] for kind in (True, False))
    with_image = [p for p in base.pieces if requests[p.request].spec.images]
    drafted = [p for forward in forwards if forward.depth == 1 for p in forward.pieces if not p.prefill]
    traits = {
        "mixed (prefill and decode rows)": prefills and decodes,
        "prefill rows": prefills,
        "decode rows": decodes,
        "several requests": len(base.pieces) > 1,
        "several prefills": len(prefills) > 1,
        "several prefills with image tokens": sum(
            bool(requests[p.request].images_in(p.start, p.rows)) for p in prefills
        )
        > 1,
        "a request with an image": with_image,
        "a later chunk of a request with an image": any(p.prefill and p.start for p in with_image),
        "a one-token prefill chunk": any(p.rows == 1 for p in prefills),
        "a chunk that starts mid-prompt": any(p.start for p in prefills),
        "a prefix-cache hit": any(p.start > seen[p.request] for p in prefills),
        "recompute after preemption": any(p.start + p.rows > requests[p.request].spec.input_len for p in prefills),
        "a decoder with drafts": any(p.rows > 1 for p in decodes),
        "a decoder with every draft accepted": any(p.rows == k + 1 for p in drafted),
        "padding rows": len(base.slots) > len(base.meant_slots),
    }
    return {name for name, holds in traits.items() if holds}


def _clean_steps(checker: Checker, by_step: dict[StepId, list[Forward]]) -> set[StepId]:
    """Steps in which no error began, though a request like the first victim was there to be hit."""
    first, verdicts = checker.findings[0], checker.verdicts
    began = {(finding.replica, finding.step) for finding in checker.findings + checker.violations}
    pieces = [piece for forward in by_step.get((first.replica, first.step), [])[:1] for piece in forward.pieces]
    kinds = {piece.prefill for piece in pieces if piece.request == first.request} or {True, False}

    def unharmed(piece: Piece, step: StepId) -> bool:
        return piece.request not in verdicts or step not in verdicts[piece.request].wrong_steps

    any_kind = first.check not in ("logits", "draft_logits")
    return {
        step
        for step, forwards in by_step.items()
        if step not in began and any((any_kind or p.prefill in kinds) and unharmed(p, step) for p in forwards[0].pieces)
    }


def _pattern(checker: Checker, requests: list[Request], block_size: int, k: int) -> dict[str, Any]:
    """What the steps in which errors began have in common, and clean steps lack."""
    first = checker.findings[0]
    alike = [f for f in checker.findings + checker.violations if (f.check, f.kernel) == (first.check, first.kernel)]
    failing = {(finding.replica, finding.step) for finding in alike}
    by_step: dict[StepId, list[Forward]] = {}
    for forward in checker.forwards:
        by_step.setdefault((forward.replica, forward.step), []).append(forward)
    failing &= by_step.keys()
    clean = _clean_steps(checker, by_step)
    result: dict[str, Any] = {
        "failing_steps": len(failing),
        "clean_steps": len(clean),
        "traits": [],
        "clean_steps_alike": 0,
    }
    if not failing or first.check == "distribution":
        return result
    seen: Counter[int] = Counter()
    traits: dict[StepId, set[str]] = {}
    highest: dict[StepId, int] = {}
    for step, forwards in by_step.items():
        traits[step] = _traits(forwards, requests, seen, k)
        pieces = [piece for forward in forwards for piece in forward.pieces]
        highest[step] = max(max(p.table[: -(-(p.start + p.rows) // block_size)], default=0) for p in pieces)
        for piece in pieces:
            seen[piece.request] = piece.start + piece.rows
    outside = [block for forward in checker.forwards for _, block in forward.stray_reads if block >= 0]
    bound = min(outside + [highest[step] for step in failing])
    shared = sorted(set.intersection(*(traits[step] for step in failing)))
    # A bound can be fitted to any handful of steps, so it counts only where it parts them cleanly and no trait does.
    candidates = [(name,) for name in shared] + list(combinations(shared, 2))
    alike_counts = {names: sum(traits[step].issuperset(names) for step in clean) for names in candidates}
    fewest = min(alike_counts.values(), default=len(clean))
    if clean and (fewest or first.check == "out_of_range") and all(highest[step] < bound for step in clean):
        return result | {"traits": [f"a block id of {bound} and above"]}
    if fewest < len(clean):
        best = [names for names in candidates if alike_counts[names] == fewest]
        singles = [names[0] for names in best if len(names) == 1]
        singles = [name for name in singles if not any(name.removesuffix(" rows") in o for o in singles if o != name)]
        result |= {"traits": singles or list(best[0]), "clean_steps_alike": fewest}
    return result
