"""Says what each request of a stalled engine waits for. It sees the steps and the usage, and not the scheduler."""

import sys
from collections.abc import Mapping, Sequence

from sim.core.records import Chunk, Image, Step, Usage, images_in
from sim.core.settings import EngineSettings
from sim.core.violations import Violation
from sim.workload.progress import NOT_YET, RequestProgress

_DESCRIBED_REQUESTS = 3
_LISTED_ITEMS = 6


class Stall:
    def __init__(
        self,
        replica: int,
        settings: EngineSettings,
        usage: Usage,
        unfinished: Sequence[RequestProgress],
        latest_steps: Mapping[int, Step],
    ) -> None:
        """`latest_steps` has the latest step that held each request. It is empty if steps were fast-forwarded."""
        self._settings = settings
        self._usage = usage
        self._latest_steps = latest_steps
        # With no slot in use, those that seem to run were preempted after the last batch.
        running = [request for request in unfinished if request.running_on == replica and usage.slots]
        self._running = {request.index: request for request in running}
        self._unfinished = running + [request for request in unfinished if request.index not in self._running]
        self._free_blocks = settings.num_blocks - usage.blocks
        self._free_slots = settings.max_num_seqs - usage.slots
        self._largest_chunk = min(settings.max_num_batched_tokens, settings.long_prefill_token_threshold)

    def violation(self) -> Violation:
        """Running requests come first, since the others mostly wait for what those hold."""
        settings = self._settings
        opening = (
            f"the engine stalled with {len(self._unfinished)} unfinished, while {self._free_blocks} of "
            f"{settings.num_blocks} blocks and {self._free_slots} of {settings.max_num_seqs} slots were free"
        )
        described = self._unfinished[:_DESCRIBED_REQUESTS]
        waits = [f"request {r.index} {self._state(r)}, and {self._wait(r)}" for r in described]
        return Violation("progress", self._unfinished[0].index, f"{opening}: {'. Also, '.join(waits)}")

    def _state(self, request: RequestProgress) -> str:
        if request.scheduled_ns == NOT_YET:
            return "was never scheduled"
        if request.index not in self._running:
            return "was preempted and never admitted again"
        if request.prefilled:
            return f"was left running after {request.prefilled} of the {_sequence_len(request)} tokens of its prefill"
        return f"was left running after {request.generated} of its {request.spec.output_len} output tokens"

    def _wait(self, request: RequestProgress) -> str:
        settings = self._settings
        is_running = request.index in self._running
        if not is_running and self._free_slots <= 0:
            return f"waits for a slot: they are held by {self._holders()}"
        start = self._computed(request)
        length = _sequence_len(request)
        rows = min(length - start, self._largest_chunk)
        images = images_in(request.spec.images, start, rows)
        if images and any(index not in self._running and index != request.index for index in self._usage.image_holders):
            return self._wait_for_image(request, images[0])

        end = start + rows if is_running else length  # admission may ask for room for the whole prompt
        if end == length:
            end += settings.lookahead_slots + (settings.num_speculative_tokens if rows == 1 and is_running else 0)
        needed = self._blocks_for(end) - self._held_blocks(request)
        if needed > self._free_blocks:
            return self._wait_for_blocks(needed, end)
        if needed == self._free_blocks > 0 and settings.rules == "vllm":
            return f"{self._wait_for_blocks(needed, end)}, and vLLM keeps one as its null block"
        if images and images[0].start <= start:
            return self._wait_for_image(request, images[0])
        if not is_running and (head := self._unfinished[len(self._running)]) is not request:
            return f"has a free slot and room for its blocks, so it may wait behind request {head.index}"
        return (
            f"gets no rows at position {start}, although the whole budget of {settings.max_num_batched_tokens} tokens "
            f"is free and its blocks fit: {self._why_no_rows(request, start, images)}"
        )

    def _wait_for_blocks(self, needed: int, tokens: int) -> str:
        wait = f"waits for blocks: it needs {needed} more to hold {tokens} tokens, with {self._free_blocks} free"
        if not self._usage.blocks:
            return f"{wait}, which is the whole pool"
        held = [f"request {index} holds {self._held_blocks(r)}" for index, r in self._running.items()]
        if self._usage.transfer_blocks:
            held.append(f"KV transfers hold {self._usage.transfer_blocks}")
        if not held:
            return f"{wait}; no running request holds the other {self._usage.blocks}"
        return f"{wait}; of the other {self._usage.blocks}, {_short_list(held)}"

    def _wait_for_image(self, request: RequestProgress, image: Image) -> str:
        settings = self._settings
        named = f"its image of {image.tokens} tokens at position {image.start}"
        if holders := [index for index in self._usage.image_holders if index != request.index]:
            idle = [index for index in holders if index not in self._running]
            wait = f"waits for room in the encoder cache for {named}: it is held by {_requests(holders)}"
            return wait + (f" (not running: {_requests(idle)})" if idle else "")
        limits = f"a chunk may have {self._largest_chunk} tokens"
        if settings.disable_chunked_mm_input:
            limits += " and may not cut an image"
        if settings.encoder_cache_size < sys.maxsize:
            limits += f", and the encoder cache is set to {settings.encoder_cache_size}"
        return f"waits at {named}, although its blocks fit: {limits}"

    def _why_no_rows(self, request: RequestProgress, start: int, images: Sequence[Image]) -> str:
        left = _sequence_len(request) - start
        if request.index in self._running and not request.prefilled:
            chunk = self._latest_chunk(request)
            if chunk and chunk.draft_rows:
                step = self._latest_steps[request.index]
                if rejected := 1 + chunk.draft_rows - len(step.output.tokens[request.index]):
                    return f"step {step.number} rejected {rejected} of its drafts, which the scheduler may still count"
            return "the scheduler passes over its decode"
        why = f"the scheduler passes over it, or cuts its chunk of the {left} tokens left down to nothing"
        if images:
            why += f" (an image of {images[0].tokens} tokens follows at position {images[0].start})"
        return why

    def _computed(self, request: RequestProgress) -> int:
        if request.index not in self._running:
            return 0
        return request.prefilled or _sequence_len(request) - 1

    def _latest_chunk(self, request: RequestProgress) -> Chunk | None:
        step = self._latest_steps.get(request.index)
        chunks = step.batch.prefills + step.batch.decodes if step else ()
        return next((chunk for chunk in chunks if chunk.request == request.index), None)

    def _held_blocks(self, request: RequestProgress) -> int:
        """By its table, or by its length where blocks have no ids."""
        if request.index not in self._running:
            return 0
        chunk = self._latest_chunk(request)
        return max(len(chunk.block_tables[0]) if chunk else 0, self._blocks_for(self._computed(request)))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._settings.block_size)

    def _holders(self) -> str:
        if self._running:
            return _requests(list(self._running))
        return "KV transfers" if self._usage.transfers else "no running request"


def _sequence_len(request: RequestProgress) -> int:
    return request.spec.input_len + request.generated


def _requests(indexes: Sequence[int]) -> str:
    return f"request{'s' if len(indexes) > 1 else ''} {_short_list([str(index) for index in indexes])}"


def _short_list(items: Sequence[str]) -> str:
    more = f" and {len(items) - _LISTED_ITEMS} more" if len(items) > _LISTED_ITEMS else ""
    return ", ".join(items[:_LISTED_ITEMS]) + more
