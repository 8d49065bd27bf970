"""A checkpoint's precision by module, from `quantization_config` or `hf_quant_config.json`."""

import re
from pathlib import Path
from typing import Any

from sim.core.errors import InputError, brief
from sim.cost import precision
from sim.cost.config.fields import Fields
from sim.cost.precision import FORMATS, INT4, MXFP4, NVFP4, PLAIN, ROUTED_EXPERTS, Format, Modules, Quantization
from sim.io import markup
from sim.io.documents import Document

_SKIPPED = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "exclude", "llm_int8_skip_modules")
_EVERY_MODULE = "Linear"
Rule = tuple[Modules, Format]


def _mapping(value: Any) -> Document:
    return value if isinstance(value, dict) else {}


def read_quantization(model: Fields, file: Path | None, has_experts: bool) -> Quantization:
    """`file`, such as a checkpoint's `hf_quant_config.json`, overrides the model's `quantization_config`."""
    inside = model.get("quantization_config", "compression_config")
    expert_dtype = model.get("expert_dtype")
    config = markup.read_mapping(file) if file else inside
    source = str(file) if file else f"{model.source}: quantization_config"
    if not config:
        return Quantization()
    if not isinstance(config, dict):
        raise InputError(f"{source}: is {brief(config)}. Give keys and values, as the checkpoint has them.")
    config = config | _mapping(config.get("quantization"))  # Model Optimizer nests its own

    left_out_format = PLAIN
    rules: list[Rule] = []
    if by_module := _mapping(config.get("quantized_layers")):
        if _mapping(inside).get("quant_method") == "fp8":  # an FP8 checkpoint, of which some modules were requantised
            left_out_format = precision.FP8
        default = left_out_format
        rules = _by_module(by_module, source)
    elif groups := _mapping(config.get("config_groups")):
        default, rules = _by_group(groups, source)
    else:
        default = _whole_model(config, source)
        if default == MXFP4 and has_experts and config.get("quant_method") == "mxfp4":  # only experts are stored so
            default = PLAIN
            rules = [(ROUTED_EXPERTS, MXFP4)]
        elif expert_format := config.get("expert_dtype") or expert_dtype:
            rules = [(ROUTED_EXPERTS, MXFP4 if expert_format == "fp4" else _named(expert_format, source))]
    if left_out := _left_out(config):
        rules.insert(0, (_modules(left_out, source), left_out_format))
    return Quantization(default, tuple(rules), _kv_cache_dtype(config, source))


def _left_out(config: Document) -> list[str]:
    names = [name for key in _SKIPPED for name in _names(config.get(key))]
    gptq_rules = _names(list(_mapping(config.get("dynamic"))))
    return names + [f"re:{rule[2:]}" for rule in gptq_rules if rule.startswith("-:")]


def _names(value: Any) -> list[str]:
    return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []


def _modules(patterns: list[str], source: str) -> Modules:
    for pattern in patterns:
        try:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
        except re.error as error:
            raise InputError(f"{source}: {brief(pattern)} is no regular expression ({error}). Fix it.") from None
    return Modules(tuple(patterns))


def _named(name: Any, source: str) -> Format:
    if (format_ := FORMATS.get(str(name).lower())) is None:
        raise InputError(
            f"{source}: the precision {brief(name)} is not modelled. These are: FP8, NVFP4, MXFP4, int8 and int4. "
            "Give a checkpoint of one of those."
        )
    return format_


def _whole_model(config: Document, source: str) -> Format:
    method = config.get("quant_algo") or config.get("quant_method")
    if bits := config.get("bits") or config.get("w_bit"):
        return _integers(bits, config.get("group_size"), None, config.get("sym") is True, source)
    if method == "bitsandbytes":
        return INT4 if config.get("load_in_4bit") or config.get("_load_in_4bit") else FORMATS["w8a8"]
    if method == "quark":
        dtype = str(_mapping(_mapping(config.get("global_quant_config")).get("weight")).get("dtype"))
        return MXFP4 if dtype == "fp4" else _named(dtype.partition("_")[0].removeprefix("u"), source)
    only_kv = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    if only_kv and not config.get("quant_algo") and method in (None, "modelopt", "compressed-tensors"):
        return PLAIN
    return _named(method, source)


def _by_module(by_module: Document, source: str) -> list[Rule]:
    names: dict[Format, list[str]] = {}
    for name, entry in by_module.items():
        names.setdefault(_named(_mapping(entry).get("quant_algo"), source), []).append(str(name))
    return [(_modules(patterns, source), format_) for format_, patterns in names.items()]


def _by_group(groups: Document, source: str) -> tuple[Format, list[Rule]]:
    """The form of compressed-tensors."""
    default = PLAIN
    rules = []
    for group in map(_mapping, groups.values()):
        format_ = _group_format(_mapping(group.get("weights")), _mapping(group.get("input_activations")), source)
        targets = _names(group.get("targets")) or [_EVERY_MODULE]
        if _EVERY_MODULE in targets:
            default = format_
        else:
            rules.append((_modules(targets, source), format_))
    return default, rules


def _group_format(weights: Document, inputs: Document, source: str) -> Format:
    bits = weights.get("num_bits")
    if not weights:
        return PLAIN
    if weights.get("type") != "float":
        input_type = inputs.get("type", "int") if inputs else None
        return _integers(bits, weights.get("group_size"), input_type, weights.get("symmetric") is not False, source)
    if bits == 8:
        return precision.FP8 if inputs else precision.FP8._replace(arithmetic="plain")
    if bits == 4 and weights.get("group_size") == 32:
        return MXFP4
    if bits == 4:
        return NVFP4 if inputs else FORMATS["nvfp4a16"]
    return _named(f"fp{bits}", source)


def _integers(bits: Any, group_size: Any, input_type: str | None, is_symmetric: bool, source: str) -> Format:
    if bits not in (2, 3, 4, 8):
        return _named(f"int{bits}", source)
    if input_type:
        return _named(f"w{bits}a{'fp8' if input_type == 'float' else 8}", source)
    group_bytes = 2 if is_symmetric else 2.5  # a scale, and a zero point
    scale_bytes = group_bytes / group_size if type(group_size) is int and group_size > 0 else 0
    return Format("w8a16" if bits == 8 else f"int{bits}", bits, bits / 8 + scale_bytes, "plain")


def _kv_cache_dtype(config: Document, source: str) -> str | None:
    name = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    if isinstance(name, dict):
        name = f"{'fp' if name.get('type') == 'float' else 'int'}{name.get('num_bits')}".replace("fp4", "nvfp4")
    if not name or str(name).lower() == "none":
        return None
    if str(name).lower() not in precision.KV_BYTES:
        raise InputError(f"{source}: a KV cache in {brief(name)} is not modelled. Give a checkpoint with FP8 or none.")
    return str(name).lower()
