"""Sweeps, validations and plans in words and rows."""

from sim_dashboards.words import LABELS, Rows, Summary, figure, settings


def sweep_verdict(summary: Summary) -> tuple[str, str]:
    statuses = [point["status"] for point in summary["points"]]
    failed, impossible = statuses.count("failed"), statuses.count("impossible")
    text = f"{len(statuses)} points, {summary['runs']} runs: {failed} failed a check, {impossible} impossible"
    return "bad" if failed else "plain", text


def best_points(summary: Summary) -> Rows:
    rows = []
    for name, index in summary["best"].items():
        point = summary["points"][index]
        ties = sum(p["status"] == "ok" and p["mean"].get(name) == point["mean"][name] for p in summary["points"]) - 1
        at = settings(point["settings"]) + (f", and {ties} more" if ties else "")
        rows.append([LABELS[name], point["mean"][name], point["ci95"][name], at])
    return ["Best", "Mean", "95% +/-", "At"], rows


def errors(scored: Summary) -> str:
    return ", ".join(
        f"{LABELS[name].removesuffix(' (ms)')} {error:.1%}" for name, error in scored["median_error"].items()
    )


def validation_verdict(summary: Summary) -> str:
    left_out = summary.get("not_simulated")
    if not summary["median_error"]:
        return "No run could be simulated"
    rest = f". It leaves out {left_out:,} of {summary['runs']:,} runs, which cannot be simulated" if left_out else ""
    return f"Median error: {errors(summary)}{rest}"


def validation_table(summary: Summary) -> Rows:
    header = ["Run", "Figure", "Measured", "Predicted", "Error (%)"]
    rows = []
    for row in summary["rows"]:
        error = None if row["error"] is None else round(100 * row["error"], 1)
        rows.append([row["label"], LABELS[row["metric"]], row["measured"], row["predicted"], error])
    if not summary.get("not_simulated"):
        return header, rows
    return [*header, "Why not"], [[*cells, row.get("reason", "")] for cells, row in zip(rows, summary["rows"])]


def plan_verdict(summary: Summary) -> tuple[str, str]:
    if not (proposed := summary["proposed"]):
        return (
            "bad",
            "MISSES: no choice meets the SLO. At the nearest, "
            f"{summary['nearest']['why'] or 'fresh seeds fall short.'}",
        )
    text = (
        f"{summary['verdict'].upper()}: the cheapest choice is {proposed['cards']} "
        f"cards, with {settings(proposed['settings'])}"
    )
    return "good" if summary["verdict"] == "meets" else "plain", text


def plan_columns(summary: Summary) -> dict[str, Summary]:
    names = {"today": "Today", "proposed": "Proposed", "one_replica_fewer": "One replica fewer", "nearest": "Nearest"}
    return {label: summary[key] for key, label in names.items() if summary.get(key)}


def plan_table(summary: Summary) -> Rows:
    def load(found: Summary | None) -> str | None:
        return f"{'over ' * found['too_few_requests']}{figure(found['load'])} {found['unit']}" if found else None

    columns = plan_columns(summary)
    labels = {"verdict": "Verdict", "cards": "Cards", "price_per_hour": "Price an hour"}
    labels |= {"cost_per_million_output_tokens": "Cost of a million output tokens"}
    labels |= {key: LABELS[key] for key in ("p99_ttft_ms", "p99_tpot_ms", "p99_e2el_ms")}
    rows = [[label, *(column.get(key) for column in columns.values())] for key, label in labels.items()]
    rows.append(
        ["SLO met (%)", *(100 * c["slo_attainment"] if "slo_attainment" in c else None for c in columns.values())]
    )
    rows.append(["Highest load", *(load(column.get("highest_load")) for column in columns.values())])
    return ["", *columns], [row for row in rows if any(cell is not None for cell in row[1:])]


def plan_facts(summary: Summary) -> list[str]:
    lines = [f"The search made {summary['search_runs']} runs over {summary['points']} choices."]
    chosen = summary["proposed"] or summary["nearest"]
    if minute := chosen.get("worst_minute"):
        lines.append(
            f"The worst minute starts at {minute['start_s']} s: {minute['missed']} "
            f"of its {minute['requests']} requests miss."
        )
    if fresh := chosen.get("fresh_seed_attainment"):
        lines.append(f"On fresh seeds, the SLO is met by {', '.join(f'{share:.1%}' for share in fresh)}.")
    if fewer := summary.get("one_replica_fewer"):
        lines.append(
            "With one replica fewer, "
            f"{fewer['why'] or 'the SLO is met too, but not in the search or not on fresh seeds.'}"
        )
    for label, column in plan_columns(summary).items():
        if (column.get("highest_load") or {}).get("overloaded"):
            lines.append(
                f"{label}: the queue grows at the highest load, so only a workload this short meets the SLO there. "
                "Plan on a longer one for the load that can be sustained."
            )
    return lines
