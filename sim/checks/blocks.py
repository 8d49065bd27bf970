"""Who holds and who last wrote each KV block, rebuilt from the batches alone, and whether each reader gets its text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

from sim.checks.reads import Read, ReadJudge, positions
from sim.checks.stays import Access, Ending, Fill, Release, Stay
from sim.core.records import BlockTable, KvCopy
from sim.core.violations import Violation
from sim.workload.spec import RequestSpec


class BlockLedger:
    def __init__(self, block_size: int, spec_of: Callable[[int], RequestSpec]) -> None:
        self._block_size = block_size
        self._judge = ReadJudge(block_size, spec_of)
        self._fills: dict[int, Fill] = {}
        self._host_fills: dict[int, Fill | None] = {}
        self._stays: dict[int, Stay] = {}  # of running requests
        self._preempted: dict[int, Release] = {}  # by request, until it is admitted again
        self._holders: dict[int, dict[Stay, int]] = {}  # by block: the column that each has it in
        self._last_holders: dict[int, Stay] = {}  # by block: the latest to give it back
        self._contested: set[int] = set()  # blocks that two requests may hold, and not as a shared prefix

    def release(self, request: int, how: Ending, step: int, computed: int) -> None:
        release = Release(how, step, computed)
        self._preempted.pop(request, None)
        if how == "was preempted":
            self._preempted[request] = release
            self._judge.note_preemption(request, release)
        if stay := self._stays.pop(request, None):
            for block in stay.table:
                self._holders[block].pop(stay, None)
            self._last_holders.update(dict.fromkeys(stay.table, stay))
            stay.table = ()
            stay.release = release

    def forget_drafts(self, request: int, kept: int) -> None:
        """What it wrote from position `kept` on was for drafts that were rejected."""
        stay = self._stays[request]
        for block in stay.table[kept // self._block_size :]:
            fill = self._fills.get(block)
            if fill and fill.writer is stay and fill.end > kept:
                self._fills[block] = fill._replace(end=max(kept, fill.column * self._block_size))

    def receive(self, step: int, access: Access) -> None:
        """The positions were filled by a copy from another replica."""
        self._write(step - 1, self._see(step, access), access)  # the copy ends before the step begins

    def copy(self, copy: KvCopy) -> None:
        """What a block holds goes with it to host memory, and comes back with it."""
        for block, host_block in zip(copy.blocks, copy.host_blocks):
            if copy.to_host:
                self._host_fills[host_block] = self._fills.get(block)
                continue
            self._fills.pop(block, None)
            if fill := self._host_fills.get(host_block):
                self._fills[block] = fill
            for holder, column in self._holders.get(block, {}).items():
                holder.trusted = min(holder.trusted, column)

    def check(self, step: int, accesses: Sequence[Access]) -> list[Violation]:
        """All of a step's writes come before its reads, so a full block may be hit in the step that fills it."""
        size = self._block_size
        members = {self._see(step, access): access for access in accesses}
        found: list[Violation] = []
        for stay, access in members.items():
            # It goes on with a block that it must have begun.
            if access.start % size and (wrong := self._read(stay, access.start // size, access.start)):
                found.append(wrong)
        for stay, access in members.items():
            found += self._write(step, stay, access)
        for stay, access in members.items():
            if stay.trusted < access.start // size and (wrong := self._read_full_blocks(stay, access)):
                found.append(wrong)
        if self._contested:
            found += self._wrongly_shared(members)
        return found

    def _see(self, step: int, access: Access) -> Stay:
        request = access.request
        stay = self._stays.get(request)
        if stay is None:
            stay = self._stays[request] = Stay(request, step, access.start, self._preempted.pop(request, None))
        if access.table is not stay.table and access.table != stay.table:
            self._follow_table(step, stay, access.table)
        if access.start < stay.trusted * self._block_size:
            stay.trusted = access.start // self._block_size
        return stay

    def _follow_table(self, step: int, stay: Stay, table: BlockTable) -> None:
        before = stay.table
        stay.table = table
        changed = list(range(len(before), len(table)))
        if table[: len(before)] != before:
            replaced = [n for n, block in enumerate(before) if table[n : n + 1] != (block,)]
            for column in replaced:
                self._holders[before[column]].pop(stay, None)
            stay.trusted = min(stay.trusted, replaced[0])
            changed = [column for column in replaced if column < len(table)] + changed
        stay.given += [step] * (len(table) - len(stay.given))
        for column in changed:
            stay.given[column] = step
            holders = self._holders.setdefault(table[column], {})
            if holders and ((column + 1) * self._block_size > stay.hit or column != next(iter(holders.values()))):
                self._contested.add(table[column])
            holders[stay] = column

    def _write(self, step: int, stay: Stay, access: Access) -> list[Violation]:
        """A position with no block is for the other checks to report."""
        size = self._block_size
        found = []
        for column in range(access.start // size, min(-(-access.end // size), len(access.table))):
            block = access.table[column]
            earlier = self._fills.get(block)
            self._fills[block] = Fill(stay, column, min(access.end, (column + 1) * size), step)
            if earlier and earlier.step == step and (earlier.writer is not stay or earlier.column != column):
                found.append(_written_twice(block, earlier, stay, column))
            holders = self._holders[block]
            if len(holders) > 1:
                for holder, held_at in holders.items():
                    holder.trusted = min(holder.trusted, held_at)
            if earlier and earlier.writer is stay and earlier.column < column:  # it has the block twice
                stay.trusted = min(stay.trusted, earlier.column)
        return found

    def _read_full_blocks(self, stay: Stay, access: Access) -> Violation | None:
        """The first wrong one. Those after it mostly have the same cause."""
        size = self._block_size
        columns = range(stay.trusted, min(access.start // size, len(access.table)))
        stay.trusted = columns.stop
        for column in columns:
            if wrong := self._read(stay, column, (column + 1) * size):
                return wrong
        return None

    def _read(self, stay: Stay, column: int, end: int) -> Violation | None:
        if column >= len(stay.table):
            return None
        block = stay.table[column]
        fill = self._fills.get(block)
        if fill and self._judge.holds_text(fill, stay.request, column, end):
            return None
        return self._judge.explain(Read(stay, block, column, end), fill, self._last_holders.get(block))

    def _wrongly_shared(self, members: dict[Stay, Access]) -> Iterator[Violation]:
        """Only a full block may be shared, and only in one column.

        Only the tables in this batch are compared, since another request's may have changed since it was last seen.
        """
        size = self._block_size
        for block in sorted(self._contested):
            holders = self._holders[block]
            present = [(stay, column) for stay, column in holders.items() if stay in members]
            for (user, column), (other, other_column) in permutations(present, 2):
                in_use = members[user].end > column * size
                if in_use and (column != other_column or members[other].end < (column + 1) * size):
                    self._contested.discard(block)
                    yield Violation("single_owner", other.request, self._held_twice(block, user, other))
                    break
            if len(holders) < 2 or all(stay.trusted > column for stay, column in holders.items()):
                self._contested.discard(block)

    def _held_twice(self, block: int, user: Stay, other: Stay) -> str:
        size = self._block_size
        uses = []
        for stay in (user, other):
            column = self._holders[block][stay]
            held = positions(column * size, (column + 1) * size)
            uses.append(f"to request {stay.request} at step {stay.given[column]} for {held}")
        return (
            f"block {block} is in the tables of two running requests, and is not a full block of a shared prefix: it "
            f"was given {uses[0]}, and {uses[1]}"
        )


def _written_twice(block: int, earlier: Fill, stay: Stay, column: int) -> Violation:
    other = earlier.writer
    if other is stay:
        return Violation("single_owner", stay.request, f"block {block} is twice in the table of request {stay.request}")
    message = (
        f"requests {other.request} and {stay.request} both write block {block} in this step. The first got it at "
        f"step {other.given[earlier.column]}, and the second at step {stay.given[column]}"
    )
    return Violation("single_owner", stay.request, message)
