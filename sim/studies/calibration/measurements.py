"""Reads measurements from benchmark results, request logs and tables."""

import json
import statistics
from pathlib import Path

import numpy as np

from sim.core import limits
from sim.core.errors import InputError
from sim.cost.hardware import load_hardware
from sim.cost.model_config import choose_model, preset_name
from sim.io import files
from sim.io.documents import Document, Overrides
from sim.io.table import Table, read_table
from sim.scenario.engine_file import FILE_KEYS, read_engine
from sim.scenario.schema import Scenario
from sim.studies.calibration.closed_loops import REQUIRED_COLUMNS, closed_loop_rows
from sim.studies.calibration.measurement import Measurement, keys_set, positive, unless_set

_FIGURES = ("mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "mean_e2el_ms")


def read_measurements(scenario: Scenario, paths: list[Path]) -> list[Measurement]:
    """What the data says of its setting overrides the scenario; what it only suggests yields to the scenario."""
    measurements = []
    for path in paths:
        file = path / "requests.jsonl" if path.is_dir() else path
        with files.open_text(file) as stream:
            table = read_table(file, stream, lambda names: names >= set(REQUIRED_COLUMNS))
            if table.document is None:
                measurements += closed_loop_rows(scenario, file, table)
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


def _benchmark(scenario: Scenario, path: Path, result: Document) -> Measurement:
    figures = {name: positive(result[name], f"{path}: {name}") for name in _FIGURES if result.get(name)}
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
        count = positive(result.get("completed"), f"{path}: completed")
        workload["num_prompts"] = round(count)
        for side in ("input", "output"):
            total = positive(result.get(f"total_{side}_tokens"), f"{path}: total_{side}_tokens")
            mean, exact = round(total / count), total % count == 0
            workload[f"{side}_len"] = mean if exact else [mean - mean // 9, mean + mean // 9]
    xpu = load_hardware(scenario.hardware).xpu
    suggested = {"engine.scheduler": "fastdeploy" if "infer_input_lens" in result or xpu else "vllm"}
    overrides: Overrides = {"workload": workload}
    if isinstance(named := result.get("model_id"), str) and not read_engine(scenario.engine).model:
        given = scenario.model if "model" in scenario.model_fields_set else None
        overrides["model"], quantization = choose_model(given, named, str(path))
        if quantization:
            suggested["engine.quantization"] = quantization
    ttfts = [1e3 * t for t in result.get("ttfts") or [] if isinstance(t, int | float) and t > 0]
    return Measurement(path.stem, "", overrides | unless_set(keys_set(scenario), suggested), figures, ttfts)


def _request_log(scenario: Scenario, path: Path, table: Table) -> Measurement:
    """Times taken inside the engine, so there is no front end."""
    ttft, tpot, e2el = [], [], []
    for line, row in table.rows:
        names = ("queued_ts", "first_token_ts", "last_token_ts", "output_toks")
        queued, first, last, tokens = (
            positive(row.get(n.replace("_", "")), f"{path}, line {line}: {n}") for n in names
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
    return Measurement(path.absolute().parent.name, "", unless_set(keys_set(scenario), suggested), figures, ttft)
