"""A run's summary in words and rows."""

import re
from collections.abc import Mapping
from typing import Any

from sim_dashboards.words import LABELS, Rows, Stored, Summary, figure, label_without_ms, percent

PARTS = {"kv_reads": "KV reads"}
_MEMORY_PARTS = {
    "weights": "weights",
    "kv_cache": "KV cache",
    "activations": "activations",
    "rope_table": "RoPE table",
    "graphs": "CUDA graphs",
    "outside_torch": "outside torch",
    "unused": "unused",
}
LIMITS = {
    "none": "the offered load, and no engine limit",
    "budget": "the token budget",
    "slots": "slots (max_num_seqs)",
    "kv": "KV blocks",
    "prefill_limit": "the prefill limits",
    "encoder_cache": "the encoder cache",
}


def findings(summary: Summary) -> list[Stored]:
    return list((summary.get("correctness") or {}).get("findings") or summary.get("engine_findings") or [])


def finding(item: Summary) -> str:
    request = "" if item["request"] is None else f", request {item['request']}"
    return f"step {item['step']}, {item['stage']}{request} [{item['check']}]: {item['message']}"


def verdict(summary: Summary) -> tuple[str, str]:
    """The state (good, bad or plain), and the sentence that gives the verdict."""
    checks, failed = summary["correctness"], findings(summary)
    if failed:
        diverged = ""
        if checks and checks["diverged_requests"]:
            diverged = f"{checks['diverged_requests']} of {checks['checked_requests']} requests diverge; "
        elif checks and checks["checked_requests"]:
            diverged = "no request's logits diverge, but "
        return (
            "bad",
            f"FAILED: {diverged}the first finding is in the {failed[0]['stage']} stage at step {failed[0]['step']}",
        )
    if not summary["completed"] and not summary.get("aborted"):
        return "plain", "NOTHING RAN: every request was rejected"
    if checks and not checks["checked_requests"]:
        return "plain", "NOTHING CHECKED: every request was aborted before its first token"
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
    precision = f" in {summary['precision']}" if summary.get("precision") else ""
    return (
        f"{summary['served_model']}{precision} on {summary['cards']} x {summary['hardware']}, "
        f"{summary['scheduler']} scheduler; {tokens}"
    )


def layout(cluster: Summary | None) -> list[str]:
    """One line, or none for a single GPU. An audit and release 1's folders have no layout."""
    if not cluster:
        return []
    is_hardware_mixed = len({role["hardware"] for role in cluster["roles"]}) > 1
    text = " + ".join(_role_layout(role, is_hardware_mixed) for role in cluster["roles"])
    if cluster["router"]:
        text += f", {cluster['router']} router"
    return [] if text == "1 x TP1" else [f"Layout: {text}."]


def _role_layout(role: Summary, with_hardware: bool) -> str:
    """As in "2 x TP4 PP2 decode"."""
    parts = [f"{role['replicas']} x TP{role['tp']}"]
    parts += [f"{name.upper()}{role[name]}" for name in ("pp", "dp", "ep") if role[name] > 1]
    if role["role"] != "both":
        parts.append(role["role"])
    if with_hardware:
        parts.append(f"on {role['hardware']}")
    return " ".join(parts)


def limit(summary: Summary) -> str:
    """What held the engine back. One that did not reach the end of its workload has no such limit."""
    for reason, count in summary["rejections"].items():
        if ending := re.fullmatch("the engine (.+) before it finished", reason):
            return f"The engine {ending[1]} with {count:,} unfinished"
    name = summary["limited_by"]
    share = "" if name == "none" else f" for {summary['limit_shares'][name]:.0%} of the busy time"
    return f"Limited by {LIMITS[name]}{share}"


def memory_parts(gb: Mapping[str, float]) -> dict[str, float]:
    """By label, without those that round to 0.0 GB."""
    return {label: gb[key] for key, label in _MEMORY_PARTS.items() if gb[key] >= 0.05}


def _memory(summary: Summary) -> str:
    gb = summary["memory_gb"]
    parts = ", ".join(f"{label} {size:.1f}" for label, size in memory_parts(gb).items())
    return (
        f"Memory of one GPU, {gb['total']:.1f} GB: {parts}. A token adds {summary['kv_bytes_per_token'] / 1024:.3g} "
        f"KiB of {summary['kv_cache_dtype']} KV"
    )


def facts(summary: Summary) -> list[str]:
    shares = sorted(summary["time_shares"].items(), key=lambda item: -item[1])
    time_parts = ", ".join(f"{PARTS.get(part, part)} {share:.0%}" for part, share in shares if share >= 0.005)
    from_host = f" ({rate:.1%} from host memory)" if (rate := summary.get("cpu_cache_hit_rate")) else ""
    lines = [
        f"{summary['steps']:,} steps, {summary['mixed_steps']:,} mixed; {summary['preemptions']:,} preemptions; "
        f"{summary['peak_used_blocks']:,} of {summary['num_gpu_blocks']:,} blocks at the peak; "
        f"prefix hits {summary['prefix_cache_hit_rate']:.1%}{from_host}",
        f"{limit(summary)}. Time: {time_parts}" if time_parts else limit(summary),
    ]
    intervals = [
        f"{label_without_ms(name)} {figure(ends[0])} to {figure(ends[1])} ms"
        for name, ends in (summary.get("prediction_interval") or {}).items()
        if ends
    ]
    if met := summary.get("slo_attainment_interval"):
        intervals.append(f"SLO met by {percent(met[0])} to {percent(met[1])}")
    if intervals:
        lines.insert(0, f"80% of real runs should give: {'; '.join(intervals)}")
    if summary.get("aborted"):
        lines.append(f"{summary['aborted']:,} aborted by their clients; latencies are those of the others")
    if summary.get("peak_window_blocks"):
        lines.append(f"The numeric model's window layer held {summary['peak_window_blocks']:,} blocks at the peak")
    if summary.get("memory_gb"):
        lines.append(_memory(summary))
    if summary["slo_attainment"] is not None:
        lines.insert(
            0,
            f"SLO: met by {percent(summary['slo_attainment'])} of requests; goodput "
            f"{summary['request_goodput']:.2f} requests/s",
        )
    if (rate := summary["spec_decode_acceptance_rate"]) is not None:
        logged = summary["fastdeploy_accept_ratio"]
        line = f"Acceptance {rate:.1f}%, {summary['spec_decode_acceptance_length']:.2f} tokens per round"
        if logged is not None:
            line += f"; FastDeploy would log an accept ratio of {logged:.2f}"
        if summary["numeric_model"]:
            line += " (the numeric model's, not the served model's)"
        lines.append(line)
    shift = ((summary["correctness"] or {}).get("distribution") or {}).get("top_p_shift")
    if shift is not None:
        lines.append(f"Top-p verification shifts a verified token's distribution by {shift:.2%} (total variation)")
    if not_covered := (summary["correctness"] or {}).get("not_covered"):
        lines.append(f"Not covered by the checks, since they changed no tensor here: {', '.join(not_covered)}")
    return lines


def unserved(summary: Summary) -> str:
    """Empty if every request completed."""
    counts = {fate: summary[fate] for fate in ("rejected", "aborted") if summary.get(fate)}
    total = summary["completed"] + sum(counts.values())
    return " and ".join(f"{count:,} of {total:,} {fate} ({percent(count / total)})" for fate, count in counts.items())


def notes(summary: Summary) -> list[str]:
    return [f"{count:,} rejected: {reason}." for reason, count in summary["rejections"].items()] + [*summary["notes"]]


def turn_rows(summary: Summary) -> Rows:
    columns = [
        "Turn",
        "Requests",
        "Prompt",
        "Hits (%)",
        "From host (%)",
        "Mean TTFT (ms)",
        "P99 TTFT (ms)",
        "TPOT (ms)",
    ]
    rows = [
        [
            *(turn["turn"], turn["completed"], round(turn["mean_input_len"])),
            *(100 * turn["prefix_cache_hit_rate"], 100 * turn["cpu_cache_hit_rate"]),
            *(turn["mean_ttft_ms"], turn["p99_ttft_ms"], turn["mean_tpot_ms"]),
        ]
        for turn in summary.get("turns") or ()
    ]
    return columns, rows


def side_by_side(summaries: Mapping[str, Summary]) -> Rows:
    runs = list(summaries.values())
    checks = [run["correctness"] or {} for run in runs]
    rows: list[list[Any]] = [["Verdict", *(verdict(run)[1].partition(":")[0].lower() for run in runs)]]
    rows.append(["Diverged requests", *(check.get("diverged_requests") for check in checks)])
    rows.append(["Output digest", *(check["output_digest"][:8] if check else None for check in checks)])
    if any(map(unserved, runs)):
        rows.append(["Completed", *(str(run["completed"]) for run in runs)])
        rows.append(["Not served", *(unserved(run) or "none" for run in runs)])
    rows += [[label, *(run[key] for run in runs)] for key, label in LABELS.items() if key in runs[0]]
    return ["", *summaries], [row for row in rows if any(row[1:])]
