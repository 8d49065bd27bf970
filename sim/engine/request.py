"""A request's state in the engine, and the immutable batch that a step runs."""

from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from sim.workload.spec import Image, RequestSpec

if TYPE_CHECKING:
    from sim.engine.prefix_cache import CachedRun, Span


class Request:
    """Lengths follow from a few counters: a decoder has `computed == input_len + generated - 1`."""

    __slots__ = (
        *("blocks", "cached_tokens", "computed", "drafts", "first_token_ns", "generated", "index"),
        *("last_token_ns", "pinned", "preemptions", "prefill_end", "public", "queued_ns", "reason"),
        *("replica", "rounds", "scheduled_ns", "sent_ns", "slot", "spans", "spec", "table", "target"),
    )

    def __init__(self, index: int, spec: RequestSpec) -> None:
        self.index, self.spec = index, spec
        self.computed = 0  # tokens whose KV is in the cache
        self.generated = 0
        self.target = spec.output_len  # tokens to generate on this replica
        self.prefill_end = spec.input_len  # after a preemption, the output so far too
        self.drafts = 0  # proposed for its next step
        self.rounds = 0  # decode steps so far
        self.slot = -1
        self.blocks = 0
        self.table: Sequence[int] = ()  # block ids, where the pool numbers its blocks
        self.public = 0  # leading blocks that belong to the prefix cache
        self.spans: tuple[Span, ...] = ()  # the blocks that others may share
        self.pinned: tuple[CachedRun, ...] = ()
        self.cached_tokens = 0  # hit at its first admission
        self.preemptions = 0
        self.replica = -1
        self.reason = ""  # why it was rejected
        self.sent_ns = spec.arrival_ns
        self.queued_ns = 0
        self.scheduled_ns = 0  # of its first admission
        self.first_token_ns = 0
        self.last_token_ns = 0

    @property
    def completed(self) -> bool:
        return not self.reason and self.generated == self.spec.output_len

    def images_in(self, start: int, count: int) -> list[Image]:
        return [image for image in self.spec.images if image.start < start + count and image.end > start]


class Chunk(NamedTuple):
    """The rows that one request adds to a step: `count` tokens after `start` cached ones."""

    request: Request
    start: int
    rows: int
    samples: bool  # false for a prefill chunk that is not the last


class Limit(IntEnum):
    """What kept work out of a step."""

    NONE = 0
    BUDGET = 1
    SLOTS = 2
    KV = 3
    PREFILL_LIMIT = 4
    ENCODER_CACHE = 5


class Batch(NamedTuple):
    step: int
    prefills: tuple[Chunk, ...]
    decodes: tuple[Chunk, ...]
    cohort: int  # further decoders, which advance together and have no chunks
    images: tuple[Image, ...]  # to encode
    preempted: tuple[Request, ...]
    limit: Limit
