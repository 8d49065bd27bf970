"""Several runs on one page."""

from collections.abc import Iterator, Sequence
from typing import Any

from sim_dashboards import charts, latency_windows, page, run_words, timeline, verdict, words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Page
from sim_dashboards.words import LATENCIES, Stored


def _flat(section: Stored, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, words.value_text(value)[:120]


def _with_changes(row: list[Any]) -> list[Any]:
    label, first, *others = row
    if not isinstance(first, int | float) or not first:
        return row
    return [label, first, *(v if v is None else f"{words.figure(v)} ({v / first - 1:+.1%})" for v in others)]


def blocks(runs: Sequence[Folder]) -> Page:
    named = {f"{n + 1}. {run.path.resolve().name}": run for n, run in enumerate(runs)}
    rejecting = {name: unserved for name, run in named.items() if (unserved := run_words.unserved(run.summary))}
    drawn = {f"{name}, {rejecting[name]}" if name in rejecting else name: run for name, run in named.items()}
    warnings = [
        f"{name}: {count}. Its latencies are only of the others, so they look better."
        for name, count in rejecting.items()
    ]
    latencies = (latency_windows.rows(run, name, charts.series_style(n)) for n, (name, run) in enumerate(drawn.items()))
    settings = [dict(_flat(run.scenario)) for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [
        [key, *(own.get(key) for own in settings)] for key in keys if len({own.get(key) for own in settings}) > 1
    ]
    header, rows = run_words.side_by_side({name: run.summary for name, run in named.items()})
    verdicts = {name: verdict.verdicts(run) for name, run in named.items()}
    state = "bad" if rejecting or any(state == "bad" for state, *_ in verdicts.values()) else "plain"
    rows[0][0] = "Checks"
    rows.insert(1, ["GPUs", *(run.summary["cards"] for run in runs)])
    engines = timeline.overlaid(
        {n: (run.record["series"][0], run.summary["num_gpu_blocks"]) for n, run in drawn.items()}
    )
    note = ""
    if any(run.summary["replicas"] for run in runs):
        engines = {f"Replica 0:\n{title}": traces for title, traces in engines.items()}
        note = "Latencies are of all replicas. The other rows show only each run's first one."
    note += " Thinned: merged steps keep their peaks." * any(run.record["series_thinned"] for run in runs)
    distributions = []
    for key, label in LATENCIES.items():
        traces = [
            t
            for n, (name, run) in enumerate(drawn.items())
            for t in charts.cdf(name, run.completed(key), charts.series_style(n))
        ]
        distributions.append(
            page.chart(
                key, f"{label} distribution", charts.figure(traces, f"{label} (ms)", "Requests within (%)"), half=True
            )
        )
    return "Comparison", [
        page.banner(state, f"{len(runs)} runs compared", *warnings, *(f"{n}: {v[1]}" for n, v in verdicts.items())),
        page.table("Settings that differ", ["Key", *named], differing),
        page.table("Figures", header, [_with_changes(row) for row in rows], "Changes are from the first run."),
        page.chart("time", "Over time", timeline.panels(timeline.together(latencies) | engines), note),
        *distributions,
    ]
