"""The options of `trtllm-serve` and of its YAML file, to and from our keys."""

from sim.io.documents import Document
from sim.scenario.dialect import count, spread_experts, switch
from sim.scenario.schema import BLOCK_SIZES, Engine

NAMES = {
    "max_seq_len": "max_model_len",
    "max_batch_size": "max_num_seqs",
    "max_num_tokens": "max_num_batched_tokens",
    "free_gpu_memory_fraction": "gpu_memory_utilization",
    "kv_cache_free_gpu_memory_fraction": "gpu_memory_utilization",
    "kv_cache_config.free_gpu_memory_fraction": "gpu_memory_utilization",
    "kv_cache_config.tokens_per_block": "block_size",
    "kv_cache_config.enable_block_reuse": "enable_prefix_caching",
    "kv_cache_config.dtype": "kv_cache_dtype",
    "kv_cache_config.max_tokens": "max_total_tokens",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "extra_llm_api_options": "config",
    "speculative_config.max_matching_ngram_size": "speculative_config.max_ngram_size",
}
# A YAML file with one of these is TensorRT-LLM's.
MARKS = {
    *("max_seq_len", "max_batch_size", "max_num_tokens", "kv_cache_config", "moe_config"),
    *("disable_overlap_scheduler", "enable_attention_dp", "moe_expert_parallel_size"),
}
# The other options have no flag, and are given with --set or in the file.
FLAGS = (
    *("max_seq_len", "max_batch_size", "max_num_tokens", "tensor_parallel_size", "moe_expert_parallel_size"),
    *("enable_attention_dp", "enable_chunked_prefill"),
)
_SECTIONS = ("kv_cache_config", "scheduler_config", "speculative_config")
_METHODS = {"mtp": "mtp", "eagle": "eagle3", "eagle3": "eagle3", "ngram": "ngram"}
_DECODING_TYPES = {"mtp": "MTP", "eagle3": "Eagle3", "ngram": "NGram"}


def flattened(settings: Document) -> Document:
    """With dotted names in the sections that we read, so that a flag can override one key of the file's."""
    result: Document = {}
    for name, value in settings.items():
        if name in _SECTIONS and isinstance(value, dict):
            result |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            result[name] = value
    return result


def read(settings: Document, source: str) -> None:
    """Works out our keys from those that `NAMES` cannot just rename. What is left is for the caller to report."""
    if "disable_overlap_scheduler" in settings:
        settings["async_scheduling"] = not switch(settings, "disable_overlap_scheduler", source)
    cards = count(settings, "tensor_parallel_size", 1, source)
    ranks = cards if switch(settings, "enable_attention_dp", source) else 1
    spread_experts(settings, "moe_expert_parallel_size", ranks, source)
    if method := _METHODS.get(str(settings.get("speculative_config.decoding_type")).lower()):
        names = ("decoding_type", "num_nextn_predict_layers", "max_draft_len")
        layers = count(settings, "speculative_config.num_nextn_predict_layers", 1, source)
        k = count(settings, "speculative_config.max_draft_len", layers, source)
        for name in names:
            settings.pop(f"speculative_config.{name}", None)
        settings["speculative_config"] = {"method": method, "num_speculative_tokens": k}
        if size := settings.pop("speculative_config.max_ngram_size", None):
            settings["speculative_config"]["max_ngram_size"] = size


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
    if not engine.enable_prefix_caching:
        cache["enable_block_reuse"] = False
    if engine.kv_cache_dtype != "auto":
        cache["dtype"] = "fp8" if engine.kv_cache_dtype.startswith("fp8") else engine.kv_cache_dtype
    optional = {
        "moe_expert_parallel_size": engine.enable_expert_parallel and cards,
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
