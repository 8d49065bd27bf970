"""The page of one run: whether it was correct, how fast it was, and why."""

from collections.abc import Iterator

import numpy as np

from sim_dashboards import (
    charts,
    failure,
    inspector,
    latency_windows,
    length_table,
    page,
    request_table,
    run_words,
    timeline,
    verdict,
    words,
)
from sim_dashboards.folder import Folder
from sim_dashboards.latency_windows import WorstMinute
from sim_dashboards.page import Block, Page, Tile
from sim_dashboards.words import LATENCIES, Summary

_MOST_REPLICAS = 12
_MOST_POINTS = 9000  # of all replicas' series


def blocks(run: Folder) -> Page:
    summary = run.summary
    worst = latency_windows.worst_minute(run)
    steps = inspector.block(run)
    speed = [_over_time(run, worst), request_table.block(run, not steps or steps["has_every_step"])]
    speed.append(length_table.block(run))
    if run_words.findings(summary):
        story = [*failure.origin(run), steps, failure.texts(run), *speed]
    else:
        story = [*speed, steps]
    return f"Run {run.label}", [
        verdict.banner(run, worst),
        _headline(run),
        *story,
        page.lines("Facts and assumptions", run_words.facts(summary) + run_words.notes(summary)),
        page.table("By turn", *run_words.turn_rows(summary)),
        _replicas(summary),
        *_latencies(run),
        *_time_spent(summary),
        _memory(summary),
        *_acceptance(run),
        failure.errors(run),
        None if run_words.findings(summary) else failure.texts(run),
    ]


def _headline(run: Folder) -> Block:
    summary = run.summary
    items: list[Tile] = [{"key": "completed", "label": "Completed", "value": summary["completed"]}]
    for key in ("rejected", "aborted"):
        if summary.get(key):
            items.append({"key": key, "label": key.capitalize(), "value": summary[key], "bad": True})
    for key in ("output_throughput", "p99_ttft_ms", "p99_tpot_ms", "p99_e2el_ms", "spec_decode_acceptance_rate"):
        if (value := summary[key]) is not None:
            item: Tile = {"key": key, "label": words.LABELS[key], "value": value}
            if bound := run.bounds.get(key.removeprefix("p99_")):
                item |= {
                    "bad": value > bound,
                    "note": f"{'over' if value > bound else 'within'} the SLO of {words.figure(bound)}",
                }
            items.append(item)
    if (share := summary["slo_attainment"]) is not None:
        target = (
            f"{'misses' if share < run.target else 'meets'} the target of {words.percent(run.target)}, as predicted"
        )
        items.append(
            {"key": "slo_met", "label": "SLO met (%)", "value": 100 * share, "bad": share < run.target, "note": target}
        )
    return page.tiles(items)


def _over_time(run: Folder, worst: WorstMinute | None) -> Block | None:
    series, size = run.record["series"], run.summary["num_gpu_blocks"]
    sizes = [row.get("num_gpu_blocks", size) for row in run.summary["replicas"]] or [size] * len(series)
    drawn = [timeline.thinned(own, _MOST_POINTS // min(len(series), _MOST_REPLICAS)) for own in series[:_MOST_REPLICAS]]
    shown = list(enumerate(zip(drawn, sizes)))
    engines = {f"Replica {n}": timeline.engine(*own) for n, own in shown}
    if len(series) > 1:
        engines = {"All replicas": timeline.overlaid({f"replica {n}": own for n, own in shown})} | engines
    latencies = latency_windows.rows(run)
    figures = {label: timeline.panels(latencies | rows) for label, rows in engines.items()}
    note = "Drag to zoom all charts, double-click to reset, and click to inspect a step."
    if run.requests:
        note += f" {latency_windows.time_axis(run.requests).words}"
    if run.trace.get("clock_s") is not None:
        note += f" The run starts at {run.moment(0)}, by the trace's clock."
    if run.record["series_thinned"] or drawn != series[:_MOST_REPLICAS]:
        note += " Thinned: neighbouring steps are merged, and each point keeps their peaks."
    if len(series) > _MOST_REPLICAS:
        note += f" The first {_MOST_REPLICAS} replicas are shown."
    block = page.choice("time", "When it was slow", figures, note)
    return block and block | {"worst": worst and worst.range_s}


def _replicas(summary: Summary) -> Block | None:
    columns = {"replica": "Replica", "role": "Role", "completed": "Completed", "busy": "Busy (share)"}
    columns |= {key: words.LABELS[key] for key in ("output_throughput", "p99_ttft_ms", "mean_tpot_ms", "preemptions")}
    columns |= {"prefix_cache_hit_rate": "Prefix hits (share)"}
    return page.table(
        "Replicas", list(columns.values()), [[row[key] for key in columns] for row in summary["replicas"]]
    )


def _latencies(run: Folder) -> Iterator[Block | None]:
    for name, label in LATENCIES.items():
        figure = charts.figure(charts.cdf(label, run.completed(name), "plain"), f"{label} (ms)", "Requests within (%)")
        if bound := run.bounds.get(name):
            charts.mark(figure, bound, "SLO")
        yield page.chart(name, f"{label} distribution", figure, half=True)
    if count := len(run.completed("request")):
        note = "Thinned: the slowest request of each stretch is shown." if count > timeline.TIMELINE_REQUESTS else ""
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
    parts = run_words.memory_parts(gb)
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
