"""The page of a plan: today's deployment beside the proposed one, and the frontier."""

import shlex
from pathlib import Path

from sim_dashboards import charts, page, plan_words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Figure, Page
from sim_dashboards.words import LATENCIES, Summary, figure

_BAND = {"color": charts.COLOURS["rule"], "width": 9}
_COST_NOTE = (
    "Each line is one replica of a layout, with more clients towards the right. Bars are 80% prediction intervals."
)
_FRONTIER_NOTE = (
    "Closed loops at the workload's mean lengths, with no cached prefixes. Each line is one replica of a layout, "
    "with more clients towards the left. frontier.csv has every point."
)


def blocks(plan: Folder) -> Page:
    summary = plan.summary
    columns = {label: choice for label, choice in plan_words.columns(summary).items() if "slo_attainment" in choice}
    gpus = charts.bars(list(columns), [choice["cards"] for choice in columns.values()], "GPUs")
    figures = [page.chart("cards", "Size", gpus, half=True)]
    for key, label in LATENCIES.items():
        if bound := summary["slo"][key]:
            values = [choice[f"p99_{key}"] or 0 for choice in columns.values()]
            colours = ["bad" if value > bound else "plain" for value in values]
            bars = charts.bars(list(columns), values, f"p99 {label} (ms)", colours)
            figures.append(page.chart(key, f"p99 {label}", charts.mark(bars, bound, "SLO"), half=True))
    facts = [line for line in plan_words.facts(summary) if line not in plan_words.load_warnings(summary)]
    run = shlex.join(["mixstep", "run", str(Path(plan.label, "scenario.yaml")), "--open"])
    launch_notes = [note for note in summary["assumptions"] if "launch line" in note]
    assumptions = [note for note in summary["assumptions"] if note not in launch_notes]
    safe = f"It is {plan_words.name(summary['safe'])}." if summary.get("safe") else ""
    return f"Plan {plan.label}", [
        page.banner(*plan_words.verdict(summary), *plan_words.load_warnings(summary), *plan_words.why(summary), *facts),
        page.table("Today and proposed", *plan_words.choices_table(summary)),
        page.commands("Launch, and confirm", _commands(summary), " ".join(launch_notes)),
        page.commands("Or launch the safe choice", _lines(summary.get("safe_commands", [])), safe),
        page.commands("When, and for whom, it is slow", [("Open its run:", run)] if summary["proposed"] else []),
        page.table("What lost, and why", *plan_words.losers_table(summary)),
        page.chart("cost", "Cost against latency", _cost(summary), _COST_NOTE),
        *figures,
        page.chart("frontier", "Tokens/s per GPU against tokens/s per user", _frontier(summary), _FRONTIER_NOTE),
        page.table("On the frontier", *plan_words.frontier_table(summary)),
        page.lines("Assumptions", assumptions),
    ]


def _lines(commands: list[Summary]) -> list[tuple[str, str]]:
    return [(f"On {command['where']}:", command["line"]) for command in commands]


def _commands(summary: Summary) -> list[tuple[str, str]]:
    if "launch" not in summary:
        return []
    lines = _lines(summary.get("commands", []))
    return [*(lines or [("Start it:", summary["launch"])]), *plan_words.benchmarks(summary)]


def _curves(summary: Summary) -> dict[str, list[Summary]]:
    curves: dict[str, list[Summary]] = {}
    for point in summary.get("frontier", []):
        curves.setdefault(plan_words.name(point), []).append(point)
    names = list(curves)  # the chosen setting's curve is the first
    role = "proposed" if summary["proposed"] else "nearest"
    return {f"{name} ({role})" if name == names[0] else name: points for name, points in curves.items()}


def _cost(summary: Summary) -> Figure:
    """In money if the plan has prices, and else in GPU hours."""
    points = summary.get("frontier", [])
    has_prices = all(point["cost_per_million_output_tokens"] for point in points)

    def cost(point: Summary) -> float:
        return float(
            point["cost_per_million_output_tokens"] if has_prices else 1e6 / 3600 / point["throughput_per_card"]
        )

    def tpot_ms(point: Summary) -> float:
        return float(1e3 / point["speed_per_user"])

    data = []
    frontier: list[Summary] = []
    for point in sorted(points, key=tpot_ms):
        if point["on_frontier"] and (not frontier or cost(point) < cost(frontier[-1])):
            frontier.append(point)
    if frontier:
        x, y = list(map(tpot_ms, frontier)), list(map(cost, frontier))
        data.append(charts.line("Frontier", x, y, _BAND, hoverinfo="skip"))
    for index, (name, curve) in enumerate(_curves(summary).items()):
        x, style = list(map(tpot_ms, curve)), charts.series_style(index)
        interval = {
            "array": [(point.get("tpot_high_ms") or ms) - ms for point, ms in zip(curve, x)],
            "arrayminus": [ms - (point.get("tpot_low_ms") or ms) for point, ms in zip(curve, x)],
            "color": style["color"],
            "thickness": 1,
        }
        more = {
            "mode": "lines+markers",
            "error_x": interval,
            "hovertext": [f"{point['clients']} clients" for point in curve],
        }
        data.append(charts.line(name, x, list(map(cost, curve)), style, marker={"symbol": index, "size": 8}, **more))
    title = f"{'Cost' if has_prices else 'GPU hours'} per million output tokens"
    result = charts.figure(data, "Mean TPOT (ms)", title, 460, xaxis={"rangemode": "tozero"}, yaxis=charts.LOG_AXIS)
    bound = summary["slo"]["tpot_ms"]
    return charts.mark(result, bound, "SLO") if bound else result


def _frontier(summary: Summary) -> Figure:
    def along(points: list[Summary], key: str) -> list[float | None]:
        return charts.compact([point[key] for point in points])

    points = summary.get("frontier", [])
    data = []
    if best := sorted((point for point in points if point["on_frontier"]), key=lambda point: point["speed_per_user"]):
        x, y = along(best, "speed_per_user"), along(best, "throughput_per_card")
        data.append(charts.line("Frontier", x, y, _BAND, hoverinfo="skip"))
    for index, (name, curve) in enumerate(_curves(summary).items()):
        x, y = along(curve, "speed_per_user"), along(curve, "throughput_per_card")
        labels = [f"{point['clients']} clients, mean TTFT {figure(point['mean_ttft_ms'])} ms" for point in curve]
        data.append(charts.line(name, x, y, charts.series_style(index), mode="lines+markers", hovertext=labels))
    result = charts.figure(data, plan_words.PER_USER, plan_words.PER_GPU, 460, xaxis={"rangemode": "tozero"})
    bound = summary["slo"]["tpot_ms"]
    return charts.mark(result, 1e3 / bound, "SLO") if bound else result
