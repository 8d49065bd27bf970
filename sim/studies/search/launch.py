"""A planned deployment in the real engine's own terms."""

import math
from pathlib import Path
from typing import TypedDict

from sim.assembly.pool_size import longest_accepted
from sim.assembly.refusals import refusals
from sim.assembly.setup import Setup
from sim.cost.model_config import preset_name
from sim.io.documents import Document
from sim.scenario.engine_file import EngineFile
from sim.scenario.schema import ENGINE_NAMES, Engine
from sim.scenario.to_engine import engine_config, launch_line, left_out, quoted_path
from sim.studies.parallel.tasks import SloDetail, run_here

_FEWEST_PROMPTS = 16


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
    engine = _startable(scenario.engine, setup.blocks)
    name = ENGINE_NAMES[engine.scheduler]
    model = str(Path(scenario.model).parent) if scenario.model.endswith("config.json") else scenario.model
    if file.model and preset_name(file.model) in (None, setup.deployment.model.name):
        model = file.model
    notes = refusals(engine, setup.blocks, setup.deployment.hardware)
    if lowered := [f"{key} to {value:,}" for key, value in engine if value != getattr(scenario.engine, key)]:
        notes.append(f"The launch line lowers {' and '.join(lowered)}, since {name} would not start with more.")
    if left := left_out(engine):
        notes.append(f"The launch line leaves out {', '.join(left)}: {name} has no flag for that alone.")
    if engine.speculation and engine.speculation.method == "eagle3":
        notes.append("Add the path of your EAGLE3 draft model to the launch line.")
    if engine.scheduler in ("vllm", "sglang") and (engine.quantization or "").startswith("wint"):
        notes.append(f"{engine.quantization} is FastDeploy's name. Give {name} a checkpoint of that precision instead.")
    if file.unused:
        notes.append(
            f"Add to the launch line what engine.file has and the plan leaves alone: {', '.join(file.unused)}."
        )
    if scenario.cluster.prefill_replicas:
        notes.append("The launch line starts one instance. The link between prefill and decode is yours to set up.")
    launch: Launch = {
        "scheduler": engine.scheduler,
        "engine_config": engine_config(engine),
        "launch": launch_line(engine, model),
        **_benchmark(setup, slo, model),
    }
    return launch, notes


def _startable(engine: Engine, blocks: int) -> Engine:
    """With the limits that a run could hardly reach lowered to what the real engine accepts."""
    assert engine.max_model_len and engine.max_num_seqs and engine.max_num_batched_tokens
    length = min(engine.max_model_len, longest_accepted(engine, blocks) or engine.max_model_len)
    lowered = {"max_model_len": length}
    if engine.scheduler == "vllm":
        lowered["max_num_seqs"] = min(engine.max_num_seqs, engine.max_num_batched_tokens)
    elif engine.scheduler == "fastdeploy":
        lowered["max_num_batched_tokens"] = min(engine.max_num_batched_tokens, engine.max_num_seqs * length)
    return engine.model_copy(update=lowered)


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
        "benchmark": f"vllm bench serve --model {quoted_path(model)} --dataset-name random "
        f"--random-input-len {workload['input_len']} --random-output-len {workload['output_len']} "
        f"--num-prompts {workload['num_prompts']} --{load.replace('_', '-')} {workload[load]} "
        f"--ignore-eos --goodput {bounds} --save-result --save-detailed",
        "benchmark_note": "One replica's share of the busiest minute, as text of its mean lengths. That is smoother "
        f"than real traffic, so compare it with the prediction: mean TTFT {predicted['mean_ttft_ms'] or 0:,.0f} ms, "
        f"mean TPOT {predicted['mean_tpot_ms'] or 0:,.1f} ms.",
    }
