"""A planned deployment in the real engine's own terms."""

import json
import math
import shlex
from pathlib import Path
from typing import TypedDict

from sim.assembly.setup import Setup
from sim.cost.model_config import preset_name
from sim.io.documents import Document
from sim.scenario.engine_file import EngineFile
from sim.scenario.schema import Engine
from sim.studies.parallel.tasks import SloDetail, run_here

_ALWAYS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "tensor_parallel_size")
_BOTH = (
    *("gpu_memory_utilization", "num_gpu_blocks_override", "enable_prefix_caching", "data_parallel_size"),
    *("enable_expert_parallel", "quantization"),
)
_REAL = {
    "fastdeploy": _BOTH,
    "vllm": (
        *_BOTH,
        "kv_cache_dtype",
        "long_prefill_token_threshold",
        "disable_chunked_mm_input",
        "async_scheduling",
        "scheduling_policy",
    ),
}
_SERVE = {"fastdeploy": "python -m fastdeploy.entrypoints.openai.api_server --model", "vllm": "vllm serve"}
_FEWEST_PROMPTS = 16
_HANDLED = ("file", "scheduler", "speculative_config", "max_prefill_batch", "async_scheduling")


class Benchmark(TypedDict):
    benchmark: str  # a command line
    benchmark_note: str


class Launch(Benchmark):
    scheduler: str
    engine_config: Document
    launch: str  # a command line


def launch_files(setup: Setup, slo: SloDetail, file: EngineFile) -> tuple[Launch, list[str]]:
    """How to start and confirm the deployment, and notes on what the real engine cannot be told."""
    scenario = setup.scenario
    engine = scenario.engine
    changed = {name: value for name, value in engine if value != Engine.model_fields[name].default}
    config = {name: changed.get(name, getattr(engine, name)) for name in _ALWAYS}
    config |= {name: changed[name] for name in _REAL[engine.scheduler] if name in changed}
    if not config.get("async_scheduling", True):
        del config["async_scheduling"]
    if draft := engine.speculation:
        config["speculative_config"] = {"method": draft.method, "num_speculative_tokens": draft.num_speculative_tokens}
    model = str(Path(scenario.model).parent) if scenario.model.endswith("config.json") else scenario.model
    if file.model and preset_name(file.model) in (None, setup.deployment.model.name):
        model = file.model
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
    if file.unused:
        notes.append(
            f"Add to the launch line what engine.file has and the plan leaves alone: {', '.join(file.unused)}."
        )
    if scenario.cluster.prefill_replicas:
        notes.append("The launch line starts one instance. The link between prefill and decode is yours to set up.")
    launch: Launch = {
        "scheduler": engine.scheduler,
        "engine_config": config,
        "launch": " ".join(words),
        **_benchmark(setup, slo, model),
    }
    return launch, notes


def _benchmark(setup: Setup, slo: SloDetail, model: str) -> Benchmark:
    """One replica's share of the busiest minute, and what the simulator predicts for that very benchmark."""
    scenario = setup.scenario
    minute = slo["busiest_minute"]
    replicas = scenario.cluster.replicas
    clients = scenario.workload.max_concurrency
    workload: dict[str, float] = {"input_len": max(1, minute["input_len"]), "output_len": max(1, minute["output_len"])}
    workload["num_prompts"] = max(
        _FEWEST_PROMPTS, 4 * -(-(clients or 0) // replicas), -(-minute["requests"] // replicas)
    )
    rate = minute["rate"] if minute["requests"] >= _FEWEST_PROMPTS else slo["offered_rate"]
    if clients:
        load = "max_concurrency"
        workload[load] = -(-clients // replicas)
    else:
        load = "request_rate"
        workload[load] = float(f"{(rate or math.inf) / replicas:.3g}")
    alone = {"workload": workload, "cluster": {}}
    predicted = run_here(scenario, alone).summary
    bounds = " ".join(f"{name.removesuffix('_ms')}:{ms:g}" for name, ms in scenario.slo.bounds.items())
    return {
        "benchmark": f"vllm bench serve --model {shlex.quote(model)} --dataset-name random "
        f"--random-input-len {workload['input_len']} --random-output-len {workload['output_len']} "
        f"--num-prompts {workload['num_prompts']} --{load.replace('_', '-')} {workload[load]} "
        f"--ignore-eos --goodput {bounds} --save-result --save-detailed",
        "benchmark_note": "One replica's share of the busiest minute, as text of its mean lengths. That is smoother "
        f"than real traffic, so compare it with the prediction: mean TTFT {predicted['mean_ttft_ms'] or 0:,.0f} ms, "
        f"mean TPOT {predicted['mean_tpot_ms'] or 0:,.1f} ms.",
    }
