"""What the batches show of each request's time in the running set, and of the blocks that it wrote."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sim.core.records import BlockTable

Ending = Literal["was preempted", "finished", "was aborted"]


class Access(NamedTuple):
    """A request reads its positions before `start`, and writes those from there to `end`."""

    request: int
    start: int
    end: int
    table: BlockTable


class Release(NamedTuple):
    how: Ending
    step: int
    computed: int  # tokens, without drafts that were not verified


@dataclass(slots=True, eq=False)
class Stay:
    """A request, from one admission until it gives back its blocks."""

    request: int
    admitted: int  # the step
    hit: int  # tokens that it took as cached
    preemption: Release | None  # that ended its stay before this one
    table: BlockTable = ()  # as last seen
    given: list[int] = field(default_factory=list)  # by column: the step that first showed that block in its table
    trusted: int = 0  # leading blocks found right, which nobody has written since
    release: Release | None = None


class Fill(NamedTuple):
    """A block holds the writer's positions from `column * block_size` to `end`."""

    writer: Stay
    column: int
    end: int
    step: int
