"""The error for a model that leaves no room for KV, with changes that would make it fit."""

from collections.abc import Iterator

from sim.core.errors import InputError
from sim.cost.deployment import Deployment
from sim.cost.layout import tensor_sizes
from sim.cost.memory import StageMemory, stage_memories
from sim.scenario.schema import Engine

_USEFUL_ROOM_BYTES = 1e8
_HIGHEST_SHARE = 0.95


def too_large(deployment: Deployment, engine: Engine) -> InputError:
    card = deployment.hardware
    memory = _fullest(deployment, engine)
    usable_gb = card.memory_gb * engine.gpu_memory_utilization
    if engine.kv_cache_memory_bytes and memory.kv_room(engine.scheduler, 1) > 0:
        return InputError(f"engine.kv_cache_memory_bytes: {engine.kv_cache_memory_bytes:,} hold no request. Raise it.")
    fixes = list(_fixes(deployment, engine)) or ["use a larger GPU, or raise engine.pipeline_parallel_size"]
    return InputError(
        f"model: {deployment.model.name} needs {memory.weights / 1e9:.1f} GB of weights in {deployment.precision} on "
        f"each card, and {memory.activations / 1e9:.1f} GB of activations, which leaves no room for KV: {card.name} "
        f"offers {usable_gb:.1f} GB of its {card.memory_gb:g} GB. To make it fit, {'; or '.join(fixes)}."
    )


def _fullest(deployment: Deployment, engine: Engine) -> StageMemory:
    return min(stage_memories(deployment, engine), key=lambda memory: memory.kv_room(engine.scheduler, 1))


def _fixes(deployment: Deployment, engine: Engine) -> Iterator[str]:
    def fits(**changes: object) -> bool:
        changed = engine.model_copy(update=changes)
        try:
            memory = _fullest(Deployment.of(deployment.model, deployment.hardware, changed), changed)
        except InputError:
            return False
        return memory.kv_room(engine.scheduler, changed.gpu_memory_utilization) > _USEFUL_ROOM_BYTES

    if not deployment.layout.shares_experts and deployment.dp > 1 and fits(enable_expert_parallel=True):
        yield "use expert parallelism (engine.enable_expert_parallel), so that the data-parallel engines share experts"
    if fits(max_num_batched_tokens=2048, max_num_seqs=256):
        yield f"lower engine.max_num_batched_tokens ({engine.max_num_batched_tokens}) or engine.max_num_seqs"
    if fits(gpu_memory_utilization=_HIGHEST_SHARE):
        yield f"raise engine.gpu_memory_utilization to {_HIGHEST_SHARE}"
    larger = (size for size in tensor_sizes(deployment.model) if size > deployment.tp)
    if size := next((size for size in larger if fits(tensor_parallel_size=size)), None):
        yield f"use more cards: the smallest engine.tensor_parallel_size that fits is {size}"
    precisions = () if deployment.is_quantised else ("fp8", "int4")
    if precision := next((name for name in precisions if fits(quantization=name)), None):
        yield f"set engine.quantization to {precision}"
