"""What the built-in scheduler holds between passes, and what a step's output does to it."""

import heapq
from collections.abc import Sequence

from msgspec.structs import replace

from sim.core.records import Batch, BlockTable, Chunk, KvLoad, KvReceipt, Request, StepOutput, Usage
from sim.core.settings import EngineSettings
from sim.kv.pool import Allocation
from sim.scheduling.engines import rules_for
from sim.scheduling.parts import SchedulerParts
from sim.scheduling.policy import QueueKey
from sim.scheduling.queues import new_queue, without
from sim.scheduling.state import NO_SLOT, RequestState


class SchedulerBase:
    def __init__(
        self, settings: EngineSettings, parts: SchedulerParts, queue_key: QueueKey | None, numbered: bool
    ) -> None:
        self._settings = settings
        self._rules = rules_for(settings)
        self._pool = parts.pool(settings, self._rules.pool_rules, numbered)
        self._encoder = parts.encoder_cache(settings.encoder_cache_size, settings.max_num_batched_tokens)
        self._states: dict[int, RequestState] = {}
        self._arrived = new_queue(queue_key)  # requests that the rules' `intake` has not yet let into `_waiting`
        self._waiting = new_queue(queue_key)  # requests that a pass may admit
        self._running: list[RequestState] = []  # in order of admission
        self._num_running = 0
        self._free_slots = list(range(settings.max_num_seqs))
        self._batches = 0  # scheduled so far
        self._batches_ended = 0
        self._preemptions = 0  # since a token was last emitted
        self._lone_preemptions = 0  # of those, the ones that left nobody running

        # Requests that hold room here while their KV is on another replica, in host memory or on a link.
        self._transfers: dict[int, RequestState] = {}
        self._transfer_blocks = 0

        self._loading: dict[int, int] = {}  # by request: the tokens that it will have
        self._loads: list[KvLoad] = []  # that the engine has not been told of
        self._loaded: list[RequestState] = []  # since the last pass

        # For the next batch.
        self._preempted: tuple[int, ...] = ()
        self._received: tuple[KvReceipt, ...] = ()

    def add(self, request: Request) -> None:
        state = self._states[request.index] = self._new_state(request)
        self._arrived.append(state)
        if request.images:
            self._encoder.make_room_for(request.images)

    def _new_state(self, request: Request) -> RequestState:
        target = self._settings.tokens_to_generate(request.output_len)
        length_limit = self._settings.length_limit(request.input_len + request.output_len)
        return RequestState(request, target, length_limit, Allocation(request))

    def abort(self, request: int) -> bool:
        """Its blocks can be freed at once, since any step that reuses them runs after those in flight."""
        state = self._states.pop(request, None)
        if request in self._transfers:
            self._loading.pop(request, None)
            state = self._end_transfer(request)
            self._free_slot(state)
        elif state is None:
            return False
        elif state.slot != NO_SLOT:
            self._running.remove(state)
            self._vacate(state)
        else:
            self._unqueue(state)
        self._release_for_good(state)
        return True

    def _release_for_good(self, state: RequestState) -> None:
        """The request will not run again, so only a request that shares its content can hit its blocks."""
        state.allocation.may_be_hit = bool(state.request.content)
        self._pool.release(state.allocation, self._rules.reusable_tokens(state))

    def _unqueue(self, state: RequestState) -> None:
        if state in self._loaded:
            self._loaded.remove(state)
        elif state.taken_in or state.preempted:
            self._waiting = without(self._waiting, state)
        else:
            self._arrived = without(self._arrived, state)
        self._preempted = tuple(index for index in self._preempted if index != state.index)

    def usage(self) -> Usage:
        slots = self._settings.max_num_seqs - len(self._free_slots)
        waiting = len(self._arrived) + len(self._waiting)
        image_holders = tuple(self._encoder.holds) if self._encoder.holds else ()
        pool, transfers = self._pool, len(self._transfers)
        return Usage(slots, waiting, pool.used, transfers, self._transfer_blocks, image_holders, pool.side_blocks)

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        self._batches_ended += 1
        done = self._commit_chunks(batch, output)
        return self._finish_all(done) if done else ()

    def _commit_chunks(self, batch: Batch, output: StepOutput) -> list[RequestState]:
        """Returns the requests that now have all their tokens."""
        tokens = output.tokens
        for chunk in batch.decodes:
            if state := self._states.get(chunk.request):  # else it finished while this step was in flight
                self._commit_decode(state, chunk.rows, len(tokens[chunk.request]))
        for chunk in batch.prefills:
            if state := self._states.get(chunk.request):  # else it was aborted
                self._commit_prefill(state, chunk)
        done = []
        for index in tokens:
            if state := self._states.get(index):
                self._preemptions = self._lone_preemptions = 0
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
            if padding := chunk.draft_rows:
                state.computed -= padding
                state.scheduled -= padding
                state.unverified_drafts -= padding
            if state.request.content:
                self._pool.publish(state.allocation, state.computed)

    def _finish_all(self, done: list[RequestState]) -> list[int]:
        """Blocks go back in order of admission, which sets the order of their eviction."""
        preempted = [state for state in done if state.slot == NO_SLOT]
        running = [state for state in self._running if state.generated == state.target]
        self._running = [state for state in self._running if state.generated < state.target]
        for state in preempted:
            self._unqueue(state)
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
            self._release_for_good(state)

    def _vacate(self, state: RequestState) -> None:
        """Free the slot and the image references of a request that no longer runs."""
        self._free_slot(state)
        self._num_running -= 1
        if state.request.images:
            self._encoder.drop(state.index)

    def _free_slot(self, state: RequestState) -> None:
        if state.slot != NO_SLOT:
            heapq.heappush(self._free_slots, state.slot)
            state.slot = NO_SLOT

    def _room_when_alone(self) -> int:
        """The blocks that a lone request may take. Unless a transfer holds blocks, that includes the null block."""
        return self._pool.available + (0 if self._transfers else self._rules.pool_rules.null_blocks)

    # With a CPU tier, a request holds its room while its blocks load. They then join the prefix cache, and it is
    # admitted again with them as a hit.

    def _start_load(self, state: RequestState, hit: int, end: int, blocks: int) -> None:
        size = self._pool.block_size
        state.slot = heapq.heappop(self._free_slots)
        self._pool.load(state.allocation, hit, end, blocks)
        self._hold_for_transfer(state)
        self._loading[state.index] = end * size
        self._loads.append(KvLoad(state.index, hit * size, end * size))

    def take_loads(self) -> Sequence[KvLoad]:
        loads = self._loads
        self._loads = []
        return loads

    def loaded(self, request: int) -> None:
        if tokens := self._loading.pop(request, 0):
            state = self._end_transfer(request)
            self._free_slot(state)
            self._pool.release(state.allocation, tokens)
            self._loaded.append(state)

    @property
    def stored_blocks(self) -> int:
        """Copied to host memory so far."""
        return self._pool.host.stored_blocks if self._pool.host else 0

    # With prefill and decode apart, a decode replica reserves and receives, and a prefill replica hands over.

    def reserve(self, request: Request) -> BlockTable | None:
        blocks = self._reservation(request)
        room = self._pool.available if self._num_running else self._room_when_alone()
        if self._waiting or not self._free_slots or self._rules.footprint(blocks) > room:
            return None
        state = self._new_state(request)
        state.slot = heapq.heappop(self._free_slots)
        self._pool.grow(state.allocation, blocks)
        self._hold_for_transfer(state)
        return state.allocation.table

    def hand_over(self, request: int) -> tuple[BlockTable, int]:
        state = self._end_transfer(request)
        table = state.allocation.table[: self._rules.blocks_for(state.computed)]
        self._pool.release(state.allocation, state.computed)
        return table, state.drafts

    def receive(self, receipt: KvReceipt) -> None:
        copies = self._pool.host.copies if self._pool.host else ()
        self._received += (replace(receipt, copies_before=len(copies)),)

    def resume(self, request: int, drafts: int) -> None:
        state = self._states[request] = self._end_transfer(request)
        state.computed = state.scheduled = state.request.input_len
        state.generated = 1
        state.drafts = drafts
        self._running.append(state)
        self._num_running += 1
        if state.request.images:
            self._encoder.make_room_for(state.request.images)

    def _reservation(self, request: Request) -> int:
        """Blocks for the prompt, and `enc_dec_block_num` more as far as the pool has them."""
        prompt = self._rules.blocks_for(request.input_len)
        usable = self._settings.longest_table - self._rules.pool_rules.null_blocks
        return max(prompt, min(prompt + self._settings.enc_dec_block_num, usable))

    def _hold_for_transfer(self, state: RequestState) -> None:
        self._transfers[state.index] = state
        self._transfer_blocks += state.allocation.num_blocks

    def _end_transfer(self, request: int) -> RequestState:
        state = self._transfers.pop(request)
        self._transfer_blocks -= state.allocation.num_blocks
        return state
