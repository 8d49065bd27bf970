"""The step inspector's data: the steps that fit on a page, and what is wrong in them."""

import math
import shlex
from pathlib import Path

from sim_dashboards import run_words, words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block
from sim_dashboards.words import Stored

_MOST_PIECES = 120_000
_STEP_OVERHEAD = 8  # the size of a step's own fields, counted in pieces
_FIELDS = (
    *("replica", "step", "count", "start_ns", "took_ns", "limit", "preempted", "other_decoders", "pieces"),
    *("critical_path", "caches", "out_of_range", "wrong", "padding_rows"),
)
_THINNED_NOTE = (
    "Thinned: the page keeps the slowest steps, those with findings or of the slowest requests, and a sample."
)
_BLOCKS_NOTE = (
    "Numbers are block ids: choose one for its history. Bold ones are written in this step, and those with a cross "
    "are out of range."
)


def block(run: Folder, title: str = "Step inspector") -> Block | None:
    findings = run_words.findings(run.summary)
    wanted = [*filter(None, [run.wanted_step]), *((finding["replica"], finding["step"]) for finding in findings)]
    if not (steps := _steps_that_fit(run.record["steps"], set(wanted))):
        return None
    used = {piece[4] for step in steps for piece in step["pieces"]} - {None}
    wrong = _wrong_requests(run)
    replica, number = wanted[0] if wanted else _place(max(steps, key=_mixed_then_slow))
    has_every_step = sum(step["count"] for step in steps) == run.summary["steps"]
    command = shlex.join(["mixstep", "run", str(Path(run.label, "scenario.yaml"))])
    is_audit = "recording" in run.summary
    notes = [] if has_every_step else [_THINNED_NOTE]
    if used:
        notes.append(_BLOCKS_NOTE)
    data = {
        "fields": _FIELDS,
        "steps": [_packed(step, wrong.get(_place(step))) for step in steps],
        "tables": {index: run.record["block_tables"][index] for index in used},
        "blockSize": run.record.get("block_size") or run.scenario["engine"]["block_size"],
        "stepCounts": [run.summary["steps"]] if is_audit else [sum(own["steps"]) for own in run.record["series"]],
        "first": {"replica": replica, "step": number},
        "opensAtStep": run.wanted_step is not None,
        "findings": [_finding(finding) for finding in findings],
        "blame": _blame(run.record["blame"] or {}),
        "limits": {name: label for name, label in run_words.LIMITS.items() if name != "none"},
        "command": command if run.record.get("can_repeat") else None,
    }
    return {
        "kind": "inspector",
        "title": title,
        "note": " ".join(notes),
        "replicas": len(run.record["series"]),
        "has_every_step": has_every_step,
        "data": data,
    }


def _place(step: Stored) -> tuple[int, int]:
    return step["replica"], step["step"]


def _mixed_then_slow(step: Stored) -> tuple[bool, float]:
    is_prefill = [piece[1] for piece in step["pieces"]]
    has_decodes = step["other_decoders"] > 0 or not all(is_prefill)
    mean_ns = (step["end_ns"] - step["start_ns"]) / step["count"]
    return has_decodes and any(is_prefill), mean_ns


def _steps_that_fit(steps: list[Stored], wanted: set[tuple[int, int]]) -> list[Stored]:
    """All wanted steps, then as many notable ones as fit, then an even sample of the others."""

    def rank(step: Stored) -> int:
        if any(replica == step["replica"] and 0 <= n - step["step"] < step["count"] for replica, n in wanted):
            return 0
        return 1 if step.get("notable") else 2

    def size(some: list[Stored]) -> int:
        return sum(len(step["pieces"]) + _STEP_OVERHEAD for step in some)

    ranks = list(map(rank, steps))
    kept, *rest = ([step for step, own in zip(steps, ranks) if own == n] for n in range(3))
    for some in rest:
        room = max(_MOST_PIECES - size(kept), _MOST_PIECES // 20)
        kept += some[:: size(some) // room + 1]
    return sorted(kept, key=_place)


def _packed(step: Stored, wrong: list[int] | None) -> list[object]:
    path_us = [[stage, round(ns / 1e3)] for stage, ns in step.get("critical_path", [])]
    pieces = [piece[:4] if piece[4] is None else piece for piece in step["pieces"]]
    step = step | {"took_ns": step["end_ns"] - step["start_ns"], "critical_path": path_us, "pieces": pieces}
    values = [(step | {"wrong": wrong}).get(field) for field in _FIELDS]
    while values[-1] is None:
        values.pop()
    return values


def _wrong_requests(run: Folder) -> dict[tuple[int, int], list[int]]:
    """By replica and step: those whose logits are past the tolerance."""
    tolerance = run.record.get("logit_tolerance") or run.scenario.get("numerics", {}).get("logit_tolerance", math.inf)
    wrong: dict[tuple[int, int], list[int]] = {}
    for check in run.record["checks"]:
        for replica, step, error in check["errors"]:
            if error > tolerance:
                wrong.setdefault((replica, step), []).append(check["request"])
    return wrong


def _finding(finding: Stored) -> Stored:
    return {key: finding[key] for key in ("replica", "step", "request")} | {"text": run_words.finding(finding)}


def _blame(blame: Stored) -> Stored:
    chain = blame.get("chain", [])
    blocks = [block for link in chain for block in link["blocks"]]
    writes = [{"blocks": link["blocks"], **link["written"]} for link in chain if link["written"]]
    where = f": rows {words.spans(blame['rows'])} of the {blame['stage']} stage" if blame.get("rows") else ""
    place = {key: blame.get(key) for key in ("replica", "step", "request")}
    return place | {"where": where, "block": blocks[0] if blocks else None, "writes": writes}
