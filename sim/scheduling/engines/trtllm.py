"""TensorRT-LLM's default policy, GUARANTEED_NO_EVICT: `capacityScheduler.cpp` and `microBatchScheduler.cpp`."""

from sim.scheduling.rules import Admission, Rules
from sim.scheduling.state import RequestState


class TensorRtLlm(Rules):
    reserving = True

    def with_reserve(self, blocks: int, admission: Admission) -> int:
        """Every request must be able to run to its end, so nobody is preempted."""
        owed = sum(
            self._final_blocks(other) - self.footprint(other.allocation.num_blocks) for other in admission.running()
        )
        return max(blocks, self._final_blocks(admission.state) + owed)

    def _final_blocks(self, state: RequestState) -> int:
        drafts_in_flight = self.settings.num_speculative_tokens * self.settings.runs_ahead
        last_start = state.request.input_len + state.target - 2 + drafts_in_flight
        return self.footprint(self.blocks_for(last_start + self.decode_slots))

    def chunk(self, state: RequestState, start: int, budget: int, largest: int) -> int:
        left = state.prefill_end - start
        if budget < left <= largest and not self.settings.enable_chunked_prefill:
            return 0
        return self.whole_blocks(state, start, budget, largest)

    def prefill_blocks(self, state: RequestState, start: int, rows: int) -> int:
        """The whole prompt's, from its first chunk on."""
        return self.least_blocks(state, start, state.prefill_end - start)
