"""What a run's checks found: where it began, and where the texts first differ."""

import numpy as np

from sim_dashboards import blame_words, charts, page, run_words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Figure, TextRow
from sim_dashboards.words import Stored

_TEXTS = 200
_TEXT_CHARACTERS = 600
_CHARACTERS_BEFORE = 80
_ERROR_CELLS = (150, 300)


def origin(run: Folder) -> list[Block | None]:
    findings, blame = run_words.findings(run.summary), run.record["blame"]
    lines = [blame_words.first_wrong(blame), *blame_words.chain(blame), *blame_words.pattern(blame)] if blame else []
    return [{"kind": "findings", "findings": findings} if findings else None, page.lines("Where it began", lines)]


def _start_of(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[:characters]}…"


def _clipped(parts: list[str]) -> list[str]:
    before, marked, after = parts
    if not marked:
        return [_start_of(before, _TEXT_CHARACTERS), "", ""]
    if len(before) > _CHARACTERS_BEFORE:
        before = f"…{before[-_CHARACTERS_BEFORE:]}"
    return [before, marked, _start_of(after, _TEXT_CHARACTERS // 2)]


def mark_first_difference(first: str, second: str) -> list[list[str]]:
    """Both texts as [before, marked, after]. If one only ends earlier, the other's next character is marked."""
    shorter = min(len(first), len(second))
    same = next((n for n in range(shorter) if first[n] != second[n]), shorter)
    return [_clipped([text[:same], text[same : same + 1], text[same + 1 :]]) for text in (first, second)]


def texts(run: Folder) -> Block | None:
    checks = [check for check in run.record["checks"] if check["diverged"]] or run.record["checks"]
    began = {finding["request"]: finding for finding in run_words.findings(run.summary)[::-1]}

    def worst_first(check: Stored) -> tuple[bool, bool, float]:
        return "text" not in check, not check["diverged"], began.get(check["request"], {}).get("step", np.inf)

    rows: list[TextRow] = []
    for check in sorted(checks, key=worst_first)[:_TEXTS]:
        own = [run.texts[check["request"]], "", ""]
        cells = [_clipped(check.get(name, own)) for name in ("text", "reference")]
        rows.append({"request": check["request"], "cells": cells, "bad": check["diverged"]})
        if check["diverged"] and "text" not in check:
            cells[1] = ["(The same text. Only its logits differ.)", "", ""]
        if finding := began.get(check["request"]):
            rows[-1] |= {"step": finding["step"], "replica": finding["replica"]}
    notes = []
    if any("text" in check for check in checks):
        notes.append(
            "The first wrong token is marked. For the earliest requests, the reference then goes on by itself."
        )
    if len(checks) > _TEXTS:
        notes.append(f"{_TEXTS} requests are shown.")
    return page.texts("Text", ["Engine", "Reference"], rows, " ".join(notes))


def errors(run: Folder) -> Block | None:
    note = "Each cell keeps its largest error. Orange is above 1e-3."
    checks = [check for check in run.record["checks"] if check["errors"]]
    return page.chart(
        "errors", "Logit error by request and step", _heat_map(checks) if checks else None, note, half=True
    )


def _heat_map(checks: list[Stored]) -> Figure:
    cells = np.array([(check["request"], step, error) for check in checks for _, step, error in check["errors"]])
    widths = [int(cells[:, n].max()) // limit + 1 for n, limit in enumerate(_ERROR_CELLS)]
    at = tuple(cells[:, n].astype(int) // width for n, width in enumerate(widths))
    worst = np.full([index.max() + 1 for index in at], np.nan)
    np.fmax.at(worst, at, np.log10(np.maximum(cells[:, 2], 1e-8)))
    trace = {"type": "heatmap", "z": [charts.compact(row, 1) for row in worst], "dy": widths[0], "dx": widths[1]}
    trace |= {
        "zmin": -7,
        "zmax": 1,
        "colorscale": [[0, "#DDE3F0"], [0.5, "#8893AD"], [0.501, "#F3B183"], [1, "#8F3A00"]],
    }
    trace |= {"hoverongaps": False, "colorbar": {"title": {"text": "log10 error"}, "thickness": 12}}
    return charts.figure([trace], "Step", "Request", yaxis={"autorange": "reversed"})
