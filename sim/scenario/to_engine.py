"""Settings as the real engine's YAML file and launch line. `engine_file.py` reads them back."""

import json
import shlex
from typing import Any

from sim.io.documents import Document
from sim.scenario import sglang_settings, trtllm_settings
from sim.scenario.schema import Engine

_SERVE = {
    "fastdeploy": "python -m fastdeploy.entrypoints.openai.api_server --model",
    "vllm": "vllm serve",
    "sglang": "python -m sglang.launch_server --model-path",
    "trtllm": "trtllm-serve",
}
# These are written even at their defaults, which differ between engines and between their releases.
_ALWAYS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "tensor_parallel_size"),
    "gpu_memory_utilization",
)
_EVERY_ENGINE = ("num_gpu_blocks_override", "enable_prefix_caching", "enable_expert_parallel")
_FLAGS = {
    "fastdeploy": (
        *(*_EVERY_ENGINE, "data_parallel_size", "quantization"),
        *("enable_output_caching", "prealloc_dec_block_slot_num_threshold"),
    ),
    "vllm": (
        *(*_EVERY_ENGINE, "data_parallel_size", "quantization", "kv_cache_dtype", "scheduling_policy"),
        *("long_prefill_token_threshold", "disable_chunked_mm_input", "cudagraph_capture_sizes"),
    ),
    "sglang": (*_EVERY_ENGINE, "data_parallel_size", "quantization", "scheduling_policy", "max_prefills_per_step"),
    "trtllm": _EVERY_ENGINE,
}
_FASTDEPLOY_VARIABLES = ("max_prefill_batch", "enc_dec_block_num")
_FASTDEPLOY_WEIGHT_TYPES = {"fp8": "block_wise_fp8", "int8": "w8a8", "int4": "wint4"}
_FASTDEPLOY_KV_TYPES = {"fp8": "block_wise_fp8", "fp8_e4m3": "block_wise_fp8", "int4": "int4_zp"}


def engine_config(engine: Engine) -> Document:
    """For the engine's `--config`. No default of `engine` may be left open."""
    if engine.scheduler == "sglang":
        return sglang_settings.write(engine)
    if engine.scheduler == "trtllm":
        return trtllm_settings.write(engine)
    config = {name: getattr(engine, name) for name in (*_ALWAYS, *engine.changed(*_FLAGS[engine.scheduler]))}
    if engine.scheduler == "vllm":
        config["async_scheduling"] = engine.async_scheduling
    elif engine.async_scheduling:
        config["enable_overlap_schedule"] = True
    if engine.scheduler == "fastdeploy" and engine.quantization:
        config["quantization"] = _fastdeploy_quantization(engine.quantization, engine.kv_cache_dtype)
    if draft := engine.speculation:
        config["speculative_config"] = {"method": draft.method, "num_speculative_tokens": draft.num_speculative_tokens}
        if engine.scheduler == "fastdeploy" and draft.method == "mtp":  # it runs one draft forward unless told
            config["speculative_config"]["num_model_steps"] = draft.num_speculative_tokens
    return config


def launch_line(engine: Engine, model: str) -> str:
    words = [_SERVE[engine.scheduler], shlex.quote(model)]
    config = engine_config(engine)
    if engine.scheduler == "trtllm":
        words += [_trtllm_option(name, value) for name, value in trtllm_settings.flattened(config).items()]
    else:
        words += [_flag(name.replace("_", "-"), value) for name, value in config.items()]
    if engine.scheduler == "fastdeploy":
        blocks = [f"FD_ENC_DEC_BLOCK_NUM={engine.enc_dec_block_num}"] if engine.changed("enc_dec_block_num") else []
        words = [f"MAX_PREFILL_NUM={engine.max_prefill_batch}", *blocks, *words]
    return " ".join(words)


def left_out(engine: Engine) -> list[str]:
    """The keys that are set, and that the launch line does not carry."""
    carried = [*_ALWAYS, *_FLAGS[engine.scheduler], "file", "scheduler", "speculative_config", "async_scheduling"]
    if engine.scheduler == "fastdeploy":
        carried += [*_FASTDEPLOY_VARIABLES, "truncate_outputs"]
    if engine.scheduler != "fastdeploy" or engine.quantization:
        carried.append("kv_cache_dtype")
    if engine.scheduler == "trtllm" and engine.attention_ranks > 1 and engine.tensor_parallel_size == 1:
        carried.append("data_parallel_size")
    if engine.scheduler == "trtllm" or engine.enable_chunked_prefill:
        carried.append("enable_chunked_prefill")
    return engine.changed(*(name for name in Engine.model_fields if name not in carried))


def _fastdeploy_quantization(weights: str, kv: str) -> str | dict[str, str]:
    """It has no flag for the KV cache's precision but this one."""
    weights = _FASTDEPLOY_WEIGHT_TYPES.get(weights, weights)
    if kv == "auto":
        return weights
    return {
        "quantization": "mix_quant",
        "dense_quant_type": weights,
        "moe_quant_type": weights,
        "kv_cache_quant_type": _FASTDEPLOY_KV_TYPES.get(kv, kv),
    }


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, list):
        return f"--{name} {shlex.join(map(str, value))}"
    return f"--{name} {shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))}"


def _trtllm_option(name: str, value: Any) -> str:
    """Only its newest releases have `--set`, so that is kept for what has no flag."""
    if name in trtllm_settings.FLAGS:
        return _flag(name, value)
    if name in ("kv_cache_config.free_gpu_memory_fraction", "kv_cache_config.dtype"):
        return _flag(name.replace("config.", ""), value)
    return f"--set {shlex.quote(f'{name}={value if isinstance(value, str) else json.dumps(value)}')}"
