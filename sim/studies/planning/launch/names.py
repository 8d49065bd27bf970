"""Our names for a model and its precisions, as each engine spells them."""

import os
from pathlib import Path
from typing import NamedTuple

from sim.assembly.setup import Setup
from sim.cost.model_config import load_shape, model_presets, preset_name
from sim.cost.model_names import match_preset, quantization_in
from sim.cost.precision import FORMATS, FP8, KV_BYTES, PLAIN, Format
from sim.scenario.schema import ENGINE_NAMES, Engine

PLACEHOLDER = "/path/to/"
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_FP8_KV = ("fp8", "fp8_e4m3", "fp8_e5m2")
_KV_NAMES = {
    "vllm": {name: name for name in (*_FP8_KV, "fp8_inc", "fp8_ds_mla", "fp8_per_token_head", "nvfp4")}
    | {"int8": "int8_per_token_head", "int8_per_token_head": "int8_per_token_head", "int4": "int4_per_token_head"}
    | {"fp4_e2m1": "nvfp4", "bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16", "float16": "float16"},
    "sglang": {name: name for name in (*_FP8_KV, "bf16", "bfloat16", "fp4_e2m1")} | {"nvfp4": "fp4_e2m1"},
    "trtllm": dict.fromkeys(_FP8_KV, "fp8") | dict.fromkeys(("nvfp4", "fp4_e2m1"), "nvfp4"),
    "fastdeploy": dict.fromkeys(_FP8_KV, "fp8") | {"int8": "int8", "int4": "int4"},
}
# Values of `--quantization` that choose how to load a checkpoint that is already quantised.
_LOADERS = ("fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt", "modelopt_fp4")
_LOADERS_OF = {"vllm": (*_LOADERS, "moe_wna16", "mxfp4"), "sglang": (*_LOADERS, "moe_wna16", "w8a8_int8", "w8a8_fp8")}
# What each engine makes from 16-bit weights as it loads them: its flag's value, by our format.
_MADE_AT_LOAD = {
    "vllm": {FP8.name: "fp8"},
    "sglang": {FP8.name: "fp8"},
    "fastdeploy": {FP8.name: "block_wise_fp8", "w8a16": "wint8", "int4": "wint4"},
}
_KEPT_AS_GIVEN = {
    "vllm": ("fp8_per_tensor", "fp8_per_block", "fp8_per_channel", "mxfp8"),
    "fastdeploy": ("wint2", "wint4", "wint8", "block_wise_fp8", "wfp8afp8", "tensor_wise_fp8", "w4a8", "w4afp8"),
}


class Served(NamedTuple):
    model: str  # for the launch line
    engine: Engine  # with the engine's own names for precisions
    notes: list[str]


def kv_cache_name(engine: Engine) -> str | None:
    """None if the engine has no such cache."""
    given = engine.kv_cache_dtype
    if given in _KV_NAMES[engine.scheduler]:
        return _KV_NAMES[engine.scheduler][given]
    weights_bytes = 4 if engine.dtype in ("float", "float32", "fp32") else 2
    return "auto" if given == "auto" or KV_BYTES[given] == weights_bytes else None


def served(setup: Setup, named: str | None) -> Served:
    """`named` is the model as the user's engine file has it."""
    engine = setup.scenario.engine
    shape = setup.deployment.model
    is_same = named is not None and preset_name(named) in (None, shape.name)
    model = named if named and is_same else _checkpoint(setup.scenario.model, engine.scheduler)
    quantization, missing = _quantization(engine, _formats_of(model, setup.scenario.model))
    notes = []
    if missing:
        model = f"{PLACEHOLDER}{shape.name}-{missing.name}"
        notes.append(f"{ENGINE_NAMES[engine.scheduler]} needs a checkpoint whose weights are already {missing.name}.")
    if model.startswith(PLACEHOLDER):
        notes.append(f"Replace {model} in the launch line and the benchmark with your checkpoint.")
    names = {
        "quantization": quantization,
        "kv_cache_dtype": kv_cache_name(engine),
        "dtype": _DTYPES.get(engine.dtype, engine.dtype),
    }
    return Served(model, engine.model_copy(update=names), notes)


def _checkpoint(model: str, scheduler: str) -> str:
    """A folder or a Hugging Face name. A preset's name is neither."""
    if os.path.isabs(model):
        path = Path(model)
        if path.name == "config.json":
            return str(path.parent)
        return f"{PLACEHOLDER}{path.stem}" if path.is_file() else model
    named = match_preset(model)
    if "/" in model or named is None:
        return model
    if named.quantization or named.unknown_words:
        return f"{PLACEHOLDER}{model}"
    if named.preset.startswith("ERNIE"):
        return f"baidu/{named.preset}-{'Paddle' if scheduler == 'fastdeploy' else 'PT'}"
    repository = str(model_presets()[named.preset]["source"]).split()[0]
    is_the_preset = model.lower() == named.preset.lower()
    return repository if is_the_preset else f"{repository.partition('/')[0]}/{model}"


def _formats_of(checkpoint: str, model: str) -> set[Format]:
    """The checkpoint's quantised formats, by its name and by the simulated model's files."""
    formats = set(load_shape(model).quantization.formats)
    if in_name := quantization_in(checkpoint):
        formats.add(FORMATS[in_name])
    return formats - {PLAIN}


def _quantization(engine: Engine, own: set[Format]) -> tuple[str | None, Format | None]:
    """The flag's value, or else the format that another checkpoint must have."""
    given = engine.quantization
    if given is None or given in _KEPT_AS_GIVEN.get(engine.scheduler, ()):
        return given, None
    wanted = FORMATS.get(given)
    if wanted is None or wanted in own or (wanted == PLAIN and not own):
        return (given if given in _LOADERS_OF.get(engine.scheduler, ()) else None), None
    if not own and (flag := _MADE_AT_LOAD.get(engine.scheduler, {}).get(wanted.name)):
        return flag, None
    return None, wanted
