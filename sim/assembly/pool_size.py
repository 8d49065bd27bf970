"""How many KV blocks an engine gets, and the longest request that they hold."""

from sim.assembly.defaults import default_length
from sim.core import limits
from sim.core.errors import InputError, log
from sim.cost.deployment import Deployment
from sim.scenario.schema import Engine

# These two take a pool size or a length that is too large as an upper bound. The others take it as it is.
_TAKE_UPPER_BOUNDS = ("sglang", "trtllm")


def count_blocks(engine: Engine, deployment: Deployment, notes: list[str]) -> int:
    assert engine.max_num_seqs and engine.max_num_batched_tokens and engine.block_size
    share, budget, seqs = engine.gpu_memory_utilization, engine.max_num_batched_tokens, engine.max_num_seqs
    if engine.scheduler == "sglang":  # its share is for the weights and KV alone
        room_bytes = deployment.kv_room_bytes(share, budget=0, seqs=0)
    elif engine.scheduler == "trtllm":  # its share is of what is free
        room_bytes = share * deployment.kv_room_bytes(1, budget, seqs)
    else:
        room_bytes = deployment.kv_room_bytes(share, budget, seqs)
    fitting = int(room_bytes // (deployment.kv_bytes_per_token * engine.block_size))
    if fitting < 1:
        raise deployment.too_large(share, budget, seqs)
    blocks = engine.num_gpu_blocks_override or min(fitting, 2**31 - 1)
    if blocks > fitting:
        notes.append(f"num_gpu_blocks_override is {blocks:,}, and the card's memory holds {fitting:,}.")
    return min(blocks, fitting) if engine.scheduler in _TAKE_UPPER_BOUNDS else blocks


def longest_accepted(engine: Engine, blocks: int) -> int:
    """The largest `max_model_len` with which the real engine starts on this pool."""
    assert engine.block_size
    if engine.scheduler == "vllm":  # one block is null
        return (blocks - 1) * engine.block_size
    if engine.scheduler == "fastdeploy":  # it wants the whole blocks of one request, and a decoder's next ones
        return max(0, (blocks - engine.enc_dec_block_num + 1) * engine.block_size - 1)
    return limits.TOKENS


def asked_length(engine: Engine, context: int, own: bool) -> int | None:
    """`max_model_len` as the real engine would get it. None asks for the longest that fits."""
    if own and "max_model_len" not in engine.model_fields_set:
        return default_length(engine, context)
    return engine.max_model_len


def fit_length(engine: Engine, deployment: Deployment, blocks: int, own: bool, vllm_class: bool) -> int:
    """The `max_model_len` to simulate. A built-in scheduler can use blocks that the real engine keeps back."""
    assert engine.block_size
    context, given = deployment.model.context, engine.max_model_len
    asked = asked_length(engine, context, own)
    room = blocks * engine.block_size - 2 * deployment.draft_tokens
    if engine.scheduler == "vllm":
        accepted = longest_accepted(engine, blocks)
        if vllm_class or (own and asked is None and accepted > 1):
            room = accepted
        elif given:  # vLLM writes no draft past max_model_len
            room = max(room, accepted)
    if given and given > room > 1 and engine.scheduler in _TAKE_UPPER_BOUNDS:
        log.warning(f"engine.max_model_len: is {given:,}, and the pool holds {room:,} tokens, so that is the limit.")
    elif room < (given or 2):
        more = "num_gpu_blocks_override" if engine.num_gpu_blocks_override else "gpu_memory_utilization"
        raise InputError(
            f"engine.max_model_len: a pool of {blocks:,} blocks holds a request of {max(room, 0):,} tokens, and "
            f"{given or 2:,} are needed. Lower max_model_len or leave it null, or raise engine.{more}."
        )
    return min(asked or context, room, limits.TOKENS)
