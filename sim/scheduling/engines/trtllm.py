"""TensorRT-LLM's default policy, GUARANTEED_NO_EVICT: `capacityScheduler.cpp` and `microBatchScheduler.cpp`."""

import functools

from sim.core.settings import EngineSettings
from sim.scheduling.rules import Admission, Rules
from sim.scheduling.state import RequestState


class TensorRtLlm(Rules):
    reserving = True
    reads_blocks = True

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        drafts_in_flight = settings.num_speculative_tokens * settings.runs_ahead
        self._slots_past_end = drafts_in_flight + self.decode_slots - 2  # that a request's last step writes
        self._footprint_of = functools.cache(lambda tokens: self.footprint(self.blocks_for(tokens)))
        self._most_growth = 0  # the most blocks that any request so far needs beyond those of its prompt

    def with_reserve(self, blocks: int, admission: Admission) -> int:
        """Every request must be able to run to its end, so nobody is preempted."""
        state = admission.state
        own = self._final_blocks(state)
        self._most_growth = max(self._most_growth, own - self.footprint(self.blocks_for(state.request.input_len)))
        if self.settings.role == "both" and own + admission.num_running * self._most_growth <= admission.available:
            return max(blocks, own)  # fast path: an upper bound on the sum below fits
        owed = sum(
            self._final_blocks(other) - self.footprint(other.allocation.num_blocks) for other in admission.running()
        )
        return max(blocks, own + owed)

    def _final_blocks(self, state: RequestState) -> int:
        return self._footprint_of(state.request.input_len + state.target + self._slots_past_end)

    def chunk(self, state: RequestState, start: int, budget: int, largest: int) -> int:
        left = state.prefill_end - start
        if budget < left <= largest and not self.settings.enable_chunked_prefill:
            return 0
        return self.whole_blocks(state, start, budget, largest)

    def prefill_blocks(self, state: RequestState, start: int, rows: int) -> int:
        """A request holds the blocks of its whole prompt from its first chunk on."""
        return self.least_blocks(state, start, state.prefill_end - start)
