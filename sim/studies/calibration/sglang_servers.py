"""The deployment in the `server_info` of SGLang's benchmark results."""

import shlex

from sim.core.errors import InputError, brief
from sim.io.documents import Document, Overrides

# Those of SGLang's `server_info` that mean the same when they are given back as flags.
_FLAGS = (
    *("model_path", "tp_size", "pp_size", "dp_size", "ep_size", "enable_dp_attention", "attn_dp_size", "dtype"),
    *("quantization", "kv_cache_dtype", "page_size", "context_length", "mem_fraction_static", "max_total_tokens"),
    *("max_running_requests", "chunked_prefill_size", "disable_radix_cache", "disable_overlap_schedule"),
    *("moe_a2a_backend", "speculative_algorithm", "speculative_num_steps", "speculative_eagle_topk"),
    "speculative_num_draft_tokens",
)
_TIER_FLAGS = ("enable_hierarchical_cache", "hicache_ratio", "hicache_size", "hicache_host_memory_mode")
_DESCRIBE = "Describe both sides in the scenario, with cluster.prefill_replicas and cluster.prefill."


def sglang_servers(info: object, where: str) -> Overrides:
    """One server reports its arguments. The router of a split lists those of each side."""
    if not isinstance(info, dict):
        return {}
    if "decode" in info:
        return _split(info.get("prefill") or [], info["decode"] or [], where)
    if "model_path" not in info:
        return {}
    if info.get("disaggregation_mode") not in (None, "null"):
        raise InputError(f"{where}: its server was only {brief(info['disaggregation_mode'])} of a split. {_DESCRIBE}")
    return {"engine.file": _launch_line(info)}


def _split(prefill: list[Document], decode: list[Document], where: str) -> Overrides:
    def line(servers: list[Document]) -> str:
        lines = {_launch_line(server) for server in servers}
        if len(lines) != 1 or "model_path" not in servers[0]:
            raise InputError(
                f"{where}: its server_info does not give one setting for each side of a split. {_DESCRIBE}"
            )
        return lines.pop()

    return {
        "engine.file": line(decode),
        "cluster.replicas": len(decode),
        "cluster.prefill.file": line(prefill),
        "cluster.prefill_replicas": len(prefill),
    }


def _launch_line(info: Document) -> str:
    words = ["python", "-m", "sglang.launch_server"]
    ranks = (info.get("dp_size") if info.get("enable_dp_attention") else None) or 1
    ranks = max(ranks, info.get("attn_dp_size") or 1)
    for name in _FLAGS + (_TIER_FLAGS if info.get("enable_hierarchical_cache") else ()):
        value = info.get(name)
        if value is None or value is False:
            continue
        if name == "chunked_prefill_size" and value > 0:
            value *= ranks  # it reports the chunk after dividing it among the attention ranks
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
