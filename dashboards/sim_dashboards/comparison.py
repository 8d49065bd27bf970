"""Several runs on one page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sim_dashboards import charts, latency_windows, page, run_words, timeline, verdict, words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Page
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
    unserved = {name: count for name, run in named.items() if (count := run_words.unserved(run.summary))}
    by_legend = {f"{name}, {unserved[name]}" if name in unserved else name: run for name, run in named.items()}
    return "Comparison", [
        _banner(named, unserved),
        _differing_settings(named),
        _figures(named),
        _over_time(by_legend),
        *(_distribution(by_legend, key, label) for key, label in LATENCIES.items()),
    ]


def _banner(runs: Mapping[str, Folder], unserved: Mapping[str, str]) -> Block:
    lines = [
        f"{name}: {count}. Its latencies are only of the others, so they look better."
        for name, count in unserved.items()
    ]
    is_bad = bool(unserved)
    for name, run in runs.items():
        state, headline, *_ = verdict.verdicts(run)
        is_bad |= state == "bad"
        lines.append(f"{name}: {headline}")
    return page.banner("bad" if is_bad else "plain", f"{len(runs)} runs compared", *lines)


def _differing_settings(runs: Mapping[str, Folder]) -> Block | None:
    settings = [dict(_flat(run.scenario)) for run in runs.values()]
    rows = []
    for key in dict.fromkeys(key for own in settings for key in own):
        values = [own.get(key) for own in settings]
        known = [value for value, run in zip(values, runs.values()) if value is not None or not run.fuzz_report]
        if len(set(known)) > 1:  # the scenario that `fuzz` saves leaves out the defaults
            rows.append([key, *values])
    return page.table("Settings that differ", ["Key", *runs], rows, "Some defaults follow from other settings.")


def _figures(runs: Mapping[str, Folder]) -> Block | None:
    header, rows = run_words.side_by_side({name: run.summary for name, run in runs.items()})
    rows[0][0] = "Checks"  # the banner's verdicts may be those of the SLO
    rows.insert(1, ["GPUs", *(run.summary["cards"] for run in runs.values())])
    rows = [_with_changes(row) for row in rows if row[0] != words.LABELS["slo_attainment"]]
    return page.table("Figures", header, [*rows[:2], *_slo_rows(runs), *rows[2:]], "Changes are from the first run.")


def _slo_rows(runs: Mapping[str, Folder]) -> list[list[Any]]:
    summaries = [run.summary for run in runs.values()]
    shares = {
        "SLO met, as predicted": [summary["slo_attainment"] for summary in summaries],
        "SLO met, at the bad end": [(summary.get("slo_attainment_interval") or [None])[0] for summary in summaries],
    }
    rows = [[label, *(None if each is None else words.percent(each) for each in own)] for label, own in shares.items()]
    return [row for row in rows if any(row[1:])]


def _over_time(runs: Mapping[str, Folder]) -> Block | None:
    latencies = timeline.together(
        latency_windows.rows(run, name, charts.series_style(n)) for n, (name, run) in enumerate(runs.items())
    )
    engines = timeline.overlaid(
        {name: (run.record["series"][0], run.summary["num_gpu_blocks"]) for name, run in runs.items()}
    )
    title = "Over time"
    notes = []
    if any(run.summary["replicas"] for run in runs.values()):
        engines = {f"Replica 0:\n{label}": traces for label, traces in engines.items()}
        title += ": latencies of all replicas, and the load of replica 0 only"
        notes.append("Each run's own page shows its other replicas.")
    if any(run.record["series_thinned"] for run in runs.values()):
        notes.append("Thinned: merged steps keep their peaks.")
    return page.chart("time", title, timeline.panels(latencies | engines), " ".join(notes))


def _distribution(runs: Mapping[str, Folder], key: str, label: str) -> Block | None:
    traces = []
    for n, (name, run) in enumerate(runs.items()):
        traces += charts.cdf(name, run.completed(key), charts.series_style(n))
    figure = charts.figure(traces, f"{label} (ms)", "Requests within (%)")
    return page.chart(key, f"{label} distribution", figure, half=True)
