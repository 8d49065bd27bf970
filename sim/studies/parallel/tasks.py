"""One run of many, as plain data in and out, so that any process or machine can do it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from sim.assembly.setup import Setup, resolve
from sim.assembly.simulation import Simulation, build_workload
from sim.checks.findings import ListedFinding
from sim.core.errors import InputError, log
from sim.cost.hardware import Profile
from sim.io.documents import Document, Overrides
from sim.results.latencies import Latencies
from sim.results.result import Result
from sim.results.summary import Summary, findings_of
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.workload.build import Requests

_last_workload: dict[object, Requests] = {}


class Task(NamedTuple):
    scenario: Document  # its given keys
    overrides: Overrides
    profile: Document | None = None


class Load(TypedDict):
    """Some of a run's requests, with their mean lengths."""

    requests: int
    rate: float | None
    input_len: int
    output_len: int


class WorstMinute(TypedDict):
    start_s: int
    requests: int
    missed: int


class SloDetail(TypedDict):
    """What a plan needs beyond the summary."""

    busiest_minute: Load
    if_slower: float  # attainment, if latencies are higher by the cost model's error
    if_faster: float
    by_bound: dict[str, float]
    offered_rate: float | None  # None if all requests are sent at once
    worst_minute: WorstMinute


class Outcome(TypedDict, total=False):
    """`summary`, `slo` and `warnings`; or only `reason`, if the point cannot run."""

    summary: Summary
    slo: SloDetail | None  # None without an SLO
    warnings: list[str]  # `Workers` logs and removes them
    reason: str


def findings_in(outcome: Outcome) -> list[ListedFinding]:
    """A point that could not run has none."""
    return findings_of(outcome["summary"]) if "summary" in outcome else []


def run_here(scenario: Scenario, overrides: Overrides) -> Result:
    """One run in this process, for a study that needs more than its summary."""
    return Result(Simulation(resolve(loading.override(scenario, overrides))).run())


def run_task(task: Task) -> Outcome:
    with captured_log() as warnings:
        try:
            scenario = loading.build(task.scenario, task.overrides, "scenario", "point")
            setup = resolve(scenario, Profile.model_validate(task.profile) if task.profile else None)
            result = Result(Simulation(setup, _workload(scenario)).run())
        except InputError as error:
            return {"reason": " ".join(str(error).split())}
    return {"summary": result.summary, "slo": _slo_detail(result, setup), "warnings": warnings}


def _workload(scenario: Scenario) -> Requests:
    """Points mostly share their workload, so a worker reads a trace once."""
    path = scenario.workload.trace or scenario.workload.prompts
    if not path or not os.path.isfile(path):
        return build_workload(scenario)
    key = (scenario.seed, scenario.numerics.model, repr(scenario.workload), os.stat(path).st_mtime_ns)
    if key not in _last_workload:
        _last_workload.clear()
        _last_workload[key] = build_workload(scenario)
    return _last_workload[key]


def _slo_detail(result: Result, setup: Setup) -> SloDetail | None:
    latencies = result.latencies
    bounds = result.scenario.slo.bounds
    if not bounds:
        return None
    errors = {name: setup.standing["ttft_error" if name == "ttft_ms" else "tpot_error"] for name in bounds}

    def attainment(direction: int) -> float:
        missed = [latencies.ms[name] * (1 + errors[name]) ** direction > ms for name, ms in bounds.items()]
        return float((latencies.completed & ~np.any(missed, 0)).mean())

    minutes, inverse, sent = np.unique(latencies.sent_ns // (60 * 10**9), return_inverse=True, return_counts=True)
    misses = np.bincount(inverse, ~latencies.meets_slo)
    strain = np.nan_to_num(np.fmax.reduce([latencies.ms[name] / ms for name, ms in bounds.items()]))
    worst = np.lexsort((np.bincount(inverse, strain) / sent, misses))[-1]
    busiest = (inverse == sent.argmax()) & latencies.completed
    return {
        "busiest_minute": _load(latencies, busiest),
        "if_slower": attainment(1),
        "if_faster": attainment(-1),
        "by_bound": {name: float(within.mean()) for name, within in latencies.within.items()},
        "offered_rate": _rate(latencies.sent_ns),
        "worst_minute": {
            "start_s": 60 * int(minutes[worst]),
            "requests": int(sent[worst]),
            "missed": int(misses[worst]),
        },
    }


def _rate(sent_ns: NDArray[np.int64]) -> float | None:
    return (len(sent_ns) - 1) / span * 1e9 if len(sent_ns) and (span := int(np.ptp(sent_ns))) else None


def _load(latencies: Latencies, chosen: NDArray[np.bool_]) -> Load:
    count = max(1, int(chosen.sum()))
    return Load(
        requests=count,
        rate=_rate(latencies.sent_ns[chosen]),
        input_len=int(latencies.input_len[chosen].sum()) // count,
        output_len=int(latencies.output_len[chosen].sum()) // count,
    )


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """Many runs say the same things, so their caller says each once."""
    messages: list[str] = []

    def capture(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    log.addFilter(capture)
    try:
        yield messages
    finally:
        log.removeFilter(capture)
