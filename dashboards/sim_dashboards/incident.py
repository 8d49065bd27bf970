"""The page of an incident: the comparison, and the one chart that tells its story."""

import numpy as np

from sim_dashboards import charts, inspector, page, run_words
from sim_dashboards.charts import Trace
from sim_dashboards.failure import mark_first_difference
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Page, TextRow
from sim_dashboards.words import Summary


def _curve(summary: Summary, run: str, key: str, style: str, name: str = "") -> Trace:
    points = [point for point in summary["curve"] if point["run"] == run]
    x, y = [point["x"] for point in points], [point[key] for point in points]
    return charts.line(name, x, y, style, mode="lines+markers", showlegend=bool(name))


def _acceptance(incident: Folder) -> list[Block | None]:
    summary, key = incident.summary, "spec_decode_acceptance_rate"
    data = [_curve(summary, "after", key, "plain", "after the fix"), _curve(summary, "before", key, "bad", "before")]
    figure = charts.figure(data, "Batch size (concurrent requests)", "Acceptance (%)", 420, yaxis={"range": [0, 102]})
    size, blocks_used = summary["before"]["profile_blocks"], _curve(summary, "before", "peak_used_blocks", "bad")
    if blocks_used["y"] and blocks_used["y"][0] <= size < blocks_used["y"][-1]:
        charts.mark(figure, float(np.interp(size, blocks_used["y"], blocks_used["x"])), f"block ids pass {size}")
    note = (
        f"The profile size is {size} blocks. The embedded draft head is built to depend on its "
        "cache, so the direction of the effect carries over to real models, and its size does not."
    )
    return [page.chart("story", "Acceptance against batch size", figure, note)]


def _garbling(incident: Folder) -> list[Block | None]:
    before, after = (Folder(incident.path / name, f"{incident.label}/{name}") for name in ("before", "after"))
    began = {finding["request"]: finding["step"] for finding in run_words.findings(before.summary)[::-1]}
    rows: list[TextRow] = []
    garbled = [request for request in began if request is not None and before.texts[request] != after.texts[request]]
    for request in sorted(garbled, key=lambda request: began[request])[:8]:
        cells = mark_first_difference(after.texts[request], before.texts[request])
        rows.append({"request": request, "cells": cells, "bad": True, "step": began[request]})
    story = page.texts(
        "Healthy and garbled text", ["After the fix", "Before"], rows, "The first character that differs is marked."
    )
    return [story, inspector.block(before, "The step that broke it")]


def _prefill_limit(incident: Folder) -> list[Block | None]:
    keys = {"mean_ttft_ms": "Mean TTFT (ms)", "output_throughput": "Output (tokens/s)", "p99_itl_ms": "p99 ITL (ms)"}
    rows = {label: [_curve(incident.summary, "after", key, "plain")] for key, label in keys.items()}
    figure = charts.panels(rows, "Prefill limit (requests per step)", 170, type="category")
    note = "More prefills in a step read the weights fewer times, and make each decoder wait longer for that step."
    return [page.chart("story", "TTFT, throughput and inter-token latency against the prefill limit", figure, note)]


def blocks(incident: Folder) -> Page:
    summary = incident.summary
    story = {
        "stale_draft_cache": _acceptance,
        "missing_qkv_offset": _garbling,
        "one_prefill_per_step": _prefill_limit,
        "priority_preemption_stale_cache": _garbling,
    }
    runs = {label: summary[label] for label in summary["runs"]}
    firsts = [
        f"{label}: {run_words.finding(item)}" for label, run in runs.items() for item in run_words.findings(run)[:1]
    ]
    standing = f"{run_words.setting(summary['before'])}. Timing: {summary['before']['standing']['basis']}."
    return f"Incident {summary['name']}", [
        page.banner("plain", summary["seen"], summary["cause"], standing),
        *story[summary["name"]](incident),
        page.table("Before and after", *run_words.side_by_side(runs)),
        page.lines("First findings", firsts),
    ]
