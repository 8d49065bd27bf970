"""The page of a kernel check: each cause of failure, with its smallest batch."""

import shlex

from sim_dashboards import kernel_words as words
from sim_dashboards import page
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Page

_CASE_COLUMNS = {
    "case": "Case",
    "q_heads": "Query heads",
    "kv_heads": "KV heads",
    "head_dim": "Head size",
    "block_size": "Block size",
    "sequences": "Sequences",
    "longest": "Longest context",
}


def blocks(check: Folder) -> Page:
    report = check.summary
    verdict = ("good", words.passed(report)) if report["passed"] else ("bad", words.failed(report, 0))
    found: list[Block | None] = [
        page.banner(*verdict, *words.coverage(report), *words.gaps(report), words.kernel(report))
    ]
    for place, cause in enumerate(report["causes"]):
        title = words.failed(report, place) if place else "What points at the mistake"
        found += [
            page.lines(title, [*words.clues(cause), words.cases(cause), *words.smallest(cause)]),
            page.table("The smallest batch that fails", *words.sequences(cause), "Rows count from 0 in each sequence."),
            page.commands("", [("Reproduce it:", shlex.join(["pytest", cause["test"]]))]),
        ]
    passed = [[case[key] for key in _CASE_COLUMNS] for case in report["passed_cases"]]
    note = "A value passes if it is within a bound on rounding, which is worked out for each value from the dtype."
    return f"Kernel check {check.label}", [
        *found,
        page.lines("Not tested. --features switches these on", words.not_asked(report)),
        page.table("Cases that passed", list(_CASE_COLUMNS.values()), passed, note),
    ]
