"""The immutable records that pass between the scheduler, the cost model, the executor and the observers."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from sim_kernels.noise import make_key

BlockTable = tuple[int, ...]
Segment = tuple[int, int]
"""A content id and a length. Two segments with the same id hold the same tokens, up to the shorter length."""


class Record(Struct, frozen=True, gc=False):
    """The base of every record. A msgspec struct is several times faster to make and read than a named tuple."""


class Image(NamedTuple):
    """An image in a prompt. It takes `tokens` positions from `start`."""

    start: int
    tokens: int
    columns: int
    name: int  # images of one name and size are the same image

    @property
    def end(self) -> int:
        return self.start + self.tokens

    @property
    def digest(self) -> int:
        return make_key(self.name, self.tokens, self.columns)


def images_in(images: Sequence[Image], start: int, rows: int) -> list[Image]:
    """The images that `rows` positions from `start` touch."""
    return [image for image in images if image.start < start + rows and image.end > start]


class Request(Record, frozen=True):
    """What a scheduler or a policy is told about a request."""

    index: int  # its id in batches and outputs, and its row in requests.csv
    arrival_s: float
    input_len: int  # images included
    output_len: int
    priority: int = 0
    images: tuple[Image, ...] = ()
    content: tuple[Segment, ...] = ()  # prompt and output, for prefix keys; empty if no other request can share them
    generated: int = 0  # output tokens at the time when this record was made
    session: str | None = None


class Chunk(Record, frozen=True):
    """The rows that one request adds to a step: `rows` tokens after `start` cached ones."""

    request: int
    slot: int  # its place in the worker's batch, below max_num_seqs
    start: int
    rows: int
    block_tables: tuple[BlockTable, ...]  # one for each KV group; today's models have one
    samples: bool = True  # false for a prefill chunk that is not the last
    draft_rows: int = 0  # all of a decode's rows but the first, or the padding of a one-token prefill
    unverified_drafts: int = 0  # of `start`: drafts of a step still in flight, which the worker may yet reject


class Limit(IntEnum):
    """What kept work out of a step."""

    NONE = 0
    BUDGET = 1
    SLOTS = 2
    KV = 3
    PREFILL_LIMIT = 4
    ENCODER_CACHE = 5


class KvReceipt(Record, frozen=True):
    """KV that another replica computed, to be copied into a request's blocks before the step runs."""

    request: int
    tokens: int
    block_table: BlockTable
    copies_before: int = 0  # how many of its batch's `copies` must be made first


class KvCopy(Record, frozen=True):
    """Whole blocks that move between the GPU and host memory before the step runs."""

    to_host: bool
    blocks: BlockTable
    host_blocks: BlockTable


class KvLoad(Record, frozen=True):
    """A request waits, while other steps run, for its positions from `start` to `end` to come from host memory."""

    request: int
    start: int
    end: int


class CohortRows(Record, frozen=True):
    """Decoders that a fast-forwarding scheduler advances together. They have no chunks, and a full draft each."""

    decoders: int
    context: int  # the sum of their context lengths
    longest: int  # the longest context, or 0 if the cost model does not need it


class Batch(Record, frozen=True):
    """One step's work. It holds all that a worker needs to know from the scheduler."""

    prefills: tuple[Chunk, ...] = ()
    decodes: tuple[Chunk, ...] = ()
    images: tuple[Image, ...] = ()  # to encode
    preempted: tuple[int, ...] = ()  # requests that lost their blocks since the last batch
    limit: Limit = Limit.NONE
    evicted_images: tuple[int, ...] = ()  # digests whose features the worker may drop
    received: tuple[KvReceipt, ...] = ()
    cohort: CohortRows | None = None
    copies: tuple[KvCopy, ...] = ()  # only where blocks have ids

    def moves(self) -> list[KvCopy | KvReceipt]:
        """All KV that moves before the step runs, in order."""
        moves: list[KvCopy | KvReceipt] = list(self.copies)
        for receipt in reversed(self.received):
            moves.insert(receipt.copies_before, receipt)
        return moves


class StepOutput(Record, frozen=True):
    """What a step produced, for each request that sampled. In timing mode every token id is 0."""

    tokens: Mapping[int, tuple[int, ...]]  # the accepted drafts and one more; they may run past `output_len`
    drafts: Mapping[int, tuple[int, ...]]  # proposed for the next step
    unused_draft_rows: Mapping[int, int] = MappingProxyType({})  # scheduled ahead, and then left without a proposal
    logits: Mapping[int, NDArray[np.float32]] = MappingProxyType({})  # for requests that ask for them


class StepCost(Record, frozen=True):
    """The time of each stage of a step, and the sizes that set it."""

    host_ns: int
    vision_ns: int
    base_ns: int
    draft_ns: int
    prefill_attention_ns: int  # a part of the layers' time
    decoders: int
    decode_rows: int
    prefill_rows: int
    last_chunks: int  # prefill chunks that sample
    pipeline_ns: tuple[int, ...] = ()  # of a pipeline's stages but the last, whose time is `base_ns`

    @property
    def gpu_ns(self) -> int:
        return self.vision_ns + sum(self.pipeline_ns) + self.base_ns + self.draft_ns


class Usage(Record, frozen=True):
    """What a scheduler says that it holds. The checks compare it with what its batches show."""

    slots: int
    waiting: int
    blocks: int
    transfers: int = 0  # requests that hold room here while their KV is on another replica, in host memory or on a link
    transfer_blocks: int = 0
    image_holders: tuple[int, ...] = ()  # requests that refer to the encoder cache
    side_blocks: int = 0  # of `blocks`: those for windows and recurrent state, which are in no table


class Departure(Record, frozen=True):
    """What a decoder generated while it was in the cohort. It is reported once, when the decoder leaves."""

    request: int
    tokens: int
    accepted: NDArray[np.int64]  # drafts, by round; empty without speculation
    in_this_step: bool  # its last token came in this step, and not in the one before


class CohortOutput(Record, frozen=True):
    """What the cohort produced in a step, or in a run of steps."""

    emitting: int  # decoders that gave tokens in each step; the others had already finished
    accepted: int  # drafts, in all
    departures: Sequence[Departure]
    staying: bool  # the cohort still has members


class RankShare(Record, frozen=True):
    """One rank's part in a step, or a run of steps, of engines that share their experts."""

    priced_ns: int  # what these steps would take if every rank had this one's batch
    spared_ns: int  # of that, the experts' work that is not done because the other ranks have fewer tokens
    hidden_host_ns: int


class Step(Record, frozen=True):
    """A finished step, or a run of fast-forwarded steps with one batch, as observers see it."""

    replica: int
    number: int
    batch: Batch
    cost: StepCost  # of the first step, except that `prefill_attention_ns` is the sum over all steps
    output: StepOutput
    cohort: CohortOutput | None
    usage: Usage  # before any finished request gave back its room
    finished: Sequence[int]
    scheduled_ns: int
    start_ns: int  # when it was scheduled or the step before ended, whichever was later
    end_ns: int
    durations: Sequence[int]  # one for each step
    hidden_host_ns: int  # of its steps' host time, the part that passed during earlier steps
    previous_ends: Sequence[int]  # when each stage of the step before ended
    share: RankShare | None = None
