"""A step between its scheduling and its end."""

from collections.abc import Sequence

from simpy import Event

from sim.core.records import Batch, CohortOutput, Step, StepCost, StepOutput, Usage


class Flight:
    __slots__ = (
        "batch",
        "cost",
        "delivery",
        "durations",
        "ended_requests",
        "ends",
        "output",
        "previous_ends",
        "scheduled_ns",
    )
    delivery: Event  # to its first stage
    output: StepOutput  # from its last

    def __init__(
        self, batch: Batch, cost: StepCost, scheduled_ns: int, previous_ends: Sequence[int], ends: list[int]
    ) -> None:
        self.batch = batch
        self.cost = cost
        self.scheduled_ns = scheduled_ns
        self.previous_ends = previous_ends
        self.ends = ends  # of each stage; the host's is first
        self.durations: list[int] | None = None  # of each step, if it stands for a run of them
        self.ended_requests: tuple[int, ...] = ()  # ended while it was in flight, so it may still hold them

    def as_step(
        self,
        replica: int,
        number: int,
        previous_end_ns: int,
        cohort: CohortOutput | None,
        usage: Usage,
        finished: Sequence[int],
    ) -> Step:
        scheduled_ns = self.scheduled_ns
        start_ns = scheduled_ns if scheduled_ns > previous_end_ns else previous_end_ns
        end_ns = self.ends[-1]
        exposed_host_ns = self.ends[0] - start_ns
        hidden_host_ns = self.cost.host_ns - (exposed_host_ns if exposed_host_ns > 0 else 0)
        return Step(
            replica,
            number,
            self.batch,
            self.cost,
            self.output,
            cohort,
            usage,
            finished,
            scheduled_ns,
            start_ns,
            end_ns,
            self.durations or (end_ns - start_ns,),
            hidden_host_ns,
            self.previous_ends,
        )
