"""The requests of a recording: which one an id means, and what has happened to each."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sim.studies.audit.recording import RequestId, Seq, Step
from sim.studies.audit.text import NO_TOKENS, Text
from sim_kernels.arrays import Ints

_FORGOTTEN = Text(NO_TOKENS)


@dataclass(eq=False, slots=True)
class Request:
    index: int
    id: RequestId
    input_len: int
    first_step: int
    text: Text
    last_step: int | None = None  # in which it ran
    table: Ints = field(default_factory=lambda: NO_TOKENS)  # the part that its last step used
    end: int = 0  # of its last step's rows
    next_start: int = 0  # the lowest start that goes on from its last step; a lower one is a recompute
    cached_tokens: int = 0  # at its first step
    rows: int = 0
    preempted_at: list[int] = field(default_factory=list)
    waiting: bool = False  # preempted, and not run since
    finished_at: int | None = None
    max_logit_error: float | None = None  # None until some of its rows are compared

    @property
    def label(self) -> str:
        return f"request {str(self.id)[:200]!r}"

    @property
    def running(self) -> bool:
        return self.last_step is not None and not self.waiting and self.finished_at is None

    @property
    def retired(self) -> bool:
        return self.text is _FORGOTTEN

    def fate_since(self, step: int) -> str:
        events = [f"was preempted at step {at}" for at in self.preempted_at if at >= step][:1]
        if self.finished_at is not None:
            events.append(f"finished at step {self.finished_at}")
        return " and ".join(events) or "is not listed as finished or preempted since"

    def ran(self, step: int, seq: Seq, table: Ints) -> None:
        if self.last_step is None:
            self.cached_tokens = seq.start
        self.last_step = step
        self.table = table
        self.end = seq.end
        self.next_start = max(seq.start + 1, min(seq.end, len(self.text.prompt)))
        self.rows += len(seq.token_ids)
        self.waiting = False

    def has_prompt(self, prompt: Ints) -> bool:
        """Whether `prompt` is its own, perhaps followed by its output so far, as engines resume a request."""
        own = self.text.prompt
        shared = min(len(own), len(prompt))
        return not self.retired and len(prompt) >= self.input_len and np.array_equal(own[:shared], prompt[:shared])


class Requests:
    """`finished` may name a request in its last step or in a later one, and it may run one step past that."""

    def __init__(self, compare: Callable[[Request], None]) -> None:
        """`compare` is called before a request's text is replaced or forgotten."""
        self._compare = compare
        self.all: list[Request] = []
        self._by_id: dict[str, Request] = {}
        self._leaving: list[Request] = []

    def begin(self, step: Step) -> list[Request]:
        """Applies the step's `finished` and `preempted`, and returns the request of each of its sequences."""
        finished = set(map(str, step.finished))
        before = {name: self._by_id.get(name) for name in finished}
        requests = [self._request_of(step, seq, str(seq.request) in finished) for seq in step.seqs]
        for name, earlier in before.items():
            request = earlier if earlier and earlier.finished_at is None else self._by_id.get(name)
            if request and request.finished_at is None:
                request.finished_at = step.number
                self._leaving.append(request)
        for name in set(map(str, step.preempted)):
            if (request := self._by_id.get(name)) and request.finished_at is None:
                request.preempted_at.append(step.number)
                request.waiting = True
        return requests

    def end(self, step: Step) -> None:
        for request in self._leaving:
            if request.finished_at != step.number:
                self._compare(request)
                request.text = _FORGOTTEN
                request.table = NO_TOKENS
        self._leaving = [request for request in self._leaving if not request.retired]

    def _request_of(self, step: Step, seq: Seq, listed_as_finished: bool) -> Request:
        known = self._by_id.get(str(seq.request))
        if seq.prompt_token_ids is None:
            assert known is not None  # the survey has refused the file otherwise
            return known
        prompt = np.array(seq.prompt_token_ids, np.int64)
        if known and known.has_prompt(prompt):
            ended = listed_as_finished or known.finished_at is not None
            if not ended or (seq.start >= known.next_start and len(prompt) <= len(known.text.prompt)):
                self._extend_prompt(known, prompt)
                return known
        if known and known.finished_at is None and not listed_as_finished:  # its id is used again, so it has ended
            known.finished_at = step.number
            self._leaving.append(known)
        request = Request(len(self.all), seq.request, len(prompt), step.number, Text(prompt))
        self.all.append(request)
        self._by_id[str(seq.request)] = request
        return request

    def _extend_prompt(self, request: Request, prompt: Ints) -> None:
        text = request.text
        if len(prompt) > len(text.prompt):
            if text.first_change(0, prompt) is not None:
                self._compare(request)
            text.prompt = prompt
            text.place(0, prompt)
            text.certain = max(text.certain, len(prompt))
