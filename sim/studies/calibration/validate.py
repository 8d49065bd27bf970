"""Predicted against measured."""

import statistics
from collections.abc import Sequence
from typing import Any

from sim.core.errors import InputError, log
from sim.results.summary import FORMAT_VERSION
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.calibration.measurements import Measurement
from sim.studies.parallel.tasks import Task, run_here
from sim.studies.parallel.workers import Workers


def predict(
    workers: Workers, scenario: Scenario, jobs: Sequence[tuple[Measurement, dict[str, Any] | None]]
) -> list[dict[str, Any]]:
    """The summary for each measurement under a profile, or under the scenario's own if that is None."""
    given = loading.given_keys(scenario)
    outcomes = workers.run([Task(given, measurement.overrides, profile) for measurement, profile in jobs])
    for (measurement, _), outcome in zip(jobs, outcomes):
        if "reason" in outcome or any(not outcome["summary"][name] for name in measurement.figures):
            why = (
                outcome.get("reason") or f"its requests gave no figure to compare ({outcome['summary']['rejections']})."
            )
            raise InputError(f"{measurement.label} cannot be simulated: {why}")
    return [outcome["summary"] for outcome in outcomes]


def score(measurements: Sequence[Measurement], predictions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    rows = [
        {"label": m.label, "metric": name, "measured": value, "predicted": p[name], "error": p[name] / value - 1}
        for m, p in zip(measurements, predictions)
        for name, value in m.figures.items()
    ]
    errors: dict[str, list[float]] = {}
    for row in rows:
        errors.setdefault(row["metric"], []).append(abs(row["error"]))
    return {"median_error": {name: statistics.median(values) for name, values in errors.items()}, "rows": rows}


def validate(scenario: Scenario, measurements: list[Measurement], jobs: int | None) -> dict[str, Any]:
    with Workers(jobs) as workers:
        predictions = predict(workers, scenario, [(measurement, None) for measurement in measurements])
    by_request = []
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
