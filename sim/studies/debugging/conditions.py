"""When each known fault can act, and a change of settings that stops it."""

from collections.abc import Callable

from sim.assembly.setup import Setup
from sim.faults.catalogue import Fault
from sim.io.documents import Overrides

_DRAFT_TOKENS = "engine.speculative_config.num_speculative_tokens"
Change = Callable[[Setup, int], Overrides]
"""From a setup and its longest request, to settings under which one fault cannot act."""


def _whole_prompts(setup: Setup, longest: int) -> Overrides:
    return {"engine.max_num_batched_tokens": min(2**24, longest * (setup.scenario.engine.max_num_seqs or 1))}


def _no_preemption(setup: Setup, longest: int) -> Overrides:
    block_size = setup.scenario.engine.block_size or 1
    return {"engine.max_num_seqs": max(1, setup.blocks // (longest // block_size + 4))}


CHANGES: dict[str, Change] = {
    "stale_draft_cache": lambda setup, _: {
        "engine.num_gpu_blocks_override": setup.profile_blocks,
        "engine.max_model_len": None,
    },
    "missing_qkv_offset": lambda *_: {_DRAFT_TOKENS: 0},
    "image_features_overwritten": lambda *_: {"engine.max_mm_prefills_per_step": 1},
    "one_token_prefill_as_decode": _whole_prompts,
    "slot_block_size_mismatch": lambda *_: {"workload.output_len": 1},
    "padding_slot_wraps": lambda *_: {"engine.cudagraph_capture_sizes": []},
    "draft_rows_mismapped": lambda *_: {_DRAFT_TOKENS: 1},
    "last_draft_kv_unwritten": lambda *_: {"engine.speculative_config.method": "ngram"},
    "draft_blocks_leak": lambda *_: {_DRAFT_TOKENS: 0},
    "image_not_in_prefix_key": lambda *_: {"engine.enable_prefix_caching": False},
    "chunk_positions_misaligned": _whole_prompts,
    "draft_slot_from_position": lambda *_: {_DRAFT_TOKENS: 1},
    "recompute_positions_short": _no_preemption,
    "recompute_as_decode": _no_preemption,
    "resample_reuses_noise": lambda *_: {"engine.speculative_config.verify_strategy": "target_match"},
    "encoder_cache_starves": _no_preemption,
    "priority_preemption_stale_cache": lambda *_: {"engine.enable_prefix_caching": False},
    "accepted_counts_stale": lambda *_: {"engine.async_scheduling": False},
    "sampling_settings_cut": lambda *_: {"engine.async_scheduling": False},
    "moved_row_keeps_blocks": lambda *_: {"engine.cudagraph_capture_sizes": []},
    "placeholders_in_state": lambda *_: {_DRAFT_TOKENS: 0},
    "dummy_run_uses_stale_row": lambda *_: {"engine.cudagraph_capture_sizes": []},
    "block_reused_before_store": lambda *_: {"engine.kv_offloading_size": None, "engine.kv_offloading_ratio": None},
    "prefill_not_told_of_abort": lambda *_: {"cluster.prefill_replicas": 0},
    "window_mask_left_out": lambda *_: {"numerics.model": "embedded"},
    "kv_scales_inconsistent": lambda *_: {"engine.kv_cache_dtype": "bf16", "numerics.kv_cache_dtype": None},
}


def can_act(fault: Fault, setup: Setup, images: bool) -> bool:
    """Whether the scenario ever calls the part that a fault replaces."""
    engine = setup.scenario.engine
    k = setup.deployment.draft_tokens
    mtp = setup.deployment.has_draft_layer
    chooses_victims = engine.scheduling_policy == "priority" or engine.policy is not None
    numerics = setup.scenario.numerics
    hybrid = numerics.model == "embedded-hybrid"
    by_name = {
        "accepted_counts_stale": hybrid and k > 0 and bool(engine.async_scheduling),
        "sampling_settings_cut": bool(engine.async_scheduling),
        "moved_row_keeps_blocks": bool(engine.cudagraph_capture_sizes),
        "dummy_run_uses_stale_row": hybrid and bool(engine.cudagraph_capture_sizes),
    }
    by_part = {
        "state_after_prefill": hybrid and k > 0 and engine.scheduler == "vllm",
        "prefill_window_attention": hybrid,
        "quantiser": numerics.kv_cache_dtype is not None,
        "kv_mover": setup.settings("prefill").host_blocks > 0,
        "split": setup.scenario.cluster.prefill_replicas > 0,
        "resize_caches": mtp,
        "first_draft_slots": mtp,
        "later_draft_owners": mtp and k > 1,
        "later_draft_index": mtp and k > 1 and images,
        "unschedule": engine.scheduler == "vllm" and engine.enable_prefix_caching and chooses_victims,
        "padding_slots": bool(engine.cudagraph_capture_sizes),
        "resample_stream": engine.speculation is not None and engine.speculation.verify_strategy == "rejection",
        **dict.fromkeys(("write_paths", "pool"), k > 0),
        **dict.fromkeys(("join_features", "prefix_content", "chunk_positions", "encoder_cache"), images),
    }
    return by_name.get(fault.name, by_part.get(fault.part, True))
