"""A run over time: its engines, its requests and its acceptance."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from sim_dashboards import charts
from sim_dashboards.charts import COLOURS, Trace, compact, line
from sim_dashboards.folder import Folder
from sim_dashboards.page import TIME, Figure, Plotly

Series = Mapping[str, list[int]]
Rows = dict[str, list[Trace]]
"""Charts above each other, by title."""
TIMELINE_REQUESTS = 300
_WINDOWS = 200
_SUMMED = ("steps", "busy_ns", "output_tokens", "preemptions", "drafted", "accepted")


def _windows(series: Series, name: str, end_ns: float) -> tuple[list[float | None], NDArray[np.float64]]:
    """The sums of a column over equal windows of time. A point is spread over the time that it took."""
    ends, totals = np.array(series["end_ns"]), np.cumsum(series[name])
    starts = np.maximum(ends - series["busy_ns"], np.append(0, ends[:-1]))
    edges = np.linspace(0, end_ns, max(2, min(_WINDOWS, len(ends) // 3)) + 1)
    knots, values = np.column_stack([starts, ends]).ravel(), np.column_stack([totals - series[name], totals]).ravel()
    return compact(edges[1:] / 1e9, 4), np.diff(np.interp(edges, knots, values))


def engine_rows(series: Series, blocks: int, name: str, style: Plotly | None) -> Rows:
    """One trace for each linked chart. With a `style`, they share one entry in the legend."""
    if not series["end_ns"]:
        return {}
    times, end_ns = compact(np.array(series["end_ns"]) / 1e9, 4), series["end_ns"][-1]
    window_ends, tokens = _windows(series, "output_tokens", end_ns)
    columns = {
        "Queue\n(requests)": (times, series["queue"], "queue"),
        "Batch\n(requests)": (times, series["running"], "plain"),
        "KV in use\n(%)": (times, compact(100 * np.array(series["blocks"]) / blocks), "plain"),
        "Output\n(tokens/s)": (window_ends, compact(tokens * len(tokens) / end_ns * 1e9, 1), "plain"),
        "Preemptions\n(so far)": (times, np.cumsum(series["preemptions"]).tolist(), "bad"),
    }
    rows = {}
    for n, (title, (x, y, colour)) in enumerate(columns.items()):
        look = {**(style or {"color": COLOURS[colour]}), "width": 1.5}
        rows[title] = [line(name, x, y, look, legendgroup=charts.text(name), showlegend=bool(style) and not n)]
    return rows


def thinned(series: Series, most: int) -> Series:
    """Neighbouring points are merged, and keep their peaks."""
    if len(series["end_ns"]) <= most:
        return series
    firsts = np.arange(0, len(series["end_ns"]), len(series["end_ns"]) // most + 1)
    return {
        name: (np.add if name in _SUMMED else np.maximum).reduceat(own, firsts).tolist() for name, own in series.items()
    }


def together(all_rows: Iterable[Rows]) -> Rows:
    rows: Rows = {}
    for own in all_rows:
        for title, traces in own.items():
            rows.setdefault(title, []).extend(traces)
    return rows


def overlaid(runs: Mapping[str, tuple[Series, int]]) -> Rows:
    return together(engine_rows(*own, name, charts.series_style(n)) for n, (name, own) in enumerate(runs.items()))


def engine(series: Series, blocks: int) -> Rows:
    rows = engine_rows(series, blocks, "", None)
    times = compact(np.array(series["end_ns"]) / 1e9, 4)
    rows["A step's rows\n(tokens)"] = [
        line(kind, times, series[f"{kind}_tokens"], {"color": COLOURS[kind], "width": 0, "shape": "vh"})
        | {"stackgroup": "tokens", "fillcolor": COLOURS[kind]}
        for kind in ("decode", "draft", "prefill", "image")
        if any(series[f"{kind}_tokens"])
    ]
    return rows


def panels(rows: Rows) -> Figure:
    result = charts.panels(rows, TIME, 105, rangemode="tozero")
    result["layout"] |= {"hovermode": "x", "hoverdistance": -1}  # so that a click between two points finds a step
    return result


def requests(run: Folder) -> Figure:
    """Each request's phases. Of many, the slowest in each stretch is shown."""
    done = {
        name: run.completed(name) for name in ("request", "arrival_s", "frontend_ms", "queue_ms", "ttft_ms", "e2el_ms")
    }
    stretches = np.array_split(np.arange(len(done["request"])), TIMELINE_REQUESTS)
    shown = [stretch[done["e2el_ms"][stretch].argmax()] for stretch in stretches if len(stretch)]
    edges = [
        0 * done["ttft_ms"],
        done["frontend_ms"],
        done["frontend_ms"] + done["queue_ms"],
        done["ttft_ms"],
        done["e2el_ms"],
    ]
    gap, data = np.full(len(shown), np.nan), []
    for phase, start, end in zip(("front end", "queue", "prefill", "decode"), edges, edges[1:]):
        if (end - start)[shown].any():
            x = np.column_stack([*((done["arrival_s"] + ms / 1e3)[shown] for ms in (start, end)), gap]).ravel()
            look = {"color": COLOURS[phase], "width": min(10, max(1.5, 240 / len(shown)))}
            data.append(line(phase, compact(x, 4), compact(done["request"][shown].repeat(3)), look))
    return charts.figure(data, TIME, "Request", 380, yaxis={"autorange": "reversed"})


def acceptance(all_series: list[Series]) -> Figure:
    data = []
    for n, series in enumerate(all_series[:8]):
        if any(series["drafted"]):
            (x, drafted), (_, accepted) = (
                _windows(series, name, series["end_ns"][-1]) for name in ("drafted", "accepted")
            )
            rate = compact(100 * accepted / np.where(drafted > 0, drafted, np.nan), 1)
            data.append(line(f"replica {n}", x, rate, charts.series_style(n) if len(all_series) > 1 else "draft"))
    return charts.figure(data, TIME, "Acceptance (%)", yaxis={"range": [0, 102]})
