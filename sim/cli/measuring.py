"""`calibrate` and `validate`."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from sim.cli.output import progress_bar, say, show, table
from sim.cli.shared_flags import out_file, out_folder, scenario_from
from sim.cost.coefficients import Profile
from sim.io import files, markup
from sim.results import folder
from sim.studies.calibration import validate as scoring
from sim.studies.calibration.measurements import read_measurements
from sim.studies.calibration.prediction import Predictor, files_read
from sim.studies.parallel.workers import Workers
from sim_dashboards import study_words

if TYPE_CHECKING:
    from sim.studies.calibration.calibrate import Fit


def calibrate(args: Namespace) -> int:
    from sim.studies.calibration import calibrate as fitting

    scenario, path = scenario_from(args), out_file(args)
    measurements = read_measurements(scenario, [Path(name) for name in args.data])
    with progress_bar("Fitting") as progress, Workers(args.jobs) as workers:
        profile, fit = fitting.calibrate(Predictor(workers, scenario, progress), measurements)
    write = markup.to_json if path.suffix.lower() == ".json" else markup.to_yaml
    files.write_whole(path, write(profile.model_dump()))
    show(args, {**profile.model_dump(), **fit}, lambda _: _calibration_report(profile, fit), path)
    return 0


def _calibration_report(profile: Profile, fit: "Fit") -> None:
    say(f"Fitted to {profile.fitted_to}.", "bold")
    table(
        ["Coefficient", "Value"], ([name, value] for name, value in profile.coefficients if name not in profile.unfixed)
    )
    say(
        f"The data does not determine the other {len(profile.unfixed)} coefficients, so they keep their shipped values."
    )
    say(f"Median error, fitted: {study_words.errors(fit['fitted'])}")
    if fit["folds"]:
        say(f"Median error, held out in {fit['folds']} folds: {study_words.errors(fit['held_out'])}", "bold")
    else:
        say("One measurement leaves nothing to hold out, so the error on other runs is unknown.", "yellow")


def validate(args: Namespace) -> int:
    scenario, path = scenario_from(args), out_folder(args, "validation")
    measurements = read_measurements(scenario, [Path(name) for name in args.data])
    inputs = files_read(scenario, measurements) if args.cluster else []
    with progress_bar("Simulating") as progress, Workers(args.jobs, args.cluster, inputs) as workers:
        summary = scoring.validate(Predictor(workers, scenario, progress), measurements)
    folder.save_report(path, args.force, summary, {}, not args.no_dashboard)
    show(args, summary, _validation_report, path)
    return 0


def _validation_report(summary: scoring.Validation) -> None:
    table(*study_words.validation_table(summary))
    say(study_words.validation_verdict(summary), "bold")
    say(f"Simulated: {'; '.join(summary['simulated'])}")
    say(f"Timing: {'; '.join(summary['standing'])}. Errors on data that it was fitted to are not held out.", "dim")
    for note in summary["notes"]:
        say(f"Note: {note}", "yellow")
