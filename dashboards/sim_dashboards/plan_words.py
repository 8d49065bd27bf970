"""A plan in words and rows. One that an earlier release stored lacks some keys."""

from sim_dashboards.words import LABELS, Rows, Summary, figure, percent, value_text

_COLUMNS = {
    "today": "Today",
    "proposed": "Proposed",
    "one_replica_fewer": "One replica fewer",
    "safe": "Safe",
    "nearest": "Nearest",
}
_COSTS = {
    "cards": "GPUs",
    "price_per_hour": "Price per hour",
    "cost_per_million_output_tokens": "Cost per million output tokens",
    "cost_per_million_tokens": "Cost per million tokens, in and out",
    "gpu_hours_per_million_output_tokens": "GPU hours per million output tokens",
}
_MEANS = {"mean_ttft_ms": "mean TTFT", "mean_tpot_ms": "mean TPOT"}
_IN_LAYOUT = ("_parallel_size", "enable_expert_parallel", "replicas")
_MEASURABLE = 1.03  # two runs of one benchmark may differ by this much
_NEAR_MISS = 0.75  # a deployment that serves fewer within the SLO is short of capacity
_HOURS_A_MONTH = 730
_BUDGET = "engine.max_num_batched_tokens"
PER_USER, PER_GPU = "Tokens/s per user", "Tokens/s per GPU"


def answer(choice: Summary) -> str:
    return str(choice.get("answer", choice["verdict"]))


def name(choice: Summary) -> str:
    """Its layout, and the settings that the layout does not show."""
    layout = choice.get("layout")
    shown = [layout] if layout else []
    for key, value in choice["settings"].items():
        if not layout or not (key.endswith(_IN_LAYOUT) or key == "cluster.prefill"):
            prefix = "prefill " if key.startswith("cluster.prefill.") else ""
            shown.append(f"{prefix}{key.rpartition('.')[2]}={value_text(value)}")
    return ", ".join(shown) or "the settings as given"


def verdict(summary: Summary) -> tuple[str, str]:
    if not (proposed := summary["proposed"]):
        nearest = summary["nearest"]
        why = nearest["why"] or "fresh seeds fall short."
        return "bad", f"MISSES: no choice meets the SLO. At the nearest ({name(nearest)}), {why}"
    gpus = f"{proposed['cards']} GPU{'s' if proposed['cards'] > 1 else ''}"
    text = f"{answer(summary).upper()}: the cheapest choice is {gpus}, as {name(proposed)}"
    return "good" if summary["verdict"] == "meets" else "plain", text


def why(summary: Summary) -> list[str]:
    if not (proposed := summary["proposed"]):
        return []
    bounds = ", ".join(f"{key} {figure(ms)}" for key, ms in summary["slo"].items() if key.endswith("_ms") and ms)
    target = summary["slo"]["attainment"]
    return [
        f"Why: {percent(proposed['slo_attainment'], target)} of requests meet the SLO ({bounds}), against a target of "
        f"{percent(target)}. No cheaper choice in the search holds it."
    ]


def _changes(summary: Summary) -> list[str]:
    if "changes" not in summary:
        return []
    changes = [f"{c['key']} from {_setting(c['today'])} to {_setting(c['proposed'])}" for c in summary["changes"]]
    lines = [f"Change {'; '.join(changes)}." if changes else "Nothing needs to change."]
    before, after = summary["today"]["price_per_hour"], summary["proposed"]["price_per_hour"]
    if before and after and before != after:
        monthly = figure(_HOURS_A_MONTH * abs(after - before))
        side = "less" if after < before else "more"
        lines.append(f"That costs {figure(abs(after - before))} {side} an hour than today, or {monthly} a month.")
    return lines


def _setting(value: object) -> str:
    return "its default" if value is None else value_text(value)


def losers_table(summary: Summary) -> Rows:
    candidates = summary.get("candidates", [])
    has_prices = any(candidate["price_per_hour"] for candidate in candidates)
    keys = ["cards", "price_per_hour"] if has_prices else ["cards"]
    rows = [(name(candidate), *(candidate[key] for key in keys), candidate["why_lost"]) for candidate in candidates]
    return ["Candidate", *(_COSTS[key] for key in keys), "Why it lost"], list(map(list, dict.fromkeys(rows)))


def columns(summary: Summary) -> dict[str, Summary]:
    return {label: summary[key] for key, label in _COLUMNS.items() if summary.get(key)}


def choices_table(summary: Summary) -> Rows:
    shown = columns(summary)
    choices = list(shown.values())
    rows: list[list[object]] = [["Answer", *map(answer, choices)]]
    rows.append(["Layout", *(choice.get("layout") for choice in choices)])
    rows.append(["GPU", *(choice.get("hardware") for choice in choices)])
    rows.append(["Precision", *(choice.get("precision") for choice in choices)])
    for key in summary.get("searched_keys", []):
        if not key.endswith((*_IN_LAYOUT, "hardware", "quantization")):
            rows.append([key, *(_value_in(summary, choice, key) for choice in choices)])
    rows += [[label, *(choice.get(key) for choice in choices)] for key, label in _COSTS.items()]
    prices = (choice.get("price_per_hour") for choice in choices)
    rows.append([f"Price per month of {_HOURS_A_MONTH} hours", *(price and _HOURS_A_MONTH * price for price in prices)])
    rows += [[f"{LABELS[key]}, 80% interval", *(_interval(choice, key) for choice in choices)] for key in _MEANS]
    rows += [[LABELS[key], *(c.get(key) for c in choices)] for key in ("p99_ttft_ms", "p99_tpot_ms", "p99_e2el_ms")]
    rows.append(["SLO met (%)", *(_percent(choice.get("slo_attainment")) for choice in choices)])
    bad_ends = (choice.get("slo_attainment_interval", [None])[0] for choice in choices)
    rows.append(["SLO met at the bad end (%)", *map(_percent, bad_ends)])
    rows.append(["Highest mean load, as predicted", *(_load(choice.get("highest_load")) for choice in choices)])
    rows.append(["Room for more traffic, as predicted", *(_headroom(c.get("highest_load")) for c in choices)])
    capacities = ((choice.get("highest_load") or {}).get("capacity") for choice in choices)
    rows.append(["Most requests/s, whatever the SLO", *capacities])
    return ["", *shown], [row for row in rows if any(cell is not None for cell in row[1:])]


def _value_in(summary: Summary, choice: Summary, key: str) -> str:
    if key in choice["settings"]:
        return _setting(choice["settings"][key])
    today = [change["today"] for change in summary.get("changes", []) if change["key"] == key]
    if today:
        return _setting(today[0])
    return _setting(summary["proposed"]["settings"][key]) if summary["proposed"] else "as given"


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _interval(choice: Summary, key: str) -> str | None:
    ends = choice.get("prediction_interval", {}).get(key)
    return " to ".join(map(figure, ends)) if ends else None


def _load(found: Summary | None) -> str | None:
    return f"{'over ' * found['too_few_requests']}{figure(found['load'])} {found['unit']}" if found else None


def _headroom(found: Summary | None) -> str | None:
    if not (found and found.get("times_given")):
        return None
    return f"{'over ' * found['too_few_requests']}{found['times_given'] - 1:+.0%}"


def frontier_table(summary: Summary) -> Rows:
    points = [point for point in summary.get("frontier", []) if point["on_frontier"]]
    points.sort(key=lambda point: -point["speed_per_user"])
    labels = {"cards": "GPUs", "clients": "Clients", "speed_per_user": PER_USER, "throughput_per_card": PER_GPU}
    if any(point["cost_per_million_output_tokens"] for point in points):
        labels["cost_per_million_output_tokens"] = "Cost per 1M"
    return ["Frontier", *labels.values()], [[name(point), *(point[key] for key in labels)] for point in points]


def benchmarks(summary: Summary) -> list[tuple[str, str]]:
    """Each command line, after what it measures."""
    return [(summary[f"{key}_note"], summary[key]) for key in ("benchmark", "long_benchmark") if summary.get(key)]


def facts(summary: Summary) -> list[str]:
    lines = [*_changes(summary), *_how_to_decide(summary)]
    searched = f"The search made {summary['search_runs']:,} runs over {summary['points']:,} choices."
    lines.append(searched + _scope(summary))
    chosen = summary["proposed"] or summary["nearest"]
    if minute := chosen.get("worst_minute"):
        lines.append(
            f"With the {'proposed' if summary['proposed'] else 'nearest'} choice, the worst minute starts at "
            f"{minute['start_s']} s: {minute['missed']} of its {minute['requests']} requests miss."
        )
    if set(fresh := chosen.get("fresh_seed_attainment") or ()) - {chosen.get("slo_attainment")}:
        lines.append(f"On fresh seeds, the SLO is met by {', '.join(percent(share) for share in fresh)}.")
    if summary["proposed"]:
        rejections = chosen.get("rejections", {})
        lines += [
            f"Requests that it rejects: {count:,}, each because {reason}." for reason, count in rejections.items()
        ]
    lines += [f"Today, {refusal}" for refusal in summary.get("refused_today", [])]
    if summary["today"]["why"]:
        lines.append(f"Today, {summary['today']['why']}")
    if fewer := summary.get("one_replica_fewer"):
        why = fewer["why"] or "the SLO is met too, but not in the search or not on fresh seeds."
        is_today = why == summary["today"]["why"]
        lines.append(f"With one replica fewer, {'it is as today.' if is_today else why}{_budget_hint(summary, fewer)}")
    if count := len(summary.get("not_sustained", [])):
        lines.append(f"Choices that meet the SLO only because the workload ends, and were passed over: {count}.")
    for label, choice in columns(summary).items():
        lines += _load_facts(label, choice)
    return lines


def _scope(summary: Summary) -> str:
    if "searched_keys" not in summary:
        return ""
    if keys := summary["searched_keys"]:
        return f" It varied only {', '.join(keys)}."
    return (
        " It varied only layouts and replicas. Another precision, token budget or max_num_seqs may be cheaper: "
        "to try them, list them in plan.search."
    )


def _budget_hint(summary: Summary, fewer: Summary) -> str:
    if fewer.get("blocking_bound") != "tpot_ms" or _BUDGET in summary.get("searched_keys", [_BUDGET]):
        return ""
    if fewer["slo_attainment"] < _NEAR_MISS:
        return ""
    return f" Prefills slow the decoders beside them, so a smaller {_BUDGET} may be enough."


def _how_to_decide(summary: Summary) -> list[str]:
    if summary.get("answer") != "may meet":
        return []
    limits = [
        f"{_MEANS[each['metric']]} on {each['input_len']:,}-token prompts is at most {figure(each['at_most'])} ms "
        f"(predicted: {figure(each['predicted'])})"
        for each in summary["to_measure"]
    ]
    lines = [
        f"On the given requests, it meets the SLO as predicted. "
        f"At the bad end of the prediction interval, {summary['doubt']}."
    ]
    condition = f" Expect the SLO to hold if {', and '.join(limits)}." if limits else ""
    if any(each["at_most"] < _MEASURABLE * each["predicted"] for each in summary["to_measure"]):
        condition += " That margin is within a benchmark's own noise, so treat the choice as having none."
    lines.append(
        f"To decide, run benchmark.sh on this deployment.{condition} Then narrow the interval with "
        "mixstep calibrate benchmark.yaml RESULT.json --out profile.yaml, and plan again with that profile."
    )
    if safe := summary["safe"]:
        cost = "price_per_hour" if safe["price_per_hour"] else "cards"
        more = safe[cost] / (summary["proposed"][cost] or safe[cost]) - 1
        lines.append(f"Or pay {more:.0%} more: {safe['cards']} GPUs meet it at the bad end too, as {name(safe)}.")
    else:
        lines.append("No choice in the search, up to four times the cost, meets it at the bad end.")
    return lines


def _falls_short(choice: Summary) -> bool:
    return bool(((choice.get("highest_load") or {}).get("times_given") or 1) < 1)


def load_warnings(summary: Summary) -> list[str]:
    """Those of `facts` that limit the proposal itself."""
    proposed = summary["proposed"]
    return _load_facts(_COLUMNS["proposed"], proposed) if proposed and _falls_short(proposed) else []


def _load_facts(label: str, choice: Summary) -> list[str]:
    found = choice.get("highest_load") or {}
    if found.get("overloaded"):
        return [f"{label}: the queue grows at the highest load, so only a workload this short meets the SLO there."]
    lines = []
    if found.get("capacity") and found["limited_by"] == "capacity":
        lines.append(f"{label}: above {figure(found['capacity'])} requests/s the queue grows, whatever the SLO.")
    if answer(choice) != "misses" and _falls_short(choice):
        lines.append(
            f"{label}: a longer run at the given load misses the SLO. It holds up to {figure(found['load'])} "
            f"{found['unit']}, of the {figure(found['load'] / found['times_given'])} given. "
            "If that load lasts, plan again with a longer workload."
        )
    return lines
