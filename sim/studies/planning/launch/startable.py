"""Only settings that the real engine starts with are planned. Limits are changed to fit before they are simulated."""

from collections.abc import Iterator

from sim.assembly.pool_size import longest_accepted
from sim.assembly.refusals import FASTDEPLOY_DRAFTS, FASTDEPLOY_SEQS, refusals
from sim.assembly.setup import Setup
from sim.io.documents import Overrides
from sim.scenario.dialects import sglang
from sim.scenario.dialects.common import GIB, tier_ratio
from sim.scenario.schema import ENGINE_NAMES
from sim.scenario.to_engine import left_out
from sim.studies.planning.launch.names import kv_cache_name

_LAYOUT_KEYS = ("pipeline_parallel_size", "data_parallel_size", "expert_parallel_size")
_TRUSTED_POOL_SHARE = 0.9  # the pool's size is an estimate, and the engine refuses a length that its own cannot hold


def needed_changes(setup: Setup) -> Overrides:
    """Dotted keys. One change may call for another, so ask again until there is none."""
    changes = {f"engine.{name}": value for name, value in _role_changes(setup).items()}
    if setup.scenario.cluster.prefill_replicas:
        prefill = setup.for_role("prefill")
        own = _role_changes(prefill) if setup.prefill else {}
        if prefill.scenario.engine.scheduler == "trtllm" and prefill.scenario.engine.async_scheduling:
            own["async_scheduling"] = False
        inherited = changes.get("engine.max_model_len")
        if inherited and inherited > _longest(prefill):
            own["max_model_len"] = _longest(prefill)
        changes |= {f"cluster.prefill.{name}": value for name, value in own.items()}
    return changes


def obstacles(setup: Setup) -> list[str]:
    """Why the engine cannot be started so, even after `needed_changes`."""
    return [*_role_obstacles(setup), *(_role_obstacles(setup.prefill) if setup.prefill else ())]


def _longest(setup: Setup) -> int:
    engine = setup.scenario.engine
    accepted = longest_accepted(engine, setup.pool.table_blocks)
    is_pinned = engine.num_gpu_blocks_override or engine.kv_cache_memory_bytes
    return accepted if is_pinned else int(_TRUSTED_POOL_SHARE * accepted)


def _role_changes(setup: Setup) -> Overrides:
    engine = setup.scenario.engine
    deployment = setup.deployment
    seqs, budget, page = engine.max_num_seqs, engine.max_num_batched_tokens, engine.block_size
    assert engine.max_model_len and seqs and budget and page
    length = min(engine.max_model_len, _longest(setup) or engine.max_model_len)
    wanted: Overrides = {"max_model_len": length}
    if not deployment.model.experts:
        wanted |= {"enable_expert_parallel": False, "expert_parallel_size": None}
    if engine.scheduler == "vllm":
        wanted["max_num_seqs"] = min(seqs, budget)
        if engine.long_prefill_token_threshold > length:
            wanted["long_prefill_token_threshold"] = 0
        if deployment.model.experts and deployment.dp > 1 and not deployment.layout.shares_experts:
            wanted["expert_parallel_size"] = 1  # it splits each expert over all the engines
    elif engine.scheduler == "fastdeploy":
        drafts = min(deployment.draft_tokens, FASTDEPLOY_DRAFTS)
        seqs = max(1, min(seqs, FASTDEPLOY_SEQS, budget // (drafts + 1)))
        wanted |= {"max_num_seqs": seqs, "max_num_batched_tokens": min(budget, seqs * length)}
        if deployment.tp > deployment.hardware.cards_per_node:
            wanted["enable_prefix_caching"] = False
    elif engine.scheduler == "sglang":
        wanted["max_num_batched_tokens"] = max(1, budget // page) * page
        if deployment.pp > 1:
            wanted["async_scheduling"] = False
    wanted |= _tier(setup, wanted.get("enable_prefix_caching", engine.enable_prefix_caching))
    changes = {name: value for name, value in wanted.items() if value != getattr(engine, name)}
    if engine.scheduler == "fastdeploy" and deployment.draft_tokens > FASTDEPLOY_DRAFTS:
        changes["speculative_config.num_speculative_tokens"] = FASTDEPLOY_DRAFTS
    return changes


def _tier(setup: Setup, caches_prefixes: bool) -> Overrides:
    """Only SGLang takes a ratio, and its size is a whole number of GB for each GPU."""
    engine = setup.scenario.engine
    ratio = tier_ratio(engine)
    if not ratio and not engine.kv_offloading_size:
        return {}
    if not caches_prefixes:  # the tier is a part of the prefix cache
        return {"kv_offloading_size": None, "kv_offloading_ratio": None}
    if engine.scheduler == "sglang":
        return {} if ratio else {"kv_offloading_size": sglang.nearest_tier_size(engine), "kv_offloading_ratio": None}
    if not ratio:
        return {"kv_offloading_ratio": None}
    assert engine.block_size
    pool_bytes = setup.pool.blocks * engine.block_size * setup.deployment.stored_bytes_per_token
    size = ratio * pool_bytes / GIB
    return {"kv_offloading_size": round(size, 2), "kv_offloading_ratio": None}


def _role_obstacles(setup: Setup) -> Iterator[str]:
    engine = setup.scenario.engine
    name = ENGINE_NAMES[engine.scheduler]
    yield from refusals(engine, setup.pool.table_blocks, setup.deployment.hardware)
    for key in left_out(engine):
        if key in _LAYOUT_KEYS:
            yield f"{name} has no flags for engine.{key}: {getattr(engine, key)} in this layout. Choose another."
    if kv_cache_name(engine) is None:
        yield f"{name} has no {engine.kv_cache_dtype} KV cache. Set engine.kv_cache_dtype to auto or fp8."
    if engine.scheduler == "sglang" and engine.speculation and engine.pipeline_parallel_size > 1:
        yield f"{name} does not speculate in a pipeline. Set engine.pipeline_parallel_size to 1."
