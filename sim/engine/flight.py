"""A step between its scheduling and its end."""

from collections.abc import Sequence

from msgspec import Struct
from simpy import Event

from sim.core.records import Batch, CohortOutput, RankShare, Step, StepCost, StepOutput, Usage


class Timeline(Struct, eq=False):
    """When a step's stages end."""

    cost: StepCost
    scheduled_ns: int
    previous_ends: Sequence[int]
    ends: list[int]  # of each stage; the host's is first
    delivery: Event | None  # the event that hands it to its first stage, until that has happened
    durations: list[int] | None  # of each step, if it stands for a run of them


class Flight(Timeline, eq=False):
    """A batch in flight, with its times."""

    batch: Batch
    output: StepOutput | None = None  # from its last stage
    ended_requests: tuple[int, ...] = ()  # ended while it was in flight, so it may still hold them
    share: RankShare | None = None

    def as_step(
        self,
        replica: int,
        number: int,
        previous_end_ns: int,
        cohort: CohortOutput | None,
        usage: Usage,
        finished: Sequence[int],
    ) -> Step:
        assert self.output
        scheduled_ns = self.scheduled_ns
        start_ns = scheduled_ns
        end_ns = self.ends[-1]
        hidden_host_ns = 0
        if previous_end_ns > scheduled_ns:
            start_ns = previous_end_ns
            hidden_host_ns = self.cost.host_ns - max(0, self.ends[0] - start_ns)
        durations = self.durations or (end_ns - start_ns,)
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
            durations,
            self.share.hidden_host_ns if self.share else hidden_host_ns * len(durations),
            self.previous_ends,
            self.share,
        )
