"""The situations that break schedulers, and an observer that tells from the batches which of them a run reached."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import takewhile

from sim.assembly.simulation import Simulation
from sim.core.records import Batch, BlockTable, Chunk, Step, Usage, images_in
from sim.core.settings import EngineSettings
from sim.workload.spec import RequestSpec


class Situation(Enum):
    MIXED_STEP = "prefills and decodes in one step"
    BUDGET_FULL = "a step that uses the whole token budget"
    SLOTS_FULL = "a request that waits while every slot is taken"
    POOL_FULL = "a pool with at most one block free"
    TWO_IN_FLIGHT = "a step scheduled while another runs"
    CHUNK_ON_BLOCK_EDGE = "a prompt cut on a block's edge"
    CHUNK_INSIDE_BLOCK = "a prompt cut inside a block"
    ONE_TOKEN_CHUNK = "a last chunk of one token"
    PROMPT_FILLS_BLOCK = "a prompt that fills its last block"
    MAX_MODEL_LEN = "a request that ends at max_model_len"
    PREFIX_HIT = "a prefix cache hit"
    WHOLE_PROMPT_HIT = "a hit on all of a prompt but its last block"
    HIT_IN_SAME_STEP = "a hit on a block that the same step writes"
    SHARED_BLOCK = "a block that two running requests hold"
    PREEMPTED_DECODER = "a decoder preempted"
    PREEMPTED_PREFILL = "a request preempted between its chunks"
    PREEMPTED_IN_FLIGHT = "a request preempted while its step runs"
    PREEMPTED_TWICE = "a request preempted twice"
    RESUMED_FROM_CACHE = "a preempted request that resumes from the cache"
    OVERTAKEN = "a late request of higher priority admitted first"
    VICTIM_ALREADY_SCHEDULED = "a request preempted after it had a place in the same batch"
    DRAFTS_ACCEPTED = "every draft accepted"
    DRAFTS_REJECTED = "a draft rejected"
    DRAFTS_CUT = "a decode with fewer drafts than the most"
    DRAFTS_PAST_END = "accepted drafts past a request's end"
    IMAGE_CUT = "a chunk that ends inside an image"
    IMAGES_TOGETHER = "two requests' images in one step"
    IMAGE_REUSED = "an image taken from the encoder cache"
    IMAGE_EVICTED = "an image evicted from the encoder cache"
    IMAGE_PREEMPTED = "a request with images preempted"
    OUTPUT_HIT = "a later turn that hits the blocks of an answer"
    HOST_STORE = "blocks copied to host memory"
    HOST_LOAD = "blocks loaded from host memory"
    KV_TRANSFER = "KV received from a prefill replica"
    ABORTED_WAITING = "a request aborted while it waits"
    ABORTED_PREFILL = "a request aborted between its chunks"
    ABORTED_DECODER = "a decoder aborted"
    ABORTED_IN_FLIGHT = "a request aborted while its step runs"
    ABORTED_LOADING = "a request aborted while its KV loads from host memory"
    ABORTED_TRANSFER = "a request aborted while its KV is on another replica or a link"
    ROW_MOVED = "a request moved to another row of the worker's batch"
    MIXED_TEMPERATURES = "requests with different temperatures in one step"
    PAST_WINDOW = "a request longer than the sliding window"
    STATE_FROM_CACHE = "recurrent state taken from a cached block"
    QUANTISED_KV = "a quantised KV cache"


@dataclass(slots=True)
class _Seen:
    spec: RequestSpec
    generated: int = 0
    preemptions: int = 0
    in_flight: int = 0
    last: Chunk | None = None  # None while it waits

    @property
    def table(self) -> BlockTable:
        return self.last.block_tables[0] if self.last else ()


class Situations:
    """Observes one replica."""

    def __init__(self, settings: EngineSettings, specs: Sequence[RequestSpec], reached: set[Situation]) -> None:
        self._settings = settings
        self._specs = specs
        self._reached = reached
        self._requests: dict[int, _Seen] = {}
        self._running: list[int] = []  # in order of admission
        self._steps_in_flight = 0

    def on_add(self, request: int) -> None:
        self._requests[request] = _Seen(self._specs[request])

    def on_abort(self, number: int, request: int) -> None:
        seen = self._requests.pop(request, None)
        if seen is None:
            self._reached.add(Situation.ABORTED_TRANSFER)
        elif seen.last is None:
            self._reached.add(Situation.ABORTED_WAITING)
        else:
            self._running.remove(request)
            self._reached.add(Situation.ABORTED_DECODER if seen.last.samples else Situation.ABORTED_PREFILL)
        if seen and seen.in_flight:
            self._reached.add(Situation.ABORTED_IN_FLIGHT)

    def on_schedule(self, number: int, batch: Batch, usage: Usage) -> None:
        for receipt in batch.received:
            self.on_add(receipt.request)
            self._requests[receipt.request].generated = 1
        preempted = [request for request in batch.preempted if request in self._running]  # not as soon as it came
        for request in preempted:
            self._note(self._preemption(request, batch))
        for request in preempted:
            self._running.remove(request)
            self._requests[request].last = None
        self._note(self._whole_step(batch, usage))
        for chunk in batch.prefills:
            self._note(self._prefill(chunk, batch))
        for chunk in batch.decodes + batch.prefills:
            seen = self._requests[chunk.request]
            if seen.last is None:
                self._running.append(chunk.request)
            seen.last = chunk
            seen.in_flight += 1
        self._steps_in_flight += 1

    def _note(self, candidates: Iterator[tuple[Situation, object]]) -> None:
        self._reached.update(situation for situation, happened in candidates if happened)

    def _whole_step(self, batch: Batch, usage: Usage) -> Iterator[tuple[Situation, object]]:
        settings = self._settings
        chunks = batch.prefills + batch.decodes
        blocks = [block for chunk in chunks for block in chunk.block_tables[0]]
        with_images = [c for c in batch.prefills if images_in(self._specs[c.request].images, c.start, c.rows)]
        yield Situation.MIXED_STEP, batch.prefills and batch.decodes
        yield Situation.BUDGET_FULL, sum(chunk.rows for chunk in chunks) >= settings.max_num_batched_tokens
        yield Situation.SLOTS_FULL, usage.waiting and usage.slots >= settings.max_num_seqs
        yield Situation.POOL_FULL, usage.blocks >= settings.num_blocks - 1
        yield Situation.TWO_IN_FLIGHT, self._steps_in_flight
        yield Situation.SHARED_BLOCK, len(set(blocks)) < len(blocks)
        yield Situation.DRAFTS_CUT, any(chunk.draft_rows < settings.num_speculative_tokens for chunk in batch.decodes)
        yield Situation.IMAGES_TOGETHER, len(with_images) > 1
        yield Situation.IMAGE_EVICTED, batch.evicted_images
        yield Situation.HOST_STORE, any(copy.to_host for copy in batch.copies)
        yield Situation.HOST_LOAD, any(not copy.to_host for copy in batch.copies)
        yield Situation.KV_TRANSFER, batch.received
        yield Situation.MIXED_TEMPERATURES, len({self._specs[c.request].temperature for c in chunks if c.samples}) > 1

    def _prefill(self, chunk: Chunk, batch: Batch) -> Iterator[tuple[Situation, object]]:
        size = self._settings.block_size
        seen = self._requests[chunk.request]
        spec = seen.spec
        end = chunk.start + chunk.rows - chunk.draft_rows
        encoded = {image.digest for image in batch.images}
        yield Situation.CHUNK_ON_BLOCK_EDGE, not chunk.samples and end % size == 0
        yield Situation.CHUNK_INSIDE_BLOCK, not chunk.samples and end % size
        yield Situation.ONE_TOKEN_CHUNK, chunk.samples and chunk.start and end == chunk.start + 1
        yield Situation.PROMPT_FILLS_BLOCK, chunk.samples and end % size == 0
        yield Situation.IMAGE_CUT, any(image.start < end < image.end for image in spec.images)
        if seen.last:
            return
        yield (
            Situation.IMAGE_REUSED,
            any(i.digest not in encoded for i in images_in(spec.images, chunk.start, chunk.rows)),
        )
        admitted = {other.request for other in batch.prefills}
        came_earlier = takewhile(lambda request: request != chunk.request, self._requests)
        passed = (n for n in came_earlier if not (self._requests[n].last or n in admitted))
        yield Situation.OVERTAKEN, any(self._specs[other].priority > spec.priority for other in passed)
        if chunk.start:
            hit = set(chunk.block_tables[0][: chunk.start // size])
            others = (other for other in batch.prefills if other is not chunk)
            yield Situation.RESUMED_FROM_CACHE if seen.preemptions else Situation.PREFIX_HIT, True
            earlier = spec.turn and spec.turn.earlier
            yield Situation.OUTPUT_HIT, earlier and not seen.preemptions and chunk.start > earlier.input_len
            yield Situation.WHOLE_PROMPT_HIT, not seen.preemptions and chunk.start + size >= spec.input_len
            yield Situation.HIT_IN_SAME_STEP, any(hit & set(o.block_tables[0][o.start // size :]) for o in others)

    def _preemption(self, request: int, batch: Batch) -> Iterator[tuple[Situation, object]]:
        seen = self._requests[request]
        assert seen.last
        seen.preemptions += 1
        yield Situation.PREEMPTED_DECODER if seen.last.samples else Situation.PREEMPTED_PREFILL, True
        yield Situation.PREEMPTED_IN_FLIGHT, seen.in_flight
        yield Situation.PREEMPTED_TWICE, seen.preemptions > 1
        yield Situation.IMAGE_PREEMPTED, seen.spec.images
        yield Situation.VICTIM_ALREADY_SCHEDULED, self._had_its_turn(request, batch)

    def _had_its_turn(self, victim: int, batch: Batch) -> bool:
        """A batch does not show what a pass undid. But a victim whose next rows fitted did not preempt itself."""
        settings = self._settings
        seen = self._requests[victim]
        assert seen.last
        place = self._running.index(victim)
        growth = {
            chunk.request: len(chunk.block_tables[0]) - len(self._requests[chunk.request].table)
            for chunk in batch.prefills + batch.decodes
        }
        held = {block for request in self._running for block in self._requests[request].table}
        free = settings.num_blocks - 1 - len(held) - sum(growth.get(request, 0) for request in self._running[:place])
        computed = seen.last.start + seen.last.rows
        left = 1 if seen.last.samples else seen.spec.input_len + seen.generated - computed
        rows = min(left, settings.max_num_batched_tokens, settings.long_prefill_token_threshold)
        wanted = -(-(computed + rows + 2 * settings.num_speculative_tokens) // settings.block_size) - len(seen.table)
        return wanted <= max(0, free) and any(growth.get(request) for request in self._running[place + 1 :])

    def on_step(self, step: Step) -> None:
        self._steps_in_flight -= 1
        for chunk in step.batch.prefills + step.batch.decodes:
            if seen := self._requests.get(chunk.request):
                tokens = len(step.output.tokens.get(chunk.request, ()))
                seen.in_flight -= 1
                seen.generated += tokens
                if chunk in step.batch.decodes:
                    self._note(self._verified(seen, chunk.draft_rows, tokens - 1))
        for request in step.finished:
            if self._requests.pop(request).spec.total_len == self._settings.max_model_len:
                self._reached.add(Situation.MAX_MODEL_LEN)
            if request in self._running:
                self._running.remove(request)

    @staticmethod
    def _verified(seen: _Seen, drafts: int, accepted: int) -> Iterator[tuple[Situation, object]]:
        yield Situation.DRAFTS_ACCEPTED, drafts and accepted == drafts
        yield Situation.DRAFTS_REJECTED, accepted < drafts
        yield Situation.DRAFTS_PAST_END, accepted and seen.generated > seen.spec.output_len


def reached_elsewhere(run: Simulation, reached: set[Situation]) -> Iterator[Situation]:
    """Those that the batches do not show."""
    if any(r.aborted and r.left_ns < r.loaded_at_ns for r in run.requests):
        yield Situation.ABORTED_LOADING
    if not run.numeric:
        return
    model = run.numeric.model
    forwards = run.numeric.checker.forwards
    longest = max((piece.start + piece.rows for forward in forwards for piece in forward.pieces), default=0)
    if any(forward.prelude.moved_rows for forward in forwards):
        yield Situation.ROW_MOVED
    if any(layer.window and longest > layer.window for layer in model.attention_layers):
        yield Situation.PAST_WINDOW
    if model.recurrent_layers and reached & {Situation.PREFIX_HIT, Situation.RESUMED_FROM_CACHE}:
        yield Situation.STATE_FROM_CACHE
    if model.kv_format:
        yield Situation.QUANTISED_KV
