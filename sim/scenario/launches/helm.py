"""Helm values, turned into the containers that their charts would make."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sim.core.errors import InputError
from sim.io.documents import Document, dig
from sim.scenario.dialects.flags import normalised
from sim.scenario.dialects.table import table_of
from sim.scenario.launches import values
from sim.scenario.launches.kubernetes import Manifest, model_in
from sim.scenario.launches.programs import engine_of_image
from sim.scenario.launches.records import Launch, Place
from sim.scenario.launches.values import mapping, mappings, text, whole_number
from sim.scenario.schema import ENGINE_NAMES

_HELM_ONLY_KEYS = {"servingEngineSpec", "modelArtifacts", "replicaCount", "extraArgs"}
_PRODUCTION_STACK_ONLY = ("extraArgs", "v0", "v1", "prometheusMultiprocDir", "enablePrefixCaching")
_LLM_D_SIZES = {
    "tensor": ("--tensor-parallel-size", "TP_SIZE"),
    "data": ("--data-parallel-size", "DP_SIZE"),
    "dataLocal": ("--data-parallel-size-local", "DP_SIZE_LOCAL"),
}
_MODEL_KEYS = ("model_name", "model_id", "model_url", "model_path", "hf_model")
_MODEL_SECTION_KEYS = ("name", "id", "path", "repo", "repository")
_ARGUMENT_KEYS = ("args", "engine_args", "server_args", "vllm_args", "additional_args", "extra_args")
_FLAG_WITH_VALUE = re.compile(r"(--[\w-]+)[= ]([^\s-]\S*)")
_NOT_THE_ENGINE = ("autoscaling", "env", "extraEnv", "extraInit", "configs", "router", "initContainers", "sidecars")


def is_values(document: Document) -> bool:
    """A chart that is used within another has its values further down."""
    if document.keys() & _HELM_ONLY_KEYS or _image(document) or _implied_image(document):
        return True
    return any(map(is_values, mappings(list(document.values()))))


def _image(chart: Document) -> str:
    """An engine's own file may have the key too, as in `limit_mm_per_prompt: {image: 4}`."""
    given = chart.get("image")
    name = dig(given, "repository") or dig(given, "name") or given
    return name if isinstance(name, str) and not name.isdigit() else ""


def in_values(document: Document, place: Place) -> list[Launch]:
    for level in [document, *mappings(list(document.values()))]:
        if "servingEngineSpec" in level:
            models = mappings(dig(level, "servingEngineSpec", "modelSpec"))
            return [launch for model in models for launch in _in_production_stack(model, place)]
        if "modelArtifacts" in level:
            return [launch for role in ("prefill", "decode") for launch in _in_llm_d(level, role, place)]
    return _in_chart(mapping(document), "", place, copies=None)


def _in_chart(chart: Document, name: str, place: Place, copies: int | None) -> list[Launch]:
    """The outermost levels that describe an engine, with the replica count that is nearest to each."""
    if chart.get("enabled") is False:
        return []
    if found := _in_one_container(chart, place):
        copies = next((count for level in _own_levels(chart) if (count := _copies(level)) is not None), copies)
        return [replace(launch, name=name, copies=copies) for launch in found]
    copies = copies if _copies(chart) is None else _copies(chart)
    inner = {key: mapping(value) for key, value in chart.items() if isinstance(value, dict)}
    return [launch for key, level in inner.items() for launch in _in_chart(level, key, place, copies)]


def _copies(level: Document) -> int | None:
    return whole_number(level.get("replicaCount", level.get("replicas")))


def _own_levels(chart: Document) -> Iterator[Document]:
    """The chart's values at every depth, without those of its other containers."""
    yield chart
    for key, value in chart.items():
        is_other = key in _NOT_THE_ENGINE or dig(value, "enabled") is False or _image(mapping(value))
        if isinstance(value, dict) and not is_other and _snake_case(key) not in _ARGUMENT_KEYS:
            yield from _own_levels(mapping(value))


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", key).lower()


def _flag(key: str, value: Any) -> str:
    return f"--{_snake_case(key)}={text(value)}"


def _in_production_stack(model: Document, place: Place) -> list[Launch]:
    if model.get("enabled") is False:
        return []
    config = mapping(model.get("vllmConfig"))
    given = {key: value for key, value in config.items() if value not in (None, "")}
    args = [_flag(key, value) for key, value in given.items() if key not in _PRODUCTION_STACK_ONLY]
    if config:  # the chart turns prefix caching off unless it is asked for
        args.append(_flag("enablePrefixCaching", bool(config.get("enablePrefixCaching"))))
    if text(config.get("v0")) == "1":
        place = place.container({"VLLM_USE_V1": "0"}, {})
    if model.get("enableLoRA"):
        args.append("--enable-lora")
    if dig(model, "lmcacheConfig", "enabled"):
        args.append(_flag("kvTransferConfig", {"kv_role": dig(model, "lmcacheConfig", "kvRole") or "kv_both"}))
    container = {
        "command": ["vllm", "serve", text(model.get("modelURL")), *args],
        "args": config.get("extraArgs"),
        "env": model.get("env"),
    }
    copies = whole_number(model.get("replicaCount"))
    gpus = whole_number(model.get("requestGPU"))
    if "raySpec" in model:  # its pods make up one engine
        copies = gpus = None
    found = Manifest([], place).in_container(container, model)
    return [replace(launch, name=text(model.get("name")), copies=copies, gpus=gpus) for launch in found]


def _in_llm_d(document: Document, role: str, place: Place) -> list[Launch]:
    workload = mapping(document.get(role))
    copies = whole_number(workload.get("replicas", 1 if role == "decode" else 0))
    if not workload or workload.get("create") is False or copies == 0:
        return []
    uri = text(dig(document, "modelArtifacts", "uri"))
    model = model_in(uri) if uri and "{{" not in uri else text(dig(document, "modelArtifacts", "name"))
    sizes = {key: whole_number(dig(workload, "parallelism", key)) or 1 for key in (*_LLM_D_SIZES, "workers")}
    flags = [f"{flag}={sizes[key]}" for key, (flag, _) in _LLM_D_SIZES.items() if sizes[key] > 1]
    variables = {variable: str(sizes[key]) for key, (_, variable) in _LLM_D_SIZES.items()}
    variables |= {"LWS_GROUP_SIZE": str(sizes["workers"]), "LWS_WORKER_INDEX": "0"}
    pods = Manifest([], place.container(variables, {}))
    found: list[Launch] = []
    for container in mappings(workload.get("containers")) or [{"modelCommand": "imageDefault"}]:
        if container.get("modelCommand") in ("vllmServe", "imageDefault"):
            container["command"] = ["vllm", "serve", "--model", model, *flags]
        found += pods.in_container(container, workload)
    return [replace(launch, name=role, copies=copies, group_size=sizes["workers"]) for launch in found]


def _in_one_container(chart: Document, place: Place) -> list[Launch]:
    """vLLM's own chart, and others that describe one container in the usual keys."""
    given = chart.get("image")
    image = _image(chart) or _implied_image(chart)
    command = dig(given, "command") or chart.get("command")
    if not (image or command or chart.get("args")):
        return []
    engine = None if command or not image else engine_of_image(image) or place.assumed
    by_level = [[*_arguments(level, place), *_flags_in_keys(level, engine)] for level in _own_levels(chart)]
    args = [word for words in by_level for word in words]
    container = {
        "image": image,
        "command": command,
        "args": args,
        "env": dig(given, "env") or chart.get("env") or chart.get("extraEnv"),
        "resources": chart.get("resources"),
    }
    variables = {key: text(value) for key, value in mapping(chart.get("configs")).items()}
    found = Manifest([], place.container(variables, {})).in_container(container, chart)
    if found:
        _refuse_conflicting_values(by_level, place)
    if downloaded := dig(chart, "extraInit", "s3modelpath"):
        for launch in found:
            launch.place.volumes["/data"] = text(downloaded)
    return found


def _implied_image(chart: Document) -> str:
    """Values that leave the image to the chart may still have a section that is named for the engine."""
    return next((name for name in ENGINE_NAMES if isinstance(chart.get(name), dict) and not _image(chart[name])), "")


def _arguments(level: Document, place: Place) -> Iterator[str]:
    for key in _ARGUMENT_KEYS:
        given = next((value for name, value in level.items() if _snake_case(name) == key), None)
        if isinstance(given, dict):
            yield from (_flag(name.lstrip("-"), value) for name, value in mapping(given).items())
        else:
            yield from values.words(given, place.source)


def _flags_in_keys(level: Document, engine: str | None) -> Iterator[str]:
    """Keys such as tensorParallelSize, which a chart can only be passing on to the engine."""
    if engine is None:
        return
    for key, value in level.items():
        name = _snake_case(key)
        if name == "model" and isinstance(value, dict):
            value = next(filter(None, map(value.get, _MODEL_SECTION_KEYS)), None)
        if value is None or value == "" or name == "config" or isinstance(value, dict | list):
            continue
        if name in _MODEL_KEYS:
            yield _flag("model", value)
        elif (spelling := table_of(engine).spellings.get(name)) and spelling.flag.treatment != "irrelevant":
            yield _flag(key, value)


def _refuse_conflicting_values(by_level: list[list[str]], place: Place) -> None:
    """Only the chart's templates say whether one overrides the other, or each is for an engine of its own."""
    earlier: dict[str, str] = {}
    for words in by_level:
        given = {normalised(name): value for name, value in _FLAG_WITH_VALUE.findall(" ".join(words))}
        if name := next((name for name, value in given.items() if earlier.get(name, value) != value), None):
            raise InputError(
                f"{place.source}: sets {name} to both {earlier[name]} and {given[name]}. "
                "Keep one, or give the output of `helm template`."
            )
        earlier |= given
