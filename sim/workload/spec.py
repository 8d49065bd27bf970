"""What a request asks for, and how its prompt is laid out as content that others may share."""

import functools
import math
from dataclasses import dataclass, field
from enum import IntEnum

from sim.core.records import Image, Segment

_KINDS = 8
_CELL_PIXELS = 28
_MIN_CELLS, _MAX_CELLS = 4, 6177


class ContentKind(IntEnum):
    PREFIX = 0
    OWN = 1
    HASHED = 2
    TOKEN = 3
    IMAGE = 4
    OUTPUT = 5
    SALT = 6


def content_id(kind: ContentKind, name: int) -> int:
    return name * _KINDS + kind


def content_parts(content: int) -> tuple[int, int]:
    """The kind and the name."""
    return content % _KINDS, content // _KINDS


@dataclass(slots=True)
class Turn:
    """A request's place in its session."""

    session: str
    number: int = 0
    previous: int | None = None  # the place in the workload of the turn that it waits for
    think_ns: int = 0
    history_len: int = 0  # its prompt begins with so many tokens of that turn: none, its prompt, or its output too
    earlier: "RequestSpec | None" = field(default=None, compare=False, repr=False)  # that turn, if they share any


@dataclass(slots=True)
class RequestSpec:
    id: int  # keys the request's own text and its noise
    arrival_ns: int
    input_len: int  # images included
    output_len: int
    shared_prefix_len: int = 0
    hash_ids: tuple[int, ...] = ()
    hash_block_size: int = 0
    images: tuple[Image, ...] = ()
    prompt: str | None = None
    token_ids: tuple[int, ...] = ()  # of `prompt`, which in a later turn is only the new text
    priority: int = 0
    turn: Turn | None = None
    abort_after_ns: int | None = None
    temperature: float | None = None  # None is the scenario's
    cache_salt: int = 0  # only requests of equal salt share a prefix
    wants_logits: bool = False

    @property
    def history_len(self) -> int:
        return self.turn.history_len if self.turn else 0

    @property
    def total_len(self) -> int:
        return self.input_len + self.output_len

    @property
    def text_len(self) -> int:
        return self.input_len - sum(image.tokens for image in self.images)

    @property
    def may_share(self) -> bool:
        return bool(self.shared_prefix_len or self.hash_ids or self.images or self.token_ids or self.turn)


def text_segments(spec: RequestSpec) -> list[Segment]:
    """The prompt without its images."""
    later_turns = []
    while spec.turn and spec.turn.earlier:
        later_turns.append((spec, spec.turn))
        spec = spec.turn.earlier
    segments = _own_segments(spec, 0)
    for later, turn in reversed(later_turns):
        assert turn.previous is not None
        if answer_len := turn.history_len - spec.input_len:
            segments.append(output_segment(turn.previous, answer_len))
        segments += _own_segments(later, spec.text_len + answer_len)
        spec = later
    return segments


def output_segment(index: int, output_len: int) -> Segment:
    """A request's output. A later prompt that holds this segment hits the output's blocks."""
    return content_id(ContentKind.OUTPUT, index), output_len


def _own_segments(spec: RequestSpec, start: int) -> list[Segment]:
    """Its text from `start` on, which no earlier turn gave it."""
    if spec.token_ids:
        return [(content_id(ContentKind.TOKEN, token), 1) for token in spec.token_ids]
    shared = []
    if spec.hash_ids:
        first, skipped = divmod(start, spec.hash_block_size)
        shared = [(content_id(ContentKind.HASHED, name), spec.hash_block_size) for name in spec.hash_ids[first:]]
        shared[:1] = [(name, length - skipped) for name, length in shared[:1]]
    elif not start:
        shared = [_shared_prefix(spec.shared_prefix_len)]
    left = spec.text_len - start
    segments = []
    for segment in [*shared, (content_id(ContentKind.OWN, spec.id), left)]:
        name, length = segment
        if length > left:
            segment = name, left
        if segment[1]:
            segments.append(segment)
            left -= segment[1]
    return segments


@functools.lru_cache(64)
def _shared_prefix(length: int) -> Segment:
    """One object for all the requests that wait."""
    return content_id(ContentKind.PREFIX, 0), length


def image_grid(size: int | str) -> tuple[int, int]:
    """Tokens and columns of an image given in tokens, or in pixels as WIDTHxHEIGHT."""
    if isinstance(size, int):
        return size, math.isqrt(size - 1) + 1
    sides = [int(side) / _CELL_PIXELS for side in size.replace("×", "x").split("x")]
    columns, rows = (max(1, round(side)) for side in sides)
    area = sides[0] * sides[1]
    if columns * rows > _MAX_CELLS:
        columns, rows = (min(_MAX_CELLS, max(1, int(side * math.sqrt(_MAX_CELLS / area)))) for side in sides)
    elif columns * rows < _MIN_CELLS:
        columns, rows = (math.ceil(side * math.sqrt(_MIN_CELLS / area)) for side in sides)
    return columns * rows, columns


def place_images(grids: list[tuple[int, int]], names: list[int], offsets: list[int]) -> tuple[Image, ...]:
    """Images of these grids, each after `offsets` tokens of text."""
    images, before = [], 0
    for (tokens, columns), name, offset in zip(grids, names, offsets, strict=True):
        images.append(Image(offset + before, tokens, columns, name))
        before += tokens
    return tuple(images)
