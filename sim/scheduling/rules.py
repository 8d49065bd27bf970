"""The rules in which FastDeploy's and vLLM's V1 schedulers differ. `builtin.py` has the pass that they share."""

import sys
from abc import ABC, abstractmethod

from sim.core.protocols import Length
from sim.core.records import images_in
from sim.core.settings import EngineSettings
from sim.kv.encoder_cache import EncoderCache
from sim.scheduling.state import RequestState


class Rules(ABC):
    key_lookahead: int  # tokens after a block that its prefix key covers
    headroom: int  # slots that a decoder holds from the start of its step
    stride: int  # blocks that it adds at a time

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.block_size = settings.block_size
        self.decode_slots = 1 + settings.num_speculative_tokens + settings.lookahead_slots

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def least_blocks(self, state: RequestState, start: int, rows: int) -> int:
        """Enough for the slots that a step writes for this chunk, and no more."""
        if start >= state.prefill_end:
            return self.blocks_for(start + self.decode_slots)
        samples = start + rows == state.prefill_end
        return self.blocks_for(start + rows + (self.settings.lookahead_slots if samples else 0))

    def most_hit_blocks(self, state: RequestState) -> int:
        """The last token is always computed, for its logits."""
        return (state.prefill_end - 1) // self.block_size

    @abstractmethod
    def intake(self, free_slots: int, waiting: int, running: list[RequestState]) -> int:
        """How many arrivals may move to the waiting queue before a pass."""

    @abstractmethod
    def chunk(self, state: RequestState, start: int, budget: int, encoder: EncoderCache) -> int:
        """Tokens to prefill from `start`. 0 if an image is in the way."""

    @abstractmethod
    def prefill_blocks(self, state: RequestState, start: int, rows: int) -> int:
        """Blocks to hold for this chunk."""

    @abstractmethod
    def admission_blocks(self, state: RequestState, start: int, rows: int) -> int:
        """Blocks that must fit for the request to be admitted with this chunk."""

    def decode_blocks(self, held: int, start: Length) -> Length:
        """Blocks that a decoder wants, if more than it holds."""
        stride_slots = self.stride * self.block_size
        strides = (start + (self.headroom + stride_slots - 1 - held * self.block_size)) // stride_slots
        return strides * self.stride + held


class FastDeploy(Rules):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.key_lookahead = int(settings.draft_model)  # draft KV at slot i depends on token i + 1
        self.headroom = max(settings.prealloc_dec_block_slot_num_threshold + 1, self.decode_slots)
        self.stride = settings.enc_dec_block_num

    def intake(self, free_slots: int, waiting: int, running: list[RequestState]) -> int:
        if waiting or any(state.scheduled < state.prefill_end for state in running):
            return 0
        return min(free_slots, self.settings.max_prefill_batch)

    def chunk(self, state: RequestState, start: int, budget: int, encoder: EncoderCache) -> int:
        end = min(state.prefill_end, start + budget)
        for image in state.request.images:
            if image.start < end < image.end:
                return image.end - start
        return end - start

    def prefill_blocks(self, state: RequestState, start: int, rows: int) -> int:
        spare = 1 if self.settings.num_speculative_tokens else 0
        return max(self.blocks_for(start + rows) + spare, self.least_blocks(state, start, rows))

    def admission_blocks(self, state: RequestState, start: int, rows: int) -> int:
        return self.prefill_blocks(state, start, rows)


class Vllm(Rules):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.key_lookahead = self.block_size * settings.draft_model  # it drops the last block that matches
        self._longest_chunk = settings.long_prefill_token_threshold
        self._prefill_round_up = settings.num_speculative_tokens * settings.draft_model + self.block_size - 1
        self.headroom = self.decode_slots
        self.stride = 1

    def most_hit_blocks(self, state: RequestState) -> int:
        return max(0, super().most_hit_blocks(state) - self.settings.draft_model)

    def intake(self, free_slots: int, waiting: int, running: list[RequestState]) -> int:
        return sys.maxsize

    def chunk(self, state: RequestState, start: int, budget: int, encoder: EncoderCache) -> int:
        rows = state.prefill_end - start
        if rows > budget:
            rows = budget
        if rows > self._longest_chunk:
            rows = self._longest_chunk
        if state.request.images and (images := images_in(state.request.images, start, rows)):
            blocked = encoder.first_without_room(images)
            last = images[-1]
            largest_chunk = min(self.settings.max_num_batched_tokens, self._longest_chunk)
            could_fit = last.tokens <= largest_chunk
            if self.settings.disable_chunked_mm_input and could_fit and last.end > start + rows:
                blocked = blocked or last
            if blocked:
                return max(0, blocked.start - start)
        return rows

    def prefill_blocks(self, state: RequestState, start: int, rows: int) -> int:
        return (start + rows + self._prefill_round_up) // self.block_size

    def admission_blocks(self, state: RequestState, start: int, rows: int) -> int:
        return (state.prefill_end + self._prefill_round_up) // self.block_size


def rules_for(settings: EngineSettings) -> Rules:
    return Vllm(settings) if settings.rules == "vllm" else FastDeploy(settings)
