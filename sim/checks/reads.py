"""Says why a block does not hold what a request reads from it: who last wrote it, and what happened since."""

import functools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from sim.checks.prompt import shared_tokens
from sim.checks.stays import Fill, Release, Stay
from sim.core.records import images_in
from sim.core.violations import Violation
from sim.workload.spec import RequestSpec

_PREEMPTIONS = 1024  # the latest, among which a cause is looked for
_OR_SKIPPED = "or the scheduler skipped more tokens than the cache gave it"


class Read(NamedTuple):
    """The reader expects its positions from `column * block_size` to `end` in the block."""

    reader: Stay
    block: int
    column: int
    end: int


class ReadJudge:
    def __init__(self, block_size: int, spec_of: Callable[[int], RequestSpec]) -> None:
        self._block_size = block_size
        self._spec_of = spec_of
        self._shared_tokens = functools.lru_cache(4096)(functools.partial(shared_tokens, spec_of))
        self._preemptions: deque[tuple[int, Release]] = deque(maxlen=_PREEMPTIONS)  # oldest first

    def note_preemption(self, request: int, release: Release) -> None:
        self._preemptions.append((request, release))

    def holds_text(self, fill: Fill, request: int, column: int, end: int) -> bool:
        """Whether the fill has the request's own text in this column, up to position `end`."""
        return fill.column == column and fill.end >= end and self._same_text(request, fill.writer.request, end)

    def _same_text(self, reader: int, writer: int, tokens: int) -> bool:
        return reader == writer or self._shared_tokens(reader, writer) >= tokens

    def explain(self, read: Read, fill: Fill | None, last_holder: Stay | None) -> Violation:
        """For a read that `fill`, the block's last write, does not satisfy."""
        reader = read.reader
        first = read.column * self._block_size
        stops_short = fill is not None and self.holds_text(fill, reader.request, read.column, fill.end)
        if fill and stops_short:
            first = fill.end
        elif fill and self._came_while_held(read, fill):
            return Violation("single_owner", reader.request, self._overwritten(read, fill))

        wanted = f"{positions(first, read.end)} in block {read.block}"
        history = self._history(read, fill, last_holder)
        if preempted := self._preempted_short_of(read, fill):
            request, release = preempted
            if request == reader.request:
                opening = f"it {_preempted(release)}, and resumes at position {reader.hit}"
            else:
                opening = (
                    f"{_arrival(reader)} by a cache hit on the prefix of request {request}, which {_preempted(release)}"
                )
            cause = "Blocks may have stayed in the prefix cache for a chunk that the preemption took back"
            message = f"{opening}, but no step computed {wanted}. {history}. {cause}"
            return Violation("skipped_token", reader.request, message)
        if fill is None or stops_short or first >= reader.hit:
            message = f"{_arrival(reader)}, and no step computed {wanted}. {history}"
            return Violation("skipped_token", reader.request, message)
        message = f"{_arrival(reader)}, so it takes {wanted} as cached. {history}{self._difference(read, fill)}"
        return Violation("prefix_content", reader.request, message)

    def _came_while_held(self, read: Read, fill: Fill) -> bool:
        """A write in the step that gave the reader the block counts too, unless it took the block as cached."""
        reader = read.reader
        wrote_it_too = fill.writer is not reader and read.column * self._block_size >= reader.hit
        written, given = max(fill.step, fill.writer.admitted), reader.given[read.column]
        return written > given or (written == given and wrote_it_too)

    def _preempted_short_of(self, read: Read, fill: Fill | None) -> tuple[int, Release] | None:
        """A request with the reader's text that was preempted before it got this far. The reader itself comes first.

        Only a preemption since the block's last writer let it go can have left the block in the prefix cache.
        """
        reader = read.reader
        if read.column * self._block_size >= reader.hit:
            return None
        if fill and not fill.writer.release:
            return None
        free_from = fill.writer.release.step if fill and fill.writer.release else 0
        found = None
        for request, release in reversed(self._preemptions):
            if release.step < free_from:
                break
            earlier = release.step <= reader.admitted
            if earlier and release.computed < read.end and self._same_text(reader.request, request, read.end):
                if request == reader.request:
                    return request, release
                found = found or (request, release)
        return found

    def _overwritten(self, read: Read, fill: Fill) -> str:
        reader, writer = read.reader, fill.writer
        cause = f"no batch listed request {reader.request} as preempted in between"
        if reader is writer:
            cause = "is now twice in its table"
        elif writer.release and writer.release.how == "was aborted" and writer.release.step <= writer.admitted:
            return (
                f"the KV of request {writer.request} arrived from another replica before step {writer.admitted}, after "
                f"it {_ended(writer.release)} and its blocks were freed. It was written over block {read.block}, which "
                f"was given to request {reader.request} at step {reader.given[read.column]}"
            )
        elif reader.preemption and reader.preemption.step == reader.admitted:
            cause = f"request {reader.request} was preempted at step {reader.admitted} and still ran in that step"
        return (
            f"request {writer.request} wrote block {read.block} at step {fill.step}, while it held the KV of request "
            f"{reader.request} for {positions(read.column * self._block_size, read.end)}. The block was given to "
            f"request {reader.request} at step {reader.given[read.column]} and to request {writer.request} at step "
            f"{writer.given[fill.column]}, and {cause}"
        )

    def _history(self, read: Read, fill: Fill | None, last_holder: Stay | None) -> str:
        reader = read.reader
        was_hit = read.column * self._block_size < reader.hit
        events = []
        if fill is None:
            written = "That block was never written"
        else:
            writer, first = fill.writer, fill.column * self._block_size
            content = f"its {positions(first, fill.end)}" if fill.end > first else "drafts that were rejected"
            written = f"Request {writer.request} last wrote that block at step {fill.step}, for {content}"
            if writer is reader:
                return written
            if writer.release:
                fate = "freed or cached" if was_hit else "freed"
                events.append(f"request {writer.request} {_ended(writer.release)} and the block was {fate}")
            else:
                written += ", and is still running"
        if last_holder and last_holder.release and _held_since(fill, last_holder, last_holder.release):
            events.append(f"request {last_holder.request} held it until it {_ended(last_holder.release)}")
        taken = (
            f"request {reader.request} took it as cached" if was_hit else f"it was given to request {reader.request}"
        )
        events.append(f"{taken} at step {reader.given[read.column]}")
        return f"{written}. Then {', '.join(events)}"

    def _difference(self, read: Read, fill: Fill) -> str:
        """Where the two prompts part, if the block is in the right column."""
        reader, writer = read.reader.request, fill.writer.request
        if read.reader.preemption and read.reader.preemption.computed == read.reader.hit:
            return (
                ". Its count of computed tokens may have outlived the preemption, or a prefix cache kept a stale entry"
            )
        if fill.column != read.column or reader == writer:
            return f". The prefix cache may have kept its entry when the block was reused, {_OR_SKIPPED}"
        position = self._shared_tokens(reader, writer)
        images = self._spec_of(reader).images + self._spec_of(writer).images
        what = "an image" if images_in(images, position, 1) else "their text"
        return (
            f". The two requests differ from position {position}, in {what}: the prefix key leaves that out, or the "
            f"cache kept its entry when the block was reused, {_OR_SKIPPED}"
        )


def positions(first: int, end: int) -> str:
    return f"position {first}" if end == first + 1 else f"positions {first} to {end - 1}"


def _held_since(fill: Fill | None, holder: Stay, release: Release) -> bool:
    return fill is None or (holder is not fill.writer and release.step > fill.step)


def _ended(release: Release) -> str:
    return f"{release.how} at step {release.step}"


def _preempted(release: Release) -> str:
    return f"was preempted at step {release.step} with {release.computed} tokens computed"


def _arrival(stay: Stay) -> str:
    if stay.preemption:
        return f"it {_preempted(stay.preemption)}, and resumes at position {stay.hit}"
    return f"it starts at position {stay.hit}"
