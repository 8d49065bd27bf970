"""Sweeps, validations and fuzzing in words and rows."""

from sim_dashboards.words import LABELS, Rows, Summary, label_without_ms, settings


def sweep_verdict(summary: Summary) -> tuple[str, str]:
    statuses = [point["status"] for point in summary["points"]]
    failed, impossible = statuses.count("failed"), statuses.count("impossible")
    text = f"{len(statuses)} points, {summary['runs']} runs: {failed} failed a check, {impossible} impossible"
    return "bad" if failed else "plain", text


def fewest_rejected(summary: Summary) -> int:
    return int(min((point["rejected"] for point in summary["points"] if point["status"] == "ok"), default=0))


def sweep_rejections(summary: Summary) -> list[str]:
    if not (rejecting := [point for point in summary["points"] if point["rejected"]]):
        return []
    worst = max(rejecting, key=lambda point: point["rejected"])
    return [
        f"Requests are rejected at {len(rejecting)} of these points, whose latencies are only of the other requests. "
        f"The most are {worst['rejected']:,} over all seeds, at {settings(worst['settings'])}."
    ]


def best_points(summary: Summary) -> Rows:
    rows = []
    for name, index in summary["best"].items():
        point = summary["points"][index]
        ties = sum(p["status"] == "ok" and p["mean"].get(name) == point["mean"][name] for p in summary["points"]) - 1
        at = settings(point["settings"]) + (f" (tied with {ties} more)" if ties else "")
        rows.append([LABELS[name], point["mean"][name], point["ci95"][name], at])
    return ["Best", "Mean", "95% +/-", "At"], rows


def errors(scored: Summary) -> str:
    return ", ".join(f"{label_without_ms(name)} {error:.1%}" for name, error in scored["median_error"].items())


def validation_verdict(summary: Summary) -> str:
    left_out = summary.get("not_simulated")
    if not summary["median_error"]:
        return "No run could be simulated"
    rest = f". It leaves out {left_out:,} of {summary['runs']:,} runs, which cannot be simulated" if left_out else ""
    shares = summary.get("within_interval", {})
    inside = ", ".join(f"{label_without_ms(name)} {share:.0%}" for name, share in shares.items())
    return f"Median error: {errors(summary)}{rest}" + (f". Within the 80% interval: {inside}" if inside else "")


def validation_table(summary: Summary) -> Rows:
    header = ["Run", "Figure", "Measured", "Predicted", "Error (%)", "Low", "High"]
    rows = []
    for row in summary["rows"]:
        error = None if row["error"] is None else round(100 * row["error"], 1)
        interval = [row.get("low"), row.get("high")]
        rows.append([row["label"], LABELS[row["metric"]], row["measured"], row["predicted"], error, *interval])
    if not summary.get("not_simulated"):
        return header, rows
    return [*header, "Why not"], [[*cells, row.get("reason", "")] for cells, row in zip(rows, summary["rows"])]


def fuzz_sizes(report: Summary) -> str:
    return (
        f"No run had more than {report['most_requests']:,} requests, or a request of over "
        f"{report['longest_request']:,} tokens. To test code that needs more, give fuzz a scenario with such requests."
    )
