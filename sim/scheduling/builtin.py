"""The built-in scheduler's pass, which all four engines share. It needs no SimPy environment."""

import heapq
from typing import NamedTuple

from sim.core.records import Batch, Chunk, CohortRows, Image, KvCopy, Limit, images_in
from sim.core.settings import EngineSettings
from sim.scheduling.base import SchedulerBase
from sim.scheduling.parts import SchedulerParts
from sim.scheduling.policy import QueueKey, Victim
from sim.scheduling.rules import Admission
from sim.scheduling.state import NEVER, NO_SLOT, RequestState

_MAX_LONE_PREEMPTIONS = 4  # in a row, after which a request can never advance
_LIVELOCK_PREEMPTIONS = 8  # with no token between them, after which the engine counts as stalled
_MOST_SKIPPED = 64  # vLLM looks past any number of blocked requests, which would make a long queue slow to simulate
_NO_LIMIT = Limit.NONE  # looking up an enum's member is slow, and most passes need one of these
_BUDGET = Limit.BUDGET
_SLOTS = Limit.SLOTS


class Ordering(NamedTuple):
    """Without a `queue_key`, first come is first served. Without a `victim`, the engine's rules choose one."""

    queue_key: QueueKey | None = None
    victim: Victim | None = None


class BuiltinScheduler(SchedulerBase):
    def __init__(self, settings: EngineSettings, parts: SchedulerParts, ordering: Ordering, numbered: bool) -> None:
        """With `numbered`, chunks carry real block tables."""
        super().__init__(settings, parts, ordering.queue_key, numbered)
        self._victim = ordering.victim or self._rules.victim
        self._unschedule_blocks = parts.unschedule
        self._runs_ahead = settings.runs_ahead
        self._full_at = 0  # requests that held blocks when admission last found too few
        self._until_poll = 0  # decode steps that it takes before it next looks for arrivals

        # The pass in progress.
        self._budget = 0
        self._prefills: tuple[Chunk, ...] = ()
        self._decodes: list[Chunk] = []
        self._image_prefills = 0
        self._limit = _NO_LIMIT
        self._stalled = False  # nothing can advance, so this pass may cut an unchunked image
        self._eviction_matters = False  # a shorter hit could let a waiting request in, or change why it waits
        self._began_load = False

    def schedule(self) -> Batch | None:
        """Serve running requests, and then admit waiting ones if nobody was preempted."""
        rules = self._rules
        self._stalled = self._preemptions > _LIVELOCK_PREEMPTIONS
        while self._loaded:
            self._waiting.appendleft(self._loaded.pop())
        while self._lone_preemptions < _MAX_LONE_PREEMPTIONS:
            preempted_before = len(self._preempted)
            available_before = self._pool.available
            self._budget = self._settings.max_num_batched_tokens
            self._prefills = ()
            self._decodes = []
            self._image_prefills = 0
            self._limit = _NO_LIMIT
            self._eviction_matters = self._began_load = False
            if self._arrived and not self._until_poll:
                self._take_in()
            cohort = self._prefill_or_decode() if rules.prefill_first else self._serve_running()
            preempted = len(self._preempted) > preempted_before
            if preempted:
                self._limit = Limit.KV
                rules.after_preemption(self._all_running)
            elif self._waiting and not rules.prefill_first:
                self._admit()
            if self._prefills or self._decodes or (cohort and cohort.decoders):
                if rules.needs_after_steps:
                    rules.after_steps(1, bool(self._prefills), preempted or self._pool.available < available_before)
                return self._close_batch(cohort)
            if self._until_poll or self._began_load:  # nothing can run, so try again at once
                self._until_poll = 0
                continue
            if self._batches > self._batches_ended or not (preempted or self._stalls_on_images()):
                break
            if not preempted:
                self._stalled = True
            elif not self._transfers and not self._num_running:
                self._lone_preemptions += 1
        return None

    def _stalls_on_images(self) -> bool:
        """An unchunked image over the long-prefill threshold never fits. vLLM would wait for ever; we cut it."""
        return self._settings.disable_chunked_mm_input and not self._stalled and bool(self._states)

    def _close_batch(self, cohort: CohortRows | None) -> Batch:
        limit = self._limit
        if self._arrived and not limit:
            limit = Limit.PREFILL_LIMIT if self._free_slots else _SLOTS
        images: tuple[Image, ...] = ()
        evicted_images: tuple[int, ...] = ()
        if self._encoder.holds:
            images, evicted_images = self._encoder.take_changes()
            for chunk in self._prefills:
                self._encoder.passed(chunk.request, chunk.start + chunk.rows)
        decodes = tuple(self._decodes)
        copies: tuple[KvCopy, ...] = ()
        if host := self._pool.host:
            copies = tuple(host.copies)
            host.copies.clear()
        batch = Batch(
            self._prefills, decodes, images, self._preempted, limit, evicted_images, self._received, cohort, copies
        )
        self._preempted = self._received = ()
        self._batches += 1
        self._until_poll = 0 if self._prefills else (self._until_poll - 1) % self._settings.recv_interval
        return batch

    def _intake(self) -> int:
        return self._rules.intake(len(self._free_slots), len(self._waiting))

    def _take_in(self) -> None:
        count = self._intake()
        while count and self._arrived:
            state = self._arrived.popleft()
            state.taken_in = True
            self._waiting.append(state)
            count -= 1

    def _all_running(self) -> list[RequestState]:
        return self._running

    def _prefill_or_decode(self) -> CohortRows | None:
        """Decoders run only if no prefill can. A full batch admits nobody until a request has left it."""
        if self._num_running + len(self._transfers) < self._full_at:
            self._full_at = 0
        unfinished = [state for state in self._running if state.scheduled < state.prefill_end]
        if self._waiting and (self._full_at or not self._free_slots):
            self._limit = Limit.KV if self._full_at else _SLOTS
        may_admit = self._waiting and not self._limit
        if not (unfinished or may_admit):
            return self._serve_running()

        self._pause_decoders()
        running_before = self._num_running
        self._serve_each(unfinished)
        if may_admit and self._num_running == running_before:
            self._admit()
            if self._limit == Limit.KV:
                self._full_at = self._num_running + len(self._transfers)
        return self._paused_rows() if self._prefills else self._serve_running()

    def _pause_decoders(self) -> None:
        """A hook for fast-forwarding: this pass may schedule prefills alone."""

    def _paused_rows(self) -> CohortRows | None:
        return None

    def _serve_running(self) -> CohortRows | None:
        self._serve_each(self._running)
        return None

    def _serve_each(self, running: list[RequestState]) -> None:
        """Give each request its chunk, until the budget runs out."""
        for state in tuple(running):
            if state.slot == NO_SLOT:  # preempted earlier in this pass
                continue
            decoding = state.scheduled >= state.prefill_end
            if decoding and state.in_flight and (not self._runs_ahead or state.generated + 1 == state.target):
                continue  # it must wait for its token in flight, or that token is its last
            if self._budget <= 0:
                self._limit = _BUDGET
                break
            if decoding:
                self._serve_decoder(state)
            else:
                self._serve_prefill(state)
        for chunk in self._prefills:  # only now is it certain that they run
            self._cache_ahead(self._states[chunk.request])

    def _most_rows(self, budget: int) -> int:
        """The most rows that one request may take. The long-prefill threshold does not apply to a lone request."""
        longest = self._rules.longest_chunk
        return longest if longest < budget and len(self._states) > 1 else budget

    def _serve_decoder(self, state: RequestState) -> None:
        start = state.scheduled
        # An asynchronous scheduler never sees the proposals, so it gives rows for a full draft.
        if drafts := self._settings.num_speculative_tokens if self._runs_ahead else state.drafts:
            drafts = min(drafts, self._most_rows(self._budget) - 1, state.length_limit - start - 2)
            if drafts < 0:  # if the drafts in flight are accepted, it ends
                return
        rows = 1 + drafts
        allocation = state.allocation
        blocks = self._rules.decoder_blocks(state, start, rows)
        if blocks > allocation.num_blocks and not self._allocate(state, blocks, start, rows):
            return
        tables = (allocation.table,)
        self._decodes.append(Chunk(state.index, state.slot, start, rows, tables, True, drafts, state.unverified_drafts))
        self._budget -= self._rules.charge(rows)
        state.scheduled += rows
        state.unverified_drafts += drafts
        state.in_flight += 1
        state.sampled_in = self._batches

    def _serve_prefill(self, state: RequestState) -> None:
        start = state.scheduled
        rows = self._size_chunk(state, start)
        if rows and self._allocate(state, self._rules.prefill_blocks(state, start, rows), start, rows):
            self._add_prefill(state, start, rows)

    def _size_chunk(self, state: RequestState, start: int) -> int:
        """The request's next chunk, with references to its images taken. 0 if a limit keeps it out."""
        settings = self._settings
        if len(self._prefills) >= settings.max_prefills_per_step:
            self._limit = Limit.PREFILL_LIMIT
            return 0
        largest = settings.max_num_batched_tokens
        budget = self._most_rows(self._budget)
        rows = self._rules.chunk(state, start, budget, self._most_rows(largest) if self._stalled else largest)
        images = state.request.images
        if images and rows:
            if self._image_prefills >= settings.max_mm_prefills_per_step and images_in(images, start, rows):
                self._limit = Limit.PREFILL_LIMIT
                return 0
            if blocked := self._rules.hold_images(state, start, rows, self._encoder):
                rows = max(0, min(rows, blocked.start - start))
        if not rows:
            self._limit = Limit.ENCODER_CACHE if images and self._rules.waits_for_images else _BUDGET
        return rows

    def _add_prefill(self, state: RequestState, start: int, rows: int, padding: int = 0) -> None:
        allocation = state.allocation
        end = start + rows
        samples = end >= state.prefill_end
        self._prefills += (Chunk(state.index, state.slot, start, rows, (allocation.table,), samples, padding),)
        self._budget -= rows
        state.scheduled = end
        state.unverified_drafts = padding
        state.in_flight += 1
        if self._rules.caches_when_scheduled:
            allocation.cacheable = state.prefill_end - self._rules.pool_rules.key_lookahead if samples else end
        if samples:
            state.sampled_in = self._batches
        elif self._budget <= 0:
            self._limit = _BUDGET
        if state.request.images and images_in(state.request.images, start, rows):
            self._image_prefills += 1

    def _cache_ahead(self, state: RequestState) -> None:
        if state.request.content:  # else only its own recompute could hit, and a preemption caches its blocks
            self._pool.publish(state.allocation, 0)

    def _allocate(self, state: RequestState, blocks: int, start: int, rows: int) -> bool:
        """Grow a running request, preempting others if need be. False if it does not run in this step."""
        allocation = state.allocation
        while self._pool.needed(allocation, blocks) > self._pool.available:
            if self._num_running == 1:
                # A lone request takes only what its step writes, and waits to learn how many drafts were rejected.
                blocks = min(blocks, self._rules.least_blocks(state, start, rows))
                if self._pool.needed(allocation, blocks) <= self._room_when_alone():
                    break
                if state.in_flight:
                    return False
            victim = self._choose_victim()
            self._preempt(victim)
            if victim is state:
                return False
        self._pool.grow(allocation, blocks)
        return True

    def _choose_victim(self) -> RequestState:
        if self._victim is None:
            return self._running[-1]
        return self._states[self._victim([state.view() for state in self._all_running()]).index]

    def _preempt(self, state: RequestState) -> None:
        """The request keeps its output, including that of a step in flight, and will recompute its KV."""
        if self._victim:
            self._unschedule(state)
        self._running.remove(state)
        self._vacate(state)
        self._pool.release(state.allocation, self._rules.reusable_tokens(state))
        state.computed = state.scheduled = state.drafts = state.unverified_drafts = 0
        state.sampled_in = NEVER
        state.preempted = True
        if self._rules.requeues_at_back:
            self._waiting.append(state)
        else:
            self._waiting.appendleft(state)
        self._preempted += (state.index,)
        self._preemptions += 1

    def _unschedule(self, state: RequestState) -> None:
        """Take back the chunk of a victim that this pass has already served."""
        for chunk in [chunk for chunk in self._decodes if chunk.request == state.index]:
            self._decodes.remove(chunk)
            self._budget += self._rules.charge(chunk.rows)
            state.in_flight -= 1
            if self._rules.caches_when_scheduled:  # a step in flight still computes its newest token
                known = state.computed + 1 - self._rules.pool_rules.key_lookahead
                state.allocation.cacheable = max(state.allocation.cacheable, min(chunk.start, known))
        for chunk in [chunk for chunk in self._prefills if chunk.request == state.index]:
            self._prefills = tuple(other for other in self._prefills if other is not chunk)
            self._budget += chunk.rows
            self._image_prefills -= bool(images_in(state.request.images, chunk.start, chunk.rows))
            self._unschedule_blocks(state.allocation, chunk.start)
            state.in_flight -= 1

    def _admit(self) -> None:
        may_pad = self._rules.pads_admissions and not self._prefills
        beside_decoders = self._budget < self._settings.max_num_batched_tokens
        skipped: list[RequestState] = []
        while self._waiting:
            if not self._free_slots:
                self._limit = _SLOTS
                break
            if self._budget <= 0:
                self._limit = _BUDGET
                break
            if not self._admit_head(self._waiting[0], may_pad, beside_decoders):
                if self._limit != Limit.ENCODER_CACHE or len(skipped) == _MOST_SKIPPED:
                    break
                skipped.append(self._waiting.popleft())
        if skipped and not self._free_slots:
            self._limit = _SLOTS
        while skipped:
            self._waiting.appendleft(skipped.pop())

    def _admit_head(self, state: RequestState, may_pad: bool, beside_decoders: bool) -> bool:
        pool = self._pool
        if state.in_flight:  # preempted, and how much it must recompute is not known yet
            self._limit = Limit.KV
            return False
        state.prefill_end = state.request.input_len + state.generated
        hit = idle_hit = 0
        may_hit = state.request.content or state.preempted
        most_hit = (state.prefill_end - 1) // pool.block_size  # the last token is always computed, for its logits
        if may_hit:
            hit, idle_hit = pool.match(state.allocation, most_hit)
        start = hit * pool.block_size
        padding = self._padding(state, start) if may_pad and (beside_decoders or hit) else 0
        if idle_hit and (padding or state.request.images or self._rules.reserving):
            self._eviction_matters = True
        if padding >= self._budget:
            self._limit = _BUDGET
            return False
        if not (rows := self._size_chunk(state, start)):
            return False
        rows += padding
        if not (blocks := self._blocks_to_admit(state, start, rows, hit - idle_hit)):
            self._encoder.refuse(state.index)
            self._limit = Limit.KV
            return False
        if pool.host and may_hit and (end := pool.match_in_host(state.allocation, hit, most_hit)) > hit:
            return self._load_head(state, hit, idle_hit, end)

        self._running.append(self._waiting.popleft())
        self._num_running += 1
        state.slot = heapq.heappop(self._free_slots)
        if hit:
            pool.attach(state.allocation, hit)
        pool.grow(state.allocation, blocks)
        state.computed = start
        self._add_prefill(state, start, rows, padding)
        self._cache_ahead(state)
        return True

    def _load_head(self, state: RequestState, hit: int, idle_hit: int, end: int) -> bool:
        """Start a load from the CPU tier. Without room for its whole prompt, loads could evict each other for ever."""
        self._encoder.refuse(state.index)
        start = end * self._pool.block_size
        if not (blocks := self._blocks_to_admit(state, start, state.prefill_end - start, hit - idle_hit)):
            self._eviction_matters = True
            self._limit = Limit.KV
            return False
        self._start_load(self._waiting.popleft(), hit, end, blocks)
        self._began_load = True
        return True

    def _padding(self, state: RequestState, start: int) -> int:
        """Draft rows that give a one-token prefill the shape of a decode."""
        k = self._settings.num_speculative_tokens
        return k if start + 1 == state.prefill_end and start + k + 2 <= state.length_limit else 0

    def _blocks_to_admit(self, state: RequestState, start: int, rows: int, held_by_others: int) -> int:
        """What the request would hold with its first chunk, or 0 if there is no room for it."""
        rules = self._rules
        blocks = rules.prefill_blocks(state, start, rows)
        if self._settings.role == "prefill":
            blocks = max(blocks, self._reservation(state.request))
        must_fit = rules.footprint(rules.admission_blocks(state, blocks))
        if rules.reserving:
            admission = Admission(state, self._prefills, self._num_running, self._all_running, self._pool.available)
            must_fit = rules.with_reserve(must_fit, admission)
        if must_fit <= self._pool.available + held_by_others:
            return blocks
        if self._num_running or self._transfers:
            return 0
        room = self._room_when_alone()
        if rules.footprint(blocks) > room:
            blocks = rules.least_blocks(state, start, rows)
        return blocks if rules.footprint(blocks) <= room else 0
