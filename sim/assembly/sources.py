"""A scenario's settings from its other sources: the engine's own file, and `cluster.prefill`."""

from sim.core.errors import InputError, log
from sim.cost.model_config import choose_model, load_shape, preset_name
from sim.io.documents import Document
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Scenario


def apply_engine_file(scenario: Scenario) -> list[str]:
    """Replaces `engine.file` by what it says of the engine, the model and the replicas. Returns notes."""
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
    return notes


def prefill_scenario(given: Scenario, decode: Scenario) -> Scenario:
    """`given` as the prefill replicas have it. A file of their own stands in for the whole of `engine`."""
    keys = dict(given.cluster.prefill)
    overrides: Document = {"model": decode.model, "hardware": keys.pop("hardware", given.hardware)}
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
