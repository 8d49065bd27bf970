"""vLLM's V1 scheduler, at 0.35.0. A test holds these rules against the real class."""

from sim.core.records import Image, images_in
from sim.core.settings import EngineSettings
from sim.kv.encoder_cache import EncoderCache
from sim.scheduling.rules import Rules
from sim.scheduling.state import RequestState


class Vllm(Rules):
    caches_when_scheduled = True
    waits_for_images = True

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        k = settings.num_speculative_tokens
        self.pool_rules = self.pool_rules._replace(null_blocks=1, keeps_duplicates=True)
        self.longest_chunk = settings.long_prefill_token_threshold
        self.pads_admissions = 0 < k < min(self.longest_chunk, settings.max_num_batched_tokens)
        self._draft_slots = k if settings.draft_model else 0  # held past every chunk
        self._shift = int(settings.draft_model)  # the draft reads the token after the chunk
        self.headroom = 1 + k + self._draft_slots

    def admission_blocks(self, state: RequestState, blocks: int) -> int:
        whole_prompt = -(-state.prefill_end // self.block_size)
        return whole_prompt if whole_prompt > blocks else blocks

    def chunk(self, state: RequestState, start: int, budget: int, largest: int) -> int:
        rows = state.prefill_end - start
        if rows > budget:
            rows = budget
        if self.settings.disable_chunked_mm_input:
            for image in images_in(state.request.images, start, rows + self._shift):
                if image.end > start + rows and image.end - max(start, image.start) <= largest:
                    return max(0, self._stop_before(image, state, largest) - start)
        return rows

    def _stop_before(self, image: Image, state: RequestState, largest: int) -> int:
        """With MTP, vLLM stops one token early. We do not where that would cut another image, or stall."""
        cuts_another = any(other.end == image.start and other.tokens > 1 for other in state.request.images)
        return image.start if cuts_another or image.tokens == largest else image.start - self._shift

    def hold_images(self, state: RequestState, start: int, rows: int, encoder: EncoderCache) -> Image | None:
        for image in images_in(state.request.images, start, rows + self._shift):
            if not encoder.try_hold(state.index, image):
                return image
        return None

    def prefill_blocks(self, state: RequestState, start: int, rows: int) -> int:
        slots = start + rows + self._draft_slots
        return -(-(slots if slots < state.length_limit else state.length_limit) // self.block_size)

    decoder_blocks = prefill_blocks

    def always_drafts_in_full(self, state: RequestState) -> bool:
        k = self.settings.num_speculative_tokens
        last_start = state.request.input_len + state.target - 2 + k  # of a step behind one in flight
        return k < self.longest_chunk and last_start + self.headroom < state.length_limit
