"""The page of a probe: whether the server's answers change under load, and how fast it is."""

import json
import shlex

from sim_dashboards import charts, failure, page, probe_words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Figure, Page, TextRow
from sim_dashboards.words import Stored

_REMEDY_NOTE = (
    "Change one at a time, and probe again. Skip what your server does not use. A probe cannot see your settings: "
    "mixstep diagnose SCENARIO tries each known fault under them."
)
_LATENCY_NOTE = "The calibrate command reads these from this folder. The answers at these loads are not compared."


def blocks(probe: Folder) -> Page:
    report = probe.summary
    error = [report["error"]] if report["error"] else []
    flags = f"--only tokens --seed {report['seed']:d} --max-concurrency {report['max_concurrency']:d}"
    again = f"mixstep probe {shlex.quote(report['url'])} {flags}"
    return f"Probe {probe.label}", [
        page.banner(*probe_words.verdict(report), *error, *probe_words.facts(report)),
        page.table("Settings to try", *probe_words.remedies(report), _REMEDY_NOTE),
        *(block for finding in report["findings"] for block in _finding(finding)),
        page.table("What each of those faults needs", ["Fault", "Needs"], list(report["fault_needs"].items())),
        page.commands("", [("Send the same prompts again:", again)] if report["findings"] else []),
        page.table("By batch size", *probe_words.by_batch(report)),
        page.table("What it covered", *probe_words.covered(report)),
        page.lines("What it did not cover", probe_words.caveats(report)),
        page.chart("differences", "Largest change of a log-probability", _differences(report), half=True),
        page.chart("acceptance", "Acceptance against load", _acceptance(report["acceptance"]), half=True),
        page.table("Latency", *probe_words.latency(report), _LATENCY_NOTE),
    ]


def _finding(finding: Stored) -> list[Block | None]:
    heading, *lines = probe_words.finding(finding)
    found = [page.lines(f"✗ {heading}", lines[-2:])]
    if finding["text"] is not None:
        cells = failure.mark_first_difference(finding["alone"], finding["text"])
        row: TextRow = {"request": "", "cells": cells, "bad": True}
        found.append(page.texts("", ["Alone", finding["condition"].capitalize()], [row]))
    requests = json.dumps(finding["requests"], ensure_ascii=False)
    return [*found, page.commands("", [("Its requests:", requests)])]


def _differences(report: Stored) -> Figure | None:
    rows = [row for row in report["covered"] if row["largest_difference"] is not None]
    if not rows:
        return None
    labels = [row["condition"] + " ✗" * bool(row["wrong"]) for row in rows]
    colours = ["bad" if row["wrong"] else "plain" for row in rows]
    bars = charts.bars(labels, [row["largest_difference"] for row in rows], "Change", colours, digits=6)
    return charts.mark(bars, report["threshold"], "beyond noise")


def _acceptance(rows: list[Stored]) -> Figure | None:
    def points(name: str, key: str, style: str, symbol: str) -> charts.Trace:
        x, y = [row["requests"] for row in rows], charts.compact([row[key] for row in rows], 1)
        more = {"marker": {"symbol": symbol, "size": 8}, "hovertext": [charts.text(row["condition"]) for row in rows]}
        return charts.line(name, x, y, style, mode="markers", **more)

    data = [
        points("the same prompts alone", "rate_alone", "plain", "circle-open"),
        points("under load", "rate", "draft", "diamond"),
    ]
    return charts.figure(data, "Requests at once", "Acceptance (%)", yaxis={"range": [0, 102]}) if rows else None
