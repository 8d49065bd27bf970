"""Settings with which the real engine would not start. They can still be simulated."""

from collections.abc import Iterator

from sim.assembly.pool_size import key_that_sizes_pool, longest_accepted
from sim.cost.hardware import Hardware
from sim.scenario.schema import ENGINE_NAMES, Engine

FASTDEPLOY_SEQS = 512  # its highest max_num_seqs
FASTDEPLOY_DRAFTS = 5  # its highest num_speculative_tokens
_FASTDEPLOY_SHORTEST = 16  # its lowest max_model_len
WOULD_REFUSE = "would refuse to start"


def refusals(engine: Engine, blocks: int, hardware: Hardware) -> list[str]:
    """Each says what is refused, and the fix. A `max_model_len` of None is taken to fit."""
    problems = list(_pool(engine, blocks))
    if engine.scheduler == "fastdeploy":
        problems += _fastdeploy(engine, hardware)
    elif engine.scheduler == "vllm":
        problems += _vllm(engine)
    elif engine.scheduler == "sglang":
        problems += _sglang(engine)
    return [f"{ENGINE_NAMES[engine.scheduler]} {WOULD_REFUSE}: {problem}" for problem in problems]


def _pool(engine: Engine, blocks: int) -> Iterator[str]:
    length = engine.max_model_len
    longest = longest_accepted(engine, blocks)
    if length and length > longest:
        spare = "the null block" if engine.scheduler == "vllm" else f"{engine.enc_dec_block_num} more blocks"
        shorter = f", or set max_model_len to at most {longest:,}" if longest else ""
        yield (
            f"a pool of {blocks:,} blocks cannot hold max_model_len ({length:,}) and {spare}. "
            f"Raise {key_that_sizes_pool(engine)}{shorter}."
        )


def _vllm(engine: Engine) -> Iterator[str]:
    seqs = engine.max_num_seqs
    budget = engine.max_num_batched_tokens
    length = engine.max_model_len
    assert seqs and budget
    if seqs > budget:
        yield (
            f"max_num_seqs ({seqs:,}) is above max_num_batched_tokens ({budget:,}). "
            "Lower the first or raise the second."
        )
    if length and engine.long_prefill_token_threshold > length:
        yield f"long_prefill_token_threshold is above max_model_len ({length:,}). Lower it, or set it to 0."


def _fastdeploy(engine: Engine, hardware: Hardware) -> Iterator[str]:
    seqs = engine.max_num_seqs
    budget = engine.max_num_batched_tokens
    length = engine.max_model_len
    assert seqs and budget and engine.block_size
    draft = engine.speculation
    k = draft.num_speculative_tokens if draft else 0
    if seqs > FASTDEPLOY_SEQS:
        yield f"max_num_seqs is {seqs:,}. Lower it to {FASTDEPLOY_SEQS}."
    if budget < seqs * (k + 1):
        yield (
            f"max_num_batched_tokens ({budget:,}) cannot hold a step of max_num_seqs ({seqs:,}) decoders. "
            f"Raise it to {seqs * (k + 1):,}, or lower max_num_seqs."
        )
    if length and budget > seqs * length:
        yield (
            f"max_num_batched_tokens ({budget:,}) is above max_num_seqs times max_model_len. "
            f"Lower it to {seqs * length:,}."
        )
    if budget < engine.block_size and not hardware.xpu:
        yield f"max_num_batched_tokens ({budget:,}) is under one block. Raise it to {engine.block_size:,}."
    if length and length < _FASTDEPLOY_SHORTEST:
        yield f"max_model_len is {length}. Raise it to {_FASTDEPLOY_SHORTEST}."
    if k > FASTDEPLOY_DRAFTS:
        yield f"num_speculative_tokens is {k}. Lower it to {FASTDEPLOY_DRAFTS}."
    if draft and draft.method == "eagle3":
        yield "it has no eagle3 method. Use mtp or ngram, or another engine.scheduler."


def _sglang(engine: Engine) -> Iterator[str]:
    assert engine.max_num_batched_tokens and engine.block_size
    if engine.max_num_batched_tokens % engine.block_size:
        yield (
            f"its chunk, max_num_batched_tokens ({engine.max_num_batched_tokens:,}), is not a whole number of pages. "
            f"Make it a multiple of block_size ({engine.block_size:,})."
        )
