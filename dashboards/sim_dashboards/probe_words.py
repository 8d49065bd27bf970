"""A probe's report in words and rows."""

from itertools import takewhile
from statistics import fmean

from sim_dashboards.words import Rows, Summary

_LISTED_REQUESTS = 6


def verdict(report: Summary) -> tuple[str, str]:
    """The state (good, bad or plain), and the sentence that gives the verdict."""
    kinds = {finding["kind"] for finding in report["findings"]}
    if kinds:
        problems = {"tokens": "wrong tokens", "acceptance": "acceptance that falls with load"}
        return "bad", f"FAILED: {report['model']} gives {' and '.join(v for k, v in problems.items() if k in kinds)}"
    if report["error"]:
        return "bad", "UNFINISHED: the server failed during the probe"
    if not report["covered"]:
        return "plain", "MEASURED ONLY: no answer was compared"
    answers = sum(row["compared"] for row in report["covered"])
    matching = f"{answers:,} answers under {len(report['covered'])} conditions match those taken alone"
    if cut := len(report["cut_short"]):
        return "plain", f"INCOMPLETE: the budget stopped {cut} of the conditions. So far, {matching}"
    return "good", f"PASSED: {matching}"


def _request(item: Summary) -> str:
    words = f"{item['input_len']} tokens in and {item['max_tokens']} out"
    if item["wave"] or item["delay_ms"]:
        if item["wave"]:
            words += f" in round {item['wave'] + 1}"
        words += f" at {item['delay_ms']:g} ms"
    return words + (f", left after {item['leave_after_ms']:g} ms" if item["leave_after_ms"] else "")


def finding(item: Summary) -> list[str]:
    """A heading, and its lines."""
    requests = item["requests"]
    listed = "; ".join(map(_request, requests[:_LISTED_REQUESTS])) + "; ..." * (len(requests) > _LISTED_REQUESTS)
    count = f"{len(requests)} request{'s' * (len(requests) > 1)}"
    lines = [f"{item['condition'].capitalize()}: {item['message']}."]
    if item["text"] is not None:
        lines += [f"Alone: {item['alone']!r}", f"Now:   {item['text']!r}"]
    lines.append(f"{'It happened again with' if item['reproduced'] else 'It was seen once, with'} {count}: {listed}")
    return [*lines, f"Known faults that fit, if your server has what they need: {', '.join(item['faults']) or 'none'}"]


def covered(report: Summary) -> Rows:
    keys = ("condition", "compared", "tokens", "wrong", "largest_difference", "preemptions")
    columns = ["Condition", "Answers", "Tokens", "Beyond noise", "Largest difference", "Preemptions"]
    return columns, [[row[key] for key in keys] for row in report["covered"]]


def remedies(report: Summary) -> Rows:
    rows = [[row["change"], row["vllm_flags"], ", ".join(row["faults"])] for row in report["remedies"]]
    return ["Change", "In vLLM", "Known faults that it stops"], rows


def by_batch(report: Summary) -> Rows:
    keys = ("requests", "compared", "wrong", "largest_difference")
    columns = ["Requests at once", "Answers", "Beyond noise", "Largest difference"]
    return columns, [[row[key] for key in keys] for row in report["by_batch"]]


def _onset(batches: list[Summary]) -> list[str]:
    right = list(takewhile(lambda row: not row["wrong"], batches))
    if len(right) == len(batches):
        return [f"The rising batch went up to {batches[-1]['requests']} requests."] if batches else []
    before = f", and right up to {right[-1]['requests']}" if right else ""
    return [f"In the rising batch, answers are first wrong at {batches[len(right)]['requests']} requests{before}."]


def _only_with_preemptions(conditions: list[Summary]) -> list[str]:
    wrong = [row for row in conditions if row["wrong"]]
    calm = [row for row in conditions if row["preemptions"] == 0]
    if not (wrong and calm and all(row["preemptions"] for row in wrong)):
        return []
    return [
        f"Answers were wrong only in conditions with preemptions, and right in the {len(calm)} without. "
        "Look first at how a preempted request resumes."
    ]


def latency(report: Summary) -> Rows:
    rows = [
        [row["max_concurrency"], round(fmean(row["input_lens"])), row["mean_ttft_ms"], row["mean_tpot_ms"]]
        for row in report["latency"]
    ]
    return ["Clients", "Prompt tokens", "Mean TTFT (ms)", "Mean TPOT (ms)"], sorted(rows)


def facts(report: Summary) -> list[str]:
    lines = [f"Sent {report['sent_requests']:,} requests and {report['sent_tokens']:,} tokens to {report['url']}."]
    lines += _only_with_preemptions(report["covered"]) + _onset(report["by_batch"])
    if sum(finding["kind"] == "tokens" for finding in report["findings"]) > 1:
        lines.append("One bug often shows under several conditions. Start from the first finding.")
    for first in report["remedies"][:1]:
        lines.append(
            f"Try this first, and probe again: {first['change'][0].lower()}{first['change'][1:]} (vLLM: "
            f"{first['vllm_flags']}). It would stop {len(first['faults'])} of the {len(report['fault_needs'])} known "
            "faults that fit."
        )
    if report["threshold"] is not None:
        lines.append(
            f"Noise: a typical answer's log-probabilities move by up to {report['noise']:.2g}. "
            f"A move above {report['threshold']:.2g} counts as wrong."
        )
    if rows := report["acceptance"]:
        worst = min(rows, key=lambda row: (round(row["rate"] - row["rate_alone"]), -row["requests"]))
        lines.append(
            f"Acceptance at its worst: {worst['rate']:.1f}% {worst['condition']} ({worst['requests']} at once), "
            f"against {worst['rate_alone']:.1f}% for the same prompts alone."
        )
    return lines


def caveats(report: Summary) -> list[str]:
    return [*(f"Not covered: {name}, since {why}." for name, why in report["not_covered"].items()), *report["notes"]]
