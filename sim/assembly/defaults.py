"""Each engine's defaults, and the size of its pool."""

from sim.core.errors import InputError
from sim.cost.deployment import Deployment
from sim.cost.hardware import Hardware
from sim.scenario.schema import Engine


def fill_defaults(engine: Engine, hardware: Hardware, context: int) -> None:
    if engine.scheduler == "fastdeploy":
        block_size, seqs, budget = 64, 8, (engine.max_model_len or context) if hardware.xpu else 8192
    elif hardware.memory_gb * 1e9 >= 70 * 2**30 and "a100" not in hardware.name.lower():
        block_size, seqs, budget = 16, 1024, 8192
    else:
        block_size, seqs, budget = 16, 256, 2048
    engine.block_size = engine.block_size or block_size
    engine.max_num_seqs = engine.max_num_seqs or seqs
    engine.max_num_batched_tokens = engine.max_num_batched_tokens or min(budget, 2**24)


def size_pool(engine: Engine, deployment: Deployment, notes: list[str]) -> int:
    """The real block count, which also settles `max_model_len`."""
    assert engine.max_num_seqs and engine.max_num_batched_tokens and engine.block_size
    load = (engine.gpu_memory_utilization, engine.max_num_batched_tokens, engine.max_num_seqs)
    fitting = int(deployment.kv_room_bytes(*load) // (deployment.kv_bytes_per_token * engine.block_size))
    if fitting < 1:
        raise deployment.too_large(*load)
    blocks = engine.num_gpu_blocks_override or min(fitting, 2**31 - 1)
    if blocks > fitting:
        notes.append(f"num_gpu_blocks_override is {blocks:,}, and the card's memory holds {fitting:,}.")
    room = blocks * engine.block_size - 2 * deployment.draft_tokens
    if room < (engine.max_model_len or 2):
        more = "num_gpu_blocks_override" if engine.num_gpu_blocks_override else "gpu_memory_utilization"
        raise InputError(
            f"engine.max_model_len: a pool of {blocks:,} blocks holds a request of {max(room, 0):,} tokens, and "
            f"{engine.max_model_len or 2:,} are needed. Lower max_model_len or leave it null, or raise engine.{more}."
        )
    engine.max_model_len = engine.max_model_len or min(deployment.model.context, room, 2**24)
    return blocks
