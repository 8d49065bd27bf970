"""Predicted against measured."""

import statistics
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from sim.core.errors import InputError, log
from sim.io.documents import Document
from sim.results.summary import FORMAT_VERSION, Summary, figure_of
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.calibration.measurement import Measurement
from sim.studies.parallel.tasks import Task, run_here, run_task
from sim.studies.parallel.workers import Workers


class ScoreRow(TypedDict):
    label: str
    metric: str
    measured: float
    predicted: float | None
    error: float | None  # predicted / measured - 1
    reason: NotRequired[str]  # if the run cannot be simulated


class Score(TypedDict):
    median_error: dict[str, float]  # of absolute errors, by metric, over the runs that were simulated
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


Job = tuple[Measurement, Document | None]
"""A measurement and a profile. None is the scenario's own."""


def try_to_predict(workers: Workers, scenario: Scenario, jobs: Sequence[Job]) -> list[Summary | str]:
    """For each job its summary, or the reason why it cannot be simulated."""
    given = loading.given_keys(scenario)
    outcomes = workers.run([Task(given, measurement.overrides, profile) for measurement, profile in jobs])
    predictions: list[Summary | str] = []
    for (measurement, _), outcome in zip(jobs, outcomes):
        if "reason" in outcome:
            predictions.append(outcome["reason"])
            continue
        summary = outcome["summary"]
        has_figures = all(figure_of(summary, name) for name in measurement.figures)
        if has_figures and not (measurement.is_table_row and summary["rejected"]):
            predictions.append(summary)
        else:
            rejections = "; ".join(f"{count:,} rejected: {why}" for why, count in summary["rejections"].items())
            predictions.append(f"its requests gave no figure to compare ({rejections or 'one-token outputs'}).")
    return predictions


def predict(workers: Workers, scenario: Scenario, jobs: Sequence[Job]) -> list[Summary]:
    summaries = []
    for (measurement, _), prediction in zip(jobs, try_to_predict(workers, scenario, jobs)):
        if isinstance(prediction, str):
            raise InputError(f"{measurement.label} cannot be simulated: {prediction}")
        summaries.append(prediction)
    return summaries


def predicted_figure(prediction: Summary, name: str) -> float:
    figure = figure_of(prediction, name)
    assert figure is not None  # `predict` refuses a run that lacks a measured figure
    return figure


def score(measurements: Sequence[Measurement], predictions: Sequence[Summary | str]) -> Score:
    rows = []
    errors: dict[str, list[float]] = {}
    for measurement, prediction in zip(measurements, predictions):
        for name, measured in measurement.figures.items():
            row = ScoreRow(label=measurement.label, metric=name, measured=measured, predicted=None, error=None)
            if isinstance(prediction, str):
                row["reason"] = prediction
            else:
                row["predicted"] = predicted = predicted_figure(prediction, name)
                row["error"] = error = predicted / measured - 1
                errors.setdefault(name, []).append(abs(error))
            rows.append(row)
    return {"median_error": {name: statistics.median(values) for name, values in errors.items()}, "rows": rows}


def _refuse_if_nothing_ran(scenario: Scenario, first: Measurement, reason: str) -> None:
    """A table's rows may each name what we lack. Otherwise the fault is the scenario's, and so the user's to fix."""
    bare = Task(loading.given_keys(scenario), {"mode": "timing", "faults": [], "workload": {"num_prompts": 1}})
    if not first.is_table_row or run_task(bare).get("reason") == reason:
        raise InputError(f"{first.label} cannot be simulated: {reason}")


def validate(scenario: Scenario, measurements: list[Measurement], jobs: int | None) -> Validation:
    with Workers(jobs) as workers:
        outcomes = try_to_predict(workers, scenario, [(measurement, None) for measurement in measurements])
    predictions = [outcome for outcome in outcomes if not isinstance(outcome, str)]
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
