"""A probe's `summary.json`."""

from typing import Literal, TypedDict

from sim.io.documents import Document
from sim.live.probe.records import Trial


class ListedRequest(TypedDict):
    wave: int  # each is sent when the one before has ended
    delay_ms: float
    prompt: str
    input_len: int
    max_tokens: int
    cache: int | None  # requests with the same number may share a cached prefix
    priority: int
    leave_after_ms: float | None


class Finding(TypedDict):
    kind: Literal["tokens", "acceptance"]
    condition: str
    message: str
    alone: str | None  # the two texts, around where they part
    text: str | None
    requests: list[ListedRequest]  # the smallest set found that shows it
    reproduced: bool
    faults: list[str]


class Covered(TypedDict):
    condition: str
    requests: int
    compared: int  # answers
    tokens: int
    wrong: int
    largest_difference: float | None  # of a log-probability
    preemptions: int | None
    cached_tokens: int | None


class BatchRow(TypedDict):
    """The answers at one size of the rising batch."""

    requests: int
    compared: int
    wrong: int
    largest_difference: float | None


class AcceptanceRow(TypedDict):
    condition: str
    requests: int
    rate: float  # in percent
    rate_alone: float
    drafted: int


class Remedy(TypedDict):
    change: str
    vllm_flags: str
    faults: list[str]  # those of the findings that it would stop


class Report(TypedDict):
    format_version: int
    kind: Literal["probe"]
    passed: bool
    url: str
    model: str
    seed: int
    max_concurrency: int
    compared_by: Literal["logprobs", "text", "nothing"]
    noise: float | None  # the largest difference of a log-probability in a typical answer
    threshold: float | None
    findings: list[Finding]
    covered: list[Covered]
    by_batch: list[BatchRow]
    fault_needs: dict[str, str]  # what a server must have, for each fault that a finding names
    remedies: list[Remedy]
    cut_short: list[str]  # the conditions that the budget stopped
    not_covered: dict[str, str]  # why, by condition
    acceptance: list[AcceptanceRow]
    latency: list[Document]
    sent_requests: int
    sent_tokens: int
    error: str | None  # that ended it early
    notes: list[str]


def listed(trial: Trial) -> list[ListedRequest]:
    return [
        ListedRequest(
            wave=number,
            delay_ms=round(1e3 * request.delay_s, 1),
            prompt=request.prompt,
            input_len=request.input_len,
            max_tokens=request.output_len,
            cache=request.cache,
            priority=request.priority,
            leave_after_ms=request.leave_after_s and round(1e3 * request.leave_after_s, 1),
        )
        for number, wave in enumerate(trial)
        for request in wave
    ]
