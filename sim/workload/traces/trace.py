"""A file's requests, whatever its format."""

from dataclasses import dataclass, field


@dataclass
class Trace:
    """Columns in order of arrival. One that the file lacks is None."""

    input_len: list[int]
    output_len: list[int]
    arrival_ns: list[int] | None = None
    hash_ids: list[list[int]] | None = None
    image_tokens: list[list[int | str]] | None = None
    image_ids: list[list[int]] | None = None
    num_images: list[int] | None = None
    priority: list[int] | None = None
    cached_tokens: list[int] | None = None  # that the engine found in its prefix cache
    session: list[str | None] | None = None  # its name; None for a request that belongs to none
    previous: list[int | None] | None = None  # the place of the turn before, which is always an earlier one
    think_ns: list[int | None] | None = None  # from the end of that turn
    max_concurrency: int | None = None
    clock_ns: int | None = None  # the time of day of the first arrival
    lines: list[int] = field(default_factory=list)
