"""The page of a validation: predicted against measured."""

from sim_dashboards import charts, page, study_words, words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Page


def blocks(validation: Folder) -> Page:
    summary, figures = validation.summary, []
    for metric in summary["median_error"]:
        rows = [row for row in summary["rows"] if row["metric"] == metric and row["predicted"] is not None]
        if len(rows) > 1:
            x, y = [row["measured"] for row in rows], [row["predicted"] for row in rows]
            ends, labels = [min(x + y), max(x + y)], [charts.text(row["label"]) for row in rows]
            data = [
                charts.line("exact", ends, ends, "front end"),
                charts.line("runs", x, y, "plain", mode="markers", hovertext=labels),
            ]
            figure = charts.figure(
                data, "Measured (ms)", "Predicted (ms)", 380, xaxis={"type": "log"}, yaxis={"type": "log"}
            )
            figures.append(page.chart(metric, words.LABELS[metric], figure, half=True))
    for n, run in enumerate(summary["ttft_ms_by_request"]):
        data = [
            t
            for i, name in enumerate(("measured", "predicted"))
            for t in charts.cdf(name, run[name], charts.series_style(i))
        ]
        figure = charts.figure(data, "TTFT (ms)", "Requests within (%)")
        figures.append(page.chart(f"requests{n}", f"TTFT by request: {run['label']}", figure))
    standing = f"Timing: {'; '.join(summary['standing'])}. Errors on data that it was fitted to are not held out."
    return "Predicted against measured", [
        page.banner("plain", study_words.validation_verdict(summary), standing, *summary["notes"]),
        *figures,
        page.table("Every figure", *study_words.validation_table(summary), "Click a heading to sort."),
    ]
