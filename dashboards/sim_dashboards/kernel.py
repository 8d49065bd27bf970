"""The page of a kernel check: each cause of failure, with its smallest batch."""

import shlex

from sim_dashboards import kernel_words as words
from sim_dashboards import page
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Page
from sim_dashboards.words import Summary

_CASE_COLUMNS = {
    "q_heads": "Query heads",
    "kv_heads": "KV heads",
    "head_dim": "Head size",
    "block_size": "Block size",
    "sequences": "Sequences",
    "longest": "Longest context",
}
_COVERAGE_NOTE = "The rarest come first, and those that were not tested come last."


def blocks(check: Folder) -> Page:
    report = check.summary
    verdict = ("good", words.passed(report)) if report["passed"] else ("bad", words.failed(report, 0))
    scope = [*words.coverage(report), *words.gaps(report), words.from_scheduler(report), words.kernel(report)]
    found: list[Block | None] = [page.banner(*verdict, *scope)]
    for place, cause in enumerate(report["causes"]):
        title = words.failed(report, place) if place else "What points at the mistake"
        found += [
            page.lines(title, [*words.clues(cause), words.cases(cause), *words.smallest(cause)]),
            page.table("The smallest batch that fails", *words.sequences(cause), "Rows count from 0 in each sequence."),
            page.commands("", [("Reproduce it:", shlex.join(["pytest", cause["test"]]))]),
        ]
    note = "A value passes if it is within a bound on rounding, which is worked out for each value from the dtype."
    return f"Kernel check {check.label}", [
        *found,
        page.lines("Not tested. --features switches these on", words.not_asked(report)),
        _coverage(report) if report["passed"] else _failure_rates(report),
        page.table("Cases that ran", ["Case", "Result", *_CASE_COLUMNS.values(), "Features"], _cases(report), note),
    ]


def _cases(report: Summary) -> list[list[object]]:
    rows = []
    for case in report["cases_run"]:
        result = f"failed, cause {case['cause']}" if case["cause"] else "passed"
        rows.append([case["case"], result, *(case[key] for key in _CASE_COLUMNS), ", ".join(words.settings(case))])
    return rows


def _coverage(report: Summary) -> Block | None:
    traits = sorted(report["traits"], key=lambda trait: (not trait["cases"], trait["cases"]))
    rows = [[trait["trait"], trait["cases"]] for trait in traits]
    return page.table("What the cases covered", ["A batch with", "Cases"], rows, _COVERAGE_NOTE)


def _failure_rates(report: Summary) -> Block | None:
    """The traits that best tell failing cases from passing ones come first."""
    ran = len(report["cases_run"])
    failed = ran - report["cases_passed"]
    rows = []
    for trait in report["traits"]:
        if 0 < trait["cases"] < ran:
            with_it = 100 * trait["failed"] / trait["cases"]
            without = 100 * (failed - trait["failed"]) / (ran - trait["cases"])
            rows.append([trait["trait"], trait["cases"], with_it, without])
    rows.sort(key=lambda row: row[3] - row[2])
    header = ["A batch with", "Cases", "Failed with it (%)", "Failed without it (%)"]
    return page.table("Which batches fail", header, rows) if failed > 1 else None
