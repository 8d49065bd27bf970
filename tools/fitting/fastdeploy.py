"""Fits FastDeploy's factors to five runs of ERNIE-4.5-21B-A3B in wint4 on an H800."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fitting.serving import factors_of
from sim.cost.coefficients import Profile
from sim.cost.hardware import load_hardware
from sim.cost.shipped import Factors
from sim.cost.terms import TERMS
from sim.studies.calibration.cells import TracedRun, Trust, cells_of
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.prediction import Predictor
from sim.studies.calibration.regression import Prior, costs_of, solve

ENGINE = "fastdeploy"
_CARD = "h800"
_CLIENTS = 100
_REQUESTS = 2000
_SETTINGS = {
    "mode": "timing",
    "model": "ERNIE-4.5-21B-A3B",
    "hardware": _CARD,
    "engine.scheduler": ENGINE,
    "engine.quantization": "wint4",
    "engine.max_num_seqs": 128,
    "engine.async_scheduling": True,
}
_SHORTEST_SHARE = 0.15  # of the mean length. The report gives only totals.
# Mean TTFT is mostly the first burst of requests, which tells little.
_TRUST = {"mean_tpot_ms": Trust(noise=0.1, weight=2)}
# Five runs at one load cannot tell these apart, so the prior matters. Each stage that FastDeploy runs from Python,
# outside a CUDA graph, starts at 3 ms for 100 sequences. Its weight-only kernels start at half the others' speed.
_PRIOR = {
    "weight_only_efficiency": 0.35,
    "sample_us": 30,
    "verify_us": 30,
    "ngram_us": 30,
    "draft_us": 1500,
    "draft_sequence_us": 15,
}
_SPREADS = np.array([(0.3 if term.endswith("efficiency") else 0.7) * (term in _PRIOR) for term in TERMS])
_ROUNDS = 2


def measurements_in(path: Path) -> list[Measurement]:
    return [_measurement(row) for row in csv.DictReader(path.read_text("utf-8").splitlines())]


def _measurement(row: dict[str, str]) -> Measurement:
    workload: dict = {"num_prompts": _REQUESTS, "max_concurrency": _CLIENTS}
    for side in ("input", "output"):
        mean = int(row[f"total_{side}_tokens"]) / _REQUESTS
        workload[f"{side}_len"] = [round(_SHORTEST_SHARE * mean), round((2 - _SHORTEST_SHARE) * mean)]
    overrides = _SETTINGS | {"workload": workload}
    if row["method"] != "none":
        drafts = {"method": row["method"], "num_speculative_tokens": int(row["num_speculative_tokens"])}
        if row["method"] == "mtp":
            drafts["num_model_steps"] = int(row["num_model_steps"])
            drafts["accept_ratio_per_head"] = [float(ratio) for ratio in row["accept_ratio_per_head"].split()]
        else:
            drafts["acceptance_length"] = 1 / (1 - float(row["accept_ratio"]))
        overrides["engine.speculative_config"] = drafts
    label = f"{row['method']}, {row['num_speculative_tokens']} drafts, {row['num_model_steps']} forwards"
    figures = {name: float(row[name]) for name in ("output_throughput", "mean_tpot_ms", "mean_ttft_ms")}
    return Measurement(label, label, overrides, figures)


def _profile(common: Factors, own: dict[str, float]) -> Profile:
    factors = Factors(common=common.common, factors=common.factors | {ENGINE: own})
    return Profile(coefficients=factors.combined(load_hardware(_CARD), ENGINE))


def fit(predictor: Predictor, measurements: Sequence[Measurement], common: Factors) -> dict[str, float]:
    """It ignores any factors that `common` has for FastDeploy."""
    plain = _profile(common, {}).coefficients
    profile = Profile(coefficients=plain.model_copy(update=_PRIOR))
    prior = Prior(np.log(costs_of(profile.coefficients))[None], _SPREADS[None])
    for _ in range(_ROUNDS):
        predictions = predictor.all([(measurement, profile) for measurement in measurements], with_slopes=True)
        runs = [TracedRun.of(predictor.scenario, *pair) for pair in zip(measurements, predictions)]
        (logs,), _ = solve(cells_of(runs, [profile] * len(runs), _TRUST), prior)
        own = factors_of(logs - np.log(costs_of(plain)))
        profile = _profile(common, own)
    return own


def left_out_errors(predictor: Predictor, measurements: Sequence[Measurement], common: Factors) -> dict[str, float]:
    """Of each run's throughput, when the others are fitted."""
    errors = {}
    for left_out in measurements:
        own = fit(predictor, [other for other in measurements if other is not left_out], common)
        (prediction,) = predictor.all([(left_out, _profile(common, own))])
        errors[left_out.label] = prediction.figure("output_throughput") / left_out.figures["output_throughput"] - 1
    return errors
