"""The numeric model that a scenario names."""

import functools

from sim.models.checkpoint import load_checkpoint
from sim.models.embedded import is_embedded, load_embedded
from sim.models.quantised import with_quantised_kv
from sim.models.weights import Model
from sim_kernels.arrays import KvFormat


def load_model(name: str, kv_format: KvFormat | None = None) -> Model:
    if kv_format:
        return _load_quantised(name, kv_format)
    return load_embedded(name.lower()) if is_embedded(name) else load_checkpoint(name)


@functools.lru_cache(4)
def _load_quantised(name: str, kv_format: KvFormat) -> Model:
    return with_quantised_kv(load_model(name), kv_format)
