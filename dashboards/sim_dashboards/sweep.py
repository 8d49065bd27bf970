"""The page of a sweep."""

import json
import math
import shlex
from pathlib import Path

from sim_dashboards import charts, page, study_words, words
from sim_dashboards.charts import Trace
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Figure, Page
from sim_dashboards.words import Stored, Summary

Point = Stored
_MOST_LINES = 12
_TABLE_ROWS = 2000
_HIGHEST = {"slo_attainment": 1, "spec_decode_acceptance_rate": 100}
_SETTING_KEYS = ("model", "hardware", "slo")
_TABLE_METRICS = (
    "output_throughput",
    "request_goodput",
    "slo_attainment",
    "p99_ttft_ms",
    "mean_tpot_ms",
    "p99_tpot_ms",
    "preemptions",
)


def _command(label: str, point: Point) -> str:
    sets = [f"--set {shlex.quote(f'{key}={_yaml(value)}')}" for key, value in point["settings"].items()]
    return " ".join(["mixstep run", shlex.quote(str(Path(label, "scenario.yaml"))), *sets])


def _yaml(value: object) -> str:
    if isinstance(value, str) and (value == ".inf" or (value[:1].isalpha() and value.replace("-", "").isalnum())):
        return value
    return json.dumps(value)


def _label(point: Point, keys: list[str]) -> str:
    return words.settings({key: point["settings"][key] for key in keys}) if keys else "all"


def _value(point: Point, key: str) -> str:
    return charts.text(words.value_text(point["settings"][key])[-40:])


def _mean(point: Point, metric: str) -> float | None:
    return point["mean"].get(metric) if point["status"] == "ok" else None


def _misses_slo(point: Point, target: float) -> bool:
    share = _mean(point, "slo_attainment")
    return share is not None and share < point["settings"].get("slo.attainment", target)


def _rejections(point: Point) -> str:
    return f"{point['rejected']:,} rejected" if point["rejects_more"] else ""


def _remark(point: Point) -> str:
    return _rejections(point) or ("misses the SLO" if point["misses_slo"] else "")


def _band(points: list[Point], x: str, metric: str, colour: str) -> Trace | None:
    spread = [point for point in points if _mean(point, metric) is not None and point["ci95"][metric] is not None]
    if not any(point["ci95"][metric] for point in spread):
        return None
    xs = [_value(point, x) for point in spread]
    highs = [min(_HIGHEST.get(metric, math.inf), point["mean"][metric] + point["ci95"][metric]) for point in spread]
    lows = [max(0, point["mean"][metric] - point["ci95"][metric]) for point in spread]
    look = {"fill": "toself", "fillcolor": colour, "opacity": 0.18, "showlegend": False, "hoverinfo": "skip"}
    return charts.line("", xs + xs[::-1], highs + lows[::-1], {"width": 0}, **look)


def _lines(points: list[Point], x: str, others: list[str], metric: str) -> Figure:
    groups: dict[str, list[Point]] = {}
    for point in points:
        groups.setdefault(_label(point, others), []).append(point)
    data, rejecting = [], []
    for n, (name, own) in enumerate(list(groups.items())[:_MOST_LINES]):
        style, xs = charts.series_style(n), [_value(point, x) for point in own]
        if band := _band(own, x, metric, style["color"]):
            data.append(band | {"legendgroup": str(n)})
        more = {"mode": "lines+markers", "customdata": [point["command"] for point in own], "legendgroup": str(n)}
        data.append(charts.line(name, xs, [_mean(point, metric) for point in own], style, **more))
        rejecting += [point for point in own if point["rejects_more"]]
    if rejecting:
        xs, ys = [_value(point, x) for point in rejecting], [_mean(point, metric) for point in rejecting]
        data.append(charts.line("rejects requests", xs, ys, "bad", **_rejection_marks(rejecting)))
    order = list(dict.fromkeys(_value(point, x) for point in points))
    return charts.figure(data, x, words.LABELS[metric], 400, xaxis={"type": "category", "categoryarray": order})


def _rejection_marks(points: list[Point]) -> Trace:
    return {
        "mode": "markers+text",
        "marker": {"size": 13, "symbol": "triangle-down", "color": charts.COLOURS["bad"]},
        "text": list(map(_rejections, points)),
        "textposition": "top center",
        "cliponaxis": False,
        "customdata": [point["command"] for point in points],
    }


def _heat_map(points: list[Point], x: str, others: list[str], metric: str) -> Figure:
    rows: dict[str, list[Point]] = {}
    for point in points:
        rows.setdefault(charts.text(_label(point, others)[-60:]), []).append(point)
    trace = {
        "type": "heatmap",
        "x": [_value(point, x) for point in next(iter(rows.values()))],
        "y": list(rows),
        "z": [[_mean(point, metric) for point in row] for row in rows.values()],
        "customdata": [[point["command"] for point in row] for row in rows.values()],
        "colorscale": "Cividis",
        "text": [[f"{words.figure(_mean(p, metric))}<br>{_remark(p)}" for p in row] for row in rows.values()],
        "texttemplate": "%{text}" if len(points) <= 150 else "",
        "hoverongaps": False,
        "colorbar": {"title": {"text": words.LABELS[metric], "side": "right"}, "thickness": 12},
    }
    category = {"type": "category", "showgrid": False}
    return charts.figure([trace], x, "", min(900, 240 + 36 * len(rows)), xaxis=category, yaxis=dict(category))


def _pareto(summary: Summary, points: list[Point], keys: list[str]) -> Figure:
    def trace(name: str, chosen: list[Point], style: str, mode: str) -> list[Trace]:
        chosen = [point for point in chosen if "speed_per_user" in point["mean"]]
        x, y = ([point["mean"][metric] for point in chosen] for metric in ("speed_per_user", "throughput_per_card"))
        marker = {"size": 9, "symbol": "x" if style == "bad" else "circle", "color": charts.COLOURS[style]}
        labels, commands = [charts.text(_label(p, keys)) for p in chosen], [p["command"] for p in chosen]
        line = charts.line(name, x, y, style, mode=mode, marker=marker, hovertext=labels, customdata=commands)
        return [line] if chosen else []

    data = trace("points", [p for p in points if p["status"] == "ok" and not p["rejects_more"]], "front end", "markers")
    data += trace("failed a check", [p for p in points if p["status"] == "failed"], "bad", "markers")
    rejecting = [p for p in points if p["status"] == "ok" and p["rejects_more"] and "speed_per_user" in p["mean"]]
    data += [own | _rejection_marks(rejecting) for own in trace("rejects requests", rejecting, "bad", "markers")]
    data += trace("Pareto front", [points[index] for index in summary["pareto_front"]], "plain", "lines+markers")
    ring = {"marker": {"size": 16, "symbol": "circle-open", "color": charts.COLOURS["bad"]}}
    data += [own | ring for own in trace("misses the SLO", [p for p in points if p["misses_slo"]], "bad", "markers")]
    return charts.figure(data, words.LABELS["speed_per_user"], words.LABELS["throughput_per_card"], 400)


def _setting(sweep: Folder) -> str:
    """The stored scenario has only the keys that were given."""
    given = [f"{key}: {words.value_text(value)}" for key, value in sweep.scenario.items() if key in _SETTING_KEYS]
    sentences = []
    if sweep.scenario.get("mode") == "timing":
        sentences.append("Timing only: no tokens were computed or checked.")
    if simulated := sweep.summary.get("simulated"):
        sentences.append(f"Simulated: {'; '.join(simulated[:_MOST_LINES])}.")
    if given:
        sentences.append(f"Where the grid does not say otherwise, {'; '.join(given)}.")
    return " ".join(sentences)


def _slo_verdict(points: list[Point]) -> list[str]:
    if not (judged := [point for point in points if _mean(point, "slo_attainment") is not None]):
        return []
    meeting = [point for point in judged if not point["misses_slo"]]
    line = f"As predicted, {len(meeting)} of {len(points)} points meet the SLO."
    if sized := [point for point in meeting if point.get("cards")]:
        best = min(sized, key=lambda point: (point["cards"], -point["mean"]["slo_attainment"]))
        line += f" The fewest GPUs that do are {best['cards']}, at {words.settings(best['settings'])}."
    return [line]


def _all_points(points: list[Point], metrics: list[str]) -> Block | None:
    unserved = [status for status in ("rejected", "aborted") if any(point.get(status) for point in points)]
    shown = [name for name in _TABLE_METRICS if name in metrics]
    header = [
        *(key.rpartition(".")[2].replace("_", " ") for key in points[0]["settings"]),
        "Status",
        "GPUs",
        *map(str.capitalize, unserved),
        *(words.LABELS[name] for name in shown),
        "Command",
    ]
    rows = [
        [
            *(v if isinstance(v, int | float) else words.value_text(v) for v in point["settings"].values()),
            "misses the SLO" if point["misses_slo"] else f"{point['status']} {point['reason']}".strip(),
            point.get("cards"),
            *(point[name] for name in unserved),
            *(point["mean"].get(name) for name in shown),
            point["command"],
        ]
        for point in points[:_TABLE_ROWS]
    ]
    note = "Click a heading to sort."
    if len(points) > _TABLE_ROWS:
        note += " results.csv has the rest."
    return page.table("All points", header, rows, note)


def blocks(sweep: Folder) -> Page:
    summary = sweep.summary
    fewest = study_words.fewest_rejected(summary)
    points = [
        point
        | {"command": _command(sweep.label, point), "rejects_more": point["rejected"] > fewest}
        | {"misses_slo": _misses_slo(point, sweep.target)}
        for point in summary["points"]
    ]
    keys = list(points[0]["settings"])
    metrics = [name for name in words.LABELS if any(_mean(point, name) for point in points)]
    metrics.sort(key=lambda name: name != "slo_attainment")  # a chart opens on its first
    lines, maps = {}, {}
    if keys:
        x = max(keys, key=lambda key: len({_value(point, key) for point in points}))
        others = [key for key in keys if key != x]
        lines = {words.LABELS[name]: _lines(points, x, others, name) for name in metrics}
        maps = {words.LABELS[name]: _heat_map(points, x, others, name) for name in metrics if others}
        if attainment := lines.get(words.LABELS["slo_attainment"]):
            charts.mark_level(attainment, sweep.target, "Target")
    click = "Click a point for the command that runs it again."
    bands = f"Bands are 95% confidence intervals over {summary['seeds']} seeds. " if summary["seeds"] > 1 else ""
    return f"Sweep {sweep.label}", [
        page.banner(
            *study_words.sweep_verdict(summary),
            *_slo_verdict(points),
            *study_words.sweep_rejections(summary),
            _setting(sweep),
            *summary["notes"],
        ),
        page.table(
            "Best points",
            *study_words.best_points(summary),
            "A point that fails a check, or rejects more requests than another, is never named best.",
        ),
        page.choice("lines", "Lines", lines, f"{bands}At most {_MOST_LINES} lines are drawn. {click}"),
        page.choice("heat", "Heat map", maps, click),
        page.chart("pareto", "Throughput per GPU against speed per user", _pareto(summary, points, keys), click),
        _all_points(points, metrics),
    ]
