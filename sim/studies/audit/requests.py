"""The requests of a recording: each one's text as far as the steps show it, and what has happened to it."""

import numpy as np
from numpy.typing import NDArray

from sim.studies.audit.recording import Seq, Step
from sim_kernels.arrays import Ints

Keys = NDArray[np.uint64]
_SKIPPED = -(2**63)  # stands at a position that no step fed; the reader refuses it as an id


def scramble(values: Ints | Keys) -> Keys:
    """SplitMix64, as `noise.make_key` but for a whole array. Different inputs give different, unrelated outputs."""
    x: Keys = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Request:
    """`tokens` may end with drafts. Two texts have equal `keys` at a position if they are equal up to there."""

    def __init__(self, index: int, seq: Seq, step: int) -> None:
        self.index = index
        self.id = seq.request
        self.first_step = step
        self.cached_tokens = seq.start
        self.prompt: Ints = np.array(seq.prompt_token_ids, np.int64)
        self.input_len = len(self.prompt)
        self.tokens = self.prompt[:0]
        self.keys: Keys = np.zeros(0, np.uint64)
        self._replace_from(0, self.prompt)

        self.last_step: int | None = None
        self.computed = 0  # after its last step
        self.next_start = 0  # the lowest start that goes on from its last step; a lower one is a recompute
        self.waiting = True  # it has not run yet, or not since it was preempted
        self.preempted_at: list[int] = []
        self.finished_at: int | None = None
        self.max_logit_error: float | None = None  # None until some of its rows are compared

    @property
    def label(self) -> str:
        return f"request {str(self.id)[:200]!r}"

    def goes_on(self, seq: Seq) -> bool:
        return not self.waiting and seq.start >= self.next_start

    def resume_with(self, prompt: Ints) -> None:
        """An engine may give the prompt again, followed by the output so far."""
        self.prompt = prompt
        if not np.array_equal(self.tokens[: len(prompt)], prompt):
            self._replace_from(0, prompt)

    def feed(self, seq: Seq) -> None:
        """A recompute keeps the text that follows its rows. Other rows end the text, but for the prompt's rest."""
        rollback = self.goes_on(seq) and seq.start < self.computed
        if rollback or self.tokens[seq.start : seq.end].tolist() != seq.token_ids:
            kept = min(seq.start, len(self.tokens))
            gap = np.full(seq.start - kept, _SKIPPED)
            self._replace_from(kept, np.concatenate([gap, seq.token_ids, self.prompt[seq.end :]]))

    def ran(self, step: int, seq: Seq) -> None:
        self.last_step = step
        self.computed = seq.end - seq.rejected
        self.next_start = max(seq.start + 1, min(self.computed, len(self.prompt)))
        self.waiting = False
        if seq.rejected:
            self.tokens = self.tokens[: self.computed]
            self.keys = self.keys[: self.computed]

    def _replace_from(self, start: int, tokens: Ints) -> None:
        positions = np.arange(start, start + len(tokens), dtype=np.uint64)
        keys = scramble(scramble(tokens) + positions).cumsum(dtype=np.uint64) + (self.keys[start - 1] if start else 0)
        self.tokens = np.concatenate([self.tokens[:start], tokens])
        self.keys = np.concatenate([self.keys[:start], keys])


class Requests:
    """Which request an id means. `finished` may name one in its last step or later, and its id may be used again."""

    def __init__(self) -> None:
        self.all: list[Request] = []
        self._by_id: dict[str, Request] = {}

    def begin(self, step: Step) -> list[Request]:
        """Applies the step's `finished` and `preempted`, and returns the request of each of its sequences."""
        finishing = [name for name in map(str, step.finished) if not self._finish(name, step)]
        for name in set(map(str, step.preempted)):
            if request := self._by_id.get(name):
                request.preempted_at.append(step.number)
                request.waiting = True
        requests = [self._request_of(seq, step) for seq in step.seqs]
        for name in finishing:  # their first step is their last
            self._finish(name, step)
        return requests

    def _finish(self, name: str, step: Step) -> bool:
        if (request := self._by_id.get(name)) and request.finished_at is None:
            request.finished_at = step.number
            return True
        return False

    def _request_of(self, seq: Seq, step: Step) -> Request:
        name = str(seq.request)
        if not seq.prompt_token_ids:
            return self._by_id[name]
        prompt = np.array(seq.prompt_token_ids, np.int64)
        if known := self._by_id.get(name):
            resumes = np.array_equal(prompt[: known.input_len], known.prompt[: known.input_len])
            repeats = np.array_equal(prompt, known.prompt) and known.goes_on(seq)
            if repeats or (resumes and known.finished_at is None):
                known.resume_with(prompt)
                return known
        self._finish(name, step)
        request = self._by_id[name] = Request(len(self.all), seq, step.number)
        self.all.append(request)
        return request
