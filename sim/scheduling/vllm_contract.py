"""What vLLM's workers rely on in a `SchedulerOutput`, and a batch does not show."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sim.core.records import Batch, Chunk, Request, StepOutput
from sim.core.settings import EngineSettings
from sim.core.violations import Halt

_NULL_BLOCK = 0


@dataclass(slots=True)
class _Admission:
    """A request, from one admission to its preemption or end."""

    promised: int = 0  # the most tokens that its steps in flight can give
    drafts_skipped: bool = False


class Contract:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._requests: dict[str, Request] = {}  # that have not finished
        self._generated: Counter[str] = Counter()
        self._admissions: dict[str, _Admission] = {}
        self._in_flight: deque[list[tuple[_Admission, int]]] = deque()
        self.encoder_budget = 0

    def add(self, request: Request) -> None:
        self._requests[str(request.index)] = request

    def finish(self, name: str) -> None:
        del self._requests[name], self._generated[name]
        self._admissions.pop(name, None)

    def check_lists(self, output: Any) -> None:
        """Before a worker reads the output: its parts agree with each other."""
        scheduled = output.num_scheduled_tokens
        if (total := sum(scheduled.values())) != output.total_num_scheduled_tokens:
            message = f"total_num_scheduled_tokens is {output.total_num_scheduled_tokens}, and the step has {total}"
            raise Halt("invalid_batch", None, message)
        running = output.scheduled_cached_reqs
        for field in ("new_block_ids", "num_computed_tokens", "num_output_tokens"):
            if len(getattr(running, field)) != len(running.req_ids):
                raise Halt("invalid_batch", None, f"scheduled_cached_reqs has not one of {field} for each request")
        for name, times in Counter([*running.req_ids, *(new.req_id for new in output.scheduled_new_reqs)]).items():
            if times > 1:
                raise Halt("invalid_batch", int(name), "it is scheduled twice in one step")
        for field in ("scheduled_spec_decode_tokens", "scheduled_encoder_inputs"):
            if strays := getattr(output, field).keys() - scheduled.keys():
                raise Halt("invalid_batch", int(min(strays)), f"it is in {field}, and has no rows in this step")
        if live := output.finished_req_ids & self._requests.keys():
            raise Halt("invalid_batch", int(min(live)), "it is in finished_req_ids, and its client still waits")

    def check_batch(self, output: Any, batch: Batch) -> None:
        """`batch` is what the worker made of the output."""
        for new in output.scheduled_new_reqs:
            self._check_admission(new)
            self._admissions[new.req_id] = _Admission()
        running = output.scheduled_cached_reqs
        for name, told in zip(running.req_ids, running.num_output_tokens):
            if told != (known := self._generated[name] + self._admissions[name].promised):
                message = f"its num_output_tokens is {told}, and it has {known}, with those of steps in flight"
                raise Halt("lengths", int(name), message)
        for chunk in batch.prefills:
            self._check_prefill(chunk, output.scheduled_spec_decode_tokens, str(chunk.request) in running.req_ids)
        for chunk in batch.decodes:
            if self._admissions[str(chunk.request)].drafts_skipped:
                raise Halt("draft_tokens", chunk.request, "it decodes again, after a step that set skip_drafts")
        if (encoded := sum(image.tokens for image in batch.images)) > self.encoder_budget:
            message = f"the step encodes {encoded} image tokens, over the limit of {self.encoder_budget}"
            raise Halt("budget", None, message)

        self._in_flight.append([])
        for chunk in batch.prefills + batch.decodes:
            self._check_chunk(chunk)
            if chunk.samples:
                admission = self._admissions[str(chunk.request)]
                admission.promised += 1 + chunk.draft_rows
                admission.drafts_skipped = getattr(output, "skip_drafts", False)
                self._in_flight[-1].append((admission, 1 + chunk.draft_rows))

    def _check_admission(self, new: Any) -> None:
        request = self._requests[new.req_id]
        images = [(item.identifier, item.mm_position.offset, item.mm_position.length) for item in new.mm_features]
        for field, is_own in (
            ("prompt_token_ids", list(new.prompt_token_ids) == list(new.prefill_token_ids)[: request.input_len]),
            ("sampling_params", new.sampling_params.max_tokens == request.output_len),
            ("mm_features", images == [(str(image.digest), image.start, image.tokens) for image in request.images]),
        ):
            if not is_own:
                raise Halt("invalid_batch", request.index, f"it is admitted with {field} that it did not send")

    @staticmethod
    def _check_prefill(chunk: Chunk, drafts: Mapping[str, list[int]], was_running: bool) -> None:
        """vLLM pads an admission of one token to a decode's size. No other prefill has drafts."""
        if chunk.draft_rows and (was_running or set(drafts[str(chunk.request)]) != {-1}):
            message = f"its prefill from position {chunk.start} has {chunk.draft_rows} drafts, before it has sampled"
            raise Halt("draft_tokens", chunk.request, message)

    def _check_chunk(self, chunk: Chunk) -> None:
        settings = self._settings
        if _NULL_BLOCK in chunk.block_tables[0]:
            raise Halt("single_owner", chunk.request, "its table holds the null block, which padding rows write")
        if (length := chunk.start + chunk.rows + chunk.samples) > settings.max_model_len:
            message = f"the step may take it to {length} tokens, past max_model_len ({settings.max_model_len})"
            raise Halt("out_of_range", chunk.request, message)
        if not settings.enable_chunked_prefill:
            if not chunk.samples:
                raise Halt("budget", chunk.request, "its prompt is cut, although enable_chunked_prefill is off")
        elif chunk.rows > settings.long_prefill_token_threshold and len(self._requests) > 1:  # a lone one is exempt
            message = f"it has {chunk.rows} rows, over long_prefill_token_threshold"
            raise Halt("budget", chunk.request, f"{message} ({settings.long_prefill_token_threshold})")

    def on_output(self, output: StepOutput) -> None:
        for admission, tokens in self._in_flight.popleft():
            admission.promised -= tokens
        for index, emitted in output.tokens.items():
            if str(index) in self._requests:
                self._generated[str(index)] += len(emitted)
