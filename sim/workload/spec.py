"""What a request asks for, and how its prompt is laid out as content that others may share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sim_kernels.noise import make_key

Segment = tuple[int, int]
"""A content id and a length. Equal ids stand for equal tokens, as far as the shorter one goes."""

_PREFIX, _OWN, _HASHED, _TOKEN, _IMAGE = range(5)
_KINDS = 8
_CELL_PIXELS = 28
_MIN_CELLS, _MAX_CELLS = 4, 6177


class Image(NamedTuple):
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
    token_ids: tuple[int, ...] = ()  # of `prompt`

    @property
    def text_len(self) -> int:
        return self.input_len - sum(image.tokens for image in self.images)

    @property
    def may_share(self) -> bool:
        return bool(self.shared_prefix_len or self.hash_ids or self.images or self.token_ids)


def text_segments(spec: RequestSpec) -> list[Segment]:
    """The prompt without its images."""
    left = spec.text_len
    if spec.token_ids:
        return [(token * _KINDS + _TOKEN, 1) for token in spec.token_ids]
    shared = [(name * _KINDS + _HASHED, spec.hash_block_size) for name in spec.hash_ids]
    segments = []
    for name, length in [*(shared or [(_PREFIX, spec.shared_prefix_len)]), (spec.id * _KINDS + _OWN, left)]:
        if length := min(length, left):
            segments.append((name, length))
            left -= length
    return segments


def content(spec: RequestSpec) -> list[Segment]:
    """The whole prompt, from which prefix-cache keys are made. An image's id is its digest."""
    if not spec.images:
        return text_segments(spec)
    text, segments, position = text_segments(spec)[::-1], [], 0
    for image in spec.images:
        while position < image.start:
            name, length = text.pop()
            if (rest := position + length - image.start) > 0:
                text.append((name, rest))
                length -= rest
            segments.append((name, length))
            position += length
        segments.append((image.digest * _KINDS + _IMAGE, image.tokens))
        position = image.end
    return segments + text[::-1]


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
