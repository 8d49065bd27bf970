"""Predicted against measured."""

import statistics
from collections.abc import Sequence
from typing import Literal, TypedDict

from sim.core.errors import InputError, log
from sim.io.documents import Document
from sim.results.summary import FORMAT_VERSION, Summary, figure_of
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.calibration.measurements import Measurement
from sim.studies.parallel.tasks import Task, run_here
from sim.studies.parallel.workers import Workers


class ScoreRow(TypedDict):
    label: str
    metric: str
    measured: float
    predicted: float
    error: float  # predicted / measured - 1


class Score(TypedDict):
    median_error: dict[str, float]  # of absolute errors, by metric
    rows: list[ScoreRow]


class TtftByRequest(TypedDict):
    label: str
    measured: list[float]
    predicted: list[float]


class Validation(Score):
    """A validation's `summary.json`."""

    format_version: int
    kind: Literal["validation"]
    simulated: list[str]
    standing: list[str]
    notes: list[str]
    ttft_ms_by_request: list[TtftByRequest]


def predict(workers: Workers, scenario: Scenario, jobs: Sequence[tuple[Measurement, Document | None]]) -> list[Summary]:
    """The summary for each measurement under a profile, or under the scenario's own if that is None."""
    given = loading.given_keys(scenario)
    outcomes = workers.run([Task(given, measurement.overrides, profile) for measurement, profile in jobs])
    for (measurement, _), outcome in zip(jobs, outcomes):
        if "reason" in outcome or any(not figure_of(outcome["summary"], name) for name in measurement.figures):
            why = (
                outcome.get("reason") or f"its requests gave no figure to compare ({outcome['summary']['rejections']})."
            )
            raise InputError(f"{measurement.label} cannot be simulated: {why}")
    return [outcome["summary"] for outcome in outcomes]


def predicted_figure(prediction: Summary, name: str) -> float:
    figure = figure_of(prediction, name)
    assert figure is not None  # `predict` refuses a run that lacks a measured figure
    return figure


def score(measurements: Sequence[Measurement], predictions: Sequence[Summary]) -> Score:
    rows = []
    for measurement, prediction in zip(measurements, predictions):
        for name, measured in measurement.figures.items():
            predicted = predicted_figure(prediction, name)
            error = predicted / measured - 1
            rows.append(
                ScoreRow(label=measurement.label, metric=name, measured=measured, predicted=predicted, error=error)
            )
    errors: dict[str, list[float]] = {}
    for row in rows:
        errors.setdefault(row["metric"], []).append(abs(row["error"]))
    return {"median_error": {name: statistics.median(values) for name, values in errors.items()}, "rows": rows}


def validate(scenario: Scenario, measurements: list[Measurement], jobs: int | None) -> Validation:
    with Workers(jobs) as workers:
        predictions = predict(workers, scenario, [(measurement, None) for measurement in measurements])
    by_request: list[TtftByRequest] = []
    for measurement in [m for m in measurements if m.ttfts_ms][:8]:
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
        "simulated": sorted({f"{p['served_model']} on {p['cards']} x {p['hardware']}" for p in predictions}),
        "standing": sorted({prediction["standing"]["basis"] for prediction in predictions}),
        "notes": sorted({note for prediction in predictions for note in prediction["notes"]}),
        **score(measurements, predictions),
        "ttft_ms_by_request": by_request,
    }
