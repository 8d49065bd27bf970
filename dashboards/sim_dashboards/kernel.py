"""The page of a kernel check: each cause of failure, with its smallest batch."""

import shlex

from sim_dashboards import kernel_words as words
from sim_dashboards import page
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Page
from sim_dashboards.words import Summary

_CASE_COLUMNS = {
    "prefills": "Prefills",
    "decodes": "Decodes",
    "rows": "Rows",
    "wrong_rows": "Wrong rows",
    "longest": "Longest context",
    "q_heads": "Query heads",
    "kv_heads": "KV heads",
    "head_dim": "Head size",
    "block_size": "Block size",
}
_COVERAGE_NOTE = "The rarest come first, and those that were not tested come last."


def blocks(check: Folder) -> Page:
    report = check.summary
    verdict = ("good", words.passed(report)) if report["passed"] else ("bad", _failed(report))
    if report["passed"] and report["untested_keywords"]:
        verdict = "plain", f"{verdict[1]}. NOT TESTED: {', '.join(report['untested_keywords'])}"
    scope = [*words.coverage(report), *words.gaps(report), words.from_scheduler(report), words.kernel(report)]
    found: list[Block | None] = [page.banner(*verdict, *scope)]
    for place, cause in enumerate(report["causes"]):
        title = f"Cause {place + 1}: what points at the mistake"
        value = f"[{cause['kind']}] In the shrunk batch, {cause['message']}."
        found += [
            page.lines(title, [*words.clues(cause), words.cases(cause), *words.smallest(cause), value]),
            page.table("The shrunk batch", *words.sequences(cause), "Rows count from 0 in each sequence."),
            page.commands("", [("Reproduce it:", shlex.join(["pytest", cause["test"]]))]),
        ]
    note = "A value passes if it is within a bound on rounding, which is worked out for each value from the dtype."
    return f"Kernel check {check.label}", [
        *found,
        page.lines("Not tested. --features switches these on", words.not_asked(report)),
        _coverage(report) if report["passed"] else _failure_rates(report),
        page.table(
            "Cases that ran", ["Case", "Result", "Built by", *_CASE_COLUMNS.values(), "Features"], _cases(report), note
        ),
    ]


def _failed(report: Summary) -> str:
    ran, causes = len(report["cases_run"]), len(report["causes"])
    return f"FAILED: {ran - report['cases_passed']} of {ran} cases that ran" + f", for {causes} causes" * (causes > 1)


def _cases(report: Summary) -> list[list[object]]:
    rows = []
    for case in report["cases_run"]:
        result = f"failed, cause {case['cause']}" if case["cause"] else "passed"
        origin = "scheduler" if case["scheduled"] else "design"
        sizes = [case[key] for key in _CASE_COLUMNS]
        rows.append([case["case"], result, origin, *sizes, ", ".join(words.settings(case))])
    return rows


def _coverage(report: Summary) -> Block | None:
    traits = sorted(report["traits"], key=lambda trait: (not trait["cases"], trait["cases"]))
    rows = [[trait["trait"], trait["cases"]] for trait in traits]
    return page.table("What the cases covered", ["A batch with", "Cases"], rows, _COVERAGE_NOTE)


def _failure_rates(report: Summary) -> Block | None:
    """First come the traits of every failing case, and among those the ones that passing cases lack."""
    ran = len(report["cases_run"])
    failed = ran - report["cases_passed"]
    rows = []
    for trait in report["traits"]:
        if 0 < trait["cases"] < ran:
            with_it = 100 * trait["failed"] / trait["cases"]
            without = 100 * (failed - trait["failed"]) / (ran - trait["cases"])
            rows.append([trait["trait"], trait["cases"], trait["failed"], round(with_it, 1), round(without, 1)])
    rows.sort(key=lambda row: (row[2] < failed, row[4] - row[3]))
    header = ["A batch with", "Cases", "Failed", "Failed with it (%)", "Failed without it (%)"]
    return page.table("Which batches fail", header, rows) if failed > 1 else None
