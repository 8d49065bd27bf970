"""The shipped fit and its intervals against public measurements. `tools/fit_presets.py` gives the held-out scores."""

import csv
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import mtp, write

import sim
from fitting import fastdeploy, five_runs, intervals, serving
from fitting.held_out import held_out_profiles
from sim.cost.shipped import shipped_fit
from sim.studies.calibration.cells import TracedRun
from sim.studies.calibration.measurements import read_measurements
from sim.studies.calibration.prediction import Predictor
from sim.studies.parallel.workers import Workers

MEASURED = {
    "mode": "timing",
    "model": "Qwen3-32B",
    "hardware": "h100",
    "engine": {"scheduler": "vllm", "tensor_parallel_size": 4},
    "workload": {"input_len": 1000, "output_len": 100, "num_prompts": 4},
}


def widths(changes):
    summary = sim.run(MEASURED, changes).summary
    assert all(low < summary[name] < high for name, (low, high) in summary["prediction_interval"].items())
    return np.array([high / low for low, high in summary["prediction_interval"].values()])


@pytest.mark.parametrize(
    "changes",
    [
        {"hardware": "h200"},
        {"hardware": "h20"},
        {"hardware": "mi300x"},
        {"model": "Qwen3-14B"},
        {"engine.scheduler": "fastdeploy"},
        {"engine.speculative_config": mtp(1)},
        {"workload.input_len": 30_000},
        {"workload.input_len": 10},
    ],
)
def test_the_interval_widens_for_what_was_not_measured(changes):
    assert (widths(changes) > widths({})).all()


def test_a_measured_model_is_known_by_its_shape_under_any_name(data):
    folder = next((data / "models").glob("[qQ]wen3-32[bB].json"))
    renamed = write("mine.json", folder.read_text()).resolve()
    assert widths({"model": str(renamed)}) == pytest.approx(widths({}))


def test_the_report_gives_the_interval_and_what_was_not_measured(cli):
    done = cli("run", write("s.yaml", MEASURED | {"model": "Qwen3-14B"}), "--no-dashboard")
    assert "80% of real runs should give" in done.out and "none of them with Qwen3-14B" in done.out


def test_intervals_are_sized_as_the_normal_distribution_says():
    rng = np.random.default_rng(0)
    runs = [SimpleNamespace(kinds=["dense"])] * 20_000
    spreads = intervals.spreads_of(runs, rng.normal(0, [0.1, 0.3], (len(runs), 2)))
    widening = intervals.widening_of(runs, spreads, rng.normal(0, np.hypot([0.1, 0.3], 0.2), (len(runs), 2)))
    z = 1.44  # 85% of a normal distribution lies within this many deviations
    assert spreads["dense"] == pytest.approx([0.3 * z, 0.3 * z, 0.1 * z, 0.1 * z], rel=0.04)
    assert widening == pytest.approx([0.2 * z] * 4, rel=0.08)


def small_runs(data, most_clients):
    rows = csv.DictReader((data / "measured/serving_runs.csv").read_text().splitlines())
    measurements = read_measurements(sim.load(), [data / "measured/serving_runs.csv"])
    return [pair for pair in zip(measurements, rows) if int(pair[1]["concurrency"]) <= most_clients]


@pytest.mark.slow
def test_the_fit_meets_its_targets_on_a_sample_of_the_serving_runs(data):
    """The sample is fitted again from the prior, with layouts and then models held out."""
    unsplit = [measurement for measurement, row in small_runs(data, 64) if row["prefill_replicas"] == "0"]
    measurements = random.Random(0).sample(unsplit, 300)  # it would have split runs of only one model
    with Workers() as workers:
        predictor = Predictor(workers, sim.load())
        traces = predictor.all([(measurement, None) for measurement in measurements], with_slopes=True)
    measured = np.array([[measurement.figures[name] for name in serving.TRUST] for measurement in measurements])
    shipped = np.array([[trace.figure(name) for name in serving.TRUST] for trace in traces])
    assert (np.median(abs(shipped / measured - 1), axis=0) < [0.08, 0.25]).all()
    for name, column in zip(serving.TRUST, measured.T):
        low, high = np.array([trace.summary["prediction_interval"][name] for trace in traces]).T
        assert ((low <= column) & (column <= high)).mean() > 0.8  # these runs sized them

    runs = [serving.Run.of(TracedRun.of(predictor.scenario, *pair)) for pair in zip(measurements, traces)]
    regression, misses = serving.Regression(runs), {}
    for scheme, targets in (("layout", [0.08, 0.25]), ("model", [0.2, 0.4])):
        held_out = serving.repriced_ms(runs, held_out_profiles(runs, regression, scheme))
        assert (np.median(abs(held_out / measured - 1), axis=0) < targets).all()
        misses[scheme] = np.log(measured / held_out)
        inside, _ = intervals.scored(runs, misses, scheme)
        assert ((inside >= 0.7) & (inside <= 0.9)).all()


@pytest.mark.slow
def test_the_dense_sweeps_are_within_4_percent(cli, data):
    done = cli("validate", write("s.yaml", ""), data / "measured/vllm_sweeps.csv", "--json")
    assert done.json["median_error"]["mean_tpot_ms"] <= 0.04


@pytest.mark.slow
def test_five_runs_of_a_deployment_predict_its_others(data):
    measurements, rows = zip(*small_runs(data, 32))
    deployments = five_runs.deployments_in(measurements, [row["engine_version"] for row in rows])
    chosen = random.Random(0).sample(deployments, 20)
    with Workers() as workers:
        scored = five_runs.after_five_runs(Predictor(workers, sim.load()), measurements, chosen, [None] * len(rows))
    assert scored["median_error"]["mean_tpot_ms"] <= 0.04


@pytest.mark.slow
def test_fastdeploys_throughput_with_each_run_left_out(data):
    measurements = fastdeploy.measurements_in(data / "measured/fastdeploy_h800.csv")
    with Workers() as workers:
        predictor = Predictor(workers, sim.load())
        errors = fastdeploy.left_out_errors(predictor, measurements, shipped_fit())
        shipped = predictor.all([(measurement, None) for measurement in measurements])
    assert len(errors) == 5 and max(map(abs, errors.values())) <= 0.2
    for measurement, prediction in zip(measurements, shipped):
        assert math.isclose(
            prediction.figure("output_throughput"), measurement.figures["output_throughput"], rel_tol=0.1
        )
