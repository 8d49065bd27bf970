"""A request inside the built-in scheduler."""

from msgspec.structs import replace

from sim.core.records import Request
from sim.kv.pool import Allocation

NO_SLOT = -1
NEVER = -2


class RequestState:
    """`computed` and `generated` count only steps that have ended. `scheduled` counts those in flight too.

    A decoder with nothing in flight has `scheduled == computed == input_len + generated - 1`.
    """

    __slots__ = (
        "allocation",
        "computed",
        "drafts",
        "generated",
        "in_flight",
        "index",
        "length_limit",
        "preempted",
        "prefill_end",
        "request",
        "rounds",
        "sampled_in",
        "scheduled",
        "slot",
        "taken_in",
        "target",
        "unverified_drafts",
    )

    def __init__(self, request: Request, target: int, length_limit: int, allocation: Allocation) -> None:
        self.request = request
        self.index = request.index
        self.target = target  # tokens to generate on this replica
        self.length_limit = length_limit  # for its drafts and their blocks
        self.allocation = allocation
        self.taken_in = False  # it has left the queue of arrivals
        self.slot = NO_SLOT
        self.computed = 0  # tokens whose KV is in the cache
        self.scheduled = 0  # as if every draft in flight were accepted
        self.generated = 0
        self.prefill_end = request.input_len  # after a preemption, the output so far too
        self.in_flight = 0  # chunks
        self.unverified_drafts = 0
        self.drafts = 0  # proposed for its next step
        self.rounds = 0  # decode steps that have ended
        self.sampled_in = NEVER  # the latest batch in which it samples
        self.preempted = False  # at any time so far

    def view(self) -> Request:
        """The request as a policy sees it now."""
        return replace(self.request, generated=self.generated) if self.generated else self.request
