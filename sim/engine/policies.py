"""The rules in which FastDeploy's and vLLM's V1 schedulers differ. `scheduler.py` has the pass that they share."""

import sys
from abc import ABC, abstractmethod
from typing import Any

from sim.engine.encoder_cache import EncoderCache
from sim.engine.request import Request
from sim.scenario.schema import Engine


class Policy(ABC):
    """Built from an engine config whose defaults are filled in."""

    charges_drafts: bool
    lookahead: int  # tokens after a block that its prefix key covers

    def __init__(self, config: Engine) -> None:
        assert config.block_size and config.max_num_seqs and config.max_num_batched_tokens
        self.config = config
        self.block_size, self.slots, self.budget = (
            config.block_size,
            config.max_num_seqs,
            config.max_num_batched_tokens,
        )
        draft = config.speculation
        self.k = draft.num_speculative_tokens if draft else 0
        self.draft_model = draft is not None and draft.method != "ngram"
        # The base writes k + 1 slots; a draft model then goes k - 1 past the last that is accepted.
        self.decode_slots = max(self.k + 1, 2 * self.k * self.draft_model)
        self.max_prefills = config.max_prefills_per_step or sys.maxsize
        self.max_image_prefills = config.max_mm_prefills_per_step or sys.maxsize

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def least_blocks(self, request: Request, end: int) -> int:
        """Enough for the slots that a step writes, if its chunk ends at `end`."""
        if request.computed >= request.prefill_end:
            return self.blocks_for(request.computed + self.decode_slots)
        return self.blocks_for(end + (self.k - 1 if self.draft_model and end == request.prefill_end else 0))

    def most_hit_blocks(self, request: Request) -> int:
        """The last token is always computed, for its logits."""
        return (request.prefill_end - 1) // self.block_size

    @abstractmethod
    def intake(self, free_slots: int, waiting: int, running: list[Request]) -> int:
        """How many arrivals may move to the waiting queue before a pass."""

    @abstractmethod
    def chunk(self, request: Request, start: int, budget: int, encoder: EncoderCache) -> int:
        """Tokens to prefill from `start`. 0 if an image is in the way."""

    @abstractmethod
    def prefill_blocks(self, request: Request, end: int) -> int:
        """Blocks to hold for a chunk that ends at `end`."""

    @abstractmethod
    def admission_blocks(self, request: Request, end: int) -> int:
        """Blocks that must fit for the request to be admitted with that chunk."""

    @abstractmethod
    def decode_blocks(self, held: int, computed: Any) -> Any:
        """Blocks that a decoder wants, if more than it holds. `computed` is a number, or one for each round."""


class FastDeploy(Policy):
    charges_drafts = False

    def __init__(self, config: Engine) -> None:
        super().__init__(config)
        self.lookahead = int(self.draft_model)  # draft KV at slot i depends on token i + 1
        self._headroom = max(config.prealloc_dec_block_slot_num_threshold + 1, self.decode_slots)
        self._stride = config.enc_dec_block_num

    def intake(self, free_slots: int, waiting: int, running: list[Request]) -> int:
        if waiting or any(request.computed < request.prefill_end for request in running):
            return 0
        return min(free_slots, self.config.max_prefill_batch)

    def chunk(self, request: Request, start: int, budget: int, encoder: EncoderCache) -> int:
        end = min(request.prefill_end, start + budget)
        for image in request.spec.images:
            if image.start < end < image.end:
                return image.end - start
        return end - start

    def prefill_blocks(self, request: Request, end: int) -> int:
        return max(self.blocks_for(end) + (self.k > 0), self.least_blocks(request, end))

    def admission_blocks(self, request: Request, end: int) -> int:
        return self.prefill_blocks(request, end)

    def decode_blocks(self, held: int, computed: Any) -> Any:
        stride_slots = self._stride * self.block_size
        strides = (computed + (self._headroom + stride_slots - 1 - held * self.block_size)) // stride_slots
        return strides * self._stride + held


class Vllm(Policy):
    charges_drafts = True

    def __init__(self, config: Engine) -> None:
        super().__init__(config)
        self.lookahead = self.block_size * self.draft_model  # it drops the last block that matches
        self._longest = config.long_prefill_token_threshold or sys.maxsize
        self._draft_slots = self.k * self.draft_model + self.block_size - 1
        self._decode_round_up = self.decode_slots + self.block_size - 1

    def most_hit_blocks(self, request: Request) -> int:
        return max(0, super().most_hit_blocks(request) - self.draft_model)

    def intake(self, free_slots: int, waiting: int, running: list[Request]) -> int:
        return sys.maxsize

    def chunk(self, request: Request, start: int, budget: int, encoder: EncoderCache) -> int:
        count, most = request.prefill_end - start, budget if budget < self._longest else self._longest
        if count > most:
            count = most
        if request.spec.images and (images := request.images_in(start, count)):
            blocked = encoder.first_without_room(images)
            last = images[-1]
            could_fit = last.start >= start and last.tokens <= min(self.budget, self._longest)
            if self.config.disable_chunked_mm_input and could_fit and last.end > start + count:
                blocked = blocked or last
            if blocked:
                return max(0, blocked.start - start)
        return count

    def prefill_blocks(self, request: Request, end: int) -> int:
        return (end + self._draft_slots) // self.block_size

    def admission_blocks(self, request: Request, end: int) -> int:
        return self.prefill_blocks(request, request.prefill_end)

    def decode_blocks(self, held: int, computed: Any) -> Any:
        return (computed + self._decode_round_up) // self.block_size


POLICIES: dict[str, type[Policy]] = {"fastdeploy": FastDeploy, "vllm": Vllm}
