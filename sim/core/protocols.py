"""The four parts of an engine, and their optional abilities."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sim.core.records import (
    Batch,
    BlockTable,
    CohortOutput,
    Departure,
    KvLoad,
    KvReceipt,
    Record,
    Request,
    Step,
    StepCost,
    StepOutput,
    Usage,
)

Ints = NDArray[np.int64]
Length = TypeVar("Length", int, Ints)
"""One length, or one for each coming round."""


class Scheduler(Protocol):
    def add(self, request: Request) -> None: ...

    def abort(self, request: int) -> bool:
        """Drop a request and free all that it holds, even if it is in a batch in flight. False if it is not dropped."""

    def schedule(self) -> Batch | None:
        """The next step, or None if nothing can run. Earlier batches may still be in flight."""

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        """Apply the output of the oldest batch in flight. Returns the requests that finish."""

    def usage(self) -> Usage: ...


class CostModel(Protocol):
    def price(self, batch: Batch) -> StepCost: ...

    def price_repeats(self, batch: Batch, steps: "SteadySteps") -> tuple[list[int], list[int]]:
        """For each of `steps`, its whole time and, if the batch has a prefill, that of the prefill's attention."""


class SharedExperts(Protocol):
    """The time of experts that data-parallel engines share. A batch's price assumes as many tokens on every rank."""

    def shared_experts_ns(self, group_tokens: int) -> int: ...


class Executor(Protocol):
    def start(self, profile_blocks: int, blocks: int) -> None:
        """Make the caches at the profile run's size, then give them their real size."""

    def run(self, stage: str, batch: Batch) -> StepOutput | None:
        """Do one stage's work. A step's last stage returns its output."""

    def finish(self, request: int) -> None:
        """The request has ended, and no batch in flight holds it."""

    def export_kv(self, request: int, blocks: Sequence[int]) -> object:
        """Give up a request, with a copy of these blocks, for another replica's `import_kv`."""

    def import_kv(self, request: int, exported: object) -> None:
        """Take over a request. Its KV is written when a batch lists its receipt."""


class Observer(Protocol):
    def on_step(self, step: Step) -> None: ...


class BatchObserver(Observer, Protocol):
    """An observer that sees each batch before it runs, and may stop the engine by raising `Halt`."""

    def on_add(self, request: int) -> None:
        """The request is about to be given to this replica's scheduler."""

    def on_abort(self, number: int, request: int) -> None:
        """The scheduler has dropped the request, before its step of this number."""

    def on_schedule(self, number: int, batch: Batch, usage: Usage) -> None: ...


class CanTransferKv(Protocol):
    """A scheduler that can serve with prefill and decode on separate replicas."""

    def reserve(self, request: Request) -> BlockTable | None:
        """Set aside a slot and blocks for a prompt that another replica will compute. None if there is no room."""

    def hand_over(self, request: int) -> tuple[BlockTable, int]:
        """Give up a finished prefill. Returns the blocks that hold its KV, and the number of its drafts."""

    def receive(self, receipt: KvReceipt) -> None:
        """Have the next batch write KV that has arrived."""

    def resume(self, request: int, drafts: int) -> None:
        """Start to decode a reserved request, whose prompt and first token are done."""


class CanLoadKv(Protocol):
    """A scheduler with a tier of KV in host memory."""

    def take_loads(self) -> Sequence[KvLoad]:
        """The loads that have started since the last call."""

    def loaded(self, request: int) -> None:
        """The load has ended. The request may have been aborted since it began."""


class SteadySteps(Record, frozen=True):
    """`CohortRows.context` and `CohortRows.longest` for each of some coming steps."""

    contexts: Sequence[int]
    longests: Sequence[int]  # empty if the cost model does not need them


class CanFastForward(Protocol):
    """A scheduler that can tell when its next passes would only repeat its last batch."""

    def steady_steps(self, batch: Batch) -> SteadySteps | None:
        """The passes that would repeat the last batch if no request arrived. A prefill moves on by equal chunks."""

    def stays_steady(self, batch: Batch, request: Request) -> bool:
        """Whether adding this request would leave those passes as they are."""

    def commit_cohort(self, batch: Batch, steps: int) -> CohortOutput:
        """Take the oldest batch in flight as `steps` steps. Its `update` follows."""

    def unreported_departures(self) -> Sequence[Departure]:
        """The departures of decoders that were aborted after the last step, so that no step reported them."""


class Forecast(Protocol):
    """An executor whose results are known in advance."""

    def accepted(self, request: int, first_round: int, rounds: int) -> Ints:
        """The drafts that the request will have accepted in each of these rounds, given a full draft."""

    def resume_at(self, request: int, next_round: int) -> None:
        """The request has left the cohort. Its next chunk is for round `next_round`."""


class AttentionCost(Protocol):
    """How a cost model sums up its decoders' contexts."""

    windowed: bool
    skew: float  # 0 if the longest context does not matter

    def reach(self, context: Length) -> Length:
        """Keys that a query at `context` reads, averaged over layers."""
