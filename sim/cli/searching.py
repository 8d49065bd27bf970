"""`sweep` and `plan`."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from sim.cli.output import out_folder, progress_bar, say, scenario_from, show, table
from sim.core.errors import InputError, log
from sim.io import files
from sim.results import folder
from sim.scenario import loading
from sim_dashboards import study_words, words

if TYPE_CHECKING:
    from sim.studies.search.plan_summary import PlanSummary
    from sim.studies.search.points import SweepSummary


def sweep(args: Namespace) -> int:
    from sim.studies.search.store import default_folder
    from sim.studies.search.sweep import run_sweep

    scenario = scenario_from(args)
    path = Path(args.out or default_folder(f"{Path(args.scenario).stem}-sweep", scenario))
    with progress_bar("Runs", lines=True) as progress:
        result = run_sweep(scenario, path, args.jobs, args.cluster, args.force, not args.no_dashboard, progress)
    if result.reused:
        log.info(f"{result.reused} of {len(result.rows)} runs were already stored, and were not repeated.")
    statuses = {row["status"] for row in result.rows}
    if statuses == {"impossible"}:
        raise InputError(f"No point of the sweep can run. The first says: {result.rows[0]['reason']}")
    show(args, result.summary, _sweep_report, path)
    return int("failed" in statuses)


def _sweep_report(summary: "SweepSummary") -> None:
    points = summary["points"]
    say(study_words.sweep_verdict(summary)[1], "bold")
    for point in [point for point in points if point["status"] != "ok"][:5]:
        say(f"  {point['status']}: {words.settings(point['settings'])}: {point['reason']}")
    if summary["best"]:
        table(*study_words.best_points(summary))
    if summary["pareto_front"]:
        say()
        names = ("throughput_per_card", "speed_per_user")
        front = [points[index] for index in summary["pareto_front"]]
        rows = ([words.settings(point["settings"]), *(point["mean"][name] for name in names)] for point in front)
        table(["Pareto front", *(words.LABELS[name] for name in names)], rows)
    for note in summary["notes"]:
        say(f"Note: {note}", "yellow")


def plan(args: Namespace) -> int:
    from sim.studies.parallel.workers import Workers
    from sim.studies.search.plan import Planner

    scenario, path = scenario_from(args), out_folder(args, f"{Path(args.scenario).stem}-plan")
    with progress_bar("Planning"), Workers(args.jobs, args.cluster, loading.files_named(scenario)) as workers:
        planner = Planner(scenario, workers)
        summary = planner.plan()
    texts = {}
    if summary["proposed"] is not None:
        chosen = loading.override(planner.scenario, summary["proposed"]["settings"])
        texts = {
            "engine.yaml": f"# For {summary['scheduler']}.\n{files.to_yaml(summary['engine_config'])}",
            "launch.sh": f"# Start each replica with:\n{summary['launch']}\n",
            "benchmark.sh": f"# {summary['benchmark_note']}\n{summary['benchmark']}\n",
            "scenario.yaml": files.to_yaml(loading.given_keys(chosen)),
        }
    folder.save_report(path, args.force, summary, texts, not args.no_dashboard)
    show(args, summary, _plan_report, path)
    return 0


def _plan_report(summary: "PlanSummary") -> None:
    say(study_words.plan_verdict(summary)[1], "bold")
    table(*study_words.plan_table(summary))
    for line in study_words.plan_facts(summary):
        say(line)
    for assumption in summary["assumptions"]:
        say(f"Assumed: {assumption}", "yellow")
    if summary["proposed"] is not None:
        say(f"Launch: {summary['launch']}", wrap=False)
        say(f"Confirm: {summary['benchmark']}", wrap=False)
        say(f"  {summary['benchmark_note']}", "dim")
