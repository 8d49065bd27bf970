"""The page of a fuzz campaign. One that failed has its run's page too."""

from sim_dashboards import charts, page, run, run_words, study_words
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Page
from sim_dashboards.words import Stored

_NEEDS_NOTE = "A situation cannot occur without what it needs. If your engine has that, set it or raise --runs."


def blocks(folder: Folder) -> Page:
    report = folder.fuzz_report
    banner, *details = [_passed(report)] if report["passed"] else _failed(folder)
    warnings = page.lines("Warnings", report.get("warnings", []))
    return f"Fuzz {folder.label}", [banner, warnings, *details, *_coverage(report)]


def _passed(report: Stored) -> Block:
    verdict = f"PASSED: {report['runs']:,} runs of seed {report['seed']}, with no finding"
    missed = len(report["never_reached"])
    gaps = [f"It never reached {missed} situations, so it says nothing about those."] if missed else []
    return page.banner("good", verdict, *gaps, study_words.fuzz_sizes(report))


def _failed(folder: Folder) -> list[Block | None]:
    report = folder.fuzz_report
    _, (banner, *rest) = run.blocks(folder)
    if not run_words.findings(folder.summary):
        verdict = f"FAILED once: {run_words.finding(report['finding'])}"
        banner = page.banner("bad", verdict, "The same case passed when it was run again. This page shows that run.")
    shrunk = f"Its {report['requests_before']} requests were shrunk to {report['requests']}."
    shrunk += " Settings that the finding does not need, such as the model, went back to their defaults."
    commands = [("Run it again:", report["replay"]), ("Its scenario:", folder.text("scenario.yaml"))]
    found = page.commands(f"Found by fuzz, in run {report['runs']:,} of seed {report['seed']}", commands, shrunk)
    return [banner, found, *rest]


def _coverage(report: Stored) -> list[Block | None]:
    reached = dict(sorted(report["reached"].items(), key=lambda item: item[1]))
    bars = charts.bars(list(reached), list(reached.values()), "Runs", row_height=22)
    for trace in bars["data"]:
        trace |= {"texttemplate": "%{x}", "textposition": "outside", "cliponaxis": False}
    never_reached = report["never_reached"] if report["passed"] else []  # a finding ends the search early
    missed = [[name, report["needs"].get(name, "more runs")] for name in never_reached]
    missed.sort(key=lambda row: (row[0] in report["needs"], row[1]))
    note = "" if report["passed"] else "These are of the runs up to the finding, before its case was shrunk."
    return [
        page.table("Never reached by the runs as they were drawn", ["Situation", "It needs"], missed, _NEEDS_NOTE),
        page.lines("Not drawn, as vLLM's own class fails there", report["avoided"]),
        page.chart("reached", "Situations that the drawn runs reached, the rarest first", bars, note),
    ]
