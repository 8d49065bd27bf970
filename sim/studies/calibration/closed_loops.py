"""A table of closed-loop runs, one in each row, with the deployment of each."""

from pathlib import Path

from sim.core.errors import InputError
from sim.cost.model_names import preset_name
from sim.io import values
from sim.io.documents import Document, Overrides
from sim.io.table import Table, number_column, plain
from sim.scenario.schema import Scenario
from sim.studies.calibration import conventions
from sim.studies.calibration.conventions import Row
from sim.studies.calibration.measurement import Measurement, keys_set, positive, unless_set

REQUIRED_COLUMNS = ("inputlen", "outputlen", "concurrency")
_LAYOUT = {"tensor_parallel_size": "tp", "pipeline_parallel_size": "pp", "data_parallel_size": "dp"}
_LAYOUT |= {"expert_parallel_size": "ep"}
_COUNTS = (
    *("input_len", "output_len", "concurrency", "replicas", "prefill_replicas"),
    *(prefix + name for prefix in ("", "prefill_") for name in _LAYOUT),
)
_SCHEDULERS = {"tensorrtllm": "trtllm", "tensorrt": "trtllm", "trt": "trtllm"}


def closed_loop_rows(scenario: Scenario, path: Path, table: Table) -> list[Measurement]:
    rows = [(line, {name: value.strip() for name, value in row.items() if value.strip()}) for line, row in table.rows]
    if not rows:
        raise InputError(
            f"{path}: found no measurements. Give a benchmark's JSON result, a folder with requests.jsonl, or a CSV "
            "with the columns input_len, output_len, concurrency, ttft_ms and tpot_ms."
        )
    latencies = _latencies(path, rows)
    given = keys_set(scenario)
    # A table of one model or card may use the user's own name for the one that the scenario describes.
    models, cards = ({row.get(column, "") for _, row in rows} for column in ("model", "hardware"))
    ignored = set()
    if "model" in given and len(models) == 1 and not preset_name(min(models)):
        ignored.add("model")
    if Path(scenario.hardware).is_absolute() and len(cards) == 1:
        ignored.add("hardware")

    measurements = []
    for line, row in rows:
        if not latencies[line]:
            raise InputError(f"{path}, line {line}: has neither ttft_ms nor tpot_ms. Add what was measured.")
        counts = _counts(row, table.delimiter, f"{path}, line {line}")
        stated = {key: value for key, value in _stated(row, counts).items() if key not in ignored}
        suggested = conventions.usual_settings(row, stated, counts, str(stated.get("hardware", scenario.hardware)))
        if scenario.profile:  # it holds only for the way of scheduling that it was fitted with
            suggested.pop("engine.async_scheduling", None)
        group = _deployment_label(row, counts)
        label = f"{group} {counts['input_len']}/{counts['output_len']} x{counts['concurrency']}".strip()
        overrides = unless_set(given, suggested) | stated
        measurements.append(Measurement(label, group, overrides, latencies[line], is_table_row=True))
    return measurements


def _latencies(path: Path, rows: list[tuple[int, Row]]) -> dict[int, dict[str, float]]:
    latencies: dict[int, dict[str, float]] = {line: {} for line, _ in rows}
    for name in ("ttft_ms", "tpot_ms", "mean_ttft_ms", "mean_tpot_ms"):
        filled = [(line, row) for line, row in rows if plain(name) in row]
        for (line, _), ms in zip(filled, number_column(path, filled, name)):
            figure = f"mean_{name.removeprefix('mean_')}"
            latencies[line].setdefault(figure, positive(ms, f"{path}, line {line}: {name}"))
    return latencies


def _counts(row: Row, delimiter: str, where: str) -> dict[str, int]:
    counts = {}
    for name in _COUNTS:
        if plain(name) in row or plain(name) in REQUIRED_COLUMNS:
            try:
                counts[name] = values.count(row.get(plain(name)), delimiter)
            except values.BadValue as error:
                raise InputError(f"{where}: {name} {error}.") from None
    return counts


def _layout(counts: dict[str, int], prefix: str) -> Document:
    keys: Document = {name: counts[prefix + name] for name in _LAYOUT if prefix + name in counts}
    if keys.get("expert_parallel_size") == 1 and keys.get("data_parallel_size", 1) == 1:
        keys |= {"expert_parallel_size": None, "enable_expert_parallel": False}
    return keys


def _stated(row: Row, counts: dict[str, int]) -> Overrides:
    """What the row says. It overrides the scenario."""
    scheduler = plain(row.get("scheduler", ""))
    named = {
        "model": row.get("model"),
        "hardware": row.get("hardware"),
        "engine.quantization": row.get("precision"),
        "engine.scheduler": _SCHEDULERS.get(scheduler, scheduler),
    }
    stated: Overrides = {key: value for key, value in named.items() if value}
    stated |= {f"engine.{name}": value for name, value in _layout(counts, "").items()}
    stated |= {f"cluster.{name}": counts[name] for name in ("replicas", "prefill_replicas") if name in counts}
    if counts.get("prefill_replicas"):
        stated |= {f"cluster.prefill.{name}": value for name, value in _layout(counts, "prefill_").items()}
    stated["workload"] = conventions.workload(row, counts)
    return stated


def _deployment_label(row: Row, counts: dict[str, int]) -> str:
    def layout(prefix: str) -> list[str]:
        sizes = {short: counts.get(prefix + name, 0) for name, short in _LAYOUT.items()}
        replicas = counts.get(f"{prefix}replicas", 1)
        words = [f"{short}{size}" for short, size in sizes.items() if size > 1 or (short, size) == ("tp", 1)]
        return [f"{replicas} x", *words] if replicas > 1 else words

    words = [row.get("model"), row.get("hardware")]
    if "scheduler" in row:
        words += [row["scheduler"], row.get("precision")]
    words += layout("")
    if counts.get("prefill_replicas"):
        words += ["+ prefill", *layout("prefill_")]
    return " ".join(filter(None, words))
