"""Helm values, turned into the containers that their charts would make."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sim.io.documents import Document
from sim.scenario.dialects.table import table_of
from sim.scenario.launches import values
from sim.scenario.launches.kubernetes import Manifest, model_in
from sim.scenario.launches.programs import engine_of_image
from sim.scenario.launches.records import Launch, Place
from sim.scenario.launches.values import dig, mapping, mappings, text, whole_number

_MARKS = {"servingEngineSpec", "modelArtifacts", "replicaCount", "extraArgs"}
_PRODUCTION_STACK_ONLY = ("extraArgs", "v0", "v1", "prometheusMultiprocDir", "enablePrefixCaching")
_LLM_D_SIZES = {
    "tensor": ("--tensor-parallel-size", "TP_SIZE"),
    "data": ("--data-parallel-size", "DP_SIZE"),
    "dataLocal": ("--data-parallel-size-local", "DP_SIZE_LOCAL"),
}
_MODEL_KEYS = ("model_name", "model_id", "model_url", "model_path")


def is_values(document: Document) -> bool:
    """A chart that is used within another has its values one level down."""
    return any(level.keys() & _MARKS or _image(level) for level in _levels(document))


def _image(chart: Document) -> str:
    """An engine's own file may have the key too, as in `limit_mm_per_prompt: {image: 4}`."""
    given = chart.get("image")
    name = dig(given, "repository") or dig(given, "name") or given
    return name if isinstance(name, str) and not name.isdigit() else ""


def _levels(document: Document) -> list[Document]:
    return [document, *mappings(list(document.values()))]


def in_values(document: Document, place: Place) -> list[Launch]:
    for level in _levels(document):
        if "servingEngineSpec" in level:
            models = mappings(dig(level, "servingEngineSpec", "modelSpec"))
            return [launch for model in models for launch in _in_production_stack(model, place)]
        if "modelArtifacts" in level:
            return [launch for role in ("prefill", "decode") for launch in _in_llm_d(level, role, place)]
    if found := _in_one_container(document, "", place):
        return found
    return [launch for name, inner in document.items() for launch in _in_one_container(mapping(inner), name, place)]


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", key).lower()


def _flag(key: str, value: Any) -> str:
    return f"--{_snake_case(key)}={text(value)}"


def _in_production_stack(model: Document, place: Place) -> list[Launch]:
    if model.get("enabled") is False:
        return []
    config = mapping(model.get("vllmConfig"))
    args = [_flag(key, value) for key, value in config.items() if key not in _PRODUCTION_STACK_ONLY]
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
    copies, gpus = whole_number(model.get("replicaCount")), whole_number(model.get("requestGPU"))
    if "raySpec" in model:  # its pods make up one engine
        copies = gpus = None
    found = Manifest([], place).in_container(container, {})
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


def _in_one_container(chart: Document, name: str, place: Place) -> list[Launch]:
    """vLLM's own chart, and others that describe one container in the usual keys."""
    given = chart.get("image")
    image = _image(chart)
    command = dig(given, "command") or chart.get("command")
    args = values.words(dig(given, "args") or chart.get("args"), place.source)
    args += values.words(_extra_args(chart), place.source)
    if not command and (engine := engine_of_image(image)):
        args += _flags_in_keys(chart, engine)
    container = {
        "image": image,
        "command": command,
        "args": args,
        "env": dig(given, "env") or chart.get("env") or chart.get("extraEnv"),
        "resources": chart.get("resources"),
    }
    variables = {key: text(value) for key, value in mapping(chart.get("configs")).items()}
    found = Manifest([], place.container(variables, {})).in_container(container, {})
    if downloaded := dig(chart, "extraInit", "s3modelpath"):
        for launch in found:
            launch.place.volumes["/data"] = text(downloaded)
    copies = whole_number(chart.get("replicaCount", chart.get("replicas")))
    return [replace(launch, name=name, copies=copies) for launch in found]


def _extra_args(chart: Document) -> Any:
    given = next((level["extraArgs"] for level in _levels(chart) if level.get("extraArgs")), None)
    return [_flag(key.lstrip("-"), value) for key, value in given.items()] if isinstance(given, dict) else given


def _flags_in_keys(chart: Document, engine: str) -> Iterator[str]:
    """Keys such as tensorParallelSize, which a chart can only be passing on to the engine."""
    table = table_of(engine)
    for level in _levels(chart):
        for key, value in level.items():
            name = _snake_case(key)
            if name == "model" and isinstance(value, dict):
                value = value.get("name") or value.get("id") or value.get("path")
            if value is None or value == "" or name == "config" or isinstance(value, dict | list):
                continue
            if name in _MODEL_KEYS:
                yield _flag("model", value)
            elif (spelling := table.spellings.get(name)) and spelling.flag.treatment != "irrelevant":
                yield _flag(key, value)
