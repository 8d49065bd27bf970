"""What is sent, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Token(NamedTuple):
    text: str
    logprob: float
    top: dict[str, float]  # the likeliest, which may lack this one


@dataclass
class Answer:
    text: str = ""
    tokens: list[Token] = field(default_factory=list)  # empty without log-probabilities
    prompt_tokens: int = 0  # 0 if the server gives no usage
    output_tokens: int = 0
    cached_tokens: int | None = None
    ttft_s: float = 0.0
    e2e_s: float = 0.0

    @property
    def tpot_s(self) -> float:
        return (self.e2e_s - self.ttft_s) / max(1, self.output_tokens - 1)


class Drafts(NamedTuple):
    accepted: float = 0
    drafted: float = 0

    @property
    def rate(self) -> float:
        return self.accepted / max(1, self.drafted)


@dataclass(eq=False)
class Subject:
    """A prompt whose answers are compared with the one that it gets alone."""

    prompt: str
    input_len: int
    output_len: int
    alone: Answer = field(default_factory=Answer)
    drafts_alone: Drafts = field(default_factory=Drafts)


class Request(NamedTuple):
    prompt: str
    input_len: int
    output_len: int
    subject: Subject | None = None
    skipped: int = 0  # tokens of the subject's answer that are in `prompt`
    delay_s: float = 0.0  # from the start of its wave
    cache: int | None = None  # requests of one trial with the same number may share a cached prefix
    priority: int = 0
    leave_after_s: float | None = None

    @classmethod
    def of(cls, subject: Subject, delay_s: float = 0.0, cache: int | None = None, priority: int = 0) -> "Request":
        return cls(subject.prompt, subject.input_len, subject.output_len, subject, 0, delay_s, cache, priority)


Trial = Sequence[Sequence[Request]]
"""Waves of requests. Each wave is sent when the one before has ended."""


def requests_in(trial: Trial) -> list[Request]:
    return [request for wave in trial for request in wave]


def tokens_in(trial: Trial) -> int:
    return sum(request.input_len + request.output_len for request in requests_in(trial))
