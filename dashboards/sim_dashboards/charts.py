"""Plotly figures as plain data, in one look. A colour is a variable of `page.css`, which has a dark theme too."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sim_dashboards.page import Figure, Plotly

Trace = Plotly
COLOURS = {
    name: f"--{name.replace(' ', '-')}"
    for name in ("prefill", "decode", "draft", "image", "queue", "front end", "bad", "plain", "rule", "ink", "paper")
}
# Runs, replicas and swept values have colours of their own, and dashes too.
_SERIES = [f"--series-{n}" for n in range(8)]
_DASHES = ("solid", "dash", "dot", "dashdot")
_CDF_POINTS = 400
LOG_AXIS = {"type": "log", "tickformat": ",.4~r", "nticks": 6}


def text(value: object) -> str:
    """Plotly reads tags in labels, so users' text is escaped."""
    return html.escape(str(value), quote=False)


def series_style(index: int) -> Plotly:
    return {"color": _SERIES[index % len(_SERIES)], "dash": _DASHES[index % len(_DASHES)], "width": 2}


def compact(values: ArrayLike, digits: int = 3) -> list[float | None]:
    """For JSON: NaN is None, and a whole number has no decimals."""
    rounded = np.round(np.asarray(values, float), digits)
    is_whole = (rounded == np.floor(rounded)) & (np.abs(rounded) < 2**63)
    cells = rounded.astype(object)
    cells[is_whole] = rounded[is_whole].astype(np.int64)
    cells[np.isnan(rounded)] = None
    return list(cells.tolist())


def line(name: str, x: Sequence[object], y: Sequence[object], style: Plotly | str, **more: Any) -> Trace:
    look = {"color": COLOURS[style], "width": 2} if isinstance(style, str) else dict(style)
    return {"type": "scatter", "mode": "lines", "name": text(name), "x": x, "y": y, "line": look, **more}


def axis(title: str, **more: Any) -> Plotly:
    return {
        "title": {"text": text(title).replace("\n", "<br>"), "standoff": 8},
        "automargin": True,
        "gridcolor": COLOURS["rule"],
        "zeroline": False,
        **more,
    }


def figure(data: Sequence[Trace], x: str, y: str, height: int = 320, **layout: Any) -> Figure:
    base = {
        "height": height,
        "margin": {"l": 60, "r": 24, "t": 28, "b": 48},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": COLOURS["ink"]},
        "paper_bgcolor": COLOURS["paper"],
        "plot_bgcolor": COLOURS["paper"],
        "legend": {"orientation": "h", "x": 0, "y": 1.0, "yanchor": "bottom", "traceorder": "normal"},
        "xaxis": axis(x, **layout.pop("xaxis", {})),
        "yaxis": axis(y, **{"rangemode": "tozero", **layout.pop("yaxis", {})}),
    }
    return {"data": list(data), "layout": base | layout}


def panels(rows: Mapping[str, Sequence[Trace]], x: str, height: int = 150, **xaxis: Any) -> Figure:
    """Stacked charts that share an x axis and zoom together. A chart of zeros is left out, unless it is in %."""
    rows = {title: traces for title, traces in rows.items() if any(any(trace["y"]) for trace in traces) or "%" in title}
    result = figure([], x, "", 90 + height * len(rows), xaxis={"anchor": "free", "position": 0, **xaxis})
    for n, (title, traces) in enumerate(rows.items()):
        top, suffix = 1 - n / len(rows), n + 1 if n else ""
        domain = [max(0.0, top - 1 / len(rows)), top - 0.16 / len(rows)]
        result["layout"][f"yaxis{suffix}"] = axis(title, domain=domain, rangemode="tozero", fixedrange=True, nticks=5)
        result["data"] += [trace | {"yaxis": f"y{suffix}"} for trace in traces]
    return result


def mark(result: Figure, x: float, label: str) -> Figure:
    """Add a labelled vertical line."""
    look = {"color": COLOURS["ink"], "dash": "dash", "width": 1.5}
    layout = result["layout"]
    layout.setdefault("shapes", []).append(
        {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": look}
    )
    note = {"x": x, "y": 0.97, "yref": "paper", "text": text(label), "showarrow": False, "bgcolor": COLOURS["paper"]}
    layout.setdefault("annotations", []).append(note)
    return result


def mark_level(result: Figure, y: float, label: str) -> None:
    """Add a labelled horizontal line."""
    look = {"color": COLOURS["ink"], "dash": "dash", "width": 1.5}
    line = {"type": "line", "x0": 0, "x1": 1, "xref": "paper", "y0": y, "y1": y, "line": look}
    result["layout"].setdefault("shapes", []).append(line | {"label": {"text": text(label), "textposition": "start"}})


def cdf(name: str, values: ArrayLike, style: Plotly | str) -> list[Trace]:
    """The share of values below each, with the extremes kept."""
    ordered = np.sort(np.asarray(values, float))
    ordered = ordered[~np.isnan(ordered)]
    if not len(ordered):
        return []
    at = np.unique(np.linspace(0, len(ordered) - 1, _CDF_POINTS).round().astype(int))
    shares = compact(100 * (at + 1) / len(ordered))
    return [line(name, compact([ordered[0], *ordered[at]]), [0, *shares], style)]


def bars(
    labels: Sequence[str],
    values: Sequence[float],
    title: str,
    colours: Sequence[str] | None = None,
    row_height: int = 34,
    digits: int = 3,
) -> Figure:
    trace: Trace = {
        "type": "bar",
        "orientation": "h",
        "y": [text(label) for label in labels],
        "x": compact(values, digits),
    }
    trace["marker"] = {"color": [COLOURS[name] for name in colours or ["plain"] * len(labels)]}
    data = [trace] if any(values) else []
    return figure(
        data,
        title,
        "",
        110 + row_height * len(labels),
        yaxis={"autorange": "reversed", "type": "category", "ticksuffix": " ", "dtick": 1},
    )
