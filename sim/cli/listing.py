"""`init`, `presets` and `faults`."""

import json
import math
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import TypedDict

from pydantic import BaseModel

from sim.cli.output import say, show, table
from sim.cost.deployment import Deployment
from sim.cost.hardware import Hardware, hardware_presets, load_hardware
from sim.cost.model_config import load_shape, model_presets
from sim.cost.shipped import fitted_to
from sim.io import files
from sim.scenario.loading import inner_model
from sim.scenario.schema import Engine, Scenario

_STARTER = {
    "mode": "numeric",
    "model": "Llama-3.1-8B",
    "hardware": "h100",
    "engine.max_num_seqs": 16,
    "workload.num_prompts": 32,
    "workload.request_rate": 20,
    "workload.input_len": [128, 512],
    "workload.output_len": 64,
}


class ListedModel(TypedDict):
    name: str
    params: float
    kv_bytes_per_token: float
    vision: bool
    source: str


def _yaml(value: object) -> str:
    return ".inf" if value == math.inf else value if isinstance(value, str) else json.dumps(value)


def _commented(model: type[BaseModel], prefix: str = "", off: bool = False) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, field in model.model_fields.items():
        inner = inner_model(field.annotation)
        if inner and name != "requests":
            optional = field.default is None
            yield f"{indent}# {name}:" if optional else f"\n{name}:"
            yield from _commented(inner, f"{prefix}{name}.", optional)
        else:
            lead = indent if prefix + name in _STARTER else f"{indent[2:]}#   " if off else f"{indent}# "
            line = f"{lead}{name}: {_yaml(_STARTER.get(prefix + name, field.default))}"
            yield f"{line:<40} # {(field.description or '').replace('`', '')}"


def init(args: Namespace) -> int:
    text = "# A mixstep scenario. Run it with: mixstep FILE\n# Keys that are commented out show their defaults.\n"
    text += "\n".join(_commented(Scenario)) + "\n"
    if args.schema:
        schema = Scenario.model_json_schema()
        del schema["$defs"]["Workload"]["properties"]["request_rate"]["default"]  # JSON has no infinity
        text = files.to_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema})
    elif args.json:
        text = files.to_json({name: value for name, value in files.parse(text, "init").items() if value})
    sys.stdout.write(text)
    return 0


def presets(args: Namespace) -> int:
    models = [_listed_model(name, preset["source"]) for name, preset in model_presets().items()]
    cards = [(card, fitted_to(card)) for card in map(load_hardware, hardware_presets())]
    hardware = [card.model_dump() | {"calibrated": bool(data), "fitted_to": data} for card, data in cards]
    show(args, {"models": models, "hardware": hardware}, lambda _: _presets_report(models, cards))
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


def _presets_report(models: list[ListedModel], cards: list[tuple[Hardware, str]]) -> None:
    """Each card comes with what its coefficients were fitted to."""
    table(
        ["Model", "Parameters, B", "KV, KiB/token", "Images", "Source"],
        (
            [m["name"], m["params"] / 1e9, m["kv_bytes_per_token"] / 1024, "yes" * m["vision"], m["source"]]
            for m in models
        ),
    )
    say()
    table(
        ["Hardware", "GB", "GB/s", "TFLOPS", "Source", "Calibrated on"],
        (
            [card.name, card.memory_gb, card.bandwidth_gb_s, card.tflops, card.source, data or "uncalibrated"]
            for card, data in cards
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
