"""`sweep`."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from sim.cli.output import progress_bar, say, show, table
from sim.cli.shared_flags import scenario_from
from sim.core.errors import InputError, log
from sim_dashboards import study_words, words

if TYPE_CHECKING:
    from sim.studies.search.points import SweepSummary


def sweep(args: Namespace) -> int:
    from sim.studies.search.store import default_folder
    from sim.studies.search.sweep import run_sweep

    scenario = scenario_from(args)
    path = Path(args.out or default_folder(f"{Path(args.scenario).stem}-sweep", scenario))
    with progress_bar("Runs", lines=True) as progress:
        result = run_sweep(
            scenario, path, args.jobs, args.cluster, args.force, not args.no_dashboard, progress, isolate=True
        )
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
    for line in study_words.sweep_rejections(summary):
        say(line, "yellow")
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
