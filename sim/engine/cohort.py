"""Decoders that advance together, at a cost that does not grow with their number.

In timing mode a decoder's whole future follows from its acceptance draws. On joining, it adds its context and its
blocks for each coming step to a ledger, so the totals of any step, or of a run of steps, are a look-up. The cohort
decides nothing: the policy says which blocks a member wants, and the scheduler takes members out again, to be
stepped one by one, whenever they might not all be served.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.engine.policies import Policy
from sim.engine.request import Request

Ints = NDArray[np.int64]
_LONGEST_RUN = 256  # steps priced ahead, which an arrival may make wasted work
Forecast = Callable[[Request], Ints]
"""The drafts that a request will have accepted in each coming round, for at least as long as it runs."""


class _Member(NamedTuple):
    end: int  # the step after its last
    order: int
    request: Request
    computed: Ints  # before each round
    blocks: Ints  # held in each round
    accepted: Ints | None


class Cohort:
    def __init__(
        self,
        policy: Policy,
        forecast: Forecast,
        tally: Callable[[Ints], None],
        reach: Callable[[Any], Any] | None,
        skew: float,
    ) -> None:
        self.size = 0
        self.held = 0  # blocks that members have been given
        self._policy, self._forecast, self._tally, self._reach, self._skew = policy, forecast, tally, reach, skew
        self._members: dict[Request, _Member] = {}  # in order of admission
        self._ends: list[_Member] = []  # a heap; one that was withdrawn stays until it surfaces
        self._joined = 0
        self._step = self._origin = self._now = 0  # the ledger starts at step `_origin`, and `_now` indexes it
        self._open_ledger(np.zeros((4, 1024), np.int64))

    def _open_ledger(self, ledger: Ints) -> None:
        self._ledger = ledger
        self._context, self._blocks, self._accepted, self._longest = ledger
        self._context_at, self._blocks_at = self._context.data, self._blocks.data  # quicker for single items

    def join(self, request: Request) -> None:
        left, accepted = request.target - request.generated, None
        if self._policy.k:
            accepted = self._forecast(request)
            emitted = (accepted + 1).cumsum()
            rounds = int(emitted.searchsorted(left)) + 1
            accepted = accepted[:rounds]
            computed = emitted[:rounds] - accepted + (request.computed - 1)
        else:
            rounds, computed = left, np.arange(request.computed, request.computed + left)
        blocks = self._policy.decode_blocks(request.blocks, computed)
        if blocks.item(0) < request.blocks:
            np.maximum(blocks, request.blocks, out=blocks)
        now = self._now
        if now + rounds >= len(self._context):
            live = self._ledger[:, now:]
            room = np.zeros((4, max(1024, 4 * rounds - live.shape[1])), np.int64)
            self._open_ledger(np.hstack([live, room])[:, : max(len(self._context), 4 * rounds)].copy())
            self._origin, self._now = self._step, 0
        self._joined += 1
        member = tuple.__new__(_Member, (self._step + rounds, self._joined, request, computed, blocks, accepted))
        self._members[request] = member
        heapq.heappush(self._ends, member)
        self._enter(np.add, computed, blocks, accepted)
        self.size += 1
        self.held += request.blocks

    def _enter(self, operation: np.ufunc, computed: Ints, blocks: Ints, accepted: Ints | None) -> None:
        """Add a member's remaining rounds to the ledger, or take them off."""
        steps = slice(self._now, self._now + len(computed))
        context = self._reach(computed) if self._reach else computed
        operation(view := self._context[steps], context, view)
        operation(view := self._blocks[steps], blocks, view)
        if accepted is not None:
            operation(view := self._accepted[steps], accepted, view)
        if self._skew and operation is np.add:
            np.maximum(view := self._longest[steps], context, out=view)

    def withdraw_last(self) -> Request:
        """Settle the latest member to the present, and hand it back."""
        request, member = self._members.popitem()
        done = len(member.computed) - (member.end - self._step)
        accepted = None if member.accepted is None else member.accepted[done:]
        self._enter(np.subtract, member.computed[done:], member.blocks[done:], accepted)
        self._leave(member, done, int(member.computed[done]))
        if self._skew:  # a maximum cannot be subtracted
            now = self._now
            self._longest[now:] = 0
            for other in self._members.values():
                context = other.computed[self._step - other.end :]
                view = self._longest[now : now + len(context)]
                np.maximum(view, self._reach(context) if self._reach else context, out=view)
        return request

    def _leave(self, member: _Member, rounds: int, computed: int) -> None:
        request = member.request
        request.generated += computed - request.computed
        request.computed = computed
        request.rounds += rounds
        if rounds:
            request.blocks = member.blocks.item(rounds - 1)
            if member.accepted is not None:
                self._tally(member.accepted[:rounds])
        self.size -= 1
        self.held -= request.blocks

    def blocks_due(self, steps: int = 1) -> int:
        """Blocks that members still need for the next `steps`."""
        wanted: int = self._blocks_at[self._now + steps - 1]
        return wanted - self.held

    def steady_run(self, available: int) -> tuple[list[int], list[int]]:
        """`context` for each step that can pass before a member finishes or wants more than `available` blocks."""
        while self._members.get((first := self._ends[0]).request) is not first:
            heapq.heappop(self._ends)
        now = self._now
        end = bisect_right(
            self._blocks_at, self.held + available, now, min(first.end - self._origin, now + _LONGEST_RUN)
        )
        return self._context_at[now:end].tolist(), self._longest[now:end].tolist() if self._skew else []

    def context(self) -> tuple[int, int]:
        """The members' total and longest context in the next step. The longest is kept only if it is priced."""
        now = self._now
        return self._context_at[now], self._longest.item(now) if self._skew else 0

    def accepted(self, steps: int) -> int:
        now = self._now
        return sum(self._accepted.data[now : now + steps])

    def advance(self, steps: int) -> list[Request]:
        """Move on by `steps`, whose blocks are paid for. Returns those that finish, in order of admission."""
        self._step += steps
        self._now += steps
        finished = []
        while self._ends and self._ends[0].end <= self._step:
            member = heapq.heappop(self._ends)
            request = member.request
            if self._members.get(request) is member:
                del self._members[request]
                self._leave(member, len(member.computed), request.spec.input_len + request.target - 1)
                finished.append(request)
        return finished
