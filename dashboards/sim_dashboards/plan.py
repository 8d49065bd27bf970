"""The page of a plan: today's deployment beside the proposed one."""

from sim_dashboards import charts, page, study_words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Page
from sim_dashboards.run import LATENCIES


def blocks(plan: Folder) -> Page:
    summary = plan.summary
    columns = {
        label: column for label, column in study_words.plan_columns(summary).items() if "slo_attainment" in column
    }
    cards = charts.bars(list(columns), [column["cards"] for column in columns.values()], "Cards")
    figures = [page.chart("cards", "Size", cards, half=True)]
    for key, label in LATENCIES.items():
        if bound := summary["slo"][key]:
            values = [column[f"p99_{key}"] or 0 for column in columns.values()]
            figure = charts.bars(
                list(columns), values, f"p99 {label} (ms)", ["bad" if v > bound else "plain" for v in values]
            )
            figures.append(page.chart(key, f"p99 {label}", charts.mark(figure, bound, "SLO"), half=True))
    return f"Plan {plan.label}", [
        page.banner(*study_words.plan_verdict(summary), *study_words.plan_facts(summary)),
        page.table("Today and proposed", *study_words.plan_table(summary)),
        *figures,
        page.lines("Assumptions", summary["assumptions"]),
        page.lines(
            "Launch, and confirm", [summary[key] for key in ("launch", "benchmark") if key in summary], code=True
        ),
    ]
