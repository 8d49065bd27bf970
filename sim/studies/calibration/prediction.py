"""Simulates what was measured."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.core.errors import InputError
from sim.cost.coefficients import Load, Profile
from sim.io.documents import Overrides
from sim.results.interval import load_of, prediction_interval
from sim.results.latencies import statistics
from sim.results.result import Result
from sim.results.summary import Summary, figure_of
from sim.scenario import loading
from sim.scenario.schema import Scenario, Workload
from sim.studies.calibration.measurement import Measurement, keys_set
from sim.studies.calibration.slopes import Slopes, StepRecorder, slopes_of
from sim.studies.parallel.tasks import Outcome, Task, captured_log
from sim.studies.parallel.workers import Workers

_MOST_REQUESTS = 5120  # that are simulated of a closed loop
_FEWEST_WAVES = 3  # a wave is one request from each client
_MEMORY_KEY = "engine.gpu_memory_utilization"
_FULL_MEMORY = 0.97

Job = tuple[Measurement, Profile | None]
"""None is the scenario's own profile."""


class Prediction(NamedTuple):
    summary: Summary
    overrides: Overrides  # that it ran with
    load: Load
    slopes: dict[str, Slopes]  # by figure, if they were asked for

    def figure(self, name: str) -> float:
        figure = figure_of(self.summary, name)
        assert figure is not None  # a run that lacks a measured figure gives no prediction
        return figure


class _Outcome(Outcome, total=False):
    load: Load
    slopes: dict[str, Slopes]


class Predictor:
    def __init__(
        self, workers: Workers, scenario: Scenario, progress: Callable[[int, int], None] | None = None
    ) -> None:
        self.scenario = scenario
        self._workers = workers
        self._progress = progress
        self._done = self._asked = 0

    def try_all(self, jobs: Sequence[Job], with_slopes: bool = False) -> list[Prediction | str]:
        """For each job its prediction, or the reason why it cannot be simulated."""
        found = self._run(jobs, {}, with_slopes)
        if _MEMORY_KEY in keys_set(self.scenario):
            return found
        # A table has no launch flags. Its runs did start, so one that does not fit was given more of the memory.
        failed = [
            n for n, (measurement, _) in enumerate(jobs) if measurement.is_table_row and isinstance(found[n], str)
        ]
        for n, again in zip(failed, self._run([jobs[n] for n in failed], {_MEMORY_KEY: _FULL_MEMORY}, with_slopes)):
            if isinstance(again, Prediction):
                found[n] = again
        return found

    def all(self, jobs: Sequence[Job], with_slopes: bool = False) -> list[Prediction]:
        predictions = []
        for (measurement, _), prediction in zip(jobs, self.try_all(jobs, with_slopes)):
            if isinstance(prediction, str):
                raise InputError(f"{measurement.label} cannot be simulated: {prediction}")
            predictions.append(prediction)
        return predictions

    def _run(self, jobs: Sequence[Job], more: Overrides, with_slopes: bool) -> list[Prediction | str]:
        given = loading.given_keys(self.scenario)
        tasks = [Task(given, m.overrides | more, profile.model_dump() if profile else None) for m, profile in jobs]
        found: list[Prediction | str] = [""] * len(jobs)
        self._asked += len(jobs)
        for n, outcome in self._workers.as_finished(tasks, _simulate_with_slopes if with_slopes else _simulate):
            reason = outcome.get("reason") or _why_not_comparable(jobs[n][0], outcome["summary"])
            if reason:
                found[n] = reason
            else:
                found[n] = Prediction(outcome["summary"], tasks[n].overrides, outcome["load"], outcome["slopes"])
            self._done += 1
            if self._progress:
                self._progress(self._done, self._asked)
        return found


def files_read(scenario: Scenario, measurements: Sequence[Measurement]) -> list[Path]:
    """What a worker on another machine needs."""
    keys = [leaf for measurement in measurements for leaf in loading.leaves(measurement.overrides)]
    named = {Path(value) for _, value in keys if isinstance(value, str) and Path(value).is_absolute()}
    in_folders = {file for path in named for file in path.glob("*.json")}
    return sorted(path for path in {*loading.files_named(scenario), *named, *in_folders} if path.is_file())


def _why_not_comparable(measurement: Measurement, summary: Summary) -> str:
    has_figures = all(figure_of(summary, name) for name in measurement.figures)
    if has_figures and not (measurement.is_table_row and summary["rejected"]):
        return ""
    rejections = "; ".join(f"{count:,} rejected: {why}" for why, count in summary["rejections"].items())
    return f"its requests gave no figure to compare ({rejections or 'one-token outputs'})."


def _simulate_with_slopes(task: Task) -> _Outcome:
    return _simulate(task, StepRecorder())


def _simulate(task: Task, recorder: StepRecorder | None = None) -> _Outcome:
    with captured_log() as warnings:
        try:
            scenario = loading.build(task.scenario, task.overrides, "scenario", "point")
            skipped = _waves_to_skip(scenario.workload)
            clients = scenario.workload.max_concurrency or 0
            if skipped:
                scenario.workload.num_prompts -= skipped * clients
            setup = resolve(scenario, Profile.model_validate(task.profile) if task.profile else None)
            run = Simulation(setup, observers=[recorder] if recorder else []).run()
        except InputError as error:
            return {"reason": " ".join(str(error).split())}
    result = Result(run)
    weights = np.ones(len(run.requests), np.int64)
    if skipped:
        weights[-2 * clients : -clients] += skipped
        _weigh_latencies(result, weights)
    outcome = _Outcome(summary=result.summary, warnings=warnings)
    if result.summary["completed"]:
        outcome["load"] = load_of(run, result.latencies)
        has_frontend = scenario.frontend.latency_ms is None
        outcome["slopes"] = slopes_of(run, recorder, weights, has_frontend) if recorder else {}
    return outcome


def _waves_to_skip(workload: Workload) -> int:
    """A large closed loop's middle waves are alike, so the last but one stands for several."""
    clients = workload.max_concurrency
    if not clients or workload.trace or workload.requests or workload.prompts or workload.request_rate < np.inf:
        return 0
    return max(0, workload.num_prompts - max(_MOST_REQUESTS, _FEWEST_WAVES * clients)) // clients


def _weigh_latencies(result: Result, weights: NDArray[np.int64]) -> None:
    """Changes the figures that a measurement may have."""
    summary = result.summary
    ttft, tpot, e2el = (
        statistics(np.repeat(result.latencies.ms[f"{n}_ms"], weights)) for n in ("ttft", "tpot", "e2el")
    )
    summary["prediction_interval"] = prediction_interval(result.simulation, result.latencies, ttft.mean, tpot.mean)
    summary["mean_ttft_ms"] = ttft.mean
    summary["p99_ttft_ms"] = ttft.p99
    summary["mean_tpot_ms"] = tpot.mean
    summary["mean_e2el_ms"] = e2el.mean
