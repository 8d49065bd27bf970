"""The built-in scheduler: one pass, and what a step's output does to the requests. It needs no SimPy environment."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from sim.core.records import (
    Batch,
    BlockTable,
    Chunk,
    CohortRows,
    Image,
    KvReceipt,
    Limit,
    Request,
    StepOutput,
    Usage,
    images_in,
)
from sim.core.settings import EngineSettings
from sim.kv.pool import Allocation
from sim.scheduling.parts import SchedulerParts
from sim.scheduling.policy import QueueKey, Victim, new_queue
from sim.scheduling.rules import rules_for
from sim.scheduling.state import NEVER, NO_SLOT, RequestState

_LONE_PREEMPTIONS = 4  # in a row, after which a request can never advance
_NO_LIMIT = Limit.NONE  # looking up an enum's member is slow, and most passes need one of these
_BUDGET = Limit.BUDGET
_SLOTS = Limit.SLOTS


class Ordering(NamedTuple):
    """None is first come, first served, with the latest admission as the victim."""

    queue_key: QueueKey | None = None
    victim: Victim | None = None


class BuiltinScheduler:
    def __init__(self, settings: EngineSettings, parts: SchedulerParts, ordering: Ordering, numbered: bool) -> None:
        """With `numbered`, chunks carry real block tables."""
        self._settings = settings
        self._ordering = ordering
        self._rules = rules_for(settings)
        self._pool = parts.pool(settings, self._rules.key_lookahead, numbered)
        self._encoder = parts.encoder_cache(settings.encoder_cache_size)
        self._states: dict[int, RequestState] = {}
        self._arrived = new_queue(ordering.queue_key)
        self._waiting = new_queue(ordering.queue_key)
        self._running: list[RequestState] = []  # in order of admission
        self._num_running = 0
        self._free_slots = list(range(settings.max_num_seqs))
        self._batches = 0
        self._lone_preemptions = 0

        # Requests that hold room here while their KV is on another replica or a link.
        self._transfers: dict[int, RequestState] = {}
        self._transfer_blocks = 0

        # For the next batch.
        self._preempted: tuple[int, ...] = ()
        self._received: tuple[KvReceipt, ...] = ()

        # The pass in progress.
        self._budget = 0
        self._prefills: tuple[Chunk, ...] = ()
        self._decodes: list[Chunk] = []
        self._image_prefills = 0
        self._limit = _NO_LIMIT

    def add(self, request: Request) -> None:
        state = RequestState(request, self._settings.tokens_to_generate(request.output_len), Allocation(request))
        self._states[request.index] = state
        self._arrived.append(state)
        if request.images:
            self._encoder.make_room_for(request.images)

    def usage(self) -> Usage:
        slots = self._settings.max_num_seqs - len(self._free_slots)
        waiting = len(self._arrived) + len(self._waiting)
        image_holders = tuple(self._encoder.holds) if self._encoder.holds else ()
        return Usage(slots, waiting, self._pool.used, len(self._transfers), self._transfer_blocks, image_holders)

    def schedule(self) -> Batch | None:
        """Serve running requests, and then admit waiting ones if nobody was preempted."""
        while self._lone_preemptions < _LONE_PREEMPTIONS:
            preempted_before = len(self._preempted)
            self._budget = self._settings.max_num_batched_tokens
            self._prefills = ()
            self._decodes = []
            self._image_prefills = 0
            self._limit = _NO_LIMIT
            if self._arrived:
                self._take_in()
            cohort = self._serve_running()
            preempted = len(self._preempted) > preempted_before
            if preempted:
                self._limit = Limit.KV
            elif self._waiting:
                self._admit()
            if self._prefills or self._decodes or (cohort and cohort.decoders):
                return self._close_batch(cohort)
            if not preempted:
                break
            if not self._transfers and not self._num_running:
                self._lone_preemptions += 1
        return None

    def _close_batch(self, cohort: CohortRows | None) -> Batch:
        limit = self._limit
        if self._arrived and not limit:
            limit = Limit.PREFILL_LIMIT if self._free_slots else _SLOTS
        images: tuple[Image, ...] = ()
        evicted_images: tuple[int, ...] = ()
        if self._image_prefills:
            read = [image for chunk in self._prefills for image in self._images_of(chunk)]
            images, evicted_images = self._encoder.admit(read)
        decodes = tuple(self._decodes)
        batch = Batch(self._prefills, decodes, images, self._preempted, limit, evicted_images, self._received, cohort)
        self._preempted = self._received = ()
        self._batches += 1
        return batch

    def _images_of(self, chunk: Chunk) -> list[Image]:
        return images_in(self._states[chunk.request].request.images, chunk.start, chunk.rows)

    def _intake(self) -> int:
        return self._rules.intake(len(self._free_slots), len(self._waiting), self._running)

    def _take_in(self) -> None:
        count = self._intake()
        while count and self._arrived:
            self._waiting.append(self._arrived.popleft())
            count -= 1

    def _serve_running(self) -> CohortRows | None:
        self._walk()
        return None

    def _walk(self) -> None:
        """Give each running request its chunk, until the budget or the blocks run out."""
        for state in tuple(self._running):
            if state.slot == NO_SLOT:  # preempted earlier in this pass
                continue
            decoding = state.scheduled >= state.prefill_end
            if decoding and state.in_flight and state.generated + 1 == state.target:  # its last token is in flight
                continue
            if self._budget <= 0:
                self._limit = _BUDGET
                break
            if not (self._serve_decoder(state) if decoding else self._serve_prefill(state)):
                break

    def _serve_decoder(self, state: RequestState) -> bool:
        start = state.scheduled
        # The proposals of a step in flight are not known yet, so it gets rows for a full draft.
        drafts = self._settings.num_speculative_tokens if state.in_flight else state.drafts
        drafts = min(drafts, self._budget - 1)
        rows = 1 + drafts
        allocation = state.allocation
        blocks = self._rules.decode_blocks(allocation.num_blocks, start)
        if blocks > allocation.num_blocks and not self._allocate(state, blocks, start, rows):
            return False
        tables = (allocation.table,)
        self._decodes.append(Chunk(state.index, state.slot, start, rows, tables, True, drafts, state.unverified_drafts))
        self._budget -= self._charge(rows)
        state.scheduled += rows
        state.unverified_drafts += drafts
        state.in_flight += 1
        state.sampled_in = self._batches
        return True

    def _charge(self, decode_rows: int) -> int:
        return decode_rows

    def _serve_prefill(self, state: RequestState) -> bool:
        start = state.scheduled
        if rows := self._size_chunk(state, start):
            if not self._allocate(state, self._rules.prefill_blocks(state, start, rows), start, rows):
                return False
            self._add_prefill(state, start, rows)
        return True

    def _size_chunk(self, state: RequestState, start: int) -> int:
        """The request's next chunk, with references to its images taken. 0 if a limit keeps it out."""
        if len(self._prefills) >= self._settings.max_prefills_per_step:
            self._limit = Limit.PREFILL_LIMIT
            return 0
        if not (rows := self._rules.chunk(state, start, self._budget, self._encoder)):
            self._limit = Limit.ENCODER_CACHE
        elif state.request.images and (images := images_in(state.request.images, start, rows)):
            if self._image_prefills >= self._settings.max_mm_prefills_per_step:
                self._limit = Limit.PREFILL_LIMIT
                return 0
            self._encoder.hold(state.index, images)
        return rows

    def _add_prefill(self, state: RequestState, start: int, rows: int) -> None:
        samples = start + rows == state.prefill_end
        chunk = Chunk(state.index, state.slot, start, rows, (state.allocation.table,), samples)
        self._prefills += (chunk,)
        self._budget -= rows
        state.scheduled = start + rows
        state.in_flight += 1
        if samples:
            state.sampled_in = self._batches
        elif self._budget <= 0:
            self._limit = _BUDGET
        if state.request.images and self._images_of(chunk):
            self._image_prefills += 1

    def _allocate(self, state: RequestState, blocks: int, start: int, rows: int) -> bool:
        """Grow a running request, preempting others if need be. False if it does not run in this step."""
        allocation = state.allocation
        while blocks - allocation.num_blocks > self._pool.available:
            if self._num_running == 1:
                # A lone request takes only what its step writes, and waits to learn how many drafts were rejected.
                if blocks > (least := self._rules.least_blocks(state, start, rows)):
                    blocks = least
                    continue
                if state.in_flight:
                    return False
            victim = self._choose_victim()
            self._preempt(victim)
            if victim is state:
                return False
        self._pool.grow(allocation, blocks)
        return True

    def _choose_victim(self) -> RequestState:
        return self._pick(self._running)

    def _pick(self, running: list[RequestState]) -> RequestState:
        if self._ordering.victim is None:
            return running[-1]
        return self._states[self._ordering.victim([state.view() for state in running]).index]

    def _preempt(self, state: RequestState) -> None:
        """It keeps its output, that of a step in flight too, and will recompute."""
        if self._ordering.victim:
            self._unschedule(state)
        self._running.remove(state)
        self._vacate(state)
        self._pool.release(state.allocation, state.computed)
        state.computed = state.scheduled = state.drafts = state.unverified_drafts = 0
        state.sampled_in = NEVER
        state.preempted = True
        self._waiting.appendleft(state)
        self._preempted += (state.index,)

    def _unschedule(self, state: RequestState) -> None:
        """Take back the chunk of a victim that this pass has already served."""
        for chunk in [chunk for chunk in self._decodes if chunk.request == state.index]:
            self._decodes.remove(chunk)
            self._budget += self._charge(chunk.rows)
            state.in_flight -= 1
        for chunk in [chunk for chunk in self._prefills if chunk.request == state.index]:
            self._prefills = tuple(other for other in self._prefills if other is not chunk)
            self._budget += chunk.rows
            self._image_prefills -= bool(self._images_of(chunk))
            state.in_flight -= 1

    def _admit(self) -> None:
        while self._waiting:
            if not self._free_slots:
                self._limit = _SLOTS
                return
            if self._budget <= 0:
                self._limit = _BUDGET
                return
            if not self._admit_head(self._waiting[0]):
                return

    def _admit_head(self, state: RequestState) -> bool:
        rules = self._rules
        pool = self._pool
        if state.in_flight:  # preempted, and how much it must recompute is not known yet
            self._limit = Limit.KV
            return False
        state.prefill_end = state.request.input_len + state.generated
        hit = revived = 0
        if state.request.content or state.preempted:
            hit, revived = pool.match(state.allocation, rules.most_hit_blocks(state))
        start = hit * pool.block_size
        if not (rows := self._size_chunk(state, start)):
            return False

        blocks = rules.prefill_blocks(state, start, rows)
        must_fit = rules.admission_blocks(state, start, rows)
        if self._settings.role == "prefill":
            blocks = must_fit = max(blocks, self._reservation(state.request))
        room = pool.available - revived + hit
        if must_fit > room and not self._num_running and not self._transfers:
            blocks = must_fit = rules.least_blocks(state, start, rows)
        if must_fit > room:
            self._encoder.refuse(state.index)
            self._limit = Limit.KV
            return False

        self._running.append(self._waiting.popleft())
        self._num_running += 1
        state.slot = heapq.heappop(self._free_slots)
        if hit:
            pool.attach(state.allocation, hit)
        pool.grow(state.allocation, blocks)
        state.computed = start
        self._add_prefill(state, start, rows)
        return True

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        done = self._commit_chunks(batch, output)
        return self._finish_all(done) if done else ()

    def _commit_chunks(self, batch: Batch, output: StepOutput) -> list[RequestState]:
        """Returns the requests that now have all their tokens."""
        tokens = output.tokens
        for chunk in batch.decodes:
            if state := self._states.get(chunk.request):  # else it finished while this step was in flight
                self._commit_decode(state, chunk.rows, len(tokens[chunk.request]))
        for chunk in batch.prefills:
            self._commit_prefill(self._states[chunk.request], chunk)
        done = []
        for index in tokens:
            if state := self._states.get(index):
                self._lone_preemptions = 0
                state.drafts = len(output.drafts[index])
                if state.generated == state.target:
                    done.append(state)
        return done

    def _commit_decode(self, state: RequestState, rows: int, emitted: int) -> None:
        kept = min(emitted, state.target - state.generated)
        state.in_flight -= 1
        state.generated += kept
        state.rounds += 1
        if state.slot != NO_SLOT:  # else it was preempted while this step was in flight
            state.computed += kept
            state.scheduled -= rows - emitted
            state.unverified_drafts -= rows - 1

    def _commit_prefill(self, state: RequestState, chunk: Chunk) -> None:
        state.in_flight -= 1
        state.generated += chunk.samples
        if state.slot != NO_SLOT:
            state.computed += chunk.rows
            if state.request.content:
                self._pool.publish(state.allocation, state.computed)
            if state.request.images:
                self._encoder.passed(state.index, state.computed)

    def _finish_all(self, done: list[RequestState]) -> list[int]:
        """Blocks go back in order of admission, which sets the order of their eviction."""
        preempted = [state for state in done if state.slot == NO_SLOT]
        running = [state for state in self._running if state.generated == state.target]
        self._running = [state for state in self._running if state.generated < state.target]
        for state in preempted:
            self._waiting.remove(state)
            del self._states[state.index]
        for state in running:
            self._finish(state)
        return [state.index for state in running + preempted]

    def _finish(self, state: RequestState) -> None:
        del self._states[state.index]
        self._vacate(state)
        if state.target < state.request.output_len:  # its KV has yet to cross to a decode replica
            self._hold_for_transfer(state)
        else:
            state.allocation.may_be_hit = bool(state.request.content)
            self._pool.release(state.allocation, state.computed)

    def _vacate(self, state: RequestState) -> None:
        """Free the slot and the image references of a request that no longer runs."""
        heapq.heappush(self._free_slots, state.slot)
        state.slot = NO_SLOT
        self._num_running -= 1
        if state.request.images:
            self._encoder.drop(state.index)

    # With prefill and decode apart, a decode replica reserves and receives, and a prefill replica hands over.

    def reserve(self, request: Request) -> bool:
        blocks = self._reservation(request)
        if self._waiting or not self._free_slots or blocks > self._pool.available:
            return False
        state = RequestState(request, request.output_len, Allocation(request))
        state.slot = heapq.heappop(self._free_slots)
        self._pool.grow(state.allocation, blocks)
        self._hold_for_transfer(state)
        return True

    def hand_over(self, request: int) -> tuple[BlockTable, int]:
        state = self._end_transfer(request)
        table = state.allocation.table[: self._rules.blocks_for(state.computed)]
        self._pool.release(state.allocation, state.computed)
        return table, state.drafts

    def receive(self, request: int, drafts: int) -> None:
        state = self._states[request] = self._end_transfer(request)
        state.computed = state.scheduled = state.request.input_len
        state.generated = 1
        state.drafts = drafts
        self._running.append(state)
        self._num_running += 1
        self._received += (KvReceipt(request, state.computed, state.allocation.table),)
        if state.request.images:
            self._encoder.make_room_for(state.request.images)

    def _reservation(self, request: Request) -> int:
        return min(
            self._rules.blocks_for(request.input_len) + self._settings.enc_dec_block_num, self._settings.num_blocks
        )

    def _hold_for_transfer(self, state: RequestState) -> None:
        self._transfers[state.index] = state
        self._transfer_blocks += state.allocation.num_blocks

    def _end_transfer(self, request: int) -> RequestState:
        state = self._transfers.pop(request)
        self._transfer_blocks -= state.allocation.num_blocks
        return state
