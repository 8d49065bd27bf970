"""FastDeploy's V1 scheduler: `resource_manager_v1.py` and `common_engine.py`."""

from sim.core.settings import EngineSettings
from sim.scheduling.rules import Admission, Rules, Running
from sim.scheduling.state import RequestState

_RESERVE_BLOCKS = 16  # for each running request, just after a preemption
_PASSES_PER_BLOCK = 40  # the reserve falls by 0.025 blocks in each pass that sends the workers a task


class FastDeploy(Rules):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.stride = settings.enc_dec_block_num
        threshold = settings.prealloc_dec_block_slot_num_threshold
        if k := settings.num_speculative_tokens:
            threshold = min(threshold * (k + 1), self.stride * self.block_size - 1)
        self.headroom = max(threshold + 1, self.decode_slots)
        self._spare_blocks = 1 if k else 0
        self._reserve_passes = 0

    def intake(self, free_slots: int, waiting: int) -> int:
        if self.settings.pipeline_stages > 1:  # our own rule: full and part-full steps in turn would leave stages idle
            return max(0, min(free_slots, self.settings.max_prefill_batch) - waiting)
        return 0 if waiting else min(free_slots, self.settings.max_prefill_batch)

    def with_reserve(self, blocks: int, admission: Admission) -> int:
        reserve = admission.num_running * (self._reserve_passes // _PASSES_PER_BLOCK)
        if not self._spare_blocks:
            return blocks + reserve
        longest_request = self.footprint(self.blocks_for(self.settings.max_model_len) + self.stride)
        return max(blocks, min(blocks + reserve + self._spare_blocks, longest_request))

    def chunk(self, state: RequestState, start: int, budget: int, largest: int) -> int:
        end = min(state.prefill_end, start + budget)
        for image in state.request.images:
            if image.start < end < image.end:
                return image.end - start
        return end - start

    def prefill_blocks(self, state: RequestState, start: int, rows: int) -> int:
        blocks = self.blocks_for(start + rows)
        if not self._spare_blocks:
            return blocks
        return max(blocks + self._spare_blocks, self.least_blocks(state, start, rows))

    def reusable_tokens(self, state: RequestState) -> int:
        return state.computed if self.settings.enable_output_caching else min(state.computed, state.prefill_end)

    def after_preemption(self, running: Running) -> None:
        self._set_reserve(_RESERVE_BLOCKS * _PASSES_PER_BLOCK)

    def after_steps(self, steps: int, prefilled: bool, allocated: bool) -> None:
        if prefilled or allocated:
            self._set_reserve(self._reserve_passes - steps)

    def _set_reserve(self, passes: int) -> None:
        self._reserve_passes = passes
        self.reserving = self.needs_after_steps = passes >= _PASSES_PER_BLOCK
        self.steady = not self.reserving
