"""Latency and attainment over time."""

from typing import NamedTuple

import numpy as np

from sim_dashboards import charts
from sim_dashboards.charts import Trace, compact
from sim_dashboards.folder import Folder
from sim_dashboards.page import Plotly
from sim_dashboards.request_columns import Column, Requests
from sim_dashboards.words import figure, percent

_MOST_WINDOWS = 120
_ROUND_WIDTHS_S = (*(0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20), *(60 * 2**power for power in range(40)))
_LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
_MINUTE_S = 60
_FALLING_BEHIND = 1.2  # requests sent for each that ends


class Windows:
    """Requests grouped into windows of time. Empty windows are left out."""

    def __init__(self, requests: Requests, times_s: Column, width_s: float) -> None:
        self._requests = requests
        numbers, self._places = np.unique(times_s // width_s, return_inverse=True)
        self.starts_s = numbers * width_s
        self.sent = np.bincount(self._places)
        self.met = np.bincount(self._places, requests.where("meets_slo", "True"))
        self.missed = np.bincount(self._places, requests.where("meets_slo", "False"))
        self.rejected = np.bincount(self._places, requests.where("status", "rejected"))

    def percentile(self, name: str, rank: int) -> Column:
        """As `np.percentile` gives it for each window, or NaN."""
        values = self._requests.columns[name]
        ordered = values[np.lexsort((values, self._places))]  # NaN goes last in its window
        known = np.bincount(self._places, ~np.isnan(values))
        firsts = np.cumsum(self.sent) - self.sent
        places = firsts + np.maximum(known - 1, 0) * rank / 100
        below, above = (ordered[nearest(places).astype(int)] for nearest in (np.floor, np.ceil))
        return np.asarray(below + (above - below) * (places % 1), float)


class TimeAxis(NamedTuple):
    times_s: Column
    width_s: float
    words: str


def time_axis(requests: Requests) -> TimeAxis:
    """A request counts when it was sent. If all were sent at once, it counts when it ended."""
    times_s, verb = requests.columns["arrival_s"], "were sent"
    if not times_s.any():
        times_s, verb = np.nan_to_num(requests.columns["e2el_ms"]) / 1e3, "ended"
    count = min(_MOST_WINDOWS, len(times_s) // 2 + 1)
    width_s = next(width for width in _ROUND_WIDTHS_S if width * count >= times_s.max())
    return TimeAxis(times_s, width_s, f"Latencies are of the requests that {verb} in each {width_s:g} s.")


def rows(run: Folder, name: str = "", style: Plotly | None = None) -> dict[str, list[Trace]]:
    """With a `style`, the run is one of several, and has one line in each row."""
    if run.requests is None:
        return {}
    times_s, width, _ = time_axis(run.requests)
    windows = Windows(run.requests, times_s, width)
    middles_s = compact(windows.starts_s + width / 2, 4)

    def line(own_name: str, values: Column, look: Plotly | str, in_legend: bool = False) -> Trace:
        more = {"mode": "lines+markers", "marker": {"size": 4}, "showlegend": in_legend and not style}
        return charts.line(name or own_name, middles_s, compact(values, 4), style or look, legendgroup=name, **more)

    def bound(value: float, in_legend: bool = False) -> Trace:
        look = {"color": charts.COLOURS["bad"], "dash": "dash", "width": 1}
        ends_s = [0, float(windows.starts_s[-1] + width)]
        return charts.line("SLO", ends_s, [value, value], look, showlegend=in_legend, hoverinfo="skip")

    found = {}
    for n, (key, label) in enumerate(_LATENCIES.items()):
        traces = [line("p99", windows.percentile(key, 99), "plain", not n)]
        if not style:
            dotted = {"color": charts.COLOURS["front end"], "dash": "dot", "width": 1.5}
            traces.append(line("median", windows.percentile(key, 50), dotted, not n))
            traces += [bound(run.bounds[key])] if key in run.bounds else []
        found[f"p99 {label}\n(ms)" if style else f"{label}\n(ms)"] = traces
    judged = windows.met + windows.missed
    if judged.any():
        traces = [line("SLO met", 100 * windows.met / np.where(judged, judged, np.nan), "plain")]
        if run.trace.get("clock_s") is not None:
            traces[0]["hovertext"] = [f"from {run.moment(float(start_s))}" for start_s in windows.starts_s]
        found["SLO met\n(%)"] = traces + ([] if style else [bound(100 * run.target, True)])
    if run.requests.columns["arrival_s"].any():
        found["Arrivals\n(requests/s)"] = [line("arrivals", windows.sent / width, "plain")]
    if windows.rejected.any():
        found["Rejected\n(%)"] = [line("rejected", 100 * windows.rejected / windows.sent, "bad")]
    return found


class WorstMinute(NamedTuple):
    range_s: tuple[float, float]
    words: str


def worst_minute(run: Folder) -> WorstMinute | None:
    """The one with the most misses, or else the highest p99 TTFT. None if all requests were sent in one minute."""
    if run.requests is None:
        return None
    minutes = Windows(run.requests, run.requests.columns["arrival_s"], _MINUTE_S)
    if len(minutes.sent) < 2:
        return None
    ttft_ms = np.nan_to_num(minutes.percentile("ttft_ms", 99))
    worst = np.lexsort((ttft_ms, minutes.missed))[-1]
    start_s, sent, missed = (int(column[worst]) for column in (minutes.starts_s, minutes.sent, minutes.missed))
    tails = {label: minutes.percentile(key, 99)[worst] for key, label in _LATENCIES.items()}
    words = f"The worst minute starts at {run.moment(start_s)}, and has {sent:,} requests."
    if missed:
        words += f" Of them, {missed:,} ({percent(missed / sent)}) miss the SLO."
    words += "".join(f" Its p99 {label} is {figure(ms)} ms." for label, ms in tails.items() if not np.isnan(ms))
    return WorstMinute((start_s, start_s + _MINUTE_S), words + _backlog(run.requests, start_s, sent))


def _backlog(requests: Requests, start_s: int, sent: int) -> str:
    """Empty unless clearly more requests came in that minute than ended."""
    sent_s = requests.columns["arrival_s"]
    ended_s = sent_s + np.nan_to_num(requests.columns["e2el_ms"]) / 1e3
    ended = np.count_nonzero((start_s <= ended_s) & (ended_s < start_s + _MINUTE_S))
    if sent < _FALLING_BEHIND * ended:
        return ""
    come, end, usual = map(figure, (sent / _MINUTE_S, ended / _MINUTE_S, len(sent_s) / float(sent_s.max())))
    return (
        f" Work piles up in it: {come} requests come each second, and only {end} end. The run's mean is {usual}. "
        "That needs more capacity, unless a small max_num_seqs or token budget holds the batch back."
    )
