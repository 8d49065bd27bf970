"""The values of keys that a scenario leaves unset: the engine's own defaults, or those of plain keys."""

from sim.core import limits
from sim.core.errors import log
from sim.cost.coefficients import Profile
from sim.cost.hardware import Hardware
from sim.scenario.schema import BLOCK_SIZES, Engine

_GIB = 2**30
_FASTDEPLOY_LENGTH = 2048
_VLLM_UTILIZATION = 0.92
_SGLANG_CHUNKS = ((20, 2048), (60, 4096), (160, 8192))  # cards under this many GiB get chunks of this many tokens
_SGLANG_GRAPHS_MIB = 1024  # about what it keeps back for CUDA graphs


def uses_engine_defaults(given: Engine, vllm_class: bool) -> bool:
    """Whether unset keys get the real engine's defaults. The result is passed on as `engine_defaults`.

    FastDeploy and vLLM without an engine file get fixed defaults instead, so that old scenarios keep their meaning.
    """
    return given.file is not None or vllm_class or given.scheduler in ("sglang", "trtllm")


def fill_defaults(engine: Engine, hardware: Hardware, context: int, engine_defaults: bool) -> None:
    """Fill in all unset keys but `max_model_len`, which needs the pool, and `async_scheduling`, the profile."""
    if engine.scheduler == "fastdeploy":
        _fastdeploy(engine, hardware, context, engine_defaults)
    elif engine.scheduler == "vllm":
        _vllm(engine, hardware, context, engine_defaults)
    elif engine.scheduler == "sglang":
        _sglang(engine, hardware)
    else:
        _fill(engine, seqs=2048, budget=8192)


def share_experts_as_vllm_does(engine: Engine) -> None:
    """Without expert parallelism, its data-parallel engines split every expert by tensor between them."""
    if engine.scheduler == "vllm" and engine.data_parallel_size > 1 and not engine.enable_expert_parallel:
        engine.expert_parallel_size = engine.expert_parallel_size or 1


def default_length(engine: Engine, context: int) -> int:
    """The `max_model_len` that the real engine starts with if it is told none."""
    return _FASTDEPLOY_LENGTH if engine.scheduler == "fastdeploy" else min(context, limits.TOKENS)


def default_async(engine: Engine, engine_defaults: bool, profile: Profile, is_users_profile: bool) -> bool:
    """A user's calibration holds only for the way that it was fitted, so it goes before the engine's default."""
    async_by_default = engine.scheduler != "fastdeploy"
    if engine_defaults and not (is_users_profile and profile.fitted_to):
        return async_by_default
    if engine_defaults and async_by_default != profile.host_time_hidden:
        log.info(
            f"engine.async_scheduling: is {str(profile.host_time_hidden).lower()}, as when the profile was fitted. "
            "The engine's default differs. Set the key, or calibrate again."
        )
    return profile.host_time_hidden


def _fill(engine: Engine, seqs: int, budget: int) -> None:
    engine.block_size = engine.block_size or BLOCK_SIZES[engine.scheduler]
    engine.max_num_seqs = engine.max_num_seqs or seqs
    engine.max_num_batched_tokens = engine.max_num_batched_tokens or min(budget, limits.TOKENS)


def _gib(hardware: Hardware) -> float:
    return hardware.memory_gb * 1e9 / _GIB


def _fastdeploy(engine: Engine, hardware: Hardware, context: int, engine_defaults: bool) -> None:
    budget = (engine.max_model_len or context) if hardware.xpu and not engine_defaults else 8192
    _fill(engine, seqs=8, budget=budget)
    if engine_defaults and "truncate_outputs" not in engine.model_fields_set:
        engine.truncate_outputs = True


def _vllm(engine: Engine, hardware: Hardware, context: int, engine_defaults: bool) -> None:
    if engine_defaults and _gib(hardware) >= 160:
        seqs, budget = 1024, 16_384
    elif _gib(hardware) >= 70 and "a100" not in hardware.name.lower():
        seqs, budget = 1024, 8192
    else:
        seqs, budget = 256, 2048
    if engine_defaults:
        budget = min(budget, (engine.max_num_seqs or seqs) * (engine.max_model_len or context))
        seqs = min(seqs, engine.max_num_batched_tokens or budget)
        if "gpu_memory_utilization" not in engine.model_fields_set:
            engine.gpu_memory_utilization = _VLLM_UTILIZATION
    _fill(engine, seqs=seqs, budget=budget)


def _sglang(engine: Engine, hardware: Hardware) -> None:
    gib = _gib(hardware)
    ranks = engine.attention_ranks
    chunk = next((tokens for under, tokens in _SGLANG_CHUNKS if gib < under), 16_384)
    _fill(engine, seqs=max(1, 48 // ranks) if engine.speculation else 2048, budget=chunk // ranks)
    if "gpu_memory_utilization" not in engine.model_fields_set:
        assert engine.max_num_batched_tokens
        activations_mib = 1.5 * max(2048, engine.max_num_batched_tokens * ranks)
        reserved_mib = 512 + activations_mib + 128 * engine.tensor_parallel_size * ranks + _SGLANG_GRAPHS_MIB
        reserved_gib = max(reserved_mib / 1024, 10 if gib > 60 else 0)
        engine.gpu_memory_utilization = max(0.001, round(1 - reserved_gib / gib, 3))
