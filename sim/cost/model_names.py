"""What a checkpoint's name says: the preset that it is a version of, and the precision of its weights."""

import functools
import re
from itertools import takewhile
from typing import NamedTuple

from sim.cost.hardware import PRESETS
from sim.io import markup
from sim.io.documents import Document

# Endings, the most exact first, and the `engine.quantization` that each means.
_PRECISIONS = {
    "gptq-int8": "wint8",
    "8bit": "wint8",
    "4bit": "int4",
    **{name: name for name in ("nvfp4a16", "w4afp8", "w4a16", "w8a16", "w4a8", "w8a8", "mxfp4", "mxfp8", "nvfp4")},
    **{name: name for name in ("fp4", "fp8", "awq", "gptq", "wint2", "wint4", "wint8", "int4", "int8", "bf16", "fp16")},
}
# Endings of checkpoints that were trained or saved differently, and have the same shape.
_SAME_SHAPE = re.compile(
    r"instruct|it|chat|base|thinking|paddle|pt|hf|terminus|exp|speciale|\d{4}|v\d(\.\d)?"
    r"|quantized|dynamic|static|block|bnb|unsloth|preview|kv|g\d+|tp\d"
)
_OTHER_SHAPE = re.compile(r"gguf|eagle|draft|speculator|pruned|reap|distill|mlx|exl|lora|vision|embed|rerank|reward|\d")


class NamedModel(NamedTuple):
    preset: str
    quantization: str | None
    unknown_words: list[str]  # taken to mean a fine-tune


@functools.cache
def model_presets() -> dict[str, Document]:
    return dict(markup.read_packaged(PRESETS / "models.yaml"))


def _last_name(name: str) -> str:
    """Without its owner, its folder or the hub's cache around it."""
    last = name.strip().partition("/snapshots/")[0].rstrip("/").split("/")[-1].split("--")[-1]
    return last.lower().removeprefix("meta-").removeprefix("nvidia-")


def _words(name: str) -> list[str]:
    return re.split(r"[-_]|\.(?=[a-z])", _last_name(name))


def quantization_in(name: str) -> str | None:
    """What a checkpoint's name says of its weights. An ending such as -FP8-KV is about the weights too."""
    joined = "-".join(["", *_words(name)[1:], ""])
    return next((meaning for ending, meaning in _PRECISIONS.items() if f"-{ending}-" in joined), None)


def _is_ending(word: str) -> bool:
    return word in _PRECISIONS or bool(_SAME_SHAPE.fullmatch(word))


def _stem(name: str) -> list[str]:
    """The words before the first ending. DeepSeek's -V3 is no ending, and Mixtral's -v0.1 is."""
    first, *rest = _words(name)
    return [first, *takewhile(lambda word: not _is_ending(word) or bool(re.match("v[1-9]", word)), rest)]


def match_preset(name: str) -> NamedModel | None:
    """In any case, with or without an owner, and with endings such as -Instruct, -0528 or -FP8."""
    words = _words(name)
    stem = _stem(name)
    unknown = [word for word in words[len(stem) :] if not _is_ending(word)]
    if any(_OTHER_SHAPE.search(word) for word in unknown):
        return None
    presets = model_presets()
    for preset, entry in presets.items():
        owner = entry["source"].partition("/")[0]
        is_theirs = "/" not in name or name.startswith("/") or name.lower().startswith(f"{owner}/")
        if "of" in entry and _words(preset) == words and is_theirs:
            return NamedModel(preset, None, [])
    alike = [preset for preset, entry in presets.items() if "config" in entry and _stem(preset) == stem]
    if not alike:
        return None
    best = max(alike, key=lambda preset: (set(_words(preset)) <= set(words), len(set(_words(preset)) & set(words))))
    return NamedModel(best, quantization_in(name), unknown)


def preset_name(name: str) -> str | None:
    """The preset whose shape `name` has."""
    named = match_preset(name)
    return str(model_presets()[named.preset].get("of", named.preset)) if named else None
