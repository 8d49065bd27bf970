"""The report that `run` and `serve` print."""

from pathlib import Path

from sim.cli.output import say, say_command, say_verdict, table
from sim.results.layout import cluster_layout
from sim.results.result import Result
from sim.results.summary import Summary, figure_of
from sim_dashboards import run_words

_LISTED_TURNS = 8
_STATISTICS = ("mean", "median", "p90", "p99")
_LATENCIES = {"TTFT": "ttft", "TPOT": "tpot", "ITL": "itl", "End to end": "e2el"}


def print_report(result: Result, path: Path, summary: Summary) -> None:
    state, verdict = run_words.verdict(summary)
    say_verdict(state, verdict)
    for finding in run_words.findings(summary)[:3]:
        say(f"  {run_words.finding(finding)}")
    if state == "bad" and summary["correctness"]:
        say_command("  Next", "mixstep", "explain", path)
    say(run_words.setting(summary))
    for line in run_words.layout(cluster_layout(result.simulation.setup)):
        say(line)
    say(f"Timing: {summary['standing']['basis']}.", "dim")
    say(
        f"{summary['completed']:,} completed and {summary['rejected']:,} rejected in {summary['duration']:,.2f} s: "
        f"{summary['output_throughput']:,.0f} output tokens/s, {summary['request_throughput']:,.2f} requests/s"
    )
    _print_latencies(summary)
    if summary["turns"]:
        columns, rows = run_words.turn_rows(summary)
        table(columns, rows if len(rows) <= _LISTED_TURNS else [*rows[: _LISTED_TURNS - 1], rows[-1]])
    for line in run_words.facts(summary):
        say(line)
    for note in run_words.notes(summary):
        say(f"Note: {note}", "yellow")
    _print_sample(result)


def _print_latencies(summary: Summary) -> None:
    rows = [
        [label, *(figure_of(summary, f"{statistic}_{name}_ms") for statistic in _STATISTICS)]
        for label, name in _LATENCIES.items()
    ]
    table(["ms", *_STATISTICS], rows)


def _print_sample(result: Result) -> None:
    """One request's text, and a wrong one if there is any."""
    wrong = {finding["request"] for finding in run_words.findings(result.summary)}
    if sample := max(result.outputs, key=lambda line: (line["request"] in wrong, bool(line["text"])), default=None):
        say(f"Request {sample['request']} wrote: {sample['text'][:160]}", "italic")
