"""The built-in scheduler with a fast path for timing mode. It gives the same steps as the plain one."""

import sys
from collections.abc import Sequence

from sim.core.protocols import AttentionCost, Forecast, SteadySteps
from sim.core.records import Batch, CohortOutput, CohortRows, Departure, Limit, Request, StepOutput
from sim.core.settings import EngineSettings
from sim.scheduling.builtin import BuiltinScheduler, Ordering
from sim.scheduling.cohort import Cohort, Member
from sim.scheduling.parts import SchedulerParts
from sim.scheduling.state import NO_SLOT, RequestState


class FastForwardScheduler(BuiltinScheduler):
    """Advances the oldest decoders together. In order of admission, the cohort's members come before `_running`."""

    def __init__(
        self,
        settings: EngineSettings,
        parts: SchedulerParts,
        ordering: Ordering,
        forecast: Forecast,
        cost: AttentionCost,
    ) -> None:
        super().__init__(settings, parts, ordering, numbered=False)
        self._cohort = Cohort(self._rules, forecast, cost)
        self._k = settings.num_speculative_tokens
        self._full_charge = self._rules.charge(1 + self._k)
        self._keyed = ordering.queue_key is not None
        self._served = False  # the cohort has its blocks and its budget for the pass in progress
        self._last_batch = 0  # the number of the latest batch that held the cohort
        self._withdrawn_in_flight: list[tuple[RequestState, int]] = []  # each with the tokens that its round gives
        self._finished_members: Sequence[RequestState] = ()
        self._finished_others: list[RequestState] = []

    def _serve_running(self) -> CohortRows | None:
        cohort = self._cohort
        self._served = False
        if cohort.scheduled >= cohort.ledger_steps:
            self._withdraw_all()
            cohort.restart_ledger()
        # If the cohort missed the last batch, its next inter-token gap differs from a new member's, so none joins.
        sat_out = cohort.members and self._last_batch < self._batches - 1
        if self._running and self._running[0].sampled_in == self._batches - 1 and not sat_out:
            self._join_cohort()
        new_blocks = cohort.new_blocks()
        if new_blocks > self._pool.available:
            self._allocate_one_by_one()
        elif new_blocks:
            self._pool.take(new_blocks)
        rows = cohort.next_rows()
        if self._running or self._waiting:
            self._served = True
            if rows:
                self._budget -= rows.decoders * self._full_charge
            if self._running:
                self._serve_each(self._running)
                if self._preempted:
                    return cohort.next_rows()
        return rows

    def _pause_decoders(self) -> None:
        """The cohort may miss this step. If its ledger assumes that drafts are always in flight, it is emptied."""
        self._served = False
        if self._k and self._runs_ahead:
            self._withdraw_all()

    def _paused_rows(self) -> CohortRows | None:
        """A step of no decoders, if there are departures to report."""
        if not self._cohort.departures:
            return None
        self._withdraw_all()
        if self._cohort.scheduled >= self._cohort.ledger_steps:
            self._cohort.restart_ledger()
        return self._cohort.next_rows()

    def schedule(self) -> Batch | None:
        batch = BuiltinScheduler.schedule(self)
        if batch and batch.cohort:
            self._cohort.schedule()
            self._last_batch = self._batches - 1
        return batch

    def _join_cohort(self) -> None:
        """Move into the cohort the leading decoders that ran in the last batch and would get a full draft now."""
        running = self._running
        k = self._k
        while running and (state := running[0]).sampled_in == self._batches - 1:
            if k and not ((state.in_flight or state.drafts == k) and self._rules.always_drafts_in_full(state)):
                return
            if len(self._cohort.members) * self._full_charge + k >= self._budget or not self._cohort.join(state):
                return
            del running[0]

    def _allocate_one_by_one(self) -> None:
        """Blocks are short, so members ask in turn and may preempt."""
        cohort = self._cohort
        in_need = []
        for member in cohort.members.values():
            done = cohort.scheduled - member.first
            cohort.settle_blocks(member, done)
            if (blocks := cohort.blocks_in(member, done + 1)) > member.state.allocation.num_blocks:
                in_need.append((member, blocks))
        for member, blocks in in_need:
            state = member.state
            while state.slot != NO_SLOT and self._pool.needed(state.allocation, blocks) > self._pool.available:
                if self._num_running == 1:  # `_allocate` has special rules for a lone request
                    self._withdraw_all()
                    return
                self._preempt(self._choose_victim())
            if state.slot != NO_SLOT:
                self._pool.grow(state.allocation, blocks)

    def _choose_victim(self) -> RequestState:
        if self._victim is None and not self._running:
            return next(reversed(self._cohort.members.values())).state
        return super()._choose_victim()

    def _all_running(self) -> list[RequestState]:
        self._cohort.settle(blocks_taken=self._served)
        return [member.state for member in self._cohort.members.values()] + self._running

    def _preempt(self, state: RequestState) -> None:
        if member := self._cohort.members.get(state.index):
            if self._served and member.runs_in(self._cohort.scheduled):
                self._budget += self._full_charge
            self._withdraw(member)
            self._cohort.after_withdrawals()
        super()._preempt(state)

    def abort(self, request: int) -> bool:
        if member := self._cohort.members.get(request):
            self._served = False
            self._withdraw(member)
            self._cohort.after_withdrawals()
        self._withdrawn_in_flight = [
            (state, tokens) for state, tokens in self._withdrawn_in_flight if state.index != request
        ]
        return super().abort(request)

    def unreported_departures(self) -> Sequence[Departure]:
        return self._cohort.departures

    def _withdraw_all(self) -> None:
        for member in reversed(list(self._cohort.members.values())):
            self._withdraw(member)
        self._cohort.after_withdrawals()

    def _withdraw(self, member: Member) -> None:
        if tokens := self._cohort.withdraw(member, blocks_taken=self._served):
            self._withdrawn_in_flight.append((member.state, tokens))
        member.state.sampled_in = self._last_batch
        self._running.insert(0, member.state)

    def steady_steps(self, batch: Batch) -> SteadySteps | None:
        if not self._rules.steady or self._began_load:
            return None
        available = self._pool.free if self._eviction_matters else self._pool.available
        if not batch.prefills:
            if self._arrived and self._settings.recv_interval > 1:
                return self._cohort.steady_steps(available, self._until_poll)
            return self._cohort.steady_steps(available)

        # A long prompt that takes the rest of the budget gets equal chunks until its last.
        chunk = batch.prefills[0]
        state = self._states[chunk.request]
        repeats = (state.prefill_end - state.scheduled - 1) // chunk.rows
        if repeats < 1 or self._budget or len(self._running) > 1 or state.request.content or state.request.images:
            return None
        if self._arrived and self._intake():
            return None
        available -= self._pool.needed(state.allocation, self._blocks_after(state, chunk.rows, repeats))
        return self._cohort.steady_steps(available, repeats) if available >= 0 else None

    def _blocks_after(self, state: RequestState, rows: int, repeats: int) -> int:
        blocks = self._rules.prefill_blocks(state, state.scheduled + (repeats - 1) * rows, rows)
        return blocks if blocks > state.allocation.num_blocks else state.allocation.num_blocks

    def stays_steady(self, batch: Batch, request: Request) -> bool:
        """A request that has to queue changes nothing, unless its image makes the encoder cache grow."""
        if request.images or self._keyed or batch.limit == Limit.ENCODER_CACHE:
            return False
        if self._settings.recv_interval > 1 and not batch.prefills:
            return bool(self._arrived)  # then the run already ends at the next poll
        if self._arrived or self._waiting:
            return True
        return bool(batch.prefills and self._free_slots) and self._intake() == sys.maxsize

    def commit_cohort(self, batch: Batch, steps: int) -> CohortOutput:
        if steps > 1:
            self._pool.take(self._cohort.skip(steps - 1))
            if not batch.prefills:
                self._until_poll = (self._until_poll - (steps - 1)) % self._settings.recv_interval
            if self._rules.needs_after_steps:
                self._rules.after_steps(steps - 1, prefilled=bool(batch.prefills), allocated=False)
            for chunk in batch.prefills:
                state = self._states[chunk.request]
                self._pool.grow(state.allocation, self._blocks_after(state, chunk.rows, steps - 1))
                state.scheduled += chunk.rows * (steps - 1)
                state.computed += chunk.rows * (steps - 1)
        output, self._finished_members = self._cohort.commit(steps)
        self._preemptions = self._lone_preemptions = 0
        if self._withdrawn_in_flight:
            for state, tokens in self._withdrawn_in_flight:
                self._commit_decode(state, 1 + self._k, tokens)
                if state.generated == state.target:
                    self._finished_others.append(state)
            self._withdrawn_in_flight.clear()
        return output

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        self._batches_ended += 1
        done = self._commit_chunks(batch, output) if batch.prefills or batch.decodes else []
        if not (done or self._finished_members or self._finished_others):
            return ()
        members = self._finished_members
        self._finished_members = ()
        done += self._finished_others
        self._finished_others.clear()
        for state in members:
            self._finish(state)
        return [state.index for state in members] + (self._finish_all(done) if done else [])
