"""`run`, `incident` and `dashboard`."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.cli.output import out_folder, progress_bar, say, say_command, scenario_from, show, table
from sim.core.errors import InputError, log
from sim.engine.notable_steps import Wanted
from sim.io import files
from sim.io.documents import Overrides
from sim.results.layout import cluster_layout
from sim.results.result import Result
from sim.results.summary import Summary, figure_of, passed
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim_dashboards import run_words

if TYPE_CHECKING:
    from sim.studies.debugging.incidents import IncidentResult


def run(args: Namespace) -> int:
    scenario = scenario_from(args) if args.scenario else _demo(loading.parse_assignments(args.set))
    path = out_folder(args, Path(args.scenario or "demo").stem)
    simulation = Simulation(resolve(scenario), wanted=Wanted(args.show_step, args.show_request))
    if args.show_request is not None and not 0 <= args.show_request < len(simulation.requests):
        raise InputError(f"--show-request {args.show_request}: give one from 0 to {len(simulation.requests) - 1}.")
    with progress_bar("Requests") as progress:
        result = Result(simulation.run(progress))
    if args.show_step:
        replica, step = args.show_step
        if replica >= len(simulation.engines) or step >= simulation.engines[replica].log.steps:
            log.warning(f"--show-step: replica {replica} ran no step {step}. Both are counted from 0.")
    if result.passed and scenario.faults:
        from sim.faults.catalogue import FAULTS

        for name in scenario.faults:
            log.warning(f"faults: {name} left no trace. It needs {FAULTS[name].needs}.")
    result.save(path, force=args.force, dashboard=not args.no_dashboard)
    show(args, result.summary, functools.partial(report, result, path), path)
    return 0 if result.passed else 1


def _demo(overrides: Overrides) -> Scenario:
    """With a file of the user's own, the demo's settings would come as a surprise, so the defaults apply."""
    own_file = overrides.keys() & {"engine.file", "workload.trace", "workload.prompts"}
    return loading.load(None if own_file else files.configs_folder() / "demo.yaml", overrides)


def report(result: Result, path: Path, summary: Summary) -> None:
    state, verdict = run_words.verdict(summary)
    say(verdict, {"good": "bold green", "bad": "bold red", "plain": "bold"}[state])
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
    statistics = ("mean", "median", "p90", "p99")
    names = {"TTFT": "ttft", "TPOT": "tpot", "ITL": "itl", "End to end": "e2el"}
    table(
        ["ms", *statistics],
        ([label, *(figure_of(summary, f"{s}_{name}_ms") for s in statistics)] for label, name in names.items()),
    )
    if summary["turns"]:
        columns, rows = run_words.turn_rows(summary)
        table(columns, rows if len(rows) <= 8 else [*rows[:7], rows[-1]])
    for line in run_words.facts(summary):
        say(line)
    for note in run_words.notes(summary):
        say(f"Note: {note}", "yellow")
    wrong = {finding["request"] for finding in run_words.findings(summary)}
    if sample := max(result.outputs, key=lambda line: (line["request"] in wrong, bool(line["text"])), default=None):
        say(f"Request {sample['request']} wrote: {sample['text'][:160]}", "italic")


def incident(args: Namespace) -> int:
    from sim.studies.debugging.incidents import find_incident, run_incident

    name = find_incident(args.name)
    path = out_folder(args, name)
    with progress_bar(name):
        result = run_incident(name, loading.parse_assignments(args.set), path, args.force, not args.no_dashboard)
    show(args, result.document(), lambda _: _incident_report(result), path)
    return 0 if passed(result.runs["after"]) else 1


def _incident_report(result: "IncidentResult") -> None:
    say(result.seen, "bold")
    say(result.cause)
    say(run_words.setting(result.runs["before"]), "dim")
    table(*run_words.side_by_side(result.runs))
    for label, summary in result.runs.items():
        for finding in run_words.findings(summary)[:1]:
            say(f"First finding, {label}: {run_words.finding(finding)}")


def dashboard(args: Namespace) -> int:
    from sim.results import folder
    from sim_dashboards import FolderError, build_page

    runs = [Path(run) for run in args.runs]
    page = Path(args.out or (runs[0] if len(runs) == 1 else next(folder.default_paths("comparison"))))
    page = page if page.suffix == ".html" else page / "dashboard.html"
    folder.check_usable(page.parent)
    try:
        html = build_page(runs, args.runs)
    except FolderError as error:
        raise InputError(str(error)) from None
    if page.exists() and not args.force:
        with page.open("rb") as stream:
            if b'content="mixstep"' not in stream.read(400):
                raise InputError(f"--out {page}: is not a mixstep page. Choose another file, or add --force.")
    files.write_whole(page, html)
    if len(runs) == 1 and page.resolve() == (runs[0] / "dashboard.html").resolve():
        folder.add_to_marker(runs[0], page.name)
    show(args, {"page": str(page)}, lambda _: None, page)
    return 0
