"""Reads measurements from benchmark results, request logs and tables."""

from pathlib import Path

from sim.core.errors import log
from sim.io import files
from sim.io.table import read_table
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Scenario
from sim.studies.calibration.benchmark_results import benchmark_results
from sim.studies.calibration.closed_loops import REQUIRED_COLUMNS, closed_loop_rows
from sim.studies.calibration.load_generators import exported_runs
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.request_logs import fastdeploy_log, vllm_request_log
from sim.workload.fastdeploy_log import is_fastdeploy_log
from sim.workload.traces import exports
from sim.workload.traces.formats import bad_rows_of

_IN_A_FOLDER = (
    *("fastdeploy.log", "requests.jsonl", "profile_export.jsonl", "benchmarks.json"),
    *("per_request_lifecycle_metrics.json", "measurements.json"),
)


def read_measurements(scenario: Scenario, paths: list[Path]) -> list[Measurement]:
    """What the data says of its setting overrides the scenario; what it only suggests yields to the scenario."""
    measurements = [measurement for path in paths for measurement in _read(scenario, _file_in(path))]
    for measurement in measurements:
        measurement.overrides |= {"mode": "timing", "faults": []}
    replicas = read_engine(scenario.engine).replicas or 1
    if replicas > 1 and "replicas" not in scenario.cluster.model_fields_set:
        log.warning(
            f"engine.file has {replicas} replicas, so each measured load is spread over them all. "
            "If you measured one server, add --set cluster.replicas=1."
        )
    return measurements


def _file_in(path: Path) -> Path:
    if not path.is_dir():
        return path
    return next((path / name for name in _IN_A_FOLDER if (path / name).is_file()), path / "requests.jsonl")


def _is_header(names: set[str]) -> bool:
    return names >= set(REQUIRED_COLUMNS) or exports.is_export_header(names)


def _read(scenario: Scenario, file: Path) -> list[Measurement]:
    bad_rows = bad_rows_of(file, scenario.workload)
    if runs := exports.yaml_runs(file):
        bad_rows.unit = "request"
        return exported_runs(scenario, file, runs, bad_rows)
    if is_fastdeploy_log(file):
        return [fastdeploy_log(scenario, file, bad_rows)]
    with files.open_text(file) as stream:
        table = read_table(file, stream, _is_header, bad_rows)
        if runs := exports.runs_in(table, bad_rows):
            return exported_runs(scenario, file, runs, bad_rows)
        if table.document is None:
            measurements = closed_loop_rows(scenario, file, table)
        elif "first_token_ts" in table.document:
            measurements = [vllm_request_log(scenario, file, table)]
        else:
            return benchmark_results(scenario, file)
    bad_rows.report(any_good=True)
    return measurements
