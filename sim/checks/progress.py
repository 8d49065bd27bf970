"""Every request gets the tokens that it asked for, no fewer and no more. This check needs no tensors."""

from collections.abc import Iterator, Sequence

from sim.checks.leaks import Holdings, leaks
from sim.checks.stall import Stall
from sim.core.records import Step, Usage
from sim.core.settings import EngineSettings
from sim.core.violations import Halt, Report, Violation
from sim.workload.progress import NOT_YET, RequestProgress

# It is a livelock if every started request could have been recomputed this often since the last token.
_RECOMPUTES = 8
_LIVELOCK_TEST_INTERVAL = 200  # steps without a token between two tests for it


class ProgressCheck:
    """It reads what the request log has recorded, so it comes after that among the observers."""

    def __init__(
        self, replica: int, settings: EngineSettings, requests: Sequence[RequestProgress], report: Report
    ) -> None:
        self._replica = replica
        self._settings = settings
        self._requests = requests
        self._report = report
        self._steps_without_tokens = 0
        self._rows_without_tokens = 0
        self._latest_steps: dict[int, Step] = {}  # by request: the latest that held it

    def on_finish(self, step: int, request: RequestProgress) -> None:
        wanted = 1 if self._settings.role == "prefill" else request.spec.output_len
        if request.generated < wanted:
            message = f"it was ended after {request.generated} of its {wanted} output tokens"
            self._report(step, Violation("output_length", request.index, message))

    def on_abort(self, request: int) -> None:
        self._latest_steps.pop(request, None)

    def on_step(self, step: Step) -> None:
        """Stops an engine that would never come to rest."""
        for chunk in step.batch.prefills + step.batch.decodes:
            if not self._requests[chunk.request].ended:
                self._latest_steps[chunk.request] = step
        for index in step.finished:
            self._latest_steps.pop(index, None)
        for index in step.output.tokens:
            request = self._requests[index]
            if request.generated >= request.spec.output_len and not request.ended and index not in step.finished:
                message = f"it has all its {request.spec.output_len} output tokens, and the scheduler did not finish it"
                raise Halt("output_length", index, message)
        if step.output.tokens:
            self._steps_without_tokens = self._rows_without_tokens = 0
        else:
            self._count_step_without_tokens(step)

    def _count_step_without_tokens(self, step: Step) -> None:
        self._steps_without_tokens += 1
        self._rows_without_tokens += step.cost.prefill_rows
        if self._steps_without_tokens % _LIVELOCK_TEST_INTERVAL or not step.batch.prefills:
            return
        started = [request for request in self._requests if request.scheduled_ns != NOT_YET and not request.ended]
        if self._rows_without_tokens > _RECOMPUTES * sum(r.spec.input_len + r.generated for r in started):
            request = self._requests[step.batch.prefills[0].request]
            blocks = -(-(request.spec.input_len + request.generated) // self._settings.block_size)
            message = (
                f"{self._steps_without_tokens} steps in a row computed {self._rows_without_tokens} rows and gave no "
                f"token: the same prefills are done again and again. Request {request.index} has been preempted "
                f"{request.preemptions} times, and needs {blocks} of the {self._settings.num_blocks} blocks at once"
            )
            raise Halt("progress", request.index, message)

    def at_rest(self, usage: Usage, unfinished: Sequence[RequestProgress]) -> Iterator[Violation]:
        """Once the last event is over, every request must have ended, and nothing may be held."""
        running = [request.index for request in unfinished if request.running_on == self._replica]
        yield from leaks(self._settings, usage, Holdings(running, self._settings.num_blocks if running else 0))
        if left := [request for request in unfinished if request.replica == self._replica]:
            yield Stall(self._replica, self._settings, usage, left, self._latest_steps).violation()
