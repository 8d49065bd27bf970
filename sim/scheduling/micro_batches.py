"""How SGLang fills a pipeline: it has a running batch for each stage, and serves them in turn."""

from collections import deque
from collections.abc import Sequence

from sim.core.records import Batch, StepOutput
from sim.core.settings import EngineSettings
from sim.scheduling.builtin import BuiltinScheduler, Ordering
from sim.scheduling.parts import SchedulerParts
from sim.scheduling.state import RequestState


class MicroBatchScheduler(BuiltinScheduler):
    """A request decodes in the micro-batch that ended its prefill. Without that, each pause would merge two."""

    def __init__(self, settings: EngineSettings, parts: SchedulerParts, ordering: Ordering, numbered: bool) -> None:
        super().__init__(settings, parts, ordering, numbered)
        self._turn = 0  # the micro-batch of the latest pass
        self._busy: deque[int] = deque()  # those in flight
        self._micro_batch_of: dict[int, int] = {}  # by request

    def schedule(self) -> Batch | None:
        stages = self._settings.pipeline_stages
        for _ in range(stages):
            self._turn = (self._turn + 1) % stages
            if self._turn not in self._busy and (batch := super().schedule()):
                self._busy.append(self._turn)
                self._micro_batch_of |= {chunk.request: self._turn for chunk in batch.prefills + batch.decodes}
                return batch
        return None

    def _serve_each(self, running: list[RequestState]) -> None:
        super()._serve_each([state for state in running if self._may_run(state)])

    def _may_run(self, state: RequestState) -> bool:
        return state.scheduled < state.prefill_end or self._micro_batch_of.get(state.index, self._turn) == self._turn

    def abort(self, request: int) -> bool:
        self._micro_batch_of.pop(request, None)
        return super().abort(request)

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        self._busy.popleft()
        finished = super().update(batch, output)
        for request in finished:
            self._micro_batch_of.pop(request, None)
        return finished
