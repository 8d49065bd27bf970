"""Reads measurements from benchmark results, request logs and tables."""

from pathlib import Path

from sim.io import files
from sim.io.table import read_table
from sim.scenario.schema import Scenario
from sim.studies.calibration.benchmark_results import benchmark_results
from sim.studies.calibration.closed_loops import REQUIRED_COLUMNS, closed_loop_rows
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.request_logs import fastdeploy_log, vllm_request_log
from sim.workload.fastdeploy_log import is_fastdeploy_log


def read_measurements(scenario: Scenario, paths: list[Path]) -> list[Measurement]:
    """What the data says of its setting overrides the scenario; what it only suggests yields to the scenario."""
    measurements = [measurement for path in paths for measurement in _read(scenario, _file_in(path))]
    for measurement in measurements:
        measurement.overrides |= {"mode": "timing", "faults": []}
    return measurements


def _file_in(path: Path) -> Path:
    if not path.is_dir():
        return path
    return path / "fastdeploy.log" if (path / "fastdeploy.log").is_file() else path / "requests.jsonl"


def _read(scenario: Scenario, file: Path) -> list[Measurement]:
    if is_fastdeploy_log(file):
        return [fastdeploy_log(scenario, file)]
    with files.open_text(file) as stream:
        table = read_table(file, stream, lambda names: names >= set(REQUIRED_COLUMNS))
        if table.document is None:
            return closed_loop_rows(scenario, file, table)
        if "first_token_ts" in table.document:
            return [vllm_request_log(scenario, file, table)]
    return benchmark_results(scenario, file)
