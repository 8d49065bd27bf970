"""The served model, from a checkpoint's folder, a preset or the Hugging Face hub."""

import functools
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sim.core.errors import InputError, brief, log, suggest
from sim.cost.config.model import read_model
from sim.cost.model_names import match_preset, model_presets, preset_name, quantization_in
from sim.cost.precision import PLAIN, requested_quantization
from sim.cost.shape import ModelShape
from sim.io import markup

__all__ = ["choose_model", "load_shape", "model_presets", "preset_name"]

_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


def load_shape(name: str) -> ModelShape:
    if os.path.isabs(name):
        return _from_files(Path(name))
    if shape := _from_preset(name):
        return shape
    if _HUB_NAME.fullmatch(name):
        return _from_hub(name)
    raise InputError(
        f"model: no preset or file is called {brief(name)}. {suggest(name, model_presets())} "
        "A checkpoint's folder, its config.json or its Hugging Face name works too."
    )


def _from_files(path: Path, name: str | None = None) -> ModelShape:
    path = path / "config.json" if path.is_dir() else path
    is_checkpoint = path.stem == "config"
    name = name or (path.parent.name if is_checkpoint else path.stem)
    config = markup.read_mapping(path)
    beside = [path.with_name(file) for file in _QUANTIZATION_FILES if is_checkpoint and path.with_name(file).exists()]
    shape = read_model(name, config, str(path), beside[0] if beside else None)
    if shape.quantization.formats != {PLAIN}:
        return shape
    return _with_named_precision(shape, quantization_in(name))


def _with_named_precision(shape: ModelShape, quantization: str | None) -> ModelShape:
    has_experts = shape.experts is not None
    return replace(shape, quantization=requested_quantization(quantization, shape.quantization, has_experts))


@functools.lru_cache(64)
def _from_preset(name: str) -> ModelShape | None:
    named = match_preset(name)
    if named is None:
        return None
    entry = model_presets()[named.preset]
    if base := entry.get("of"):
        return read_model(base, model_presets()[base]["config"] | {"quantization_config": entry["quantization"]}, base)
    shape = _with_named_precision(read_model(named.preset, entry["config"], named.preset), named.quantization)
    if named.unknown_words:
        note = f"{name} is taken to have the shape of {named.preset}. If it has not, set model to its folder."
        return replace(shape, notes=(*shape.notes, note))
    return shape


@functools.lru_cache(64)
def _from_hub(name: str) -> ModelShape:
    """Only the small files that describe it are downloaded."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        config = Path(hf_hub_download(name, "config.json"))
        for file in _QUANTIZATION_FILES:
            with suppress(EntryNotFoundError):
                hf_hub_download(name, file)
    except Exception as error:  # the hub's errors share no base
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"model: {brief(name)} is no preset or folder, and the Hugging Face hub did not give its config.json "
            f"({reason}). Set model to a folder that holds that file, or to a preset: mixstep presets lists them."
        ) from None
    return _from_files(config, name.partition("/")[2])


class Choice(NamedTuple):
    model: str
    quantization: str | None = None  # for `engine.quantization`, if `model` cannot say it


def choose_model(given: str | None, named: str, source: str) -> Choice:
    """The model to simulate. `given` is the scenario's, if it has one, and `named` is the one in another file."""
    if given is None:
        return Choice(_resolvable(named, source))
    named_preset = preset_name(named)
    shape = load_shape(given)
    if named_preset and load_shape(named_preset).groups != shape.groups:
        log.warning(f"{source}: names {named}, and the scenario's model, {given}, is simulated.")
        return Choice(given)
    quantization = quantization_in(named)
    if quantization is None or quantization_in(given):
        return Choice(given)
    if os.path.isabs(given) or not (given_preset := preset_name(given)):
        return Choice(given, quantization)
    return Choice(named if named_preset == given_preset and not os.path.isabs(named) else f"{given}-{quantization}")


def _resolvable(named: str, source: str) -> str:
    """A path on the server may not exist here. Its last part may still name a preset."""
    folder = os.path.expanduser(named)
    if os.path.isfile(os.path.join(folder, "config.json")):
        return os.path.abspath(folder)
    if _HUB_NAME.fullmatch(named) and not named.startswith("."):
        return named
    if match_preset(named):
        return named.partition("/snapshots/")[0].rstrip("/").rpartition("/")[2]
    raise InputError(
        f"{source}: names the model {brief(named)}, which is no folder here, no preset and no Hugging Face name. "
        "Set model to a folder that holds its config.json, or to a preset: mixstep presets lists them."
    )
