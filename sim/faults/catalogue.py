"""Every fault: its mistake, its source, and the part that it replaces."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from sim.cluster.parts import ClusterParts
from sim.core.errors import InputError, brief, suggest
from sim.executors.parts import NumericParts
from sim.faults import cluster, engine, numeric, rows
from sim.io import files
from sim.scheduling.parts import SchedulerParts
from sim_kernels.cache_write import WritePaths, write_prefill
from sim_kernels.noise import Stream

_FASTDEPLOY = "https://github.com/PaddlePaddle/FastDeploy"
_VLLM = "https://github.com/vllm-project/vllm"
_TENSORRT = "https://github.com/NVIDIA/TensorRT-LLM"
_SGLANG = "https://github.com/sgl-project/sglang"
_UNCONFIRMED = " The cause is the reporter's; no merged fix confirms it."


@dataclass(frozen=True)
class Fault:
    name: str
    description: str
    needs: str  # what a scenario must have for the fault to show
    source: str
    part: str  # a field of `SchedulerParts`, `NumericParts` or `ClusterParts`
    replacement: Any

    @property
    def changes_values(self) -> bool:
        return self.part not in ("pool", "encoder_cache")

    @property
    def scenario(self) -> Path:
        return files.configs_folder() / "faults" / f"{self.name}.yaml"


_FAULTS = (
    Fault(
        "stale_draft_cache",
        "The draft cache keeps its profile-time size when the base cache is resized.",
        "MTP, and more blocks in use than the profile run allocated",
        f"{_FASTDEPLOY}/pull/5521",
        "resize_caches",
        numeric.resize_base_only,
    ),
    Fault(
        "missing_qkv_offset",
        "Multi-token decode reads qkv from row 0, not from behind the prefill rows.",
        "a step with a prefill and a decoder with drafts",
        f"{_FASTDEPLOY}/pull/5384",
        "write_paths",
        WritePaths(multi_decode=write_prefill),
    ),
    Fault(
        "image_features_overwritten",
        "Each prefill of a step overwrites the one buffer of image features.",
        "two prefills with image tokens in one step",
        f"{_FASTDEPLOY}/pull/6072",
        "join_features",
        numeric.one_feature_buffer,
    ),
    Fault(
        "one_token_prefill_as_decode",
        "Regrouping takes any one-row sequence for a decode, while the lengths keep it among the prefills. "
        "An analogue of the original.",
        "a one-token prefill chunk beside other requests",
        f"{_FASTDEPLOY}/pull/8065",
        "regroup_order",
        numeric.regroup_by_row_count,
    ),
    Fault(
        "slot_block_size_mismatch",
        "Decode works out cache slots with twice the block size that prefill uses.",
        "a decode step, on a table whose blocks are not 0, 1, 2...",
        f"{_VLLM}-gaudi/pull/1323",
        "decode_slots",
        numeric.slots_with_doubled_blocks,
    ),
    Fault(
        "padding_slot_wraps",
        "Padding rows write to slot -1, which wraps to the cache's last." + _UNCONFIRMED,
        "cudagraph_capture_sizes that pad a step",
        f"{_VLLM}/issues/43810",
        "padding_slots",
        numeric.wrapped_padding_slots,
    ),
    Fault(
        "draft_rows_mismapped",
        "Later draft forwards reuse the map from rows to requests that was made for k + 1 rows each.",
        "MTP with two or more drafts, and several requests",
        f"{_TENSORRT}/pull/16925",
        "later_draft_owners",
        numeric.owners_of_the_verify_layout,
    ),
    Fault(
        "last_draft_kv_unwritten",
        "When every draft is accepted, the draft KV of the last one is read and never written. "
        "An analogue of the original.",
        "MTP, and a round that accepts every draft",
        f"{_TENSORRT}/pull/5285",
        "first_draft_slots",
        numeric.slots_without_the_last_draft,
    ),
    Fault(
        "draft_blocks_leak",
        "Blocks reserved for drafts, beyond the tokens that were kept, are never freed.",
        "speculation, and a request that ends with spare blocks",
        f"{_SGLANG}/pull/26972",
        "pool",
        engine.PoolThatForgetsDraftSlots,
    ),
    Fault(
        "image_not_in_prefix_key",
        "Prefix keys hold an image's placeholders and not its digest.",
        "prefix caching, and equal prompts with different images",
        f"{_TENSORRT}/pull/12306",
        "prefix_content",
        engine.content_without_digests,
    ),
    Fault(
        "chunk_positions_misaligned",
        "Three-axis positions are not cut to the chunk, so each chunk starts again at the first.",
        "an image prompt that takes several chunks",
        f"{_VLLM}/pull/10388",
        "chunk_positions",
        numeric.positions_from_the_start,
    ),
    Fault(
        "draft_slot_from_position",
        "Later draft forwards take their cache slot from the time axis, which lags after an image." + _UNCONFIRMED,
        "MTP with two or more drafts, and images",
        f"{_VLLM}/pull/54716",
        "later_draft_index",
        numeric.index_from_the_time_axis,
    ),
    Fault(
        "recompute_positions_short",
        "Recompute of an image request covers its output, and its positions cover only the prompt.",
        "the preemption of a request with an image",
        f"{_SGLANG}/pull/13700",
        "chunk_positions",
        numeric.positions_of_the_prompt_only,
    ),
    Fault(
        "recompute_as_decode",
        "Recomputed rows past the prompt's end are fed as decodes are, with the latest token. "
        "An analogue of the original.",
        "the preemption of a decoder",
        f"{_VLLM}-gaudi/pull/524",
        "chunk_tokens",
        numeric.last_token_past_the_prompt,
    ),
    Fault(
        "resample_reuses_noise",
        "After a rejection, the new token is drawn with the noise that chose the draft.",
        "rejection verification, and thousands of tokens",
        f"{_VLLM}/pull/54282",
        "resample_stream",
        Stream.SAMPLE,
    ),
    Fault(
        "encoder_cache_starves",
        "A request that fails admission keeps its references to the encoder cache.",
        "an image request that finds no KV blocks at admission",
        f"{_VLLM}/pull/31857",
        "encoder_cache",
        engine.EncoderCacheThatKeepsReferences,
    ),
    Fault(
        "priority_preemption_stale_cache",
        "A chunk's blocks are cached when it is scheduled, and stay cached when a preemption takes the chunk back.",
        "vLLM's rules, priorities, prefix caching, and a victim that the same pass has already scheduled",
        f"{_VLLM}/blob/v0.35.0/vllm/v1/core/sched/scheduler.py#L969-L976",
        "unschedule",
        engine.keep_unscheduled_blocks_cached,
    ),
    Fault(
        "accepted_counts_stale",
        "Accepted counts are copied back after the rows have moved, so a request resumes from the wrong draft's state.",
        "the hybrid model, speculation, asynchronous scheduling, and a row that moves",
        f"{_VLLM}/pull/45100",
        "input_batch",
        rows.RowsWithLateCounts,
    ),
    Fault(
        "sampling_settings_cut",
        "The rows' sampling settings are cut by the count of the step before, and the rest get the default. "
        "An analogue of the original, which cut a sampling mask.",
        "asynchronous scheduling, requests with their own temperature, and a batch that grows",
        f"{_FASTDEPLOY}/pull/7788",
        "input_batch",
        rows.RowsCutByTheStepBefore,
    ),
    Fault(
        "moved_row_keeps_blocks",
        "A moved row keeps trailing block ids of the request before it, and padding writes through them."
        + _UNCONFIRMED,
        "cudagraph_capture_sizes that pad a step, and a row that moves into a longer one's place",
        "https://github.com/tenstorrent/vllm-tt-plugin/pull/103",
        "input_batch",
        rows.RowsThatKeepTheirTail,
    ),
    Fault(
        "placeholders_in_state",
        "A prefill saves the recurrent state after its last row, although placeholders pad it.",
        "the hybrid model, vLLM's rules, speculation, and a one-token prefill beside decoders or after a hit",
        f"{_VLLM}/pull/55178",
        "state_after_prefill",
        numeric.state_after_the_last_row,
    ),
    Fault(
        "dummy_run_uses_stale_row",
        "A row that a request has left is not cleared, and a dummy sequence updates the state that it points to. "
        "An analogue of the original: these dummies pad a step, and do not have a step of their own.",
        "the hybrid model, cudagraph_capture_sizes that pad a step, and a request that leaves the batch",
        f"{_VLLM}/pull/37728",
        "input_batch",
        rows.RowsNeverCleared,
    ),
    Fault(
        "block_reused_before_store",
        "The last block of a copy to host memory is stored a step late, after it has been reused.",
        "a CPU tier, and a hit on an evicted block",
        f"{_VLLM}/pull/48596",
        "kv_mover",
        numeric.MoverThatStoresLate,
    ),
    Fault(
        "prefill_not_told_of_abort",
        "The prefill replica is not told of an abort, and its KV lands in blocks that the decode replica has freed.",
        "prefill replicas, an abort during a prefill, and another request that gets those blocks first",
        f"{_SGLANG}/pull/27372",
        "split",
        cluster.SplitThatTellsOnlyDecode,
    ),
    Fault(
        "window_mask_left_out",
        "The prefill path skips whole blocks behind the sliding window, and masks nothing in the others.",
        "the hybrid model, and a prefill that reaches past the window",
        f"{_SGLANG}/pull/31501",
        "prefill_window_attention",
        numeric.attention_without_the_window,
    ),
    Fault(
        "kv_scales_inconsistent",
        "Values are quantised with the keys' scale, and attention multiplies them by their own.",
        "numerics.kv_cache_dtype",
        f"{_VLLM}/pull/37054",
        "quantiser",
        numeric.one_scale_for_both,
    ),
)
FAULTS = {fault.name: fault for fault in _FAULTS}


def assemble(names: Sequence[str], numeric_mode: bool) -> tuple[SchedulerParts, NumericParts, ClusterParts]:
    """The engine's parts, with those of the named faults swapped in."""
    chosen: dict[str, Fault] = {}
    for name in names:
        if (fault := FAULTS.get(name)) is None:
            raise InputError(f"faults: no fault is called {brief(name)}. {suggest(name, FAULTS)}")
        if fault.changes_values and not numeric_mode:
            raise InputError(f"faults: {name} changes values, and timing mode computes none. Set mode: numeric.")
        other = chosen.setdefault(fault.part, fault)
        if other is not fault:
            raise InputError(f"faults: {other.name} and {name} replace the same part. Keep one.")
    swaps = {part: fault.replacement for part, fault in chosen.items()}

    def take(parts: Any) -> dict[str, Any]:
        return {field.name: swaps.pop(field.name) for field in fields(parts) if field.name in swaps}

    scheduler_parts = SchedulerParts(**take(SchedulerParts))
    cluster_parts = ClusterParts(**take(ClusterParts))
    return scheduler_parts, NumericParts(**swaps), cluster_parts
