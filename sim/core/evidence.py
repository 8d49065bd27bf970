"""What the numeric executor leaves for the checks: who wrote where, and a fingerprint of each kernel's output."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from sim.core.records import KvCopy, KvReceipt
from sim_kernels.arrays import Floats, Ints
from sim_kernels.noise import uniform

INPUT_KERNELS = ("embedding", "regroup", "positions")
LAYER_KERNELS = ("rms_norm", "qkv_projection", "rope", "cache_write", "attention", "mlp")
RECURRENT_KERNELS = ("rms_norm", "in_projection", "recurrent_state", "recurrence", "mlp")


def tap_names(recurrent: Sequence[bool]) -> list[tuple[int | None, str]]:
    """The layer and kernel of each fingerprint, in the order in which a forward computes them.

    `recurrent` has an entry for each layer. `recurrent_state` is the state that a row starts from.
    """
    inputs: list[tuple[int | None, str]] = [(None, kernel) for kernel in INPUT_KERNELS]
    by_layer = [RECURRENT_KERNELS if is_recurrent else LAYER_KERNELS for is_recurrent in recurrent]
    return inputs + [(layer, kernel) for layer, kernels in enumerate(by_layer) for kernel in kernels]


@functools.cache
def _directions(width: int) -> Floats:
    return np.asarray((uniform(1, np.arange(2 * width)) - 0.5) * (12 / width) ** 0.5, np.float32).reshape(width, 2)


def fingerprints(arrays: list[Floats], rows: int) -> Floats:
    """[rows, arrays, 2]: the first `rows` of each array along two fixed random directions."""
    flats = [x if x.ndim == 2 else x.reshape(len(x), -1) for x in arrays]
    pairs = [(x if len(x) == rows else x[:rows]).dot(_directions(x.shape[1])) for x in flats]
    return np.concatenate(pairs, 1).reshape(rows, -1, 2)


class Piece(NamedTuple):
    """One request's rows in a forward, as the scheduler meant them."""

    request: int
    start: int
    rows: int
    prefill: bool
    table: tuple[int, ...]


def meant_slots(pieces: list[Piece], block_size: int) -> Ints:
    """Where each row's KV belongs, worked out apart from the kernels' own mapping. Negative if it has no block."""
    slots: list[int] = []
    for _, start, rows, _, table in pieces:
        for column in range(start // block_size, (start + rows - 1) // block_size + 1):
            shift = ((table[column] if column < len(table) else -1) - column) * block_size
            slots += range(
                shift + max(start, column * block_size), shift + min(start + rows, (column + 1) * block_size)
            )
    return np.array(slots)


Misreads = dict[int, tuple[tuple[int, ...], int]]
"""By piece: the blocks and the length that attention was given, where they are not the piece's own."""


def misreads(pieces: list[Piece], block_table: Ints, lengths: Ints, block_size: int) -> Misreads:
    found = {}
    for n, (piece, blocks, length) in enumerate(zip(pieces, block_table.tolist(), lengths.tolist())):
        own = piece.table[: -(-length // block_size)]
        if length != piece.start + piece.rows or tuple(blocks[: len(own)]) != own:
            found[n] = tuple(blocks), length
    return found


class ForwardId(Struct, gc=False):
    """Identifies a forward. Transcripts hold only this, since they are sent to the reference's process."""

    order: int  # among all forwards of the run
    replica: int
    step: int
    depth: int  # 0 for the base, from 1 for the draft

    @property
    def stage(self) -> str:
        return "draft" if self.depth else "base"


class Prelude(Struct, frozen=True, gc=False):
    """What the worker did before a step's first forward."""

    moves: Sequence[KvCopy | KvReceipt] = ()
    moved_rows: Sequence[int] = ()  # the requests whose persistent rows moved
    padded: Sequence[int] = ()  # those whose prefill has placeholders


NO_PRELUDE = Prelude()


class Forward(ForwardId):
    pieces: list[Piece]  # in packed order
    meant_slots: Ints
    slots: Ints  # where its rows' KV was really written, padding rows included
    dropped_rows: list[int]  # writes out of range
    stray_reads: list[tuple[int, int]]  # piece and block, out of range
    cache_blocks: int
    misreads: Misreads
    prelude: Prelude = NO_PRELUDE


class RowTrace(Struct, frozen=True, gc=False):
    """The rows of a piece that belong to the request's final text, or to a draft that it proposed."""

    forward: ForwardId
    first_row: int
    start: int
    taps: Floats  # [rows, taps, 2]
    logits: Floats | None  # of its last rows
    proposal: int = -1


class Round(Struct, frozen=True, gc=False):
    """A verification. Its first emitted token is at `position`."""

    forward: ForwardId
    prefill: bool  # it ends a prefill, and so has no drafts
    position: int
    drafts: list[int]
    draft_logits: list[Floats]  # empty for n-gram drafts
    accepted: int


@dataclass
class Transcript:
    """The evidence on how one request's tokens were made. It holds neither its prompt nor its output."""

    request: int
    traces: list[RowTrace] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)


class EvidenceObserver(Protocol):
    def on_forward(self, forward: Forward) -> None: ...

    def on_transcript(self, transcript: Transcript) -> None:
        """The request has ended, and every step that held it has been observed."""
