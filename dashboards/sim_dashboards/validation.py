"""The page of a validation: predicted against measured."""

from sim_dashboards import charts, page, study_words, words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Figure, Page
from sim_dashboards.words import Stored

_FACETS = {"model": "Model", "hardware": "GPU", "engine": "Engine"}


def _scatter(rows: list[Stored]) -> Figure:
    x, y = (charts.compact([row[key] for row in rows]) for key in ("measured", "predicted"))
    values = [row[key] for row in rows for key in ("measured", "predicted")]
    ends = [min(values), max(values)]
    points = {"hovertext": [charts.text(row["label"]) for row in rows], "facets": [row["facets"] for row in rows]}
    data = [
        charts.line("exact", ends, ends, "front end"),
        charts.line("runs", x, y, "plain", mode="markers", marker={"opacity": 0.6}, **points),
    ]
    return charts.figure(data, "Measured (ms)", "Predicted (ms)", 380, xaxis=charts.LOG_AXIS, yaxis=charts.LOG_AXIS)


def _filters(options: dict[str, list[str]], rows: list[Stored]) -> Block | None:
    errors = [{"label": words.LABELS[row["metric"]], "error": row["error"], "facets": row["facets"]} for row in rows]
    named = {_FACETS[key]: values for key, values in options.items()}
    return {"kind": "filters", "title": "Filter", "options": named, "data": errors} if any(named.values()) else None


def blocks(validation: Folder) -> Page:
    worst_first = sorted(validation.summary["rows"], key=lambda row: -abs(row["error"] or 0))
    summary = validation.summary | {"rows": worst_first}
    figures = []
    options = {key: sorted({row[key] for row in summary["rows"] if key in row}) for key in _FACETS}
    rows = [
        row | {"facets": [values.index(row[key]) if key in row else -1 for key, values in options.items()]}
        for row in summary["rows"]
    ]
    simulated = [row for row in rows if row["predicted"] is not None]
    for metric in summary["median_error"]:
        if len(own := [row for row in simulated if row["metric"] == metric]) > 1:
            figures.append(page.chart(metric, words.LABELS[metric], _scatter(own), half=True))
    for n, run in enumerate(summary["ttft_ms_by_request"]):
        data = charts.cdf("measured", run["measured"], charts.series_style(0))
        data += charts.cdf("predicted", run["predicted"], charts.series_style(1))
        figure = charts.figure(data, "TTFT (ms)", "Requests within (%)")
        figures.append(page.chart(f"requests{n}", f"TTFT by request: {run['label']}", figure))
    standing = (
        f"Timing: {'; '.join(summary['standing'])}. Nothing was fitted in this validation. So the errors are held out, "
        "unless these measurements are among those of that fit."
    )
    table = page.table(
        "Every figure, the worst first", *study_words.validation_table(summary), "Click a heading to sort."
    )
    return "Predicted against measured", [
        page.banner("plain", study_words.validation_verdict(summary), standing),
        _filters(options, simulated),
        *figures,
        table and table | {"facets": [row["facets"] for row in rows]},
        page.lines("Notes", summary["notes"]),
    ]
