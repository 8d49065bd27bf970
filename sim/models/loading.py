"""The numeric model that a scenario names."""

from sim.models.checkpoint import load_checkpoint
from sim.models.embedded import load_embedded
from sim.models.weights import Model


def load_model(name: str) -> Model:
    return load_embedded() if name.lower() == "embedded" else load_checkpoint(name)
