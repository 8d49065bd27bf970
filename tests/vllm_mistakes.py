"""Subclasses of vLLM 0.35.0's schedulers, each with one mistake that harms a real deployment.

Each changes only its own instance, so that all of them can share a process.
"""

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus


class IdleHitsCountAsFree(Scheduler):
    """Admission counts unreferenced prefix hits as free blocks too, so a nearly full pool is overdrawn."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for manager in self.kv_cache_manager.coordinator.single_type_managers:
            manager._get_num_evictable_blocks = lambda blocks: 0


class EvictedTwinStaysIndexed(Scheduler):
    """Evicting the first of two blocks with one hash leaves the hash pointing at the evicted block."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        index = self.kv_cache_manager.block_pool.cached_block_hash_to_block
        pop = index.pop

        def pop_without_repointing(key, block_id):
            first = index._cache.get(key)
            block = pop(key, block_id)
            if key in index._cache:
                index._cache[key] = first
            return block

        index.pop = pop_without_repointing


class NoLookaheadOnAdmission(Scheduler):
    """A request's first step reserves no lookahead slots, so near a block's end MTP writes past its blocks."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        allocate_slots = self.kv_cache_manager.allocate_slots

        def allocate(request, *args, **kwargs):
            if request.status != RequestStatus.RUNNING:
                kwargs["num_lookahead_tokens"] = 0
            return allocate_slots(request, *args, **kwargs)

        self.kv_cache_manager.allocate_slots = allocate


class HashesOnlyFirstImage(Scheduler):
    """Block hashes cover only a prompt's first image, so prompts that differ in a later image share KV."""

    def add_request(self, request):
        features = request.mm_features
        if len(features) > 1:
            request.mm_features = features[:1]
            request.block_hashes.clear()
            request.update_block_hashes()
            request.mm_features = features
        super().add_request(request)


class CachesLastSampledToken(Scheduler):
    """A request that finishes on a block boundary caches that block, though its last token has no KV."""

    def _free_blocks(self, request):
        self.kv_cache_manager.cache_blocks(request, request.num_tokens)
        super()._free_blocks(request)


class SkipsPartlyCachedImage(Scheduler):
    """An image that starts before the chunk is taken as encoded, even where a prefix hit ended inside it."""

    def _try_schedule_encoder_inputs(self, request, num_computed_tokens, *args, **kwargs):
        inputs, *rest = super()._try_schedule_encoder_inputs(request, num_computed_tokens, *args, **kwargs)
        return [i for i in inputs if request.mm_features[i].mm_position.offset >= num_computed_tokens], *rest


class DraftsNotCutToBudget(Scheduler):
    """When only some of a request's drafts fit in the step, the step still lists all of them."""

    def schedule(self, *args, **kwargs):
        drafts = {request.request_id: request.spec_token_ids for request in self.running}
        output = super().schedule(*args, **kwargs)
        for req_id in output.scheduled_spec_decode_tokens.keys() & drafts.keys():
            output.scheduled_spec_decode_tokens[req_id] = drafts[req_id]
        return output


class LeaksDraftBlock(Scheduler):
    """Only blocks that hold the request's tokens are freed, so a block reserved for drafts alone leaks."""

    def _free_request_blocks(self, request):
        blocks = self.kv_cache_manager.pop_blocks_for_free(request)
        self.kv_cache_manager.block_pool.free_blocks(reversed(blocks[: cdiv(request.num_tokens, self.block_size)]))


class EmitsPastMaxTokens(Scheduler):
    """Accepted drafts beyond max_tokens are trimmed from the request but still sent to the client."""

    def _update_request_with_output(self, request, new_token_ids, is_stale=False):
        _, stopped = super()._update_request_with_output(request, list(new_token_ids), is_stale)
        return new_token_ids, stopped


class WaitsForTokenNotInFlight(AsyncScheduler):
    """The last-step test assumes a step in flight, so a request with none and one token to go never runs."""

    def _needs_no_more_steps(self, request):
        settled = request.num_computed_tokens - request.num_output_placeholders
        certain = settled + 1 + self._min_in_flight_output_tokens(request)
        return certain >= request.num_prompt_tokens + request.max_tokens


class FinishedWhilePreemptedStaysQueued(AsyncScheduler):
    """A preempted request whose in-flight token finishes it is left in the waiting queue."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        remove_requests = self.waiting.remove_requests
        self.waiting.remove_requests = lambda requests: remove_requests([r for r in requests if not r.is_finished()])


class _PrefillEndsAtPrompt(Scheduler):
    """Runs between Scheduler's update of the counters and AsyncScheduler's, which reads is_prefill_chunk."""

    def _update_after_schedule(self, scheduler_output):
        super()._update_after_schedule(scheduler_output)
        for req_id in scheduler_output.num_scheduled_tokens:
            request = self.requests[req_id]
            request.is_prefill_chunk = request.num_computed_tokens < request.num_prompt_tokens


class ReplayChunkTakenForDecode(AsyncScheduler, _PrefillEndsAtPrompt):
    """A resumed request's chunk that ends among its earlier outputs gets a placeholder, though it samples nothing."""


MISTAKES = [
    IdleHitsCountAsFree,
    EvictedTwinStaysIndexed,
    NoLookaheadOnAdmission,
    HashesOnlyFirstImage,
    CachesLastSampledToken,
    SkipsPartlyCachedImage,
    DraftsNotCutToBudget,
    LeaksDraftBlock,
    EmitsPastMaxTokens,
    WaitsForTokenNotInFlight,
    FinishedWhilePreemptedStaysQueued,
    ReplayChunkTakenForDecode,
]
