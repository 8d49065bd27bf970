"""Logs with a line for each request. Their times are taken inside the engine, so there is no front end."""

import re
from pathlib import Path
from typing import NamedTuple

from sim.core.errors import InputError, log
from sim.cost.model_names import preset_name
from sim.io import files, markup
from sim.io.bad_rows import BadRows
from sim.io.documents import Overrides
from sim.io.table import Table
from sim.scenario.engine_file import FILE_KEYS
from sim.scenario.schema import Scenario
from sim.studies.calibration.measurement import (
    Measurement,
    acceptance_keys,
    keys_set,
    latency_figures,
    positive,
    unless_set,
)
from sim.workload.fastdeploy_log import logged_requests

_POOL = re.compile(r"Reset block num, the total_block_num:\s*([1-9]\d{0,8})\b")
_ACCEPTANCE = re.compile(r"Single head accept ratio: \[([\d.,e\s-]+)\]")


class _Timing(NamedTuple):
    ttft_s: float
    e2e_s: float
    output_len: float


def vllm_request_log(scenario: Scenario, path: Path, table: Table) -> Measurement:
    timings = []
    for line, row in table.rows:
        names = ("queued_ts", "first_token_ts", "last_token_ts", "output_toks")
        queued, first, last, tokens = (
            positive(row.get(name.replace("_", "")), f"{path}, line {line}: {name}") for name in names
        )
        timings.append(_Timing(first - queued, last - queued, tokens))
    meta = markup.read_mapping(path.with_name("meta.json")) if path.with_name("meta.json").exists() else {}
    kwargs = meta["engine_kwargs"] if isinstance(meta.get("engine_kwargs"), dict) else {}
    suggested = {f"engine.{name}": value for name, value in kwargs.items() if name in FILE_KEYS}
    suggested |= {"engine.scheduler": "vllm", "frontend.latency_ms": 0, "workload.trace": str(path.absolute())}
    if preset_name(str(meta.get("model"))):
        suggested["model"] = meta["model"]
    return _measurement(path.absolute().parent.name, unless_set(keys_set(scenario), suggested), timings, path)


def fastdeploy_log(scenario: Scenario, path: Path, bad_rows: BadRows) -> Measurement:
    requests = sorted(logged_requests(path, bad_rows), key=lambda request: request.arrival_s)
    timings = [_Timing(each.queue_s + each.ttft_s, each.queue_s + each.e2e_s, each.output_len) for each in requests]
    suggested: Overrides = {"engine.scheduler": "fastdeploy", "frontend.latency_ms": 0}
    blocks, ratios = _reported(path)
    if blocks:
        suggested["engine.num_gpu_blocks_override"] = blocks
    if ratios:
        suggested |= acceptance_keys(scenario, "accept_ratio_per_head", ratios, str(path))
    if not _has_queue_times(path):
        log.warning(f"{path}: has no TTFT_S, so its TTFT leaves out the time in the queue.")
    workload: Overrides = {"trace": str(path.absolute())}
    if bad_rows.skip:
        workload["skip_bad_rows"] = True
    overrides = {"workload": workload} | unless_set(keys_set(scenario), suggested)
    return _measurement(path.stem, overrides, timings, path)


def _has_queue_times(path: Path) -> bool:
    with files.open_text(path) as stream:
        return any("TTFT_S=" in line for line in stream)


def _reported(path: Path) -> tuple[int | None, list[float]]:
    """The last pool size and acceptance. The acceptance has a log of its own, beside the main one."""
    blocks = None
    ratios: list[float] = []
    beside = path.with_name("speculate.log")
    for file in [path, *([beside] if beside.is_file() else [])]:
        with files.open_text(file) as stream:
            for number, line in enumerate(stream, 1):
                if "total_block_num" in line and (found := _POOL.search(line)):
                    blocks = int(found[1])
                elif "accept ratio" in line and (found := _ACCEPTANCE.search(line)):
                    try:
                        ratios = [float(word) for word in found[1].split(",")]
                    except ValueError:
                        raise InputError(f"{file}, line {number}: its ratios are not numbers. Remove it.") from None
    return blocks, ratios


def _measurement(label: str, overrides: Overrides, timings: list[_Timing], path: Path) -> Measurement:
    ttfts_ms = [1e3 * timing.ttft_s for timing in timings]
    tpots_ms = [1e3 * (each.e2e_s - each.ttft_s) / (each.output_len - 1) for each in timings if each.output_len > 1]
    figures = latency_figures(ttfts_ms, tpots_ms, [1e3 * timing.e2e_s for timing in timings])
    if not figures:
        raise InputError(f"{path}: every latency in it is 0. Give a log of requests that the engine served.")
    return Measurement(label, "", overrides, figures, ttfts_ms)
