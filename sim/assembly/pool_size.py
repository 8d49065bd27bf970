"""How many KV blocks an engine gets, and the longest request that they hold."""

import math
from dataclasses import dataclass

from sim.assembly.defaults import default_length
from sim.assembly.too_large import too_large
from sim.core import limits
from sim.core.errors import InputError, log
from sim.core.settings import SideBlocks
from sim.cost.deployment import Deployment, Kept
from sim.cost.memory import Breakdown, Overheads, StageMemory, stage_memories
from sim.scenario.schema import Engine

# These two take a pool size or a length that is too large as an upper bound. The others take it as it is.
_TAKE_UPPER_BOUNDS = ("sglang", "trtllm")


@dataclass(frozen=True)
class PoolSize:
    """A block holds `block_size` tokens of the layers that keep every token, as in vLLM."""

    blocks: int
    side: SideBlocks
    memory: Breakdown
    weights_gb: float  # on the GPU that holds the most
    kv_bytes_per_token: float  # on the GPU that holds the most, for a token that is past every window

    @property
    def table_blocks(self) -> int:
        """The longest block table that fits."""
        return self.side.longest_table(self.blocks)


def size_pool(
    engine: Engine, deployment: Deployment, built_in: bool, notes: list[str], overheads: Overheads | None = None
) -> PoolSize:
    assert engine.block_size and engine.max_num_seqs
    memories = stage_memories(deployment, engine, overheads)
    kept = [deployment.kept_by(stage) for stage in deployment.stages]
    side = _side_blocks(engine, deployment)
    block_bytes = [engine.block_size * _bytes_per_token(stage, side) for stage in kept]
    rooms = [_room(engine, deployment, memory) for memory in memories]
    limiting = min(range(deployment.pp), key=lambda stage: rooms[stage] / max(1, block_bytes[stage]))
    fitting = min(int(rooms[limiting] // max(1, block_bytes[limiting])), 2**31 - 1)
    if side.longest_table(fitting) < 1:
        raise too_large(deployment, engine)

    each_block = block_bytes[limiting]
    if side and not built_in:
        for_states = min(fitting // 2, side.state * engine.max_num_seqs)
        each_block *= 1 + side.per_block
        fitting = max(1, int((fitting - for_states) / (1 + side.per_block)))
        side = SideBlocks()
        notes.append("engine.scheduler_cls gets one pool, in which windows are not freed and states are set aside.")
    blocks = engine.num_gpu_blocks_override or fitting
    if blocks > fitting:
        notes.append(f"num_gpu_blocks_override is {blocks:,}, and the card's memory holds {fitting:,}.")
    if engine.scheduler in _TAKE_UPPER_BOUNDS:
        blocks = min(blocks, fitting)
    if engine.num_gpu_blocks_override and engine.scheduler != "vllm":  # in the others it counts only table blocks
        side = SideBlocks()
    return PoolSize(
        blocks=blocks,
        side=side,
        memory=memories[limiting].breakdown(blocks * each_block),
        weights_gb=max(memory.weights for memory in memories) / 1e9,
        kv_bytes_per_token=max(stage.per_token for stage in kept),
    )


def _room(engine: Engine, deployment: Deployment, memory: StageMemory) -> float:
    if not (asked := engine.kv_cache_memory_bytes):
        return memory.kv_room(engine.scheduler, engine.gpu_memory_utilization)
    free = memory.kv_room(engine.scheduler, 1)
    if free <= 0:
        raise too_large(deployment, engine)
    if asked > free:
        raise InputError(
            f"engine.kv_cache_memory_bytes: is {asked:,}, and {deployment.hardware.name} has {free:,.0f} bytes free "
            "beside the weights and activations. Lower it."
        )
    return asked


def _side_blocks(engine: Engine, deployment: Deployment) -> SideBlocks:
    assert engine.block_size
    kept = deployment.kept
    if not kept.per_token:  # every layer has a window, so the block table is theirs
        return SideBlocks(state=math.ceil(kept.state / engine.block_size / sum(each for _, each in kept.windows)))
    windows = []
    for window, each in kept.windows:
        per_block = each / kept.per_token
        if engine.scheduler == "vllm" and per_block > 1:  # it pads its groups of layers to one size
            per_block = math.ceil(per_block)
        windows.append((-(-window // engine.block_size) + 1, per_block))  # a window seldom starts with a block
    states = 1 + deployment.draft_tokens  # each draft needs its own, to roll back to
    return SideBlocks.of(windows, state=states * math.ceil(kept.state / kept.per_token / engine.block_size))


def _bytes_per_token(stage: Kept, side: SideBlocks) -> float:
    """Bytes per token of a block on one pipeline stage. A stage may have more than its share of window layers."""
    in_windows = sum(each for _, each in stage.windows)
    return max(stage.per_token, in_windows / side.per_block if side.per_block else in_windows)


def key_that_sizes_pool(engine: Engine) -> str:
    """The one key that a user must raise to get more blocks. It overrides the others."""
    if engine.num_gpu_blocks_override:
        return "num_gpu_blocks_override"
    if engine.kv_cache_memory_bytes:
        return "kv_cache_memory_bytes"
    return "gpu_memory_utilization"


def longest_accepted(engine: Engine, blocks: int) -> int:
    """The largest `max_model_len` with which the real engine starts, if a block table can have this many blocks."""
    assert engine.block_size
    if engine.scheduler == "vllm":  # one block is null
        return (blocks - 1) * engine.block_size
    if engine.scheduler == "fastdeploy":  # it wants the whole blocks of one request, and a decoder's next ones
        return max(0, (blocks - engine.enc_dec_block_num + 1) * engine.block_size - 1)
    return limits.TOKENS


def asked_length(engine: Engine, context: int, engine_defaults: bool) -> int | None:
    """`max_model_len` as the real engine would get it. None asks for the longest that fits."""
    if engine_defaults and "max_model_len" not in engine.model_fields_set:
        return default_length(engine, context)
    return engine.max_model_len


def fit_length(engine: Engine, deployment: Deployment, blocks: int, engine_defaults: bool, vllm_class: bool) -> int:
    """The `max_model_len` to simulate. A built-in scheduler can use blocks that the real engine keeps back."""
    assert engine.block_size
    context = deployment.model.context
    given = engine.max_model_len
    asked = asked_length(engine, context, engine_defaults)
    room = blocks * engine.block_size - 2 * deployment.draft_tokens
    if engine.scheduler == "vllm":
        accepted = longest_accepted(engine, blocks)
        if vllm_class or (engine_defaults and asked is None and accepted > 1):
            room = accepted
        elif given:  # vLLM writes no draft past max_model_len
            room = max(room, accepted)
    if given and given > room > 1 and engine.scheduler in _TAKE_UPPER_BOUNDS:
        log.warning(f"engine.max_model_len: is {given:,}, and the pool holds {room:,} tokens, so that is the limit.")
    elif room < (given or 2):
        raise InputError(
            f"engine.max_model_len: a pool of {blocks:,} blocks holds a request of {max(room, 0):,} tokens, and "
            f"{given or 2:,} are needed. Lower max_model_len or leave it null, "
            f"or raise engine.{key_that_sizes_pool(engine)}."
        )
    return min(asked or context, room, limits.TOKENS)
