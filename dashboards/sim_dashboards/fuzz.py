"""The page of a fuzz campaign. One that failed has its run's page too."""

from sim_dashboards import charts, page, run
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block, Page
from sim_dashboards.words import Stored


def blocks(folder: Folder) -> Page:
    report = folder.fuzz_report
    if report["passed"]:
        verdict = f"PASSED: {report['runs']:,} runs of seed {report['seed']}, with no finding"
        gaps = f"It never reached {len(report['never_reached'])} situations, so it says nothing about those."
        return f"Fuzz {folder.label}", [
            page.banner("good", verdict, *[gaps] * bool(report["never_reached"])),
            *_coverage(report),
        ]
    _, (banner, *rest) = run.blocks(folder)
    sizes = f"Its {report['requests_before']} requests were shrunk to {report['requests']}."
    commands = [("Run it again:", report["replay"]), ("Its scenario:", folder.text("scenario.yaml"))]
    found = page.commands(f"Found by fuzz, in run {report['runs']:,} of seed {report['seed']}", commands, sizes)
    return f"Fuzz {folder.label}", [banner, found, *rest, *_coverage(report)]


def _coverage(report: Stored) -> list[Block | None]:
    reached = dict(sorted(report["reached"].items(), key=lambda item: item[1]))
    bars = charts.bars(list(reached), list(reached.values()), "Runs", row_height=22)
    return [
        page.lines("Never reached by the runs as they were drawn", report["never_reached"]),
        page.lines("Not drawn, as vLLM's own class fails there", report["avoided"]),
        page.chart("reached", "Situations that the drawn runs reached, the rarest first", bars),
    ]
