"""A planned deployment in the real engine's own terms."""

import json
import shlex
from pathlib import Path
from typing import Any

from sim.parallel.tasks import Outcome
from sim.scenario.schema import Engine
from sim.setup import Setup

_ALWAYS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "tensor_parallel_size")
_BOTH: tuple[str, ...] = (
    "gpu_memory_utilization",
    "num_gpu_blocks_override",
    "enable_prefix_caching",
    "data_parallel_size",
)
_BOTH += ("enable_expert_parallel", "quantization")
_REAL = {
    "fastdeploy": _BOTH,
    "vllm": (*_BOTH, "kv_cache_dtype", "long_prefill_token_threshold", "disable_chunked_mm_input", "async_scheduling"),
}
_SERVE = {"fastdeploy": "python -m fastdeploy.entrypoints.openai.api_server --model", "vllm": "vllm serve"}
_HANDLED = ("file", "scheduler", "speculative_config", "max_prefill_batch", "async_scheduling")


def launch_files(setup: Setup, outcome: Outcome) -> dict[str, Any]:
    """`engine_config`, `launch`, `benchmark`, and `notes` on what the real engine cannot be told."""
    scenario, engine = setup.scenario, setup.scenario.engine
    changed = {name: value for name, value in engine if value != Engine.model_fields[name].default}
    config = {name: changed.get(name, getattr(engine, name)) for name in _ALWAYS}
    config |= {name: changed[name] for name in _REAL[engine.scheduler] if name in changed}
    if not config.get("async_scheduling", True):
        del config["async_scheduling"]
    if draft := engine.speculation:
        config["speculative_config"] = {"method": draft.method, "num_speculative_tokens": draft.num_speculative_tokens}
    model = str(Path(scenario.model).parent) if scenario.model.endswith("config.json") else setup.deployment.model.name
    words = [_SERVE[engine.scheduler], shlex.quote(model)]
    for name, value in config.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words.append(f"--{flag} {shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))}")
    if engine.scheduler == "fastdeploy":
        words.insert(0, f"MAX_PREFILL_NUM={engine.max_prefill_batch}")
    notes = []
    if left := [name for name in changed if name not in (*config, *_HANDLED)]:
        notes.append(f"The launch line leaves out {', '.join(left)}: {engine.scheduler} has no such flag.")
    if scenario.cluster.prefill_replicas:
        notes.append("The launch line starts one instance. The link between prefill and decode is yours to set up.")
    benchmark = _benchmark(setup, outcome, model)
    return {"engine_config": config, "launch": " ".join(words), "benchmark": benchmark, "notes": notes}


def _benchmark(setup: Setup, outcome: Outcome, model: str) -> str:
    """One replica's share of the load, at the workload's mean lengths."""
    scenario, summary = setup.scenario, outcome["summary"]
    replicas, count, rate = scenario.cluster.replicas, max(1, summary["completed"]), outcome["slo"]["offered_rate"]
    clients = scenario.workload.max_concurrency
    load = (
        f"--max-concurrency {-(-clients // replicas)}"
        if clients
        else f"--request-rate {(rate or 1e999) / replicas:.3g}"
    )
    bounds = " ".join(f"{name.removesuffix('_ms')}:{ms:g}" for name, ms in scenario.slo.bounds.items())
    return (
        f"vllm bench serve --model {shlex.quote(model)} --dataset-name random "
        f"--random-input-len {summary['total_input_tokens'] // count} "
        f"--random-output-len {summary['total_output_tokens'] // count} --num-prompts {max(1, count // replicas)} "
        f"{load} --ignore-eos --goodput {bounds} --save-result --save-detailed"
    )
