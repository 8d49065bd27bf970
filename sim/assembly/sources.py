"""A scenario's settings from its other sources: the engine's own file, and `cluster.prefill`."""

import os
import re

from sim.core.errors import InputError, log
from sim.cost.hardware import hardware_presets, load_hardware
from sim.cost.model_config import choose_model, load_shape, preset_name
from sim.io.documents import Document
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Scenario

_OTHER_VARIANTS = {"pcie", "nvl", "40gb", "mig", "tesla", "3e"}  # label words of cards that differ from our presets
_MOST_GPUS_IN_A_SERVER = 8


def apply_engine_file(scenario: Scenario) -> list[str]:
    """Replaces `engine.file` by what it says of the engine, the model and the cluster. Returns notes."""
    if scenario.engine.file is None:
        return []
    file = read_engine(scenario.engine)
    scenario.engine = file.engine
    given_model = scenario.model if "model" in scenario.model_fields_set else None
    if file.replicas and "replicas" not in scenario.cluster.model_fields_set:
        scenario.cluster.replicas = file.replicas
    notes = [f"Not modelled in engine.file: {', '.join(file.not_modelled)}."] if file.not_modelled else []
    if file.model:
        scenario.model, quantization = choose_model(given_model, file.model, "engine.file")
        if quantization and not scenario.engine.quantization:
            scenario.engine.quantization = quantization
    elif given_model is None:
        log.warning(f"Neither engine.file nor the scenario names a model, so it is {scenario.model}. Set model.")
    if file.role and not scenario.cluster.prefill_replicas:
        notes.append(
            f"engine.file starts a server that only does {file.role}, and it is simulated doing both prefill and "
            "decode. To keep them apart, set cluster.prefill_replicas and cluster.prefill.file."
        )
    if file.cards:
        _apply_cards(scenario, file.cards)
    if file.gpus_per_node:
        notes += _apply_nodes(scenario, file.gpus_per_node)
    return notes


def _apply_cards(scenario: Scenario, labels: tuple[str, ...]) -> None:
    presets = [_preset_of(label) for label in labels]
    if "hardware" not in scenario.model_fields_set and len(set(presets)) == 1 and presets[0]:
        scenario.hardware = presets[0]
    elif (simulated := load_hardware(scenario.hardware).name) not in presets and not os.path.isabs(scenario.hardware):
        log.warning(
            f"engine.file: asks for {' or '.join(labels)}, and {simulated} is simulated. "
            "Set hardware to that card's preset, or to a file with its figures."
        )


def _preset_of(label: str) -> str | None:
    words = set(re.split(r"[^a-z0-9]+", label.lower()))
    if words & _OTHER_VARIANTS:
        return None
    return next((name for name in hardware_presets() if name in words), None)


def _apply_nodes(scenario: Scenario, gpus_per_node: int) -> list[str]:
    """Where the link joins a whole rack, it does not matter which server a GPU is in."""
    cluster = scenario.cluster
    linked = cluster.cards_per_node or load_hardware(scenario.hardware).cards_per_node
    if gpus_per_node == linked or linked > _MOST_GPUS_IN_A_SERVER:
        return []
    if "cards_per_node" in cluster.model_fields_set:
        return [f"engine.file has {gpus_per_node} GPUs on a node, and {linked} are simulated: cluster.cards_per_node."]
    cluster.cards_per_node = gpus_per_node
    return []


def prefill_scenario(given: Scenario, decode: Scenario) -> Scenario:
    """The scenario for the prefill replicas. If they name an engine file, it replaces the whole of `engine`."""
    keys = dict(given.cluster.prefill)
    overrides: Document = {"model": decode.model, "hardware": keys.pop("hardware", decode.hardware)}
    overrides["cluster.cards_per_node"] = decode.cluster.cards_per_node
    if not keys.get("file"):
        return loading.override(given, overrides | {f"engine.{name}": value for name, value in keys.items()})
    scenario = loading.override(given, overrides | {"engine": keys})
    named = read_engine(scenario.engine).model
    preset = preset_name(named) if named and "model" not in given.model_fields_set else None
    if preset and load_shape(preset).groups != load_shape(decode.model).groups:
        raise InputError(f"its file serves {named}, and the decode replicas serve {decode.model}. Give one model.")
    return scenario


def prefill_keys(prefill: Scenario, decode: Scenario) -> Document:
    """`cluster.prefill` for two resolved scenarios, so that a saved run repeats."""
    theirs = decode.engine.model_dump()
    keys = {name: value for name, value in prefill.engine.model_dump().items() if value != theirs[name]}
    return keys | ({"hardware": prefill.hardware} if prefill.hardware != decode.hardware else {})
