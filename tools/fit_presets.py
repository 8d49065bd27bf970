"""Fit the shipped coefficients to public data, score them on held-out runs, and write `coefficients.yaml`.

    python tools/fit_presets.py PATH/TO/data/measured

It simulates the serving runs with the coefficients that ship, and fits near that schedule. So after a large change to
the cost model, run it twice. With `--quick`, held-out runs are only priced again, and `calibrate` is not scored.
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import sim
from fitting import fastdeploy, five_runs, intervals, serving, tables
from fitting.held_out import SCHEMES, held_out_profiles
from fitting.serving import TRUST, Run
from sim.cli.output import progress_bar
from sim.cost.coefficients import Loads, Profile
from sim.cost.hardware import PRESETS
from sim.cost.shipped import Factors
from sim.io import files, markup
from sim.studies.calibration.cells import TracedRun
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.measurements import read_measurements
from sim.studies.calibration.prediction import Predictor
from sim.studies.parallel.workers import Workers

SCORED_SCHEMES = ("layout", "pair", "model")  # the others only size intervals


def simulated_ms(predictor: Predictor, measurements: Sequence[Measurement], profiles: Sequence[Profile]) -> np.ndarray:
    predictions = predictor.all(list(zip(measurements, profiles)))
    return np.array([[prediction.figure(name) for name in TRUST] for prediction in predictions])


def report(runs: Sequence[Run], misses: dict[str, np.ndarray], scheme: str) -> None:
    def medians(kind: str | None) -> str:
        own = misses[scheme][[kind is None or kind in run.kinds for run in runs]]
        return "{:.1%} / {:.1%}".format(*np.median(np.abs(np.expm1(-own)), axis=0))

    print(f"Held out by {scheme}, median error in TPOT / TTFT: {medians(None)}")
    print("  " + ", ".join(f"{kind} {medians(kind)}" for kind in ("dense", "moe", "split")))
    inside, width = intervals.scored(runs, misses, scheme)
    print("  intervals hold {:.0%} / {:.0%}; their median high / low is {:.2f} / {:.2f}".format(*inside, *width))


def report_calibration(predictor: Predictor, path: Path, priors: Sequence[Profile]) -> None:
    measurements = read_measurements(predictor.scenario, [path])
    versions = [row["engine_version"] for row in csv.DictReader(path.read_text("utf-8").splitlines())]
    deployments = five_runs.deployments_in(measurements, versions)
    scored = five_runs.after_five_runs(predictor, measurements, deployments, priors)
    print(f"After five runs of each of {len(deployments)} deployments, on their other runs:")
    for name in TRUST:
        print(f"  {name}: {scored['median_error'][name]:.1%}; intervals hold {scored['within_interval'][name]:.0%}")


def pairs_of(runs: Sequence[Run]) -> dict[str, dict[str, list[str]]]:
    pairs: dict[str, dict[str, list[str]]] = {}
    for model, card, engine in sorted({(run.model, run.card, run.engine) for run in runs}):
        pairs.setdefault(model, {}).setdefault(card, []).append(engine)
    return pairs


def fit_serving_runs(predictor: Predictor, path: Path, quick: bool) -> dict:
    """It stops if a run cannot be simulated, so no score leaves one out."""
    measurements = read_measurements(predictor.scenario, [path])
    traces = predictor.all([(measurement, None) for measurement in measurements], with_slopes=True)
    runs = [Run.of(TracedRun.of(predictor.scenario, *pair)) for pair in zip(measurements, traces)]
    measured_ms = np.array([[measurement.figures[name] for name in TRUST] for measurement in measurements])
    regression = serving.settled(runs)

    misses = {}
    for scheme in SCHEMES:
        profiles = held_out_profiles(runs, regression, scheme)
        if scheme in SCORED_SCHEMES and not quick:
            misses[scheme] = np.log(measured_ms / simulated_ms(predictor, measurements, profiles))
        else:
            misses[scheme] = np.log(measured_ms / serving.repriced_ms(runs, profiles))
        if scheme in SCORED_SCHEMES:
            report(runs, misses, scheme)
        if scheme == "pair" and not quick:
            report_calibration(predictor, path, profiles)

    spreads = intervals.spreads_of(runs, misses.pop("layout"))
    return regression.fit(np.ones(len(runs), bool)).model_dump() | {
        "runs": len(runs),
        "parameters": {run.model: run.setup.deployment.model.language_params for run in runs},
        "pairs": pairs_of(runs),
        "loads": Loads.spanning([trace.load for trace in traces]).model_dump(),
        "spreads": {kind: list(spread) for kind, spread in spreads.items()},
        "widenings": {scheme: list(intervals.widening_of(runs, spreads, own)) for scheme, own in misses.items()},
    }


def fit_fastdeploy(predictor: Predictor, path: Path, common: Factors) -> dict[str, float]:
    measurements = fastdeploy.measurements_in(path)
    for label, error in fastdeploy.left_out_errors(predictor, measurements, common).items():
        print(f"FastDeploy without its run of {label}: throughput {error:+.1%}")
    return fastdeploy.fit(predictor, measurements, common)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    data = args.data.resolve()
    with progress_bar("Simulating") as progress, Workers() as workers:
        predictor = Predictor(workers, sim.load(), progress)
        fit = fit_serving_runs(predictor, data / "serving_runs.csv", args.quick)
        fit["factors"][fastdeploy.ENGINE] = fit_fastdeploy(predictor, data / "fastdeploy_h800.csv", Factors(**fit))
    fit["profiles"] = tables.rtx_profiles(data)
    files.write_whole(PRESETS / "coefficients.yaml", f"# Written by tools/fit_presets.py.\n{markup.to_yaml(fit)}")


if __name__ == "__main__":
    main()
