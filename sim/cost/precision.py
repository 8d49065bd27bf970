"""The formats of weights and of the KV cache, and which module has which."""

import fnmatch
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sim.core.errors import InputError, suggest

Arithmetic = Literal["plain", "fp8", "int8", "fp4", "mxfp4"]


class Format(NamedTuple):
    name: str
    bits: int
    weight_bytes: float  # with the scales
    arithmetic: Arithmetic  # of the matrix products, on a card that has it


PLAIN = Format("bf16", 16, 2, "plain")
FLOAT32 = Format("float32", 32, 4, "plain")
FP8 = Format("fp8", 8, 1, "fp8")
NVFP4 = Format("nvfp4", 4, 0.5 + 1 / 16, "fp4")
MXFP4 = Format("mxfp4", 4, 0.5 + 1 / 32, "mxfp4")
INT4 = Format("int4", 4, 0.52, "plain")
_SPELLINGS = {
    PLAIN: "none bf16 bfloat16 fp16 float16",
    FP8: "fp8 block_wise_fp8 wfp8afp8 tensor_wise_fp8 fbgemm_fp8 w8a8_fp8 ptpc_fp8 modelopt modelopt_fp8 fp8_pb_wo "
    "fp8_per_channel_per_token fp8_block_scales fp8_per_tensor fp8_per_block fp8_per_channel deepseek_v4_fp8",
    Format("mxfp8", 8, 1 + 1 / 32, "fp8"): "mxfp8 modelopt_mxfp8",
    Format("w8a8", 8, 1, "int8"): "w8a8 int8 w8a8_int8 blockwise_int8 w8a8_sq_per_channel",
    Format("w8a16", 8, 1, "plain"): "wint8 w8a16 experts_int8",
    INT4: "wint4 int4 w4a16 awq awq_marlin gptq gptq_marlin marlin w4a16_awq w4a16_gptq int4_awq nf4",
    Format("w4a8", 4, 0.52, "int8"): "w4a8",
    Format("w4afp8", 4, 0.52, "fp8"): "w4afp8 w4a8_awq",
    NVFP4: "nvfp4 fp4 modelopt_fp4 petit_nvfp4 w4a4 nvfp4_awq",
    NVFP4._replace(name="nvfp4a16", arithmetic="plain"): "nvfp4a16 w4a16_nvfp4",
    MXFP4: "mxfp4 gpt_oss_mxfp4 w4a16_mxfp4 w4a8_mxfp4_fp8 w4a8_mxfp4_mxfp8",
    Format("int2", 2, 0.28, "plain"): "wint2",
}
FORMATS = {name: format_ for format_, names in _SPELLINGS.items() for name in names.split()}
# These name the code that loads a checkpoint. The checkpoint says what its formats are.
LOADERS = (
    *("compressed-tensors", "compressed_tensors", "modelopt", "modelopt_mixed", "quark", "moe_wna16", "auto-round"),
    *("bitsandbytes", "torchao", "inc", "awq", "awq_marlin", "gptq", "gptq_marlin", "marlin"),
)

DTYPE_BYTES = dict.fromkeys(("auto", "half", "float16", "fp16", "bfloat16", "bf16"), 2)
DTYPE_BYTES |= dict.fromkeys(("float", "float32", "fp32"), 4)
KV_BYTES = dict.fromkeys(("bf16", "bfloat16", "fp16", "float16"), 2.0) | {"float32": 4.0}
KV_BYTES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla", "int8"), 1.0)
KV_BYTES |= dict.fromkeys(("int8_per_token_head", "fp8_per_token_head"), 1.0)
KV_BYTES |= {"int4": 0.5, "nvfp4": NVFP4.weight_bytes, "fp4_e2m1": NVFP4.weight_bytes}

_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.")
_ROOT = re.compile(r"^(model\.|language_model\.|backbone\.)+")


@dataclass(frozen=True)
class Modules:
    """Modules as a checkpoint lists them: by a part of their name, a pattern with `*`, or `re:` and an expression."""

    patterns: tuple[str, ...]

    @functools.cached_property
    def _names(self) -> set[str]:
        return {_ROOT.sub("", pattern).rstrip("*").rstrip(".") for pattern in self.patterns}

    @functools.cached_property
    def _expressions(self) -> list[re.Pattern[str]]:
        """For the patterns that `_names` cannot match. Checkpoints list hundreds of plain names."""
        expressions = []
        for pattern in self.patterns:
            if pattern.startswith("re:"):
                expressions.append(pattern[3:])
            elif "*" in pattern and not re.fullmatch(r"[^*]+(\.|_attn|experts?|mlp|mixer|gate|head)\*", pattern):
                expressions += map(fnmatch.translate, (pattern, f"{pattern}.*"))
        return [re.compile(expression) for expression in expressions]

    def include(self, name: str) -> bool:
        """`name` begins with `layers.` or `mtp.`."""
        parts = name.split(".")
        for first in range(len(parts)):
            if any(".".join(parts[first:end]) in self._names for end in range(first + 1, len(parts) + 1)):
                return True
        spellings = [name, *(root + name for root in _ROOTS)]
        return any(expression.match(spelling) for expression in self._expressions for spelling in spellings)


@dataclass(frozen=True)
class Quantization:
    """A module takes the format of the first rule that includes it, or else the default."""

    default: Format = PLAIN
    rules: tuple[tuple[Modules, Format], ...] = ()
    kv_cache_dtype: str | None = None

    def format_of(self, names: Sequence[str]) -> Format:
        """`names` are the spellings of one module."""
        for modules, format_ in self.rules:
            if any(modules.include(name) for name in names):
                return format_
        return self.default

    @property
    def formats(self) -> set[Format]:
        return {self.default, *(format_ for _, format_ in self.rules)}


ROUTED_EXPERTS = Modules(("experts",))
_ATTENTION = Modules(("self_attn", "linear_attn"))


def usual_quantization(format_: Format, has_experts: bool) -> Quantization:
    """The modules that published checkpoints of this format quantise, for one whose own list we do not have."""
    if has_experts and format_ == MXFP4:
        return Quantization(PLAIN, ((ROUTED_EXPERTS, format_),))
    if has_experts and format_.name.startswith("nvfp4"):
        return Quantization(format_, ((_ATTENTION, PLAIN),))
    return Quantization(format_)


def requested_quantization(name: str | None, own: Quantization, has_experts: bool) -> Quantization:
    """`engine.quantization` over the checkpoint's own. The checkpoint's list of modules holds if the two agree."""
    is_quantised = own.formats != {PLAIN}
    if name is None or (name in LOADERS and is_quantised and _agrees(name, own)):
        return own
    if name == "bitsandbytes":  # it quantises a plain checkpoint as it loads
        return Quantization(INT4)
    if name not in FORMATS and name in LOADERS:
        raise InputError(
            f"engine.quantization: {name} takes its precision from the checkpoint, and the model names none. "
            "Set model to the quantised checkpoint's folder, or give a precision such as fp8, w8a8 or w4a16."
        )
    if name not in FORMATS:
        raise InputError(f"engine.quantization: '{name}' is not modelled. {suggest(name, FORMATS)}")
    asked = FORMATS[name]
    own_names = {format_.name for format_ in own.formats} - {PLAIN.name}
    if asked.name in own_names or (name == "fp4" and MXFP4.name in own_names):
        return own
    return usual_quantization(asked, has_experts)


def _agrees(loader: str, own: Quantization) -> bool:
    """AWQ and GPTQ load only weights that are integers."""
    return FORMATS.get(loader) != INT4 or all(format_.arithmetic == "plain" for format_ in own.formats)
