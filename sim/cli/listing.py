"""`presets` and `faults`."""

import shlex
from argparse import Namespace
from typing import TypedDict

from sim.cli.output import say, show, table
from sim.cost.deployment import Deployment
from sim.cost.hardware import Hardware, hardware_presets, load_hardware
from sim.cost.model_config import load_shape, model_presets
from sim.cost.shipped import fitted_to
from sim.scenario.schema import Engine


class ListedModel(TypedDict):
    name: str
    params: float
    kv_bytes_per_token: float
    vision: bool
    source: str


def presets(args: Namespace) -> int:
    models = [_listed_model(name, preset["source"]) for name, preset in model_presets().items()]
    gpus = [(gpu, fitted_to(gpu)) for gpu in map(load_hardware, hardware_presets())]
    hardware = [gpu.model_dump() | {"calibrated": bool(data), "fitted_to": data} for gpu, data in gpus]
    show(args, {"models": models, "hardware": hardware}, lambda _: _presets_report(models, gpus))
    return 0


def _listed_model(name: str, source: str) -> ListedModel:
    shape = load_shape(name)
    deployment = Deployment.of(shape, load_hardware("h100"), Engine(kv_cache_dtype="bf16"))
    return ListedModel(
        name=name,
        params=shape.params,
        kv_bytes_per_token=deployment.kept.per_token,
        vision=shape.vision is not None,
        source=source,
    )


def _presets_report(models: list[ListedModel], gpus: list[tuple[Hardware, str]]) -> None:
    """Each GPU comes with the data that its coefficients were fitted to."""
    table(
        ["Model", "Parameters, B", "KV, KiB/token", "Images", "Source"],
        (
            [m["name"], m["params"] / 1e9, m["kv_bytes_per_token"] / 1024, "yes" if m["vision"] else "", m["source"]]
            for m in models
        ),
    )
    say()
    table(
        ["Hardware", "GB", "GB/s", "TFLOPS", "Source", "Calibrated on"],
        (
            [gpu.name, gpu.memory_gb, gpu.bandwidth_gb_s, gpu.tflops, gpu.source, data or "uncalibrated"]
            for gpu, data in gpus
        ),
    )


def faults(args: Namespace) -> int:
    from sim.faults.catalogue import FAULTS

    def report(listed: list[dict[str, str]]) -> None:
        for fault in listed:
            say(fault["name"], "bold")
            say(f"  {fault['description']} It needs {fault['needs']}.")
            say(f"  {fault['source']}   mixstep {shlex.quote(fault['scenario'])}", "dim", wrap=False)

    listed = [
        {
            "name": f.name,
            "description": f.description,
            "needs": f.needs,
            "source": f.source,
            "scenario": str(f.scenario),
        }
        for f in FAULTS.values()
    ]
    show(args, listed, report)
    return 0
