"""Who last wrote each KV block, rebuilt from the batches alone, and whether each reader gets its own text."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sim.checks.prompt import shared_tokens
from sim.core.records import BlockTable
from sim.core.violations import Violation
from sim.workload.spec import RequestSpec


class Access(NamedTuple):
    """A request reads its positions before `start`, and writes those from there to `end`."""

    request: int
    start: int
    end: int
    table: BlockTable


class _Fill(NamedTuple):
    """A block holds the writer's positions from `column * block_size` to `end`."""

    writer: int
    column: int
    end: int
    step: int


class BlockLedger:
    def __init__(self, block_size: int, spec_of: Callable[[int], RequestSpec]) -> None:
        self._block_size = block_size
        self._shared_tokens = functools.lru_cache(4096)(lambda a, b: shared_tokens(spec_of(a), spec_of(b)))
        self._fills: dict[int, _Fill] = {}
        self._tables: dict[int, BlockTable] = {}  # of running requests, as last seen
        self._admitted: dict[int, int] = {}  # the step of each one's latest admission
        self._trusted: dict[int, int] = {}  # leading blocks found right, which nobody has written since
        self._readers: dict[int, set[int]] = {}  # by block: the requests that trust it

    def release(self, request: int) -> None:
        for block in self._tables.pop(request, ())[: self._trusted.pop(request, 0)]:
            self._readers.get(block, set()).discard(request)
        self._admitted.pop(request, None)

    def receive(self, step: int, access: Access) -> None:
        """The positions were filled by a copy from another replica."""
        self._see(step, access)
        self._write(step, access)

    def check(self, step: int, accesses: Sequence[Access]) -> Iterator[Violation]:
        """All of a step's writes come before its reads, so a full block may be hit in the step that fills it."""
        for access in accesses:
            self._see(step, access)
            if access.start % self._block_size:  # it goes on with a block that it must have begun
                yield from self._read(access, access.start // self._block_size)
        writers: dict[int, tuple[int, int]] = {}
        for access in accesses:
            for column in self._write(step, access):
                block = access.table[column]
                other, other_column = writers.setdefault(block, (access.request, column))
                if other != access.request:
                    message = f"requests {other} and {access.request} both write block {block} in this step"
                    yield Violation("single_owner", access.request, message)
                elif other_column != column:
                    yield Violation("single_owner", other, f"block {block} is twice in the table of request {other}")
        for access in accesses:
            yield from self._read_full_blocks(access)

    def _see(self, step: int, access: Access) -> None:
        request = access.request
        self._admitted.setdefault(request, step)
        before = self._tables.get(request, ())
        trusted = self._trusted.get(request, 0)
        if access.table is not before and access.table[:trusted] != before[:trusted]:
            trusted = 0
        self._tables[request] = access.table
        self._trusted[request] = min(trusted, access.start // self._block_size)

    def _write(self, step: int, access: Access) -> range:
        """Returns the columns written. A position with no block is for the other checks to report."""
        size = self._block_size
        columns = range(access.start // size, min(-(-access.end // size), len(access.table)))
        for column in columns:
            block = access.table[column]
            self._fills[block] = _Fill(access.request, column, min(access.end, (column + 1) * size), step)
            for reader in self._readers.pop(block, ()):
                if reader in self._trusted:
                    self._trusted[reader] = 0
        return columns

    def _read_full_blocks(self, access: Access) -> Iterator[Violation]:
        full = min(access.start // self._block_size, len(access.table))
        for column in range(self._trusted[access.request], full):
            yield from self._read(access, column)
            self._readers.setdefault(access.table[column], set()).add(access.request)
        self._trusted[access.request] = full

    def _read(self, access: Access, column: int) -> Iterator[Violation]:
        if column >= len(access.table):
            return
        request = access.request
        block = access.table[column]
        first = column * self._block_size
        end = min(access.start, first + self._block_size)
        fill = self._fills.get(block)
        if fill and fill.column == column and self._same_text(request, fill.writer, min(end, fill.end)):
            if fill.end >= end:
                return
            first = fill.end
        elif fill and fill.step > self._admitted[request]:
            message = (
                f"request {fill.writer} wrote block {block} at step {fill.step}, while it held the KV of request "
                f"{request} for positions {first} to {end - 1}"
            )
            yield Violation("single_owner", request, message)
            return
        elif fill:
            message = (
                f"it takes block {block} as cached, and request {fill.writer} computed that at step {fill.step} from "
                "another prompt, image or position"
            )
            yield Violation("prefix_content", request, message)
            return
        message = f"it starts at position {access.start}, and no step computed position {first} in block {block}"
        yield Violation("skipped_token", request, message)

    def _same_text(self, reader: int, writer: int, tokens: int) -> bool:
        return reader == writer or self._shared_tokens(reader, writer) >= tokens
