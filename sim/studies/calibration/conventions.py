"""How a benchmark was probably run, where a table's row does not say. `docs/accuracy.md` lists these rules."""

import math
import re

from sim.cost.hardware import hardware_presets
from sim.io.documents import Document, Overrides

Row = dict[str, str]
"""By column names without case or punctuation."""

# A row gives nominal lengths only. With equal lengths its clients would move in lockstep, which real ones do not,
# so lengths are drawn from this share up, as the usual benchmark scripts do.
_SHORTEST_SHARE = 0.8
_REQUESTS_PER_CLIENT = 10
# One series of public runs did move in lockstep: its TTFT is half the prefill of all its clients' prompts.
_IN_LOCKSTEP = ("nvidia", "sglang", "0.5.1.post1")
_VLLM_ASYNC_SINCE = (0, 14)


def workload(row: Row, counts: dict[str, int]) -> Document:
    prompt, output, clients = counts["input_len"], counts["output_len"], counts["concurrency"]
    origin = (row.get("source"), row.get("scheduler"), row.get("engineversion"))
    shortest = 1 if origin == _IN_LOCKSTEP else _SHORTEST_SHARE
    return {
        "input_len": [math.ceil(shortest * prompt), prompt],
        "output_len": [math.ceil(shortest * output), output],
        "num_prompts": _REQUESTS_PER_CLIENT * clients,
        "max_concurrency": clients,
    }


def usual_settings(row: Row, stated: Overrides, counts: dict[str, int], hardware: str) -> Overrides:
    """What a benchmark's launch line usually has."""
    card = hardware_presets().get(hardware.lower().removesuffix("_sxm"), {})
    scheduler = stated.get("engine.scheduler")
    engines = max(1, counts.get("replicas", 1) * counts.get("data_parallel_size", 1))
    settings: Overrides = {
        "engine.scheduler": "fastdeploy" if card.get("xpu") else "vllm",
        "engine.max_num_seqs": max(256, -(-counts["concurrency"] // engines)),
    }
    if str(stated.get("engine.quantization")).lower() in ("fp8", "fp4"):
        settings["engine.kv_cache_dtype"] = "fp8"
    if scheduler == "trtllm":  # it does not split prompts
        settings["engine.max_num_batched_tokens"] = max(8192, counts["input_len"] + 256)
    if scheduler == "vllm":
        settings["engine.async_scheduling"] = _is_inferencex(row) or _version(row) >= _VLLM_ASYNC_SINCE
    is_split = bool(counts.get("prefill_replicas"))
    if scheduler == "sglang" and _is_inferencex(row) and card.get("family") == "blackwell" and not is_split:
        settings["engine.scheduler_recv_interval"] = 30 if counts["concurrency"] >= 16 else 10
    return settings


def _is_inferencex(row: Row) -> bool:
    """Its launch scripts are public."""
    return row.get("source", "").lower() == "inferencex"


def _version(row: Row) -> tuple[int, ...]:
    """A row that names none is taken to be recent."""
    numbers = re.match(r"v?(\d{1,4})\.(\d{1,4})", row.get("engineversion", ""))
    return tuple(map(int, numbers.groups())) if numbers else _VLLM_ASYNC_SINCE
