"""`calibrate` and `validate`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from sim.cli.output import out_file, out_folder, progress_bar, say, scenario_from, show, table
from sim.io import files
from sim.results import folder
from sim.studies.calibration.measurements import read_measurements
from sim_dashboards import study_words


def calibrate(args: Namespace) -> int:
    from sim.studies.calibration import calibrate as fitting

    scenario, path = scenario_from(args), out_file(args)
    measurements = read_measurements(scenario, [Path(name) for name in args.data])
    with progress_bar("Fitting"):
        profile, report = fitting.calibrate(scenario, measurements, args.jobs)
    write = files.to_json if path.suffix.lower() == ".json" else files.to_yaml
    files.write_whole(path, write(profile.model_dump()))
    show(args, report, _calibration_report, path)
    return 0


def _calibration_report(report: dict[str, Any]) -> None:
    say(f"Fitted to {report['fitted_to']}.", "bold")
    rows = (
        [n, v, "cannot fix it" if n in report["unfixed"] else "fixes it"] for n, v in report["coefficients"].items()
    )
    table(["Coefficient", "Value", "The data"], rows)
    say(f"Median error, fitted: {study_words.errors(report['fitted'])}")
    if report["folds"]:
        say(f"Median error, held out in {report['folds']} folds: {study_words.errors(report['held_out'])}", "bold")
    else:
        say("One measurement leaves nothing to hold out, so the error on other runs is unknown.", "yellow")


def validate(args: Namespace) -> int:
    from sim.studies.calibration import validate as scoring

    scenario, path = scenario_from(args), out_folder(args, "validation")
    measurements = read_measurements(scenario, [Path(name) for name in args.data])
    with progress_bar("Simulating"):
        summary = scoring.validate(scenario, measurements, args.jobs)
    folder.save_report(path, args.force, summary, {}, not args.no_dashboard)
    show(args, summary, _validation_report, path)
    return 0


def _validation_report(summary: dict[str, Any]) -> None:
    table(*study_words.validation_table(summary))
    say(f"Median error: {study_words.errors(summary)}", "bold")
    say(f"Simulated: {'; '.join(summary['simulated'])}")
    say(f"Timing: {'; '.join(summary['standing'])}. Errors on data that it was fitted to are not held out.", "dim")
    for note in summary["notes"]:
        say(f"Note: {note}", "yellow")
