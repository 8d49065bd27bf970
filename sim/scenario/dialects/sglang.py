"""SGLang's server arguments, to and from our keys."""

from sim.io.documents import Document
from sim.scenario.dialects.common import (
    amount,
    count,
    engine_gpus,
    expert_gpus,
    in_gib,
    spread_experts,
    switch,
    take_count,
    tier_bytes_per_gpu,
    tier_ratio,
)
from sim.scenario.schema import Engine

_SWITCHES = {"disable_radix_cache": "enable_prefix_caching", "disable_overlap_schedule": "async_scheduling"}
_PRIORITY = ("enable_priority_scheduling", "schedule_low_priority_values_first")
_METHODS = {"NEXTN": "mtp", "EAGLE": "mtp", "EAGLE3": "eagle3", "NGRAM": "ngram"}  # EAGLE has an MTP layer's shape
_ALGORITHMS = {"mtp": "NEXTN", "eagle3": "EAGLE3", "ngram": "NGRAM"}
_THEIR_WEIGHT_TYPES = {"nvfp4": "modelopt_fp4", "w8a8": "w8a8_int8"}
_THEIR_KV_TYPES = {"auto": None, "fp8": "fp8_e4m3"}
# With one of these, SGLang spreads the experts over all GPUs, whatever --ep-size says.
_SPANNING_BACKENDS = (
    *("deepep", "deepep_v2", "mooncake", "nixl", "mori", "pplx", "ascend_fuseep"),
    *("flashinfer", "flashinfer_megamoe", "megamoe"),
)
# SGLang's defaults.
_UNCHUNKED_BUDGET = 16_384
_DRAFT_STEPS = 3
_NGRAM_ROWS = 12
_HICACHE_RATIO = 2.0
_GB = 10**9  # `--hicache-size` is a whole number of these for each GPU


def read(settings: Document, source: str) -> None:
    for flag, name in _SWITCHES.items():
        if flag in settings:
            settings[name] = not switch(settings, flag, source)
    if "disable_cuda_graph" in settings:
        settings["enforce_eager"] = switch(settings, "disable_cuda_graph", source)
    if all(settings.get(flag) is True for flag in _PRIORITY):
        for flag in _PRIORITY:
            del settings[flag]
        settings["scheduling_policy"] = "priority"
    if settings.get("max_num_batched_tokens") in (-1, 0):
        settings["chunked_prefill_size"] = settings["max_num_batched_tokens"]
        settings["max_num_batched_tokens"] = settings.pop("max_prefill_tokens", _UNCHUNKED_BUDGET)
    _read_parallelism(settings, source)
    _read_tier(settings, source)
    _read_speculation(settings, source)


def _read_tier(settings: Document, source: str) -> None:
    """In `buffer_only` mode, host memory only passes KV on to a storage backend."""
    is_on = switch(settings, "enable_hierarchical_cache", source)
    if not is_on or settings.get("hicache_host_memory_mode") == "buffer_only":
        return
    per_gpu = amount(settings.pop("hicache_size", None), "hicache_size", source)
    ratio = settings.pop("hicache_ratio", None)
    if per_gpu:
        settings["kv_offloading_size"] = in_gib(per_gpu * _GB * engine_gpus(settings, source))
    elif ratio is None:
        settings.setdefault("kv_offloading_ratio", _HICACHE_RATIO)
    else:
        settings["kv_offloading_ratio"] = amount(ratio, "hicache_ratio", source)


def nearest_tier_size(engine: Engine) -> float:
    """The GiB that its launch line gives."""
    return in_gib(_hicache_size(engine) * _GB * engine.tensor_parallel_size * engine.pipeline_parallel_size)


def _hicache_size(engine: Engine) -> int:
    return max(1, round(tier_bytes_per_gpu(engine) / _GB)) if engine.kv_offloading_size else 0


def _read_parallelism(settings: Document, source: str) -> None:
    ranks = take_count(settings, "attn_dp_size", 1, source)
    if switch(settings, "enable_dp_attention", source) and ranks == 1:
        ranks = take_count(settings, "data_parallel_size", 1, source)
    experts = take_count(settings, "ep_size", 1, source)
    older_switches = [switch(settings, name, source) for name in ("enable_ep_moe", "enable_deepep_moe")]
    if any(older_switches) or settings.get("moe_a2a_backend") in _SPANNING_BACKENDS:
        experts = count(settings, "tensor_parallel_size", 1, source)
    if ranks > 1 or experts > 1:  # --dp-size then makes whole copies, which share no experts
        settings["independent_copies"] = take_count(settings, "data_parallel_size", 1, source)
    spread_experts(settings, experts, ranks, source)
    if count(settings, "pipeline_parallel_size", 1, source) > 1:
        settings["async_scheduling"] = False
    for name in ("max_num_seqs", "max_num_batched_tokens"):  # the ranks share these
        if ranks > 1 and settings.get(name) is not None:
            settings[name] = max(1, count(settings, name, 1, source) // ranks)


def _read_speculation(settings: Document, source: str) -> None:
    method = _METHODS.get(str(settings.get("speculative_algorithm")).upper())
    if method is None:
        return
    used = ["speculative_algorithm"]
    if method == "ngram":
        k = count(settings, "speculative_num_draft_tokens", _NGRAM_ROWS, source) - 1
        used.append("speculative_num_draft_tokens")
    else:
        k = count(settings, "speculative_num_steps", _DRAFT_STEPS, source)
        used.append("speculative_num_steps")
        if count(settings, "speculative_eagle_topk", 1, source) == 1:  # a chain of drafts; a tree is not modelled
            used += ["speculative_eagle_topk", "speculative_num_draft_tokens"]
    for name in used:
        settings.pop(name, None)
    settings["speculative_config.method"] = method
    settings["speculative_config.num_speculative_tokens"] = k


def write(engine: Engine) -> Document:
    """The arguments that give these settings, of which no default may be left open."""
    assert engine.max_num_seqs and engine.max_num_batched_tokens and engine.block_size
    ranks = engine.attention_ranks
    cards = engine.tensor_parallel_size * ranks
    config: Document = {
        "context_length": engine.max_model_len,
        "max_running_requests": engine.max_num_seqs * ranks,
        "chunked_prefill_size": engine.max_num_batched_tokens * ranks,
        "page_size": engine.block_size,
        "mem_fraction_static": engine.gpu_memory_utilization,
        "tp_size": cards,
    }
    optional = {
        "attn_dp_size": ranks if ranks > 1 else None,
        "dp_size": engine.data_parallel_size if engine.data_parallel_size > ranks else None,
        "ep_size": expert_gpus(engine) if expert_gpus(engine) > 1 else None,
        "pp_size": engine.pipeline_parallel_size if engine.pipeline_parallel_size > 1 else None,
        "dtype": engine.dtype if engine.dtype != "auto" else None,
        "max_total_tokens": (engine.num_gpu_blocks_override or 0) * engine.block_size,
        "enable_hierarchical_cache": bool(engine.kv_offloading_size or tier_ratio(engine)),
        "hicache_size": _hicache_size(engine),
        "hicache_ratio": tier_ratio(engine),
        "prefill_max_requests": engine.max_prefills_per_step,
        "scheduler_recv_interval": engine.scheduler_recv_interval if engine.scheduler_recv_interval > 1 else None,
        "disable_cuda_graph": engine.enforce_eager,
        "quantization": _THEIR_WEIGHT_TYPES.get(str(engine.quantization), engine.quantization),
        "kv_cache_dtype": _THEIR_KV_TYPES.get(engine.kv_cache_dtype, engine.kv_cache_dtype),
        **{flag: not getattr(engine, name) for flag, name in _SWITCHES.items()},
        **dict.fromkeys(_PRIORITY, engine.scheduling_policy == "priority"),
    }
    config |= {name: value for name, value in optional.items() if value}
    if draft := engine.speculation:
        config["speculative_algorithm"] = _ALGORITHMS[draft.method]
        if draft.method != "ngram":
            config |= {"speculative_num_steps": draft.num_speculative_tokens, "speculative_eagle_topk": 1}
        config["speculative_num_draft_tokens"] = draft.num_speculative_tokens + 1
    return config


def carried(engine: Engine) -> list[str]:
    return [
        *("num_gpu_blocks_override", "enable_prefix_caching", "scheduling_policy", "max_prefills_per_step"),
        *("pipeline_parallel_size", "data_parallel_size", "expert_parallel_size"),
        *("dtype", "quantization", "kv_cache_dtype", "enforce_eager", "scheduler_recv_interval"),
        *("kv_offloading_size", "kv_offloading_ratio"),
    ]
