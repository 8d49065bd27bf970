"""What the dialects share.

A dialect's `read` is given the modelled settings, under our names where its table has one, and turns the rest into our
keys. A setting that it leaves under the engine's name is reported as not modelled.
"""

from sim.core.errors import InputError, brief
from sim.io.documents import Document
from sim.scenario.schema import Engine

GIB = 2**30


def count(settings: Document, name: str, default: int, source: str) -> int:
    """A whole number that another setting is worked out from."""
    value = settings.get(name)
    if value is None:
        return default
    if type(value) is not int or value < 1:
        raise InputError(f"{source}: {name} is {brief(value)}. Give a whole number above 0.")
    return value


def take_count(settings: Document, name: str, default: int, source: str) -> int:
    value = count(settings, name, default, source)
    settings.pop(name, None)
    return value


def amount(value: object, name: str, source: str) -> float:
    """A size that another setting is worked out from. None is 0."""
    if value is None:
        return 0
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise InputError(f"{source}: {name} is {brief(value)}. Give a number, 0 or more.")
    return value


def in_gib(size_bytes: float) -> float:
    """Rounded, so that a size reads back the same after it was divided among GPUs."""
    return round(size_bytes / GIB, 6)


def engine_gpus(settings: Document, source: str) -> int:
    return count(settings, "tensor_parallel_size", 1, source) * count(settings, "pipeline_parallel_size", 1, source)


def tier_bytes_per_gpu(engine: Engine) -> float:
    return (engine.kv_offloading_size or 0) * GIB / (engine.tensor_parallel_size * engine.pipeline_parallel_size)


def tier_ratio(engine: Engine) -> float | None:
    """The ratio, if it is what sizes the CPU tier."""
    return None if engine.kv_offloading_size else engine.kv_offloading_ratio


def tier_keys(engine: Engine) -> list[str]:
    """The CPU tier's keys that a launch line carries, for an engine that takes a size and no ratio."""
    return ["kv_offloading_size"] if tier_ratio(engine) else ["kv_offloading_size", "kv_offloading_ratio"]


def switch(settings: Document, name: str, source: str) -> bool:
    """Removes a flag that is on or off, and says which."""
    value = settings.pop(name, None)
    if value not in (None, True, False):
        raise InputError(f"{source}: {name} is {brief(value)}. Give true or false, or the flag alone.")
    return bool(value)


def spread_experts(settings: Document, expert_gpus: int, attention_ranks: int, source: str) -> None:
    """SGLang and TensorRT-LLM count all of a stage's GPUs in their tensor-parallel size, even with data-parallel
    attention. We have such ranks as engines that share the experts."""
    gpus = count(settings, "tensor_parallel_size", 1, source)
    for size, what in ((attention_ranks, "attention ranks"), (expert_gpus, "expert-parallel ranks")):
        if gpus % size:
            raise InputError(
                f"{source}: {size} {what} cannot share {gpus} GPUs equally. "
                "Make the tensor-parallel size a multiple of their number."
            )
    if attention_ranks > 1:
        settings["tensor_parallel_size"] = gpus // attention_ranks
        settings["data_parallel_size"] = attention_ranks
    if expert_gpus == gpus > 1:
        settings["enable_expert_parallel"] = True
    elif expert_gpus > 1 or attention_ranks > 1:
        settings["expert_parallel_size"] = expert_gpus


def expert_gpus(engine: Engine) -> int:
    """The GPUs that whole experts are spread over."""
    every_gpu = engine.tensor_parallel_size * engine.data_parallel_size
    return engine.expert_parallel_size or (every_gpu if engine.enable_expert_parallel else 1)


def spreads_over_every_gpu(engine: Engine) -> bool:
    if engine.expert_parallel_size is None:
        return engine.enable_expert_parallel
    return engine.expert_parallel_size == engine.tensor_parallel_size * engine.data_parallel_size
