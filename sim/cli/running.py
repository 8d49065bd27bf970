"""`run` and `incident`."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.cli.output import progress_bar, say, show, table
from sim.cli.run_report import print_report
from sim.cli.shared_flags import out_folder, scenario_from
from sim.core.errors import InputError, log
from sim.engine.notable_steps import Wanted
from sim.io import files
from sim.io.documents import Overrides
from sim.results.result import Result
from sim.results.summary import passed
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
    show(args, result.summary, functools.partial(print_report, result, path), path)
    return 0 if result.passed else 1


def _demo(overrides: Overrides) -> Scenario:
    """With a file of the user's own, the demo's settings would come as a surprise, so the defaults apply."""
    own_file = overrides.keys() & {"engine.file", "workload.trace", "workload.prompts"}
    return loading.load(None if own_file else files.configs_folder() / "demo.yaml", overrides)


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
