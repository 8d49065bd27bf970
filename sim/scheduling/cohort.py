"""Decoders that advance together, at a cost that does not grow with their number.

In timing mode a decoder's future follows from its acceptance draws. On joining, it adds its context and its new
blocks for each coming step to a ledger, so the totals of any step are a look-up. The ledger covers a fixed number of
steps, which bounds memory. The cohort decides nothing: `fast_forward.py` says who joins and who leaves.
"""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from msgspec import Struct

from sim.core.protocols import AttentionCost, Forecast, Ints, SteadySteps
from sim.core.records import CohortOutput, CohortRows, Departure
from sim.scheduling.rules import Rules
from sim.scheduling.state import RequestState

LEDGER_STEPS = 2048
_LONGEST_RUN = 256  # steps priced ahead, which an arrival may make wasted work
_NO_DRAFTS = np.zeros(0, np.int64)


class Member(Struct, gc=False):
    """A decoder's rounds from ledger step `first` on. Its state is brought up to date only when it leaves."""

    state: RequestState
    first: int
    last: int  # the step in which it finishes, or LEDGER_STEPS if that is later
    generated: int  # before its first round
    first_round: int
    held: int  # blocks, before its first round
    starts: Ints  # for each round that it is scheduled in; the last one may be wasted
    contexts: Ints  # keys that it reads in each of those rounds
    accepted: Ints  # in each round that counts; empty without speculation

    def tokens(self, rounds: int) -> int:
        """Emitted in its first `rounds`."""
        if self.first + rounds > self.last:
            return self.state.target - self.generated
        drafts = int(self.accepted[:rounds].sum()) if len(self.accepted) else 0
        return min(rounds + drafts, self.state.target - self.generated)

    def runs_in(self, step: int) -> bool:
        return step - self.first < len(self.starts)


class Cohort:
    def __init__(self, rules: Rules, forecast: Forecast, cost: AttentionCost) -> None:
        self.members: dict[int, Member] = {}  # by request, in order of admission
        self.ledger_steps = LEDGER_STEPS
        self.scheduled = 0  # ledger steps that have been scheduled
        self._committed = 0  # of those, the ones that have ended
        self._rules = rules
        self._forecast = forecast
        self._cost = cost
        self._k = rules.settings.num_speculative_tokens
        self._side = rules.settings.side_blocks or None
        self._runs_ahead = rules.settings.depth > 1
        self._finishing: dict[int, dict[int, Member]] = {}  # by step, and then by request
        self._finish_steps: list[int] = []  # a heap of its keys
        self._emitting: list[int] = []  # for each step in flight, the members that get tokens
        self.departures: list[Departure] = []  # for the next step to report
        self._joins = 0
        self._settled_at = 0, 0, 0  # what `settle` last saw, so that it can skip a repeated call
        self._positions = np.arange(0)  # a slice of it is quicker to make than a new range
        self._ledger = np.zeros((4, LEDGER_STEPS + 1), np.int64)
        self._context, self._new_blocks, self._accepted, self._longest = self._ledger
        self._context_at = self._context.data  # a memoryview is quicker for single items
        self._new_blocks_at = self._new_blocks.data

    def join(self, state: RequestState) -> bool:
        """Take in a decoder that sampled in the last batch. False if a step in flight will finish it."""
        generated = state.generated
        first_round = state.rounds
        if state.in_flight:
            generated += 1
            if state.computed >= state.prefill_end:  # a decode is in flight, and not its last prefill chunk
                first_round += 1
                if drafts := state.unverified_drafts:
                    generated += min(drafts, self._forecast.accepted(state.index, state.rounds, 1).item())
        left = state.target - generated
        if left <= 0:
            return False

        first = self.scheduled
        rounds = min(left, LEDGER_STEPS - first)
        if self._k:
            accepted, starts, finishes = self._speculative_rounds(state, generated, first_round, rounds)
            rounds = len(accepted)
            self._accepted[first : first + rounds] += accepted
        else:
            accepted = _NO_DRAFTS
            end = state.scheduled + rounds
            if end > len(self._positions):
                self._positions = np.arange(2 * end)
            starts = self._positions[state.scheduled : end]
            finishes = rounds == left
        held = state.allocation.num_blocks
        contexts = self._cost.reach(starts) if self._cost.windowed else starts
        last = first + rounds - 1 if finishes else LEDGER_STEPS
        member = Member(state, first, last, generated, first_round, held, starts, contexts, accepted)
        self.members[state.index] = member
        self._joins += 1

        totals = self._context[first : first + len(starts)]
        totals += contexts
        self._add_blocks_to_ledger(member, first, 1)
        if self._cost.skew:
            self._raise_longest(member)
        if last not in self._finishing:
            self._finishing[last] = {}
            heapq.heappush(self._finish_steps, last)
        self._finishing[last][state.index] = member
        return True

    def blocks_in(self, member: Member, rounds: int) -> int:
        """The length of a member's block table during the last of its first `rounds`."""
        if not rounds:
            return member.held
        starts = member.starts
        wanted = self._rules.decode_blocks(member.held, starts.item(rounds - 1 if rounds < len(starts) else -1))
        return wanted if wanted > member.held else member.held

    def _add_blocks_to_ledger(self, member: Member, step: int, sign: int) -> None:
        """Add to the ledger the blocks that a member takes from `step` on, or with a sign of -1 subtract them."""
        rules = self._rules
        done = step - member.first
        end = member.first + len(member.starts)
        if step >= end:
            return
        blocks = self.blocks_in(member, done + 1)
        before = self.blocks_in(member, done) if done else member.held
        self._new_blocks_at[step] += sign * (rules.footprint(blocks) - rules.footprint(before))
        if self._k or self._side:
            held = np.maximum(rules.decode_blocks(member.held, member.starts[done:]), blocks)
            if self._side:
                held = self._side.footprint(held)
            self._new_blocks[step + 1 : end] += sign * (held[1:] - held[:-1])
        else:  # it moves one position a step, so it takes blocks at even intervals
            runs_short = step + rules.steps_until_short(blocks, member.starts.item(done))
            self._new_blocks[runs_short : end : rules.stride * rules.block_size] += sign * rules.stride

    def _speculative_rounds(
        self, state: RequestState, generated: int, first_round: int, most_rounds: int
    ) -> tuple[Ints, Ints, bool]:
        """Accepted drafts by round, the start of each scheduled round, and whether those rounds finish it."""
        left = state.target - generated
        accepted = self._forecast.accepted(state.index, first_round, most_rounds)
        emitted = (accepted + 1).cumsum()
        last = int(emitted.searchsorted(left))
        accepted = accepted[: last + 1]
        emitted_before = emitted[: last + 1] - accepted - 1
        starts = emitted_before + (state.request.input_len + generated - 1)
        finishes = last < most_rounds
        if self._runs_ahead:
            # Each round is scheduled as if the one before accepted every draft. If drafts end it, one is wasted.
            wasted = finishes and left - emitted_before.item(-1) > 1
            starts = np.append(state.scheduled, (starts if wasted else starts[:-1]) + self._k + 1)
        return accepted, starts, finishes

    def _raise_longest(self, member: Member) -> None:
        contexts = member.contexts[self.scheduled - member.first :]
        longest = self._longest[self.scheduled : self.scheduled + len(contexts)]
        np.maximum(longest, contexts, out=longest)

    def withdraw(self, member: Member, blocks_taken: bool) -> int:
        """Bring a member's state up to date and drop it. `blocks_taken`: it has its blocks for the next step.

        Returns the tokens that a step in flight will give it, or 0 if it has no round in flight.
        """
        state = member.state
        del self.members[state.index]
        del self._finishing[member.last][state.index]
        now = self.scheduled
        done = now - member.first
        self.settle_blocks(member, done + blocks_taken)
        self._context[now : member.first + len(member.starts)] -= member.contexts[done:]
        self._add_blocks_to_ledger(member, now, -1)
        if self._k:
            self._accepted[now : member.first + len(member.accepted)] -= member.accepted[done:]
        if not done:
            return 0

        self._forecast.resume_at(state.index, member.first_round + done)
        in_flight = self.scheduled > self._committed
        self.departures.append(Departure(state.index, member.tokens(done), member.accepted[:done], in_flight))
        self._settle_tokens(member, done - in_flight)
        if not in_flight:
            return 0
        state.scheduled += 1 + self._k
        state.unverified_drafts = self._k
        state.in_flight = 1
        return 1 + (member.accepted.item(done - 1) if self._k else 0)

    def after_withdrawals(self) -> None:
        """Work out each step's longest context again, since a member cannot be subtracted from a maximum."""
        if self._cost.skew:
            self._longest[self.scheduled :] = 0
            for member in self.members.values():
                self._raise_longest(member)

    def settle_blocks(self, member: Member, rounds: int) -> None:
        """Record in its allocation the blocks that were taken for its first `rounds`."""
        allocation = member.state.allocation
        if (blocks := self.blocks_in(member, rounds)) > allocation.num_blocks:
            allocation.num_blocks = blocks

    def settle(self, blocks_taken: bool) -> None:
        """Bring every member's `generated` up to date for a rule or a policy to read, and its blocks if need be."""
        committed = self._committed
        if self._settled_at == (committed, self.scheduled + blocks_taken, self._joins):
            return
        self._settled_at = committed, self.scheduled + blocks_taken, self._joins
        for member in self.members.values():
            if (rounds := committed - member.first) > 0:
                member.state.generated = member.generated + (member.tokens(rounds) if self._k else rounds)
        if self._rules.reads_blocks:
            for member in self.members.values():
                self.settle_blocks(member, self.scheduled - member.first + blocks_taken)

    def _settle_tokens(self, member: Member, rounds: int) -> None:
        state = member.state
        state.generated = member.generated + member.tokens(rounds)
        state.computed = state.scheduled = state.request.input_len + state.generated - 1
        state.rounds = member.first_round + rounds
        state.drafts = self._k

    def restart_ledger(self) -> None:
        """Start again at step 0, with no members. A step in flight keeps its entry."""
        self._ledger[:, 0] = self._ledger[:, self._committed]
        self.scheduled -= self._committed
        self._committed = 0
        self._ledger[:, self.scheduled :] = 0
        self._finishing.clear()
        self._finish_steps.clear()

    def decoders(self) -> int:
        """Members that the next step holds. One whose last token is sure to be in flight is left out."""
        if self._runs_ahead and (ending := self._finishing.get(self.scheduled - 1)):
            return len(self.members) - sum(not member.runs_in(self.scheduled) for member in ending.values())
        return len(self.members)

    def new_blocks(self) -> int:
        """The blocks that members must take for the next step."""
        blocks: int = self._new_blocks_at[self.scheduled]
        return blocks

    def next_rows(self) -> CohortRows | None:
        """The next step's rows. None if there are none, and no departure to report either."""
        decoders = self.decoders() if self._runs_ahead else len(self.members)
        if not decoders and not self.departures:
            return None
        longest = self._longest.item(self.scheduled) if self._cost.skew else 0
        return CohortRows(decoders, self._context_at[self.scheduled], longest)

    def schedule(self) -> None:
        """The next step is now in flight."""
        ending = len(self._finishing.get(self.scheduled - 1, ())) if self._runs_ahead else 0
        self._emitting.append(len(self.members) - ending)
        self.scheduled += 1

    def steady_steps(self, available: int, most: int = _LONGEST_RUN) -> SteadySteps | None:
        """The steps that can be scheduled before a member finishes, or they need more than `available` blocks."""
        while not self._finishing.get(self._finish_steps[0]):
            self._finishing.pop(heapq.heappop(self._finish_steps), None)
        first = self.scheduled
        end = min(self._finish_steps[0] + 1, first + most, self.ledger_steps)
        if sum(self._new_blocks_at[first:end]) > available:
            end = first + bisect_right(list(accumulate(self._new_blocks_at[first:end])), available)
        if end <= first:
            return None
        longests = self._longest[first:end].tolist() if self._cost.skew else ()
        return SteadySteps(self._context_at[first:end].tolist(), longests)

    def skip(self, steps: int) -> int:
        """Count `steps` more as scheduled. Returns the new blocks that they need."""
        first = self.scheduled
        self.scheduled += steps
        return sum(self._new_blocks_at[first : self.scheduled])

    def commit(self, steps: int) -> tuple[CohortOutput, Sequence[RequestState]]:
        """End the oldest `steps` in flight. Returns their output, and who finishes, in order of admission."""
        first = self._committed
        self._committed += steps
        accepted = sum(self._accepted.data[first : self._committed]) if self._k else 0
        if not self.departures and self._committed - 1 not in self._finishing:
            return CohortOutput(self._emitting.pop(0), accepted, (), bool(self.members)), ()
        departures = self.departures
        self.departures = []
        finished = []
        for member in self._finishing.pop(self._committed - 1, {}).values():
            state = member.state
            rounds = self._committed - member.first
            del self.members[state.index]
            self.settle_blocks(member, self.scheduled - member.first)
            self._settle_tokens(member, rounds)
            departures.append(Departure(state.index, state.generated - member.generated, member.accepted, True))
            finished.append(state)
        return CohortOutput(self._emitting.pop(0), accepted, departures, bool(self.members)), finished
