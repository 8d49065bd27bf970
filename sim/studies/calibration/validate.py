"""Predicted against measured."""

import statistics
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from sim.core.errors import InputError, log
from sim.results.summary import FORMAT_VERSION
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.prediction import Prediction, Predictor
from sim.studies.parallel.tasks import Task, run_here, run_task


class ScoreRow(TypedDict):
    label: str
    metric: str
    measured: float
    predicted: float | None
    error: float | None  # predicted / measured - 1
    low: float | None  # the prediction interval, which only mean TTFT and mean TPOT have
    high: float | None
    reason: NotRequired[str]  # if the run cannot be simulated
    model: NotRequired[str]  # these three, if it can
    hardware: NotRequired[str]
    engine: NotRequired[str]


class Score(TypedDict):
    median_error: dict[str, float]  # of absolute errors, by metric, over the runs that were simulated
    within_interval: dict[str, float]  # the share of those runs
    rows: list[ScoreRow]


class TtftByRequest(TypedDict):
    label: str
    measured: list[float]
    predicted: list[float]


class Validation(Score):
    """A validation's `summary.json`."""

    format_version: int
    kind: Literal["validation"]
    runs: int
    not_simulated: int
    simulated: list[str]
    standing: list[str]
    notes: list[str]
    ttft_ms_by_request: list[TtftByRequest]


def score(measurements: Sequence[Measurement], predictions: Sequence[Prediction | str]) -> Score:
    rows = [
        _row(measurement, name, prediction)
        for measurement, prediction in zip(measurements, predictions)
        for name in measurement.figures
    ]
    errors: dict[str, list[float]] = {}
    inside: dict[str, list[bool]] = {}
    for row in rows:
        if row["error"] is not None:
            errors.setdefault(row["metric"], []).append(abs(row["error"]))
        if row["low"] is not None and row["high"] is not None:
            inside.setdefault(row["metric"], []).append(row["low"] <= row["measured"] <= row["high"])
    return Score(
        median_error={name: statistics.median(values) for name, values in errors.items()},
        within_interval={name: statistics.fmean(values) for name, values in inside.items()},
        rows=rows,
    )


def _row(measurement: Measurement, name: str, prediction: Prediction | str) -> ScoreRow:
    measured = measurement.figures[name]
    row = ScoreRow(
        label=measurement.label, metric=name, measured=measured, predicted=None, error=None, low=None, high=None
    )
    if isinstance(prediction, str):
        row["reason"] = prediction
        return row
    row["model"] = prediction.summary["served_model"]
    row["hardware"] = prediction.summary["hardware"]
    row["engine"] = prediction.summary["scheduler"]
    row["predicted"] = predicted = prediction.figure(name)
    row["error"] = predicted / measured - 1
    intervals = prediction.summary["prediction_interval"]
    if interval := {"mean_ttft_ms": intervals["mean_ttft_ms"], "mean_tpot_ms": intervals["mean_tpot_ms"]}.get(name):
        row["low"], row["high"] = interval
    return row


def _refuse_if_nothing_ran(scenario: Scenario, first: Measurement, reason: str) -> None:
    """A table's rows may each name what we lack. Otherwise the fault is the scenario's, and so the user's to fix."""
    bare = Task(loading.given_keys(scenario), {"mode": "timing", "faults": [], "workload": {"num_prompts": 1}})
    if not first.is_table_row or run_task(bare).get("reason") == reason:
        raise InputError(f"{first.label} cannot be simulated: {reason}")


def validate(predictor: Predictor, measurements: list[Measurement]) -> Validation:
    scenario = predictor.scenario
    outcomes = predictor.try_all([(measurement, None) for measurement in measurements])
    predictions = [outcome.summary for outcome in outcomes if not isinstance(outcome, str)]
    if not predictions:
        _refuse_if_nothing_ran(scenario, measurements[0], str(outcomes[0]))
    simulated = [measurement for measurement, outcome in zip(measurements, outcomes) if not isinstance(outcome, str)]
    by_request: list[TtftByRequest] = []
    for measurement in [m for m in simulated if m.ttfts_ms][:8]:
        result = run_here(scenario, measurement.overrides)
        predicted = [row["ttft_ms"] for row in result.requests if row["ttft_ms"] is not None]
        if abs(len(predicted) - len(measurement.ttfts_ms)) > 0.05 * len(predicted):
            log.warning(
                f"{measurement.label}: {len(measurement.ttfts_ms):,} requests were measured and {len(predicted):,} "
                "simulated. Check the scenario's workload.trace and workload.limit."
            )
        by_request.append({"label": measurement.label, "measured": measurement.ttfts_ms, "predicted": predicted})
    return {
        "format_version": FORMAT_VERSION,
        "kind": "validation",
        "runs": len(measurements),
        "not_simulated": len(measurements) - len(predictions),
        "simulated": sorted({f"{p['served_model']} on {p['cards']} x {p['hardware']}" for p in predictions}),
        "standing": sorted({prediction["standing"]["basis"] for prediction in predictions}),
        "notes": sorted({note for prediction in predictions for note in prediction["notes"]}),
        **score(measurements, outcomes),
        "ttft_ms_by_request": by_request,
    }
