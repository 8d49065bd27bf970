"""How vLLM fills a pipeline: `step_with_batch_queue`, `AsyncScheduler` and `PPMicrobatchCap`, at 0.35.0."""

from collections import deque
from collections.abc import Sequence

from sim.core.records import Batch, BlockTable, CohortRows, Request, StepOutput
from sim.core.settings import EngineSettings
from sim.scheduling.builtin import BuiltinScheduler, Ordering
from sim.scheduling.parts import SchedulerParts
from sim.scheduling.state import RequestState

_SMALLEST_SHARE = 4096  # tokens; vLLM's pp_microbatch_min_tokens


class VllmPipelineScheduler(BuiltinScheduler):
    """A pass with no rows keeps its place in the queue of steps, and ends as soon as it is the oldest.

    With asynchronous scheduling a decoder runs in every `pipeline_stages`-th step, so it stays among those that were
    admitted with it. That is how decoders spread over the stages.
    """

    def __init__(self, settings: EngineSettings, parts: SchedulerParts, ordering: Ordering, numbered: bool) -> None:
        super().__init__(settings, parts, ordering, numbered)
        self._queue: deque[bool] = deque()  # whether each step in flight has rows
        self._idle = False  # nothing has changed since a pass found nothing to run or to wait for
        self._awaiting_turn = False  # the pass in progress left out a decoder whose turn has not come
        self._passed_over: list[RequestState] = []

    def schedule(self) -> Batch | None:
        queue = self._queue
        while True:
            if len(queue) < self._settings.depth and self._states and not self._idle:
                self._awaiting_turn = False
                batch = super().schedule()
                queue.append(batch is not None)
                if batch:
                    return batch
                self._idle = not self._awaiting_turn
            elif queue and not queue[0]:
                queue.popleft()
            else:
                return None

    def _serve_running(self) -> CohortRows | None:
        if self._settings.enable_chunked_prefill and not self._settings.disable_chunked_mm_input:
            self._budget = min(self._budget, self._share_of_backlog())
        return super()._serve_running()

    def _share_of_backlog(self) -> int:
        """A budget that spreads the prompts still to compute over all stages. vLLM also leaves out cached tokens."""
        if self._budget <= _SMALLEST_SHARE:
            return self._budget
        stages = self._settings.pipeline_stages
        backlog = sum(
            state.prefill_end - state.scheduled for state in self._running if state.scheduled < state.prefill_end
        )
        for state in self._waiting:
            if backlog >= self._budget * stages:
                break
            backlog += state.request.input_len + state.generated
        if not backlog:
            return self._budget
        decoders = [state for state in self._running if state.scheduled >= state.request.input_len]
        drafts = self._settings.num_speculative_tokens
        decode_rows = sum(
            1 + (drafts if self._runs_ahead else state.drafts * (not state.in_flight))
            for state in decoders
            if not (self._runs_ahead and _ends_in_flight(state))
        )
        return max(_SMALLEST_SHARE, -(-backlog // stages)) + decode_rows

    def _serve_each(self, running: list[RequestState]) -> None:
        if self._runs_ahead:
            in_turn = [state for state in running if not self._awaits_turn(state)]
            self._awaiting_turn = len(in_turn) < len(running)
            running = in_turn
        super()._serve_each(running)

    def _awaits_turn(self, state: RequestState) -> bool:
        if not state.in_flight or state.scheduled < state.prefill_end or _ends_in_flight(state):
            return False
        is_oldest = self._queue[0] and state.sampled_in == self._batches_ended
        return not (is_oldest and len(self._queue) == self._settings.pipeline_stages)

    def _admit(self) -> None:
        super()._admit()
        while self._passed_over:
            self._waiting.appendleft(self._passed_over.pop())

    def _admit_head(self, state: RequestState, may_pad: bool, beside_decoders: bool) -> bool:
        """Admission looks past a request that was preempted and still has a step in flight."""
        if state.in_flight:
            self._passed_over.append(self._waiting.popleft())
            return True
        return super()._admit_head(state, may_pad, beside_decoders)

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        self._queue.popleft()
        self._idle = False
        return super().update(batch, output)

    def add(self, request: Request) -> None:
        self._idle = False
        super().add(request)

    def abort(self, request: int) -> bool:
        self._idle = False
        return super().abort(request)

    def loaded(self, request: int) -> None:
        self._idle = False
        super().loaded(request)

    def resume(self, request: int, drafts: int) -> None:
        self._idle = False
        super().resume(request, drafts)

    def hand_over(self, request: int) -> tuple[BlockTable, int]:
        self._idle = False
        return super().hand_over(request)


def _ends_in_flight(state: RequestState) -> bool:
    return bool(state.in_flight) and state.generated + 1 == state.target
