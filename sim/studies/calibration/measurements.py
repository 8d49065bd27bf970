"""Measured results, each as the settings that reproduce it and the figures that it showed."""

import json
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sim.core import limits
from sim.core.errors import InputError, brief
from sim.cost.hardware import load_hardware
from sim.cost.model_config import choose_model, preset_name
from sim.io import files, values
from sim.io.documents import Document, Overrides
from sim.io.table import Table, number_column, plain, read_table
from sim.scenario import loading
from sim.scenario.engine_file import FILE_KEYS, read_engine
from sim.scenario.schema import Scenario

_SWEEP_COLUMNS = ("inputlen", "outputlen", "concurrency")
_FIGURES = ("mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "mean_e2el_ms")
# A sweep's row gives nominal lengths only. With equal lengths its clients would move in lockstep, which real ones
# do not, so lengths are drawn from this share up, as the usual benchmark scripts do.
_SHORTEST_SHARE, _REQUESTS_PER_CLIENT = 0.8, 10


@dataclass
class Measurement:
    label: str
    group: str  # cross-validation leaves out one group at a time
    overrides: Overrides
    figures: dict[str, float]
    ttfts_ms: list[float] = field(default_factory=list)  # by request, where the data has them


def read_measurements(scenario: Scenario, paths: list[Path]) -> list[Measurement]:
    """What the data says of its setting overrides the scenario; what it only suggests yields to the scenario."""
    measurements = []
    for path in paths:
        file = path / "requests.jsonl" if path.is_dir() else path
        with files.open_text(file) as stream:
            table = read_table(file, stream, lambda names: names >= set(_SWEEP_COLUMNS))
            if table.document is None:
                measurements += _sweep_rows(scenario, file, table)
            elif "first_token_ts" in table.document:
                measurements.append(_request_log(scenario, file, table))
            else:
                try:
                    measurements += [_benchmark(scenario, file, result) for result in _documents(file)]
                except InputError:
                    raise
                except (TypeError, ValueError, RecursionError) as error:
                    raise InputError(f"{file}: a value is not what a benchmark writes ({error}). Mend it.") from None
    for measurement in measurements:
        measurement.overrides |= {"mode": "timing", "faults": []}
    return measurements


def _documents(path: Path) -> list[Document]:
    """One result, or several that were appended to one file."""
    text = files.read_text(path, limits.JSON_BYTES)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        try:
            document = [json.loads(line) for line in text.splitlines() if line.strip()]
        except json.JSONDecodeError:
            raise InputError(f"{path}, line {error.lineno}: {error.msg}. Mend the JSON.") from None
    return [item for item in (document if isinstance(document, list) else [document]) if isinstance(item, dict)]


def _unless_set(scenario: Scenario, suggestions: Overrides) -> Overrides:
    given = loading.given_keys(scenario)
    given["engine"] = loading.given_keys(read_engine(scenario.engine).engine)

    def is_set(dotted: str) -> bool:
        section, _, name = dotted.rpartition(".")
        return name in (given.get(section, {}) if section else given)

    return {dotted: value for dotted, value in suggestions.items() if not is_set(dotted)}


def _positive(value: Any, where: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < 1e15:
        raise InputError(f"{where} is {brief(value)}. Give a number above 0.")
    return number


def _sweep_rows(scenario: Scenario, path: Path, table: Table) -> list[Measurement]:
    measurements = []
    rows = [(line, {name: value.strip() for name, value in row.items() if value.strip()}) for line, row in table.rows]
    latencies: dict[int, dict[str, float]] = {line: {} for line, _ in rows}
    for name in ("ttft_ms", "tpot_ms", "mean_ttft_ms", "mean_tpot_ms"):
        filled = [(line, row) for line, row in rows if plain(name) in row]
        for (line, _), ms in zip(filled, number_column(path, filled, name)):
            latencies[line].setdefault(
                f"mean_{name.removeprefix('mean_')}", _positive(ms, f"{path}, line {line}: {name}")
            )
    for line, row in rows:
        where = f"{path}, line {line}"
        try:
            prompt, output, clients = (values.count(row.get(name), table.delimiter) for name in _SWEEP_COLUMNS)
            size = values.count(row["tensorparallelsize"]) if "tensorparallelsize" in row else None
        except values.BadValue as error:
            raise InputError(f"{where}: a length, size or concurrency {error}.") from None
        stated = {"model": row.get("model"), "hardware": row.get("hardware"), "engine.tensor_parallel_size": size}
        if not preset_name(row.get("model", "")) and "model" in scenario.model_fields_set:
            del stated["model"]  # the user's own name for the model that the scenario describes
        if Path(scenario.hardware).is_absolute():
            del stated["hardware"]
        overrides = {key: value for key, value in stated.items() if value} | {
            "engine.quantization": row.get("precision", scenario.engine.quantization),
            "workload": {
                "input_len": [math.ceil(_SHORTEST_SHARE * prompt), prompt],
                "output_len": [math.ceil(_SHORTEST_SHARE * output), output],
                "num_prompts": _REQUESTS_PER_CLIENT * clients,
                "max_concurrency": clients,
            },
        }
        xpu = load_hardware(str(overrides.get("hardware", scenario.hardware))).xpu
        suggested = {"engine.scheduler": "fastdeploy" if xpu else "vllm", "engine.max_num_seqs": max(256, clients)}
        if row.get("precision", "").lower() == "fp8":
            suggested["engine.kv_cache_dtype"] = "fp8"
        if not (figures := latencies[line]):
            raise InputError(f"{where}: has neither ttft_ms nor tpot_ms. Add what was measured.")
        group = " ".join(filter(None, (row.get("model"), row.get("hardware"), f"tp{size}" if size else "")))
        label = f"{group} {prompt}/{output} x{clients}".strip()
        measurements.append(Measurement(label, group, overrides | _unless_set(scenario, suggested), figures))
    if not measurements:
        raise InputError(
            f"{path}: found no measurements. Give a benchmark's JSON result, a folder with requests.jsonl, or a CSV "
            "with the columns input_len, output_len, concurrency, ttft_ms and tpot_ms."
        )
    return measurements


def _benchmark(scenario: Scenario, path: Path, result: Document) -> Measurement:
    figures = {name: _positive(result[name], f"{path}: {name}") for name in _FIGURES if result.get(name)}
    if not figures:
        raise InputError(f"{path}: has no mean_ttft_ms or mean_tpot_ms. Give a benchmark's result file.")
    workload: Document = {"max_concurrency": result.get("max_concurrency")}
    if not result.get("start_times"):
        workload |= {
            "request_rate": float(result.get("request_rate") or "inf"),
            "burstiness": result.get("burstiness", 1),
        }
    if "output_lens" in result and len(_documents(path)) == 1:
        workload["trace"] = str(path.absolute())
    else:
        count = _positive(result.get("completed"), f"{path}: completed")
        workload["num_prompts"] = round(count)
        for side in ("input", "output"):
            total = _positive(result.get(f"total_{side}_tokens"), f"{path}: total_{side}_tokens")
            mean, exact = round(total / count), total % count == 0
            workload[f"{side}_len"] = mean if exact else [mean - mean // 9, mean + mean // 9]
    xpu = load_hardware(scenario.hardware).xpu
    suggested = {"engine.scheduler": "fastdeploy" if "infer_input_lens" in result or xpu else "vllm"}
    overrides: Overrides = {"workload": workload}
    if isinstance(named := result.get("model_id"), str) and not read_engine(scenario.engine).model:
        given = scenario.model if "model" in scenario.model_fields_set else None
        overrides["model"] = choose_model(given, named, str(path), scenario.model)
    ttfts = [1e3 * t for t in result.get("ttfts") or [] if isinstance(t, int | float) and t > 0]
    return Measurement(path.stem, "", overrides | _unless_set(scenario, suggested), figures, ttfts)


def _request_log(scenario: Scenario, path: Path, table: Table) -> Measurement:
    """Times taken inside the engine, so there is no front end."""
    ttft, tpot, e2el = [], [], []
    for line, row in table.rows:
        names = ("queued_ts", "first_token_ts", "last_token_ts", "output_toks")
        queued, first, last, tokens = (
            _positive(row.get(n.replace("_", "")), f"{path}, line {line}: {n}") for n in names
        )
        ttft.append(1e3 * (first - queued))
        e2el.append(1e3 * (last - queued))
        tpot += [1e3 * (last - first) / (tokens - 1)] if tokens > 1 else []
    measured = (
        statistics.fmean(ttft),
        float(np.percentile(ttft, 99)),
        statistics.fmean(tpot or [0]),
        statistics.fmean(e2el),
    )
    meta = files.read_mapping(path.with_name("meta.json")) if path.with_name("meta.json").exists() else {}
    kwargs = meta["engine_kwargs"] if isinstance(meta.get("engine_kwargs"), dict) else {}
    suggested = {f"engine.{name}": value for name, value in kwargs.items() if name in FILE_KEYS}
    suggested |= {"engine.scheduler": "vllm", "frontend.latency_ms": 0, "workload.trace": str(path.absolute())}
    if preset_name(str(meta.get("model"))):
        suggested["model"] = meta["model"]
    figures = {name: value for name, value in zip(_FIGURES, measured) if value > 0}
    return Measurement(path.absolute().parent.name, "", _unless_set(scenario, suggested), figures, ttft)
