"""Plotly figures as plain data, in one look. Colours are Okabe and Ito's, which colour-blind readers can tell apart."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sim_dashboards.page import Figure, Plotly

Trace = Plotly
COLOURS = {
    "prefill": "#0072B2",
    "decode": "#009E73",
    "draft": "#CC79A7",
    "image": "#56B4E9",
    "queue": "#E69F00",
    "front end": "#999999",
    "bad": "#D55E00",
    "plain": "#44506B",
}
# Runs, replicas and swept values have colours of their own (Paul Tol's muted set), and dashes too.
_SERIES = ("#332288", "#999933", "#44AA99", "#882255", "#88CCEE", "#117733", "#AA4499", "#DDCC77")
_DASHES = ("solid", "dash", "dot", "dashdot")
_CDF_POINTS = 400


def text(value: object) -> str:
    """Plotly reads tags in labels, so users' text is escaped."""
    return html.escape(str(value), quote=False)


def series_style(index: int) -> Plotly:
    return {"color": _SERIES[index % len(_SERIES)], "dash": _DASHES[index % len(_DASHES)], "width": 2}


def compact(values: ArrayLike, digits: int = 3) -> list[float | None]:
    return [None if value != value else value for value in np.round(np.asarray(values, float), digits).tolist()]


def line(name: str, x: Sequence[object], y: Sequence[object], style: Plotly | str, **more: Any) -> Trace:
    look = {"color": COLOURS[style], "width": 2} if isinstance(style, str) else dict(style)
    return {"type": "scatter", "mode": "lines", "name": text(name), "x": x, "y": y, "line": look, **more}


def axis(title: str, **more: Any) -> Plotly:
    return {
        "title": {"text": text(title), "standoff": 8},
        "automargin": True,
        "gridcolor": "#E8EAF0",
        "zeroline": False,
        **more,
    }


def figure(data: Sequence[Trace], x: str, y: str, height: int = 320, **layout: Any) -> Figure:
    base = {
        "height": height,
        "margin": {"l": 60, "r": 24, "t": 28, "b": 48},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#222B3D"},
        "legend": {"orientation": "h", "x": 0, "y": 1.0, "yanchor": "bottom", "traceorder": "normal"},
        "xaxis": axis(x, **layout.pop("xaxis", {})),
        "yaxis": axis(y, **{"rangemode": "tozero", **layout.pop("yaxis", {})}),
    }
    return {"data": list(data), "layout": base | layout}


def panels(rows: Mapping[str, Sequence[Trace]], x: str, height: int = 150, **xaxis: Any) -> Figure:
    """Charts above each other on one x axis, so zooming one zooms all. Empty ones are left out."""
    rows = {title: traces for title, traces in rows.items() if any(any(trace["y"]) for trace in traces)}
    result = figure([], x, "", 90 + height * len(rows), xaxis={"anchor": "free", "position": 0, **xaxis})
    for n, (title, traces) in enumerate(rows.items()):
        top, suffix = 1 - n / len(rows), n + 1 if n else ""
        domain = [max(0.0, top - 1 / len(rows)), top - 0.16 / len(rows)]
        result["layout"][f"yaxis{suffix}"] = axis(title, domain=domain, rangemode="tozero", fixedrange=True, nticks=5)
        result["data"] += [trace | {"yaxis": f"y{suffix}"} for trace in traces]
    return result


def mark(result: Figure, x: float, label: str) -> Figure:
    """Add a labelled vertical line."""
    look = {"color": "#000000", "dash": "dash", "width": 1.5}
    layout = result["layout"]
    layout.setdefault("shapes", []).append(
        {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": look}
    )
    note = {"x": x, "y": 0.04, "yref": "paper", "text": text(label), "showarrow": False, "bgcolor": "#FFFFFF"}
    layout.setdefault("annotations", []).append(note)
    return result


def cdf(name: str, values: ArrayLike, style: Plotly | str) -> list[Trace]:
    """The share of values below each, with the extremes kept."""
    ordered = np.sort(np.asarray(values, float))
    ordered = ordered[~np.isnan(ordered)]
    if not len(ordered):
        return []
    at = np.unique(np.linspace(0, len(ordered) - 1, _CDF_POINTS).round().astype(int))
    shares = compact(100 * (at + 1) / len(ordered))
    return [line(name, compact([ordered[0], *ordered[at]]), [0, *shares], style)]


def bars(labels: Sequence[str], values: Sequence[float], title: str, colours: Sequence[str] | None = None) -> Figure:
    trace: Trace = {"type": "bar", "orientation": "h", "y": [text(label) for label in labels], "x": compact(values)}
    trace["marker"] = {"color": [COLOURS[name] for name in colours or ["plain"] * len(labels)]}
    data = [trace] if any(values) else []
    return figure(
        data, title, "", 110 + 34 * len(labels), yaxis={"autorange": "reversed", "type": "category", "ticksuffix": " "}
    )
