"""The page of a plan: today's deployment beside the proposed one, and the frontier."""

from sim_dashboards import charts, page, plan_words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Figure, Page
from sim_dashboards.run import LATENCIES
from sim_dashboards.words import Summary, figure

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
    return f"Plan {plan.label}", [
        page.banner(*plan_words.verdict(summary), *plan_words.facts(summary)),
        page.table("Today and proposed", *plan_words.choices_table(summary)),
        *figures,
        page.chart("frontier", "Tokens/s per GPU against tokens/s per user", _frontier(summary), _FRONTIER_NOTE),
        page.table("On the frontier", *plan_words.frontier_table(summary)),
        page.lines("Assumptions", summary["assumptions"]),
        page.lines("Launch, and confirm", _commands(summary), code=True),
    ]


def _commands(summary: Summary) -> list[str]:
    lines = [f"# On {command['where']}:\n{command['line']}" for command in summary.get("commands", [])]
    if "launch" in summary:
        return [
            *(lines or [summary["launch"]]),
            *(f"# {note}\n{line}" for note, line in plan_words.benchmarks(summary)),
        ]
    return []


def _frontier(summary: Summary) -> Figure:
    def along(points: list[Summary], key: str) -> list[float | None]:
        return charts.compact([point[key] for point in points])

    points = summary.get("frontier", [])
    curves: dict[str, list[Summary]] = {}
    for point in points:
        curves.setdefault(plan_words.name(point), []).append(point)
    data = []
    if best := sorted((point for point in points if point["on_frontier"]), key=lambda point: point["speed_per_user"]):
        band = {"color": "#D9DDE7", "width": 9}
        x, y = along(best, "speed_per_user"), along(best, "throughput_per_card")
        data.append(charts.line("Frontier", x, y, band, hoverinfo="skip"))
    for index, (name, curve) in enumerate(curves.items()):
        x, y = along(curve, "speed_per_user"), along(curve, "throughput_per_card")
        labels = [f"{point['clients']} clients, mean TTFT {figure(point['mean_ttft_ms'])} ms" for point in curve]
        data.append(charts.line(name, x, y, charts.series_style(index), mode="lines+markers", hovertext=labels))
    result = charts.figure(data, plan_words.PER_USER, plan_words.PER_GPU, 460, xaxis={"rangemode": "tozero"})
    bound = summary["slo"]["tpot_ms"]
    return charts.mark(result, 1e3 / bound, "SLO") if bound else result
