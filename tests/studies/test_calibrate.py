"""`calibrate`, and how measured runs are simulated."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import ROOT, write

import sim
from sim.assembly.setup import resolve
from sim.cost.coefficients import Profile
from sim.studies.calibration.cells import TracedRun, Trust, cells_of
from sim.studies.calibration.measurements import read_measurements
from sim.studies.calibration.prediction import Predictor
from sim.studies.calibration.regression import costs_of
from sim.studies.parallel.workers import Workers

HEADER = "model,hardware,scheduler,tensor_parallel_size,input_len,output_len,concurrency,ttft_ms,tpot_ms\n"


def width(summary, figure="mean_tpot_ms"):
    low, high = summary["prediction_interval"][figure]
    return high / low


@pytest.mark.slow
def test_calibrate_recovers_known_coefficients(cli):
    truth = {"bandwidth_efficiency": 0.55, "kv_efficiency": 0.4, "compute_efficiency": 0.35, "sample_us": 300}
    shipped = resolve(sim.load(None, {"hardware": "p800"})).profile.coefficients.model_dump()
    write("truth.yaml", {"format_version": 1, "coefficients": shipped | truth})
    write(
        "s.yaml",
        {"mode": "timing", "hardware": "p800", "engine": {"max_num_seqs": 256, "max_num_batched_tokens": 4096}},
    )
    rng, lines = np.random.default_rng(0), ["model,input_len,output_len,concurrency,ttft_ms,tpot_ms"]
    for model in ("Llama-3.1-8B", "Qwen3-32B", "ERNIE-4.5-0.3B"):
        for prompt, output, clients in (
            (100, 200, 1),
            (100, 200, 24),
            (100, 3000, 24),
            (2000, 200, 12),
            (6000, 200, 3),
        ):
            workload = {
                "input_len": [prompt * 4 // 5, prompt],
                "output_len": [output * 4 // 5, output],
                "num_prompts": 10 * clients,
            }
            summary = sim.run(
                "s.yaml", {"model": model, "profile": "truth.yaml", "workload": workload | {"max_concurrency": clients}}
            ).summary
            ttft, tpot = (summary[key] * rng.normal(1, 0.015) for key in ("mean_ttft_ms", "mean_tpot_ms"))
            lines.append(f"{model},{prompt},{output},{clients},{ttft},{tpot}")
    write("runs.csv", "\n".join(lines))
    report = cli("calibrate", "s.yaml", "runs.csv", "--out", "fit.yaml", "--json").json
    assert {name: report["coefficients"][name] for name in truth} == pytest.approx(truth, rel=0.12)
    assert {"all_reduce_us", "draft_us"} <= set(report["unfixed"]) and not set(truth) & set(report["unfixed"])
    assert "15 measurements" in sim.run("s.yaml", {"profile": "fit.yaml"}).summary["standing"]["basis"]


def test_five_runs_fix_a_few_coefficients_and_the_interval_widens_away_from_them(cli, data):
    rows = list(csv.DictReader((data / "measured/vllm_sweeps.csv").read_text().splitlines()))
    own = [row for row in rows if row["model"] == "Llama-3.1-70B" and row["tensor_parallel_size"] == "4"]
    write("m.csv", "\n".join([",".join(own[0]), *(",".join(row.values()) for row in own[::3])]))
    engine = {"scheduler": "vllm", "tensor_parallel_size": 4, "quantization": "fp8", "kv_cache_dtype": "fp8"}
    write("s.yaml", {"mode": "timing", "model": "Llama-3.1-70B", "engine": engine})
    assert cli("calibrate", "s.yaml", "m.csv", "--out", "p.yaml", "--jobs", 1).status == 0

    saved = yaml.safe_load(Path("p.yaml").read_text())
    shipped = resolve(sim.load("s.yaml")).profile.coefficients.model_dump()
    changed = {name for name, value in saved["coefficients"].items() if value != shipped[name]}
    assert changed and changed.isdisjoint(saved["unfixed"]) and "attention_efficiency" in saved["unfixed"]

    def run(prompt=2000, **changes):
        workload = {"input_len": prompt, "output_len": 1000, "max_concurrency": 8, "num_prompts": 8}
        return sim.run("s.yaml", {"profile": "p.yaml", "workload": workload} | changes).summary

    inside = run()
    assert width(inside) < width(run(profile=None))
    assert width(run(120_000)) > 1.5 * width(inside) and width(run(120_000), "mean_ttft_ms") > 3
    for change in ({"engine.tensor_parallel_size": 8}, {"engine.scheduler": "sglang"}, {"model": "Qwen3-32B"}):
        assert width(run(**change)) > 1.1 * width(inside)


@pytest.mark.slow
def test_held_out_error_on_the_sweeps(cli, data):
    write("s.yaml", "")
    report = cli("calibrate", "s.yaml", data / "measured/vllm_sweeps.csv", "--out", "p.yaml", "--json").json
    assert report["folds"] == 5 and report["tpot_error"] <= 0.04 and report["ttft_error"] <= 0.17


@pytest.mark.slow
def test_a_profile_of_release_1_predicts_its_measurements_as_it_did(cli, data):
    profile = f"profile={ROOT / 'tests/release1/profiles/h100.yaml'}"
    done = cli("validate", write("s.yaml", ""), data / "measured/vllm_sweeps.csv", "--set", profile, "--json")
    errors = done.json["median_error"]
    assert round(errors["mean_tpot_ms"], 3) <= 0.011 and round(errors["mean_ttft_ms"], 3) <= 0.055


def test_calibrate_refuses_seconds_in_columns_of_milliseconds(cli):
    write("m.csv", "input_len,output_len,concurrency,ttft_ms,tpot_ms\n512,8,1,0.04,0.008\n")
    done = cli("calibrate", write("s.yaml", {"mode": "timing"}), "m.csv", "--out", "p.yaml", "--jobs", 1)
    assert done.status == 2 and "milliseconds" in done.err and not Path("p.yaml").exists()


def test_a_ttft_that_nothing_explains_is_a_warning_if_tpot_fits(cli):
    write("m.csv", "input_len,output_len,concurrency,ttft_ms,tpot_ms\n512,8,1,3000,8\n512,8,2,3000,8.2\n")
    done = cli("calibrate", write("s.yaml", {"mode": "timing"}), "m.csv", "--out", "p.yaml", "--jobs", 1)
    assert done.status == 0 and "warm" in done.err


def test_slopes_tell_what_other_coefficients_would_give():
    rows = "Qwen3-30B-A3B,h100,vllm,2,4000,1000,16,1,1\nLlama-3.1-8B,b200,trtllm,1,500,200,32,1,1\n"
    predictor = Predictor(Workers(1), sim.load())
    for measurement in read_measurements(predictor.scenario, [write("m.csv", HEADER + rows)]):
        (traced,) = predictor.all([(measurement, None)], with_slopes=True)
        run = TracedRun.of(predictor.scenario, measurement, traced)
        shipped = resolve(run.scenario).profile.coefficients
        changes = {"bandwidth_efficiency": 0.5, "kv_efficiency": 0.5, "layer_us": 70}
        other = Profile(coefficients=shipped.model_copy(update=changes))
        cells = cells_of([run], [other], dict.fromkeys(measurement.figures, Trust(1, 1)))
        (simulated,) = predictor.all([(measurement, other)])
        expected = [simulated.figure(name) for name in cells.figure]
        assert cells.predicted_ms(np.log(costs_of(other.coefficients))[None]) == pytest.approx(expected, rel=0.05)
        assert simulated.figure("mean_tpot_ms") > 1.15 * traced.figure("mean_tpot_ms")


def test_a_large_closed_loop_is_shortened_with_little_change(cli):
    write("m.csv", HEADER + "Llama-3.1-8B,h200,trtllm,1,100,40,1500,1,1\n")
    (measurement,) = read_measurements(sim.load(), [Path("m.csv")])
    whole = sim.run({}, measurement.overrides).summary
    (short,) = Predictor(Workers(1), sim.load()).all([(measurement, None)])
    assert whole["completed"] == 15_000 and short.summary["completed"] == 6000
    assert short.figure("mean_tpot_ms") == pytest.approx(whole["mean_tpot_ms"], rel=0.05)
    assert short.figure("mean_ttft_ms") == pytest.approx(whole["mean_ttft_ms"], rel=0.1)  # it swings from wave to wave


def test_a_measured_run_that_fits_only_in_more_memory_gets_it_unless_the_scenario_says(cli):
    write("m.csv", HEADER + "Llama-3.1-70B,h100,sglang,2,8000,8,1,900,20\n")
    free, bound = (
        cli("validate", write("s.yaml", {"engine": engine}), "m.csv", "--json", "--force").json["rows"][0]
        for engine in ({}, {"gpu_memory_utilization": 0.8})
    )
    assert free["low"] < free["predicted"] < free["high"]
    assert (bound["predicted"], bound["low"], bound["high"]) == (None, None, None) and bound["reason"]


def test_an_open_loop_near_capacity_is_fitted_and_a_run_that_is_not_stays_in_the_interval(cli):
    """There, slower steps also make batches larger."""
    write("s.yaml", {"mode": "timing", "engine": {"file": "vllm serve Qwen/Qwen3-32B-FP8 -tp 2 --max-num-seqs 128"}})
    loads = {
        "open": {"num_prompts": 272, "request_rate": 4.54, "input_len": 2131, "output_len": 269},
        "alone": {"num_prompts": 4, "max_concurrency": 1, "input_len": 9642, "output_len": 32},
    }

    def measured(name, ttft, tpot):
        load = loads[name.partition("_")[0]]
        summary = sim.run("s.yaml", {"workload": load}).summary
        totals = {key: summary[key] for key in ("completed", "total_input_tokens", "total_output_tokens")}
        means = {"mean_ttft_ms": ttft * summary["mean_ttft_ms"], "mean_tpot_ms": tpot * summary["mean_tpot_ms"]}
        return write(f"{name}.json", json.dumps(load | totals | means))

    runs = [measured("open", 1.23, 1.2), measured("alone", 1.14, 1.05)]
    fit = cli("calibrate", "s.yaml", *runs, "--out", "p.yaml", "--jobs", 1, "--json").json
    assert max(abs(row["error"]) for row in fit["fitted"]["rows"]) < 0.05

    runs = [measured("alone", 1, 1), measured("alone_again", 1, 1.001), measured("alone_slow", 1, 1.3)]
    done = cli("calibrate", "s.yaml", *runs, "--out", "q.yaml", "--jobs", 1)
    scored = cli("validate", "s.yaml", *runs, "--set", "profile=q.yaml", "--jobs", 1, "--json", "--no-dashboard").json
    assert "alone_slow: the profile gives" in done.err and scored["within_interval"]["mean_tpot_ms"] == 1


def test_it_says_when_a_load_is_spread_over_a_deployment_files_replicas(cli):
    write("compose.yaml", {"services": {"a": {"command": "vllm serve Qwen/Qwen3-8B", "deploy": {"replicas": 3}}}})
    write("s.yaml", {"mode": "timing", "engine": {"file": "compose.yaml"}})
    write("m.csv", "input_len,output_len,concurrency,tpot_ms\n64,8,3,9\n")
    command = ("validate", "s.yaml", "m.csv", "--jobs", 1, "--no-dashboard")
    assert "has 3 replicas" in cli(*command).err and "replicas" not in cli(*command, "--set", "cluster.replicas=1").err
