"""A grid of runs, and its rows."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from sim.core import limits
from sim.core.errors import InputError, log
from sim.executors.timing import acceptance_by_position
from sim.io.documents import Overrides
from sim.results import folder
from sim.results.summary import findings_of, passed
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Scenario
from sim.studies.parallel.tasks import OUT_OF_MEMORY, Outcome, Task, run_task
from sim.studies.parallel.workers import Workers
from sim.studies.search.points import SweepRow, SweepSummary, summarise_points
from sim.studies.search.store import FORMAT_VERSION, Store

DRAFT_LENGTH = "engine.speculative_config.num_speculative_tokens"
_CHECK_KEYS = ("diverged_requests", "max_logit_error", "output_digest")


class SweepResult(NamedTuple):
    rows: list[SweepRow]
    summary: SweepSummary
    reused: int


def grid_points(grid: dict[str, list[Any]], where: str, runs_each: int = 1) -> list[Overrides]:
    for dotted in grid:
        loading.check_key(dotted, where)
    if (runs := math.prod(map(len, grid.values())) * runs_each) > limits.GRID_RUNS:
        raise InputError(f"{where}: {runs:,} runs are over the limit of {limits.GRID_RUNS:,}. Use fewer values.")
    return [dict(zip(grid, values)) for values in itertools.product(*grid.values())]


def acceptance_across_lengths(scenario: Scenario, grid: dict[str, list[Any]]) -> list[float] | None:
    """If the grid varies the draft length and the scenario has only a mean for its own: that mean by position."""
    lengths = {k for k in grid.get(DRAFT_LENGTH, []) if type(k) is int and 0 < k <= 16}
    if scenario.mode != "timing" or not lengths or any(".accept" in dotted for dotted in grid):
        return None
    draft = read_engine(scenario.engine).engine.speculation
    if not draft or draft.acceptance_keys in ([], ["acceptance"]) or lengths == {draft.num_speculative_tokens}:
        return None
    first = acceptance_by_position(draft)[0]
    return [round(first**position, 4) for position in range(1, max(*lengths, draft.num_speculative_tokens) + 1)]


def run_sweep(
    scenario: Scenario,
    out: str | os.PathLike[str] | None,
    jobs: int | None = None,
    cluster: str | None = None,
    force: bool = False,
    dashboard: bool = True,
    progress: Callable[[int, int], None] | None = None,
    isolate: bool = False,
) -> SweepResult:
    grid, seeds, given = scenario.sweep.grid, scenario.sweep.seeds, loading.given_keys(scenario)
    if not grid and seeds == 1:
        raise InputError("sweep.grid is empty. Give it values, as in sweep: {grid: {engine.max_num_seqs: [16, 64]}}.")
    points = grid_points(grid, "sweep.grid", seeds)
    if not all(type(seed) is int for seed in grid.get("seed", [])):
        raise InputError("sweep.grid: seed takes whole numbers.")
    if acceptance := acceptance_across_lengths(scenario, grid):
        log.warning(
            "sweep.grid: every draft length gets the same mean acceptance length, which favours short drafts. "
            f"Give engine.speculative_config.acceptance by position instead, such as {acceptance}."
        )
    base = {name: value for name, value in given.items() if name not in ("sweep", "plan")}
    tasks = [Task(base, p | {"seed": p.get("seed", scenario.seed) + n}) for p in points for n in range(seeds)]
    inputs = loading.files_named(scenario)
    reservation = nullcontext() if out is None else folder.reserved(Path(out))
    with reservation, Workers(jobs, cluster, inputs, isolate) as workers:
        store = Store(Path(out), given, inputs, force) if out is not None else None
        outcomes = store.finished() if store else {}
        reused = len(outcomes)
        todo = [index for index in range(len(tasks)) if index not in outcomes]
        for n, outcome in workers.as_finished([tasks[index] for index in todo], run_task):
            outcomes[todo[n]] = outcome
            if store and outcome.get("reason") != OUT_OF_MEMORY:  # so the same command tries it again
                store.add(todo[n], outcome)
            if progress:
                progress(len(outcomes), len(tasks))
        rows = _rows([task.overrides for task in tasks], [outcomes[index] for index in range(len(tasks))])
        summary = _summary(points, rows, outcomes.values())
        if store:
            store.finish(rows, summary, dashboard)
    return SweepResult(rows, summary, reused)


def _summary(points: list[Overrides], rows: list[SweepRow], outcomes: Iterable[Outcome]) -> SweepSummary:
    summaries = [outcome["summary"] for outcome in outcomes if "summary" in outcome]
    return {
        "format_version": FORMAT_VERSION,
        "kind": "sweep",
        **summarise_points(points, rows),
        "notes": sorted({note for run in summaries for note in run.get("notes", [])}),
        "simulated": sorted({f"{run['served_model']} on {run['hardware']} ({run['scheduler']})" for run in summaries}),
    }


def _rows(settings: list[Overrides], outcomes: list[Outcome]) -> list[SweepRow]:
    summaries = [outcome["summary"] for outcome in outcomes if "summary" in outcome]
    nested = {key for summary in summaries for key, value in summary.items() if isinstance(value, list | dict)}
    nested |= {"correctness", "spec_decode_per_position_acceptance_rates", "fastdeploy_accept_ratio_per_head", "kind"}
    scalars = [key for key in (summaries[0] if summaries else ()) if key not in nested]
    rows = []
    for swept, outcome in zip(settings, outcomes):
        summary = outcome.get("summary")
        checks: Mapping[str, object] = (summary and summary.get("correctness")) or {}
        row = swept | {"status": "impossible", "reason": outcome.get("reason", ""), "passed": None}
        if summary and passed(summary):
            row |= {"status": "ok", "passed": checks.get("passed")}
        elif summary:
            first = findings_of(summary)[0]
            row |= {"status": "failed", "reason": f"{first['check']}: {first['message']}", "passed": False}
        figures = {key: summary.get(key) if summary else None for key in scalars}
        figures |= {key: checks.get(key) for key in _CHECK_KEYS}
        rows.append(row | {key: value for key, value in figures.items() if key not in row})
    return rows
