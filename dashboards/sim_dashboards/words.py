"""Results in words and rows. The pages and the command line say the same things from here."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Summary = Mapping[str, Any]
Rows = tuple[list[str], list[list[Any]]]

LABELS = {
    "output_throughput": "Output throughput (tokens/s)",
    "throughput_per_card": "Throughput a card (tokens/s)",
    "speed_per_user": "Speed a user (tokens/s)",
    "request_goodput": "Goodput (requests/s)",
    "mean_ttft_ms": "Mean TTFT (ms)",
    "p99_ttft_ms": "p99 TTFT (ms)",
    "mean_tpot_ms": "Mean TPOT (ms)",
    "p99_tpot_ms": "p99 TPOT (ms)",
    "p99_itl_ms": "p99 ITL (ms)",
    "mean_e2el_ms": "Mean end-to-end (ms)",
    "p99_e2el_ms": "p99 end-to-end (ms)",
    "spec_decode_acceptance_rate": "Acceptance (%)",
    "preemptions": "Preemptions",
    "mixed_steps": "Mixed steps",
    "peak_prefills_per_step": "Most prefills in a step",
}
PARTS = {"kv_reads": "KV reads"}
LIMITS = {
    "none": "the offered load, and no engine limit",
    "budget": "the token budget",
    "slots": "slots (max_num_seqs)",
    "kv": "KV blocks",
    "prefill_limit": "the prefill limits",
    "encoder_cache": "the encoder cache",
}
LAYOUT_COLUMNS = ["Packed rows", "Request", "Kind", "Cached tokens", ""]


def figure(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) or abs(value) >= 1000 or value == 0:
        return f"{value:,.0f}"
    return f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"


def value_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def settings(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={value_text(value)}" for key, value in values.items()) or "as given"


def spans(numbers: Sequence[int]) -> str:
    """3, 4, 5, 9 as "3-5, 9"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(f"{a}-{b}" if b > a else str(a) for a, b in runs[:6]) + ", ..." * (len(runs) > 6)


def findings(summary: Summary) -> list[dict[str, Any]]:
    return list((summary.get("correctness") or {}).get("findings") or summary.get("engine_findings") or [])


def finding(item: Summary) -> str:
    request = "" if item["request"] is None else f", request {item['request']}"
    return f"step {item['step']}, {item['stage']}{request} [{item['check']}]: {item['message']}"


def verdict(summary: Summary) -> tuple[str, str]:
    """good, bad or plain, and the sentence."""
    checks, failed = summary["correctness"], findings(summary)
    if failed:
        diverged = f"{checks['diverged_requests']} of {checks['checked_requests']} requests diverge; " if checks else ""
        return (
            "bad",
            f"FAILED: {diverged}the first finding is in the {failed[0]['stage']} stage at step {failed[0]['step']}",
        )
    if not summary["completed"]:
        return "plain", "NOTHING RAN: every request was rejected"
    if checks is None:
        return "plain", "TIMING ONLY: no tokens were computed or checked"
    return "good", (
        f"PASSED: {checks['checked_requests']} requests match the dense reference "
        f"(largest logit error {checks['max_logit_error']:.1e}, {checks['near_ties']} near-ties)"
    )


def setting(summary: Summary) -> str:
    tokens = (
        f"tokens from the numeric model '{summary['numeric_model']}'"
        if summary["numeric_model"]
        else "no numeric model"
    )
    return (
        f"{summary['served_model']} on {summary['cards']} x {summary['hardware']}, "
        f"{summary['scheduler']} scheduler; {tokens}"
    )


def limit(summary: Summary) -> str:
    name = summary["limited_by"]
    share = "" if name == "none" else f" for {summary['limit_shares'][name]:.0%} of the busy time"
    return f"Limited by {LIMITS[name]}{share}"


def facts(summary: Summary) -> list[str]:
    shares = sorted(summary["time_shares"].items(), key=lambda item: -item[1])
    lines = [
        f"{summary['steps']:,} steps, {summary['mixed_steps']:,} mixed; {summary['preemptions']:,} preemptions; "
        f"{summary['peak_used_blocks']:,} of {summary['num_gpu_blocks']:,} blocks at the peak; "
        f"prefix hits {summary['prefix_cache_hit_rate']:.1%}",
        f"{limit(summary)}. Time: " + ", ".join(f"{PARTS.get(k, k)} {v:.0%}" for k, v in shares if v >= 0.005),
    ]
    if summary["slo_attainment"] is not None:
        lines.insert(
            0,
            f"SLO: met by {summary['slo_attainment']:.1%} of requests; goodput "
            f"{summary['request_goodput']:.2f} requests/s",
        )
    if (rate := summary["spec_decode_acceptance_rate"]) is not None:
        logged = summary["fastdeploy_accept_ratio"]
        line = f"Acceptance {rate:.1f}%, {summary['spec_decode_acceptance_length']:.2f} tokens a round"
        line += "" if logged is None else f"; FastDeploy would log an accept ratio of {logged:.2f}"
        lines.append(line + " (the numeric model's, not the served model's)" * bool(summary["numeric_model"]))
    shift = ((summary["correctness"] or {}).get("distribution") or {}).get("top_p_shift")
    if shift is not None:
        lines.append(f"Top-p verification shifts a verified token's distribution by {shift:.2%} (total variation)")
    return lines


def notes(summary: Summary) -> list[str]:
    return [f"{count:,} rejected: {reason}." for reason, count in summary["rejections"].items()] + [*summary["notes"]]


def side_by_side(summaries: Mapping[str, Summary]) -> Rows:
    runs = list(summaries.values())
    checks = [run["correctness"] or {} for run in runs]
    rows: list[list[Any]] = [["Verdict", *(verdict(run)[1].partition(":")[0].lower() for run in runs)]]
    rows.append(["Diverged requests", *(check.get("diverged_requests") for check in checks)])
    rows.append(["Output digest", *(check["output_digest"][:8] if check else None for check in checks)])
    rows += [[label, *(run[key] for run in runs)] for key, label in LABELS.items() if key in runs[0]]
    return ["", *summaries], [row for row in rows if any(row[1:])]


def first_wrong(blame: Summary) -> str:
    parts = [
        f"step {blame['step']}" + f" of replica {blame['replica']}" * bool(blame["replica"]),
        f"{blame['stage']} stage",
    ]
    parts += [f"{name} {blame[name]}" for name in ("layer", "kernel", "request") if blame.get(name) is not None]
    return f"First wrong: {', '.join(parts)}" + f", packed rows {spans(blame.get('rows', []))}" * bool(
        blame.get("rows")
    )


def layout_rows(blame: Summary) -> list[list[Any]]:
    rows, first = [], 0
    for piece in blame.get("layout", []):
        mark = "<- wrong" * (piece["request"] == blame["request"])
        kind = "prefill" if piece["prefill"] else "decode"
        rows.append([spans(range(first, first + piece["rows"])), piece["request"], kind, piece["start"], mark])
        first += piece["rows"]
    return rows


def chain(blame: Summary) -> list[str]:
    lines = []
    for link in blame.get("chain", []):
        written = "never written"
        if source := link["written"]:
            owner = "a padding row" if source["request"] is None else f"request {source['request']}"
            written = f"written at step {source['step']} for {owner}"
        reads = [f"request {r['request']} (steps {r['first_step']}-{r['last_step']})" for r in link["read"]]
        read = ", ".join(reads[:4]) + f" and {len(reads) - 4} more" * (len(reads) > 4) or "nobody"
        lines.append(
            f"{link['cache']} cache slots {spans(link['slots'])} (block "
            f"{spans(link['blocks'])}): {written}; read by {read}"
        )
    return lines


def pattern(blame: Summary) -> list[str]:
    if not (found := blame.get("pattern")) or not found["failing_steps"]:
        return []
    failing, clean = found["failing_steps"], found["clean_steps"]
    if not found["traits"]:
        return [
            f"Nothing that we look for sets the {failing} steps where errors began apart from the {clean} clean ones."
        ]
    return [
        f"All {failing} steps where errors began have: {'; '.join(found['traits'])}.",
        f"So do {found['clean_steps_alike']} of the {clean} clean steps.",
    ]


def sweep_verdict(summary: Summary) -> tuple[str, str]:
    statuses = [point["status"] for point in summary["points"]]
    failed, impossible = statuses.count("failed"), statuses.count("impossible")
    text = f"{len(statuses)} points, {summary['runs']} runs: {failed} failed a check, {impossible} impossible"
    return "bad" if failed else "plain", text


def best_points(summary: Summary) -> Rows:
    rows = []
    for name, index in summary["best"].items():
        point = summary["points"][index]
        rows.append([LABELS[name], point["mean"][name], point["ci95"][name], settings(point["settings"])])
    return ["Best", "Mean", "95% +/-", "At"], rows


def errors(scored: Summary) -> str:
    return ", ".join(
        f"{LABELS[name].removesuffix(' (ms)')} {error:.1%}" for name, error in scored["median_error"].items()
    )


def validation_table(summary: Summary) -> Rows:
    rows = [
        [r["label"], LABELS[r["metric"]], r["measured"], r["predicted"], round(100 * r["error"], 1)]
        for r in summary["rows"]
    ]
    return ["Run", "Figure", "Measured", "Predicted", "Error (%)"], rows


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
        return found and f"{'over ' * found['too_few_requests']}{figure(found['load'])} {found['unit']}"  # type: ignore[return-value]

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
    return lines
