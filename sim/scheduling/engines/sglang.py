"""SGLang's scheduler, at 1.0.1: `scheduler.py`, `schedule_policy.py` and `schedule_batch.py`."""

from collections.abc import Sequence

from sim.core.records import Request
from sim.core.settings import EngineSettings
from sim.scheduling.rules import Admission, Rules, Running
from sim.scheduling.state import RequestState

# Admission keeps room for a share of the output that running requests still have to make.
_FIRST_SHARE = 0.7
_LEAST_SHARE = 0.098
_DECAY = (_FIRST_SHARE - _LEAST_SHARE) / 600  # in each decode step
_MOST_TOKENS = 4096  # that are counted for one request
_RETRACT_STEPS = 20


class Sglang(Rules):
    prefill_first = True
    requeues_at_back = True
    reserving = True
    needs_after_steps = True

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.victim = _least_advanced
        self._share = _FIRST_SHARE
        self._decode_steps = 0  # since `_share` was set
        self._most_left = 0  # the most tokens that any request has had left at admission

    def with_reserve(self, blocks: int, admission: Admission) -> int:
        state = admission.state
        own_tokens = state.prefill_end + _left(state)
        side_blocks = self.footprint(self.blocks_for(own_tokens)) - self.blocks_for(own_tokens)

        def with_room_for(tokens: float) -> int:
            return max(blocks, int(own_tokens + tokens) // self.block_size + 2 + side_blocks)

        share = max(_LEAST_SHARE, self._share - _DECAY * self._decode_steps)
        self._most_left = max(self._most_left, _left(state))
        # Fast path: if an upper bound fits, there is no need to sum over the running requests.
        bound = with_room_for((admission.num_running * share + len(admission.prefills)) * self._most_left + 1)
        if self.settings.role == "both" and bound <= admission.available:
            return bound
        in_full = {chunk.request for chunk in admission.prefills}  # their output counts whole, and not by `share`
        running = admission.running()
        left = [other.target - other.generated for other in running]
        all_left = sum(left) if max(left, default=0) <= _MOST_TOKENS else sum(map(_left, running))
        left_in_full = sum([_left(other) for other in running if other.index in in_full]) if in_full else 0
        return with_room_for(left_in_full + share * (all_left - left_in_full))

    def chunk(self, state: RequestState, start: int, budget: int, largest: int) -> int:
        return self.whole_blocks(state, start, budget, largest)

    def charge(self, decode_rows: int) -> int:
        return 0

    def reusable_tokens(self, state: RequestState) -> int:
        return state.computed if state.generated == state.target else min(state.computed, state.prefill_end)

    def after_preemption(self, running: Running) -> None:
        others = running()
        expected = sum(state.generated + _RETRACT_STEPS for state in others)
        self._share = min(1.0, expected / (sum(state.target for state in others) + 1))
        self._decode_steps = -1  # the step that retracts does not count

    def after_steps(self, steps: int, prefilled: bool, allocated: bool) -> None:
        if not prefilled:
            self._decode_steps += steps


def _least_advanced(running: Sequence[Request]) -> Request:
    return min(reversed(running), key=lambda request: (request.generated, -request.input_len))


def _left(state: RequestState) -> int:
    """The output tokens that SGLang counts as still to come."""
    return min(state.target - state.generated, _MOST_TOKENS)
