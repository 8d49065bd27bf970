"""vLLM's arguments, which mostly have our names."""

from sim.io.documents import Document
from sim.scenario.dialects.common import spreads_over_every_gpu, tier_keys
from sim.scenario.dialects.vllm_connectors import parse_size
from sim.scenario.schema import Engine

_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
# These are written even at their defaults, which differ between engines and between their releases.
ALWAYS_WRITTEN = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "tensor_parallel_size"),
    "gpu_memory_utilization",
)
_WRITTEN_IF_SET = (
    *("num_gpu_blocks_override", "kv_cache_memory_bytes", "enable_prefix_caching", "pipeline_parallel_size"),
    *("data_parallel_size", "dtype", "quantization", "kv_cache_dtype", "scheduling_policy", "encoder_cache_size"),
    *("long_prefill_token_threshold", "disable_chunked_mm_input", "cudagraph_capture_sizes", "enforce_eager"),
)


def read(settings: Document, source: str) -> None:
    for name in _SIZES:
        if name in settings:
            settings[name] = parse_size(settings[name])
    if settings.get("quantization") == "":
        settings["quantization"] = None
    if settings.get("dtype") == "float":
        settings["dtype"] = "float32"
    sizes = settings.pop("cuda_graph_sizes", None)
    if isinstance(sizes, list) and len(sizes) == 1:
        sizes = sizes[0]
    if type(sizes) is int and sizes <= 2**16:  # one size is the largest
        sizes = [1, 2, 4, *range(8, sizes + 1, 8)]
    if sizes:
        settings["cudagraph_capture_sizes"] = sizes
    if settings.get("speculative_config.model") in ("ngram", "[ngram]"):
        del settings["speculative_config.model"]
        settings.setdefault("speculative_config.method", "ngram")


def write(engine: Engine) -> Document:
    config = {name: getattr(engine, name) for name in (*ALWAYS_WRITTEN, *engine.changed(*_WRITTEN_IF_SET))}
    if spreads_over_every_gpu(engine):
        config["enable_expert_parallel"] = True
    if engine.kv_offloading_size:
        config["kv_offloading_size"] = engine.kv_offloading_size
    config["async_scheduling"] = engine.async_scheduling
    if draft := engine.speculation:
        config["speculative_config"] = {"method": draft.method, "num_speculative_tokens": draft.num_speculative_tokens}
    return config


def carried(engine: Engine) -> list[str]:
    """Without expert parallelism, vLLM splits each expert over all GPUs: that is a width of 1."""
    widths = ["expert_parallel_size"] if engine.expert_parallel_size == 1 or spreads_over_every_gpu(engine) else []
    return [*_WRITTEN_IF_SET, *widths, *tier_keys(engine)]
