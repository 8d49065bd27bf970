"""One run of many, as plain data in and out, so that any process or machine can do it."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

from sim.assembly.setup import Setup, resolve
from sim.assembly.simulation import Simulation, build_workload
from sim.checks.findings import ListedFinding
from sim.core.errors import InputError, log
from sim.cost.coefficients import Profile
from sim.io.documents import Document, Overrides
from sim.results.result import Result
from sim.results.slowdown import Slowdown
from sim.results.summary import Summary, findings_of
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.parallel.early_stop import EarlyStop, SloMissed
from sim.studies.parallel.slo_detail import SloDetail, slo_detail
from sim.workload.build import Requests

OUT_OF_MEMORY = "it ran out of memory, or its worker was killed. Use fewer requests, fewer --jobs or more memory."

_last_workload: dict[object, Requests] = {}


class Probe(NamedTuple):
    """How a plan wants a run made. Its outcome has `slo`, and no warnings: most of a plan's runs are discarded."""

    workload: Callable[[Requests], Requests] | None = None  # changes the scenario's
    stop_at: Slowdown | None = None  # stop once the SLO cannot be met with latencies higher by these factors


class Task(NamedTuple):
    scenario: Document  # its given keys
    overrides: Overrides
    profile: Document | None = None
    probe: Probe | None = None


class Outcome(TypedDict, total=False):
    """`summary` and `warnings`; or only `reason`, if the point cannot run; or only the last two."""

    summary: Summary
    slo: SloDetail  # for a `Probe`
    warnings: list[str]  # `Workers` logs and removes them
    reason: str
    stopped_at: float  # the attainment so far, when a `Probe` stopped the run
    stopped_by: str  # what befell most of the requests that missed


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
            if task.probe:
                return _probed(setup, _workload(scenario), task.probe)
            result = Result(Simulation(setup, _workload(scenario)).run())
        except InputError as error:
            return {"reason": " ".join(str(error).split())}
        except MemoryError:
            _last_workload.clear()
            return {"reason": OUT_OF_MEMORY}
    return {"summary": result.summary, "warnings": warnings}


def _probed(setup: Setup, workload: Requests, probe: Probe) -> Outcome:
    simulation = Simulation(setup, probe.workload(workload) if probe.workload else workload)
    try:
        result = Result(simulation.run(EarlyStop(simulation, probe.stop_at) if probe.stop_at else None))
    except SloMissed as stop:
        return {"stopped_at": stop.args[0], "stopped_by": stop.args[1]}
    return {"summary": result.summary, "slo": slo_detail(result)}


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
