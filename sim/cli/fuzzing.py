"""`fuzz`."""

import functools
import logging
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sim.cli.output import progress_bar, say, say_command, show, table
from sim.cli.shared_flags import out_folder, scenario_from
from sim.core.errors import log
from sim.io import files, markup
from sim.results import folder
from sim.results.summary import findings_of
from sim.studies.fuzz import campaign
from sim.studies.fuzz.campaign import Report
from sim.studies.fuzz.space import Space
from sim.studies.parallel.tasks import captured_log
from sim_dashboards import run_words, study_words


class _StoredReport(Report):
    warnings: list[str]  # those that the command printed


class _WarningList(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.messages:
            self.messages.append(message)


@contextmanager
def _recorded_warnings() -> Iterator[list[str]]:
    """Unlike with `captured_log`, they are printed too."""
    handler = _WarningList()
    log.addHandler(handler)
    try:
        yield handler.messages
    finally:
        log.removeHandler(handler)


def fuzz(args: Namespace) -> int:
    campaign.check_runs(args.runs)
    path = out_folder(args, "fuzz")
    with _recorded_warnings() as warnings:
        space = Space(scenario_from(args))
        with progress_bar("Runs") as progress:
            outcome, failing_case = campaign.fuzz(space, args.runs, args.seed, args.jobs, progress, args.cluster)
    report: _StoredReport = {**outcome, "warnings": warnings}
    if failing_case is None:
        folder.save_report(path, args.force, report, {}, not args.no_dashboard)
        show(args, report, _passed, path)
        return 0

    with captured_log():
        result, _ = campaign.run_case(failing_case)
    report["finding"] = next(iter(findings_of(result.summary)), report["finding"])
    report["replay"] = shlex.join(["mixstep", "run", str(path / "scenario.yaml")])
    text = f"# Found by mixstep fuzz, in run {report['runs']} of seed {args.seed}.\n{markup.to_yaml(failing_case)}"
    with folder.writing(path, args.force) as staging:
        result.save(staging, dashboard=False)
        files.write_whole(staging / "scenario.yaml", text)  # only the keys that matter
        files.write_whole(staging / "fuzz.json", markup.to_json(report))
        if not args.no_dashboard:
            folder.add_dashboard(staging, path)
    show(args, report, functools.partial(_failed, text, path), path)
    return 1


def _situations(report: Report) -> None:
    if report["reached"]:
        table(["Situation reached", "Runs"], report["reached"].items())
    if report["passed"] and report["never_reached"]:  # a finding ends the search early
        say(f"Never reached: {'; '.join(report['never_reached'])}.", "yellow")
    if report["avoided"]:
        say(
            f"Not drawn, as vLLM's own class fails there (docs/vllm-bugs.md): {'; '.join(report['avoided'])}.", "yellow"
        )


def _passed(report: Report) -> None:
    _situations(report)
    say(study_words.fuzz_sizes(report), "yellow")
    say(f"PASSED: {report['runs']:,} runs of seed {report['seed']}, with no finding.", "bold green")


def _failed(scenario: str, path: Path, report: Report) -> None:
    assert report["finding"]
    _situations(report)
    say()
    print(scenario)
    sizes = f"Requests: {report['requests_before']}, shrunk to {report['requests']}."
    say(f"FAILED in run {report['runs']:,} of seed {report['seed']}. {sizes}", "bold red")
    say(f"  {run_words.finding(report['finding'])}")
    say(f"Replay: {report['replay']}", wrap=False)
    say_command("Explain", "mixstep", "explain", path)
