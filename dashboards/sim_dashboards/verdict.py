"""The first box of a run's page: the verdict, and what held the run back."""

import numpy as np

from sim_dashboards import page, run_words
from sim_dashboards.folder import Folder
from sim_dashboards.latency_windows import WorstMinute
from sim_dashboards.page import Block
from sim_dashboards.words import LATENCIES, figure, first_few, percent

_MOSTLY_REUSED = 0.75
_NAMED_REQUESTS = 20


def banner(run: Folder, worst: WorstMinute | None) -> Block:
    summary = run.summary
    state, headline, *lines = verdicts(run)
    lines += _who_is_wrong(run) + _cause(run)
    if faults := run.scenario.get("faults"):
        lines.append(f"Faults that are switched on: {', '.join(faults)}.")
    if misses := run.misses_by_bound:
        counts = (f"{n:,} are over {figure(run.bounds[key])} ms in {LATENCIES[key]}" for key, n in misses.items())
        lines.append(f"Of the completed requests, {' and '.join(counts)}.{_when_missed(run)}")
    lines += _why_ttft(run) if "ttft_ms" in misses else []
    lines += _why_tpot(run) if "tpot_ms" in misses else []
    if unserved := run_words.unserved(summary):
        reason = max(summary["rejections"], key=summary["rejections"].get, default=None)
        why = f" Most were rejected because {reason}." if reason else ""
        lines.append(f"{unserved}, and left out of the latencies.{why}")
    limit = f"{run_words.limit(summary)}."
    shares = summary["time_shares"]
    if any(shares.values()):
        part = max(shares, key=shares.get)
        limit += f" The largest part of the time is {run_words.PARTS.get(part, part)}, at {shares[part]:.0%}."
    lines += [limit, *_lost_history(run), *([worst.words] if worst else [])]
    lines.append(f"{run_words.setting(summary)}. Timing: {summary['standing']['basis']}.")
    lines += _how_sure(run)
    lines += run_words.layout(run.record.get("cluster_layout"))
    return page.banner(state, headline, *lines)


def verdicts(run: Folder) -> list[str]:
    """The state, and the verdicts of the checks and of the SLO. A failed check comes first."""
    state, checks = run_words.verdict(run.summary)
    share = run.summary["slo_attainment"]
    if share is None or not run.summary["completed"]:
        return [state, checks]
    is_met = share >= run.target
    slo = f"SLO {'MET' if is_met else 'MISSED'}: {percent(share, run.target)} of requests meet it, "
    slo += f"against a target of {percent(run.target)}"
    slo_state = "good" if is_met else "bad"
    at_bad_end, _ = run.summary.get("slo_attainment_interval") or (share, share)
    if is_met and at_bad_end < run.target:
        slo = f"SLO MAY BE MET: {percent(share, run.target)} of requests meet it as predicted, but "
        slo += f"{percent(at_bad_end, run.target)} at the bad end, against a target of {percent(run.target)}"
        slo_state = "plain"
    return [state, checks, f"{slo}."] if state == "bad" else [slo_state, slo, f"{checks}."]


def _who_is_wrong(run: Folder) -> list[str]:
    other_text = [str(request) for request, has_wrong_text in run.diverged.items() if has_wrong_text]
    same_text = [str(request) for request, has_wrong_text in run.diverged.items() if not has_wrong_text]
    lines = []
    if other_text:
        lines.append(f"The text is wrong in {len(other_text):,}: request {first_few(other_text, _NAMED_REQUESTS)}.")
    if same_text:
        named = first_few(same_text, _NAMED_REQUESTS)
        lines.append(f"The logits are wrong, but not the text, in {len(same_text):,}: request {named}.")
    return [" ".join(lines)] if lines else []


def _cause(run: Folder) -> list[str]:
    lines = [f"First finding: {run_words.finding(first)}." for first in run_words.findings(run.summary)[:1]]
    if kernel := (run.scenario.get("numerics") or {}).get("attention"):
        advice = " To find its smallest failing batch, give it to mixstep check-kernel." if lines else ""
        lines.append(f"Attention is computed by {kernel}.{advice}")
    return lines


def _how_sure(run: Folder) -> list[str]:
    intervals = run.summary.get("prediction_interval") or {}
    ranges = [
        f"a mean {name} of {' to '.join(map(figure, intervals[f'mean_{key}']))} ms"
        for key, name in LATENCIES.items()
        if intervals.get(f"mean_{key}")
    ]
    if not (ranges and run.bounds):
        return []
    line = f"80% of real runs should have {' and '.join(ranges)}."
    if shares := run.summary.get("slo_attainment_interval"):
        bad, good = (percent(share, run.target) for share in shares)
        line += f" At the slow, or bad, end of those, {bad} of requests meet the SLO. At the fast end, {good} do."
    return [line]


def _when_missed(run: Folder) -> str:
    assert run.requests
    sent_s = run.requests.columns["arrival_s"][run.requests.where("meets_slo", "False")]
    if not sent_s.any():
        return ""
    first, last = run.moment(float(sent_s.min())), run.moment(float(sent_s.max()))
    return f" The first miss was sent at {first}, and the last at {last}."


def _why_ttft(run: Folder) -> list[str]:
    late = run.completed("ttft_ms") > run.bounds["ttft_ms"]
    ttft, front_end, queue = (run.completed(name)[late].sum() for name in ("ttft_ms", "frontend_ms", "queue_ms"))
    return [
        f"Those that miss on TTFT spend {queue / ttft:.0%} of it in the queue, "
        f"{1 - (queue + front_end) / ttft:.0%} in prefill and {front_end / ttft:.0%} in the front end."
    ]


def _why_tpot(run: Folder) -> list[str]:
    """It leaves out the notable steps, which were kept for being slow and would bias the median."""
    durations_ms: dict[bool, list[float]] = {True: [], False: []}
    for step in run.record["steps"]:
        prefills = [piece[1] for piece in step["pieces"]]
        if not step.get("notable") and (step["other_decoders"] or not all(prefills)):
            durations_ms[any(prefills)].append((step["end_ns"] - step["start_ns"]) / step["count"] / 1e6)
    if not all(durations_ms.values()):
        return []
    mixed, alone = (figure(float(np.median(durations_ms[has_prefill]))) for has_prefill in (True, False))
    return [
        f"A decoder's step typically takes {mixed} ms beside another request's prefill, and {alone} ms without one."
    ]


def _lost_history(run: Folder) -> list[str]:
    """Warns if sessions' history was evicted. That never limits a step, so `limited_by` cannot show it."""
    if not run.summary.get("turns") or run.requests is None:
        return []
    order = np.lexsort((run.completed("turn"), run.completed("session")))
    turn, prompt, output, cached = (
        run.completed(n)[order] for n in ("turn", "input_len", "output_len", "cached_tokens")
    )
    later = np.flatnonzero(turn[1:] > 0) + 1
    history = np.minimum(prompt[later], (prompt + output)[later - 1]).sum()
    if cached[later].sum() >= _MOSTLY_REUSED * history:
        return []
    return [
        f"Later turns found only {percent(cached[later].sum() / history)} of their sessions' history in the cache, and "
        "computed the rest again. Check prefix caching and the router, or try a larger pool or a CPU tier."
    ]
