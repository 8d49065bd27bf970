"""A stored run as a Perfetto trace. A folder holds only some steps, so the run is made again, step by step."""

from pathlib import Path
from typing import TypedDict

from sim.assembly.setup import resolve
from sim.assembly.simulation import Progress, Simulation
from sim.core.errors import InputError, log
from sim.core.records import Step
from sim.io import files
from sim.results import folder
from sim.results.perfetto import TraceWriter
from sim.results.summary import FORMAT_VERSION
from sim.scenario import loading
from sim.studies.parallel.tasks import captured_log


class Trace(TypedDict):
    trace: str  # the file
    slices: int
    busy_s: float  # of all replicas
    has_stages: bool


class _Replay:
    def __init__(self, run: Path, allow_code: bool, writer: TraceWriter) -> None:
        scenario = loading.load(run / "scenario.yaml")
        if (code := loading.code_named(scenario)) and not allow_code:
            raise InputError(f"its scenario runs Python code from {' and '.join(code)}, which needs --allow-code.")
        self._writer = writer
        self.simulation = Simulation(resolve(scenario), stepwise=True, observers=[self])

    def on_step(self, step: Step) -> None:
        self._writer.add_step(step, self.simulation.engines[step.replica].replica.graph)


def write_trace(run: Path, path: Path, allow_code: bool, progress: Progress | None) -> Trace:
    all_series = _stored_series(run)
    try:
        with files.replacing(path) as stream, captured_log():
            writer = TraceWriter(stream)
            engines = _Replay(run, allow_code, writer).simulation.run(progress).engines
            stored = [(sum(series["steps"]), sum(series["busy_ns"])) for series in all_series]
            if [(engine.log.steps, engine.log.busy_ns) for engine in engines] != stored:
                raise InputError("its scenario now gives other steps, as after `serve` or an upgrade.")
            writer.close()
        has_stages = True
    except InputError as error:
        log.warning(f"{run}: the trace has merged steps and no stages, since the run cannot be made again: {error}")
        with files.replacing(path) as stream:
            writer = TraceWriter(stream)
            for replica, series in enumerate(all_series):
                writer.add_series(replica, series)
            writer.close()
        has_stages = False
    return Trace(trace=str(path), slices=writer.slices, busy_s=writer.busy_ns / 1e9, has_stages=has_stages)


def _stored_series(run: Path) -> list[dict[str, list[int]]]:
    summary = folder.read_json(run / "summary.json", FORMAT_VERSION)
    if summary.get("kind") != "run" or "recording" in summary:
        raise InputError(f"{run}: is not a run with times. Give a folder that `mixstep run` or `serve` wrote.")
    record = folder.read_json(run / "record.json", FORMAT_VERSION)
    try:
        return [
            {name: list(map(int, series[name])) for name in ("end_ns", "busy_ns", "steps")}
            for series in record["series"]
        ]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{run}: record.json is damaged. Make the run again.") from None
