"""Numeric models: the weights that set a run's tokens."""

from sim.models.weights import Model


def load_model(name: str) -> Model:
    if name.lower() == "embedded":
        from sim.models.embedded import load_embedded

        return load_embedded()
    from sim.models.checkpoint import load_checkpoint

    return load_checkpoint(name)
