"""The options of `trtllm-serve` and of its YAML file, to and from our keys."""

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
    tier_keys,
)
from sim.scenario.schema import BLOCK_SIZES, Engine

# The other options have no flag, and are given with --set or in the file.
FLAGS = (
    *("max_seq_len", "max_batch_size", "max_num_tokens", "tensor_parallel_size", "moe_expert_parallel_size"),
    *("pipeline_parallel_size", "enable_attention_dp", "enable_chunked_prefill"),
)
_METHODS = {"mtp": "mtp", "eagle": "eagle3", "eagle3": "eagle3", "ngram": "ngram"}
_DECODING_TYPES = {"mtp": "MTP", "eagle3": "Eagle3", "ngram": "NGram"}
_HOST_CACHE = "kv_cache_config.host_cache_size"  # bytes for each GPU


def read(settings: Document, source: str) -> None:
    if "disable_overlap_scheduler" in settings:
        settings["async_scheduling"] = not switch(settings, "disable_overlap_scheduler", source)
    _read_parallelism(settings, source)
    if per_gpu := amount(settings.pop(_HOST_CACHE, None), _HOST_CACHE, source):
        settings["kv_offloading_size"] = in_gib(per_gpu * engine_gpus(settings, source))
    if method := _METHODS.get(str(settings.get("speculative_config.decoding_type")).lower()):
        del settings["speculative_config.decoding_type"]
        layers = take_count(settings, "speculative_config.num_nextn_predict_layers", 1, source)
        drafts = take_count(settings, "speculative_config.max_draft_len", layers, source)
        settings["speculative_config.method"] = method
        settings["speculative_config.num_speculative_tokens"] = drafts


def _read_parallelism(settings: Document, source: str) -> None:
    """Given neither size for the experts, it splits them by tensor."""
    for name in ("moe_expert_parallel_size", "moe_tensor_parallel_size"):
        if settings.get(name) == -1:
            del settings[name]
    gpus = count(settings, "tensor_parallel_size", 1, source)
    by_tensor = take_count(settings, "moe_tensor_parallel_size", gpus, source)
    experts = take_count(settings, "moe_expert_parallel_size", max(1, gpus // by_tensor), source)
    ranks = gpus if switch(settings, "enable_attention_dp", source) else 1
    spread_experts(settings, experts, ranks, source)


def write(engine: Engine) -> Document:
    """The YAML file that gives these settings, of which no default may be left open."""
    assert engine.block_size
    ranks = engine.attention_ranks if engine.tensor_parallel_size == 1 else 1
    cards = engine.tensor_parallel_size * ranks
    config: Document = {
        "max_seq_len": engine.max_model_len,
        "max_batch_size": engine.max_num_seqs,
        "max_num_tokens": engine.max_num_batched_tokens,
        "tensor_parallel_size": cards,
    }
    cache: Document = {"free_gpu_memory_fraction": engine.gpu_memory_utilization}
    if engine.block_size != BLOCK_SIZES["trtllm"]:
        cache["tokens_per_block"] = engine.block_size
    if engine.num_gpu_blocks_override:
        cache["max_tokens"] = engine.num_gpu_blocks_override * engine.block_size
    if engine.kv_offloading_size:
        cache["host_cache_size"] = round(tier_bytes_per_gpu(engine))
    if not engine.enable_prefix_caching:
        cache["enable_block_reuse"] = False
    if engine.kv_cache_dtype != "auto":
        cache["dtype"] = "fp8" if engine.kv_cache_dtype.startswith("fp8") else engine.kv_cache_dtype
    optional = {
        "moe_expert_parallel_size": min(expert_gpus(engine), cards) if expert_gpus(engine) > 1 else None,
        "pipeline_parallel_size": engine.pipeline_parallel_size if engine.pipeline_parallel_size > 1 else None,
        "dtype": engine.dtype if engine.dtype != "auto" else None,
        "enable_attention_dp": ranks > 1,
        "enable_chunked_prefill": engine.enable_chunked_prefill,
        "disable_overlap_scheduler": not engine.async_scheduling,
        "kv_cache_config": cache,
    }
    config |= {name: value for name, value in optional.items() if value}
    if draft := engine.speculation:
        length = "num_nextn_predict_layers" if draft.method == "mtp" else "max_draft_len"
        config["speculative_config"] = {
            "decoding_type": _DECODING_TYPES[draft.method],
            length: draft.num_speculative_tokens,
        }
    return config


def carried(engine: Engine) -> list[str]:
    keys = ["num_gpu_blocks_override", "enable_prefix_caching", "enable_chunked_prefill", "pipeline_parallel_size"]
    keys += ["dtype", "kv_cache_dtype", *tier_keys(engine)]
    if engine.data_parallel_size == 1 or (engine.attention_ranks > 1 and engine.tensor_parallel_size == 1):
        keys += ["data_parallel_size", "expert_parallel_size"]
    return keys
