"""Settings as the real engine's YAML file and launch line. `engine_file.py` reads them back."""

import json
import re
import shlex
from typing import Any

from sim.io.documents import Document
from sim.scenario.dialects import fastdeploy, flags, trtllm, vllm, vllm_connectors
from sim.scenario.dialects.reading import DIALECTS
from sim.scenario.dialects.table import table_of
from sim.scenario.schema import Engine

_SERVE = {
    "fastdeploy": "python -m fastdeploy.entrypoints.openai.api_server --model",
    "vllm": "vllm serve",
    "sglang": "python -m sglang.launch_server --model-path",
    "trtllm": "trtllm-serve",
}
_DRAFT_FORWARDS = "speculative_config.num_model_steps"
_ALWAYS_CARRIED = ("file", "scheduler", "speculative_config", "async_scheduling", "enable_expert_parallel")


def engine_config(engine: Engine, more: Document | None = None) -> Document:
    """For the engine's `--config`. No default of `engine` may be left open. `more` is in the engine's own names."""
    config = DIALECTS[engine.scheduler].write(engine)
    for name, value in (more or {}).items():
        config[name] = config.get(name, {}) | value if isinstance(value, dict) else value
    if "kv_transfer_config" in config and (size := config.pop("kv_offloading_size", None)):
        config["kv_transfer_config"] = vllm_connectors.beside_tier(config["kv_transfer_config"], size)
    return config


def launch_line(engine: Engine, model: str, more: Document | None = None) -> str:
    words = [_SERVE[engine.scheduler], quoted_path(model)]
    config = engine_config(engine, more)
    if engine.scheduler == "trtllm":
        options = flags.flattened(config, table_of("trtllm"), "engine")
        words += [_trtllm_option(name, value) for name, value in options.items()]
    else:
        words += [_flag(name.replace("_", "-"), value) for name, value in config.items()]
    if engine.scheduler == "fastdeploy":
        words = [*fastdeploy.variables(engine), *words]
    return " ".join(words)


def quoted_path(path: str) -> str:
    """For a shell, which may expand a leading ~ and plain variables in it, and nothing else."""
    home = "~/" if path.startswith("~/") else ""
    parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", path.removeprefix(home))
    quoted = [f'"{part}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts) if part]
    return (home + "".join(quoted)) or "''"


def left_out(engine: Engine) -> list[str]:
    """The keys that are set, and that the launch line does not carry."""
    carried = [*_ALWAYS_CARRIED, *vllm.ALWAYS_WRITTEN, *DIALECTS[engine.scheduler].carried(engine)]
    if engine.enable_chunked_prefill:
        carried.append("enable_chunked_prefill")
    left = engine.changed(*(name for name in Engine.model_fields if name not in carried))
    draft = engine.speculation
    has_fewer_forwards = draft and draft.num_model_steps and draft.num_model_steps < draft.num_speculative_tokens
    if has_fewer_forwards and _DRAFT_FORWARDS not in carried:
        left.append(_DRAFT_FORWARDS)
    return left


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, list):
        return f"--{name} {shlex.join(map(str, value))}"
    return f"--{name} {quoted_path(json.dumps(value) if isinstance(value, dict) else str(value))}"


def _trtllm_option(name: str, value: Any) -> str:
    """Only its newest releases have `--set`, so that is kept for what has no flag."""
    if name in trtllm.FLAGS:
        return _flag(name, value)
    if name in ("kv_cache_config.free_gpu_memory_fraction", "kv_cache_config.dtype"):
        return _flag(name.replace("config.", ""), value)
    return f"--set {quoted_path(f'{name}={value if isinstance(value, str) else json.dumps(value)}')}"
