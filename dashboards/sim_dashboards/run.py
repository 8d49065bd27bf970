"""The page of one run: whether it was correct, how fast it was, and why."""

from collections.abc import Iterator

import numpy as np

from sim_dashboards import blame_words, charts, page, run_words, timeline, words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Figure, Page, TextRow, Tile
from sim_dashboards.words import Stored, Summary

LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "e2el_ms": "End-to-end"}
_TEXTS, _TEXT_CHARS, _ERROR_CELLS = 200, 600, (150, 300)
_INSPECTED_PIECES = 120_000


def blocks(run: Folder) -> Page:
    summary, blame = run.summary, run.record["blame"]
    findings = run_words.findings(summary)
    limit = run_words.limit(summary)
    head = [run_words.setting(summary), f"{limit}. Timing: {summary['standing']['basis']}."]
    return f"Run {run.label}", [
        page.banner(*run_words.verdict(summary), *head),
        _headline(run),
        page.lines(
            "", [line for line in run_words.facts(summary) if not line.startswith(limit)] + run_words.notes(summary)
        ),
        {"kind": "findings", "findings": findings} if findings else None,
        blame
        and page.lines(
            ("Where it began"), [blame_words.first_wrong(blame), *blame_words.chain(blame), *blame_words.pattern(blame)]
        ),
        _over_time(run),
        inspector(run),
        page.table("By turn", *run_words.turn_rows(summary)),
        _replicas(summary),
        *_latencies(run),
        *_time_spent(summary),
        _memory(summary),
        *_acceptance(run),
        *_checks(run),
    ]


def _headline(run: Folder) -> Block:
    summary, slo = run.summary, run.scenario.get("slo", {})
    items: list[Tile] = [{"key": "completed", "label": "Completed", "value": summary["completed"]}]
    for key in ("output_throughput", "p99_ttft_ms", "p99_tpot_ms", "p99_e2el_ms", "spec_decode_acceptance_rate"):
        if (value := summary[key]) is not None:
            item: Tile = {"key": key, "label": words.LABELS[key], "value": value}
            if bound := slo.get(key.removeprefix("p99_")):
                item |= {
                    "bad": value > bound,
                    "note": f"{'over' if value > bound else 'within'} the SLO of {words.figure(bound)}",
                }
            items.append(item)
    if (share := summary["slo_attainment"]) is not None:
        target = f"{'misses' if share < slo['attainment'] else 'meets'} the target of {slo['attainment']:.1%}"
        items.append(
            {
                "key": "slo_met",
                "label": "SLO met (%)",
                "value": 100 * share,
                "bad": share < slo["attainment"],
                "note": target,
            }
        )
    return page.tiles(items)


def _over_time(run: Folder) -> Block | None:
    series, size = run.record["series"], run.summary["num_gpu_blocks"]
    sizes = [row.get("num_gpu_blocks", size) for row in run.summary["replicas"]] or [size] * len(series)
    shown = list(enumerate(zip(series[:12], sizes)))
    figures = {f"Replica {n}": timeline.engine(*own) for n, own in shown}
    if len(series) > 1:
        figures = {"All replicas": timeline.overlaid({f"replica {n}": own for n, own in shown})} | figures
    note = (
        "Drag to zoom all charts, double-click to reset, and click to inspect "
        "a step. Throughput is a mean over windows."
    )
    note += " Thinned: neighbouring steps are merged, and each point keeps their peaks." * run.record["series_thinned"]
    return page.choice("time", "Over time", figures, note + " The first 12 replicas are shown." * (len(series) > 12))


def inspector(run: Folder) -> Block | None:
    steps, findings = run.record["steps"], run_words.findings(run.summary)
    wanted = {(finding["replica"], finding["step"]) for finding in findings}
    stride = sum(len(step["pieces"]) + 8 for step in steps) // _INSPECTED_PIECES + 1
    steps = [step for n, step in enumerate(steps) if n % stride == 0 or (step["replica"], step["step"]) in wanted]
    if not steps:
        return None
    used = {piece[4] for step in steps for piece in step["pieces"]} - {None}
    first = findings[0] if findings else next((s for s in steps if len({p[1] for p in s["pieces"]}) > 1), steps[0])
    sampled = sum(step["count"] for step in steps) < run.summary["steps"]
    return {
        "kind": "inspector",
        "note": "Thinned: a sample of steps is kept, and the nearest is shown." * sampled,
        "data": {
            "steps": steps,
            "tables": {index: run.record["block_tables"][index] for index in used},
            "blockSize": run.scenario["engine"]["block_size"],
            "first": [first["replica"], first["step"]],
        },
    }


def _replicas(summary: Summary) -> Block | None:
    columns = {"replica": "Replica", "role": "Role", "completed": "Completed", "busy": "Busy (share)"}
    columns |= {key: words.LABELS[key] for key in ("output_throughput", "p99_ttft_ms", "mean_tpot_ms", "preemptions")}
    columns |= {"prefix_cache_hit_rate": "Prefix hits (share)"}
    return page.table(
        "Replicas", list(columns.values()), [[row[key] for key in columns] for row in summary["replicas"]]
    )


def _latencies(run: Folder) -> Iterator[Block | None]:
    for name, label in LATENCIES.items():
        figure = charts.figure(charts.cdf(label, run.completed[name], "plain"), f"{label} (ms)", "Requests within (%)")
        if bound := run.scenario.get("slo", {}).get(name):
            charts.mark(figure, bound, "SLO")
        yield page.chart(name, f"{label} distribution", figure, half=True)
    if count := len(run.completed["request"]):
        note = "Thinned: the slowest request of each stretch is shown." * (count > timeline.TIMELINE_REQUESTS)
        yield page.chart("requests", "Requests by phase", timeline.requests(run), note, half=True)


def _time_spent(summary: Summary) -> Iterator[Block | None]:
    shares = {name: 100 * share for name, share in summary["time_shares"].items() if share}
    labels = [name if name in ("vision", "draft") else f"base: {run_words.PARTS.get(name, name)}" for name in shares]
    colours = [{"vision": "image", "draft": "draft"}.get(name, "plain") for name in shares]
    yield page.chart(
        "stages", "Time by stage", charts.bars(labels, list(shares.values()), "Busy time (%)", colours), half=True
    )
    limits = {
        name.replace("_", " ").replace("none", "nothing"): 100 * s for name, s in summary["limit_shares"].items() if s
    }
    if list(limits) == ["nothing"]:
        return
    yield page.chart(
        "limits", "What held work back", charts.bars(list(limits), list(limits.values()), "Busy time (%)"), half=True
    )


def _memory(summary: Summary) -> Block | None:
    if not (gb := summary.get("memory_gb")):  # release 1's folders lack it
        return None
    parts = {label: gb[key] for key, label in run_words.MEMORY_PARTS.items() if gb[key] >= 0.05}
    figure = charts.bars(list(parts), list(parts.values()), "Memory (GB)")
    return page.chart("memory", f"Memory of one GPU, {gb['total']:.1f} GB", figure, half=True)


def _acceptance(run: Folder) -> Iterator[Block | None]:
    if not (rates := run.summary["spec_decode_per_position_acceptance_rates"]):
        return
    labels = [f"draft {n + 1}" for n in range(len(rates))]
    by_position = charts.bars(
        labels, [100 * rate for rate in rates], "Rounds that accept it (%)", ["draft"] * len(rates)
    )
    yield page.chart("positions", "Acceptance by position", by_position, half=True)
    sizes, drafted, accepted = np.array(run.record["acceptance_by_batch"]).T
    trace = charts.line("", sizes.tolist(), charts.compact(100 * accepted / drafted, 1), "draft", mode="lines+markers")
    by_batch = charts.figure([trace], "Decoders in the step (requests)", "Acceptance (%)", yaxis={"range": [0, 102]})
    yield page.chart("batch", "Acceptance by batch size", by_batch, half=True)
    yield page.chart("acceptance", "Acceptance over time", timeline.acceptance(run.record["series"]), half=True)


def _errors(checks: list[Stored]) -> Figure:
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


def clipped(parts: list[str]) -> list[str]:
    before, marked, after = parts
    keep = _TEXT_CHARS // 2 if marked else _TEXT_CHARS
    before = before if len(before) <= keep else f"…{before[-keep:]}" if marked else f"{before[:keep]}…"
    return [before, marked, after[:keep] + "…" * (len(after) > keep)]


def _checks(run: Folder) -> Iterator[Block | None]:
    if not (checks := run.record["checks"]):
        return
    note = "Each cell keeps its largest error. Orange is above 1e-3."
    yield page.chart("errors", "Logit error by request and step", _errors(checks), note, half=True)
    rows: list[TextRow] = []
    for check in sorted(checks, key=lambda check: ("text" not in check, not check["diverged"]))[:_TEXTS]:
        own = [run.texts[check["request"]], "", ""]
        cells = [clipped(check.get(name, own)) for name in ("text", "reference")]
        rows.append({"request": check["request"], "cells": cells, "bad": check["diverged"]})
    note = "The first wrong token is marked. The reference follows the engine's text, so it stops there."
    yield page.texts(
        "Text", ["Engine", "Reference"], rows, note + f" {_TEXTS} requests are shown." * (len(checks) > _TEXTS)
    )
