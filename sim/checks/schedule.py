"""Checks each batch before it runs. It knows only what passed through the scheduler, so any scheduler will do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

from sim.checks.blocks import BlockLedger
from sim.checks.budgets import cut_images, over_limits
from sim.checks.leaks import Holdings, leaks
from sim.checks.reads import positions
from sim.checks.stays import Access
from sim.core.records import Batch, BlockTable, Chunk, KvCopy, KvReceipt, Step, Usage, images_in
from sim.core.settings import EngineSettings
from sim.core.violations import Halt, Report, Violation
from sim.workload.spec import RequestSpec


@dataclass(slots=True)
class _Seen:
    """A request, as the batches and outputs so far show it."""

    spec: RequestSpec
    generated: int = 0
    awaited: int = 0  # chunks in flight that sample
    cached: int = 0  # positions that are written or in flight, as if every draft in flight were accepted
    unverified_drafts: int = 0
    decoding: bool = False  # its latest chunk samples
    preempted_at: int | None = None  # the step, if it has not been admitted since
    lost: int = 0  # tokens that it had computed at its latest preemption
    kept_running_at: int | None = None  # the step, if its latest chunk went on in the batch that preempted it
    rejected: int = 0  # drafts, since the scheduler's length last agreed with the worker's
    rejected_at: int = 0  # the step of the latest
    table: BlockTable = ()  # as last seen


class ScheduleCheck:
    """A mistake that the worker could not even execute halts the engine. The others are reported, and it goes on."""

    def __init__(
        self, settings: EngineSettings, spec_of: Callable[[int], RequestSpec], report: Report, has_tensors: bool
    ) -> None:
        self._settings = settings
        self._spec_of = spec_of
        self._report = report
        self._has_tensors = has_tensors
        self._ledger = BlockLedger(settings.block_size, spec_of)
        self._requests: dict[int, _Seen] = {}
        self._held_blocks: dict[int, int] = {}  # by running request
        self._aborted_at: dict[int, int] = {}  # the step, by request whose KV may yet arrive
        self._encoded: set[int] = set()

    def on_add(self, request: int) -> None:
        self._requests[request] = _Seen(self._spec_of(request))

    def on_abort(self, number: int, request: int) -> None:
        if seen := self._requests.pop(request, None):
            self._ledger.release(request, "was aborted", number, seen.cached - seen.unverified_drafts)
            self._held_blocks.pop(request, None)
        else:
            self._aborted_at[request] = number

    def on_schedule(self, number: int, batch: Batch, usage: Usage) -> None:
        for violation in self._violations(number, batch, usage):
            self._report(number, violation)

    def _violations(self, number: int, batch: Batch, usage: Usage) -> Iterator[Violation]:
        for move in batch.moves():
            if isinstance(move, KvCopy):
                self._ledger.copy(move)
            else:
                self._receive(number, move)
        for request in batch.preempted:
            self._preempt(number, request)
        chunks = batch.prefills + batch.decodes
        if self._settings.num_speculative_tokens:
            yield from self._kept_drafts(chunks)  # first, since such a length can make the chunk unsound too
        self._require_sound(chunks)
        for chunk in batch.prefills:
            yield from self._after_preemption(number, chunk)
            yield from self._prefill(chunk)
        for chunk in batch.decodes:
            if wrong := self._decode(number, chunk):
                yield wrong
        self._require_images(batch)

        accesses = []
        for n, chunk in enumerate(chunks):
            table = chunk.block_tables[0]
            self._held_blocks[chunk.request] = len(table)
            padding = chunk.draft_rows if n < len(batch.prefills) else 0  # those rows write nothing
            end = chunk.start + chunk.rows - padding
            accesses.append(Access(chunk.request, chunk.start - chunk.unverified_drafts, end, table))
            if not self._has_tensors:  # else the device reports what it really drops
                yield from self._outside_the_pool(chunk, end)
        if wrong_blocks := self._ledger.check(number, accesses):
            yield from self._on_freed_blocks(number, batch, wrong_blocks)
            yield from wrong_blocks
        yield from cut_images(self._settings, batch, self._spec_of)
        yield from over_limits(self._settings, batch, len(self._held_blocks), self._spec_of)
        yield from leaks(self._settings, usage, Holdings(self._held_blocks.keys(), sum(self._held_blocks.values())))

    def _receive(self, number: int, receipt: KvReceipt) -> None:
        request = receipt.request
        self._ledger.receive(number, Access(request, 0, receipt.tokens, receipt.block_table))
        if request in self._aborted_at:
            self._ledger.release(request, "was aborted", self._aborted_at.pop(request), receipt.tokens)
        else:
            self._requests[request] = _Seen(self._spec_of(request), generated=1, cached=receipt.tokens, decoding=True)
            self._held_blocks[request] = len(receipt.block_table)

    def _preempt(self, number: int, request: int) -> None:
        if request not in self._held_blocks:
            raise Halt("invalid_batch", None, f"the batch preempts request {request}, which is not running")
        seen = self._requests[request]
        seen.preempted_at = number
        seen.lost = seen.cached - seen.unverified_drafts
        self._ledger.forget_drafts(request, seen.cached)
        self._ledger.release(request, "was preempted", number, seen.lost)
        seen.cached = seen.unverified_drafts = seen.rejected = 0
        seen.kept_running_at = None
        del self._held_blocks[request]

    def _kept_drafts(self, chunks: tuple[Chunk, ...]) -> Iterator[Violation]:
        for chunk in chunks:
            seen = self._requests.get(chunk.request)
            if not seen or not seen.rejected:
                continue
            if chunk.start == seen.cached + seen.rejected:
                drafts = "1 rejected draft" if seen.rejected == 1 else f"{seen.rejected} rejected drafts"
                message = (
                    f"it starts at position {chunk.start}, and the worker is at {seen.cached}: the scheduler still "
                    f"counts {drafts}, and did not roll back after the rejection at step {seen.rejected_at}"
                )
                yield Violation("lengths", chunk.request, message)
            else:
                seen.rejected = 0

    def _after_preemption(self, number: int, chunk: Chunk) -> Iterator[Violation]:
        """A request may be preempted and admitted again between two batches, but only with cached, full blocks."""
        seen = self._requests[chunk.request]
        if seen.kept_running_at is not None and chunk.start < seen.cached - seen.unverified_drafts:
            message = (
                f"it was preempted at step {seen.kept_running_at} and still ran in that step, on the blocks that it "
                f"had lost; it now starts again at position {chunk.start}"
            )
            yield Violation("preempted_runs", chunk.request, message)
        goes_on = seen.preempted_at == number and chunk.start == seen.lost > 0
        seen.kept_running_at = number if goes_on else None
        if goes_on and (chunk.start % self._settings.block_size or not self._settings.enable_prefix_caching):
            yield _goes_on(chunk)

    def _on_freed_blocks(self, number: int, batch: Batch, wrong_blocks: list[Violation]) -> Iterator[Violation]:
        """A chunk that looked like a cache hit was none, if another request now has one of its blocks."""
        if any(violation.check == "single_owner" for violation in wrong_blocks):
            for chunk in batch.prefills:
                if self._requests[chunk.request].kept_running_at == number:
                    others = [c.block_tables[0] for c in batch.prefills + batch.decodes if c is not chunk]
                    if set(chunk.block_tables[0]).intersection(chain.from_iterable(others)):
                        yield _goes_on(chunk)

    def _require_sound(self, chunks: tuple[Chunk, ...]) -> None:
        if not chunks:
            raise Halt("invalid_batch", None, "the batch has no rows; return None when nothing can run")
        listed = set()
        for chunk in chunks:
            request = chunk.request
            if request not in self._requests:
                raise Halt("invalid_batch", None, f"the batch holds request {request}, which has ended or never came")
            if request in listed:
                raise Halt("invalid_batch", request, "it has two chunks in one batch")
            listed.add(request)
            if chunk.rows <= max(0, chunk.draft_rows) or not 0 <= chunk.unverified_drafts <= chunk.start:
                raise Halt("invalid_batch", request, f"its chunk has {chunk.rows} rows from position {chunk.start}")
            table = chunk.block_tables[0]
            seen = self._requests[request]
            if table is not seen.table and table and not 0 <= min(table) <= max(table) < 2**31:
                raise Halt("invalid_batch", request, f"its table holds block ids from {min(table)} to {max(table)}")
            seen.table = table

    def _prefill(self, chunk: Chunk) -> Iterator[Violation]:
        request = chunk.request
        seen = self._requests[request]
        if request in self._held_blocks and chunk.start > seen.cached + seen.rejected:
            yield _skipped(chunk, seen.cached)
        known = seen.spec.input_len + seen.generated
        end = chunk.start + chunk.rows - chunk.draft_rows  # vLLM pads a one-token prefill to a decode's size
        if end > known:
            message = f"its prefill covers positions {chunk.start} to {end - 1}, and it has only {known} tokens"
            raise Halt("invalid_batch", request, message)
        if chunk.samples and seen.awaited:
            raise Halt("invalid_batch", request, "its prefill samples, while an earlier step in flight samples too")
        if chunk.samples != (end == known) and not seen.awaited:
            message = f"its prefill ends after {end} of {known} tokens, so `samples` should be {end == known}"
            raise Halt("invalid_batch", request, message)
        if (
            chunk.unverified_drafts
            or not 0 <= chunk.draft_rows <= self._settings.num_speculative_tokens * chunk.samples
        ):
            raise Halt("invalid_batch", request, "its prefill chunk has drafts")
        seen.preempted_at = None
        seen.unverified_drafts = chunk.draft_rows
        self._advance(seen, chunk, end + chunk.draft_rows)

    def _decode(self, number: int, chunk: Chunk) -> Violation | None:
        request = chunk.request
        seen = self._requests[request]
        if seen.preempted_at is not None:
            when = "in this step" if seen.preempted_at == number else f"at step {seen.preempted_at}"
            raise Halt("preempted_runs", request, f"it was preempted {when}, and decodes without a recompute")
        if not seen.decoding:
            message = f"it decodes, and its prefill has computed only {seen.cached} of its tokens"
            raise Halt("invalid_batch", request, message)
        k = self._settings.num_speculative_tokens
        if not chunk.samples or chunk.rows != 1 + chunk.draft_rows or chunk.draft_rows > k:
            message = (
                f"its decode has {chunk.rows} rows from position {chunk.start}, of which {chunk.draft_rows} are drafts"
            )
            raise Halt("invalid_batch", request, f"{message}; it should sample, with one row and up to {k} drafts")
        wrong = None
        expected = seen.cached + seen.rejected  # drafts that it keeps are reported already
        if chunk.start > expected:
            wrong = _skipped(chunk, seen.cached)
        elif chunk.start != expected or chunk.unverified_drafts != seen.unverified_drafts:
            message = (
                f"its decode starts at position {chunk.start} with {chunk.unverified_drafts} unverified drafts, and "
                f"the worker is at {seen.cached} with {seen.unverified_drafts}"
            )
            wrong = Violation("lengths", request, message)
        seen.unverified_drafts += chunk.draft_rows
        seen.kept_running_at = None
        self._advance(seen, chunk, seen.cached + chunk.rows)
        return wrong

    @staticmethod
    def _advance(seen: _Seen, chunk: Chunk, cached: int) -> None:
        seen.cached = cached
        seen.decoding = chunk.samples
        seen.awaited += chunk.samples

    def _require_images(self, batch: Batch) -> None:
        self._encoded.difference_update(batch.evicted_images)
        if batch.images:
            known = {image for chunk in batch.prefills for image in self._requests[chunk.request].spec.images}
            if strays := [image for image in batch.images if image not in known]:
                raise Halt("invalid_batch", None, f"the batch encodes {strays[0]}, which none of its prefills has")
            self._encoded.update(image.digest for image in batch.images)
        for chunk in batch.prefills:
            for image in images_in(self._requests[chunk.request].spec.images, chunk.start, chunk.rows):
                if image.digest not in self._encoded:
                    message = f"its chunk reads the image at position {image.start}, which is not in any Batch.images"
                    raise Halt("invalid_batch", chunk.request, f"{message}, or was evicted since")

    def _outside_the_pool(self, chunk: Chunk, end: int) -> Iterator[Violation]:
        table = chunk.block_tables[0]
        room = len(table) * self._settings.block_size
        last = end - 1 + (self._settings.lookahead_slots if chunk.samples else 0)
        last = min(last, self._settings.length_limit(self._spec_of(chunk.request).total_len) - 1)
        if last >= room:
            message = f"the step writes position {last}, and its table has room for {room} tokens"
            yield Violation("out_of_range", chunk.request, message)
        elif max(table) >= self._settings.num_blocks:
            message = f"its table holds block {max(table)}, and the pool has {self._settings.num_blocks} blocks"
            yield Violation("out_of_range", chunk.request, message)

    def on_step(self, step: Step) -> None:
        for request, tokens in step.output.tokens.items():
            if seen := self._requests.get(request):
                seen.generated += len(tokens)
                seen.awaited -= 1
        for chunk in step.batch.prefills + step.batch.decodes:
            seen = self._requests.get(chunk.request)
            if seen and chunk.draft_rows and seen.unverified_drafts:  # none are left if it was preempted meanwhile
                seen.unverified_drafts -= chunk.draft_rows
                if rejected := 1 + chunk.draft_rows - len(step.output.tokens[chunk.request]):
                    seen.cached -= rejected
                    seen.rejected += rejected
                    seen.rejected_at = step.number
        for request in step.finished:
            if seen := self._requests.pop(request, None):
                self._ledger.release(request, "finished", step.number, seen.cached - seen.unverified_drafts)
            self._held_blocks.pop(request, None)


def _goes_on(chunk: Chunk) -> Violation:
    message = (
        f"it was preempted in this step, and its prefill still goes on from position {chunk.start}, on the blocks "
        "that it has lost"
    )
    return Violation("preempted_runs", chunk.request, message)


def _skipped(chunk: Chunk, cached: int) -> Violation:
    missing = positions(cached, chunk.start)
    message = f"it starts at position {chunk.start}, and no step computed an accepted token at {missing}"
    return Violation("skipped_token", chunk.request, message)
