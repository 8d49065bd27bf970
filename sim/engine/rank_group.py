"""Data-parallel engines that share their experts, and so step together.

A step starts when every rank's host is ready, and ends for all at once. It takes the slowest rank's own part, and the
experts' time for the tokens of all ranks. A rank with nothing to run has a dummy batch of one token.
"""

import functools
from collections import deque
from collections.abc import Sequence

from simpy import Environment

from sim.core.protocols import SharedExperts
from sim.core.records import StepCost
from sim.core.settings import EngineSettings
from sim.core.violations import SchedulerOverdue
from sim.engine.base import OnFinish, Parts
from sim.engine.clock import ADMISSION, Mailbox, Process, at, now_ns
from sim.engine.rank import Group, GroupStep, Rank
from sim.engine.skipping import StepSkipper
from sim.engine.stages import StageGraph


class RankGroup:
    """Admission, the worker and the allocator are SimPy processes, as in a `Replica`. Each serves every rank."""

    def __init__(
        self,
        env: Environment,
        first_index: int,
        settings: EngineSettings,
        graph: StageGraph,
        parts: Sequence[Parts],
        experts: SharedExperts,
        on_finish: OnFinish,
    ) -> None:
        self._experts_ns = functools.lru_cache(8192)(experts.shared_experts_ns)
        priced_experts_ns = functools.lru_cache(8192)(lambda tokens: self._experts_ns(tokens * len(parts)))
        group = Group(experts_ns=priced_experts_ns, notify=self._notify)
        self.ranks = [Rank(n, settings, graph, own, on_finish, group) for n, own in enumerate(parts, first_index)]
        self._env = env
        self._graph = graph
        self._depth = settings.depth
        self._in_flight: deque[GroupStep] = deque()
        self._next = GroupStep.blank(0)
        self._now_ns = 0  # when admission was last woken
        self._waking = False

        # The rank and the stage that are running now, to report with an error.
        self._rank = self.ranks[0]
        self._stage = "scheduler"

        self._phase = ADMISSION + first_index
        self._wake = Mailbox(env, self._phase)
        self._ended = Mailbox(env)
        self._inbox = Mailbox(env, then=(self._ended, self._wake))
        self._skipper = StepSkipper(env, self._in_flight, self._inbox, len(graph.names) - 1)
        self._admitting = env.process(self._guarded(self._admission()))
        env.process(self._guarded(self._worker()))
        env.process(self._guarded(self._allocator()))

    def _admission(self) -> Process:
        while True:
            yield self._wake.message
            yield at(self._env, self._now_ns, self._phase)
            self._waking = False
            while len(self._in_flight) < self._depth and (busy := self._schedule()):
                self._launch(busy)

    def _schedule(self) -> list[Rank]:
        """Returns the ranks that have a real batch."""
        for rank in self.ranks:
            if rank.needs_pass:
                self._rank = rank
                rank.schedule(self._next)
        return [rank for rank in self.ranks if rank.own_ns]

    def _launch(self, busy: list[Rank]) -> None:
        step = self._next
        self._next = step.following = GroupStep.blank(step.number + 1)
        dummies = len(self.ranks) - len(busy)
        step.experts_ns = self._experts_ns(sum([rank.tokens for rank in busy]) + dummies)
        host_ns = max([rank.host_ns for rank in busy])
        gpu_ns = max([rank.own_ns.pop(0) for rank in busy]) + step.experts_ns
        step.cost = StepCost(host_ns, 0, gpu_ns, 0, 0, 0, 0, 0, 0)  # only the last stage's end is common to all

        step.scheduled_ns = self._now_ns
        step.previous_ends = self._in_flight[-1].ends if self._in_flight else self._graph.idle
        step.ends = self._graph.ends(step.cost, step.scheduled_ns, step.previous_ends)
        step.start_ns = max(step.scheduled_ns, step.previous_ends[-1])
        step.exposed_host_ns = max(0, step.ends[0] - step.start_ns)
        self._in_flight.append(step)
        if all(rank.own_ns for rank in self.ranks if rank.in_flight):  # every rank only repeats its batch
            slowest_ns = map(max, zip(*[rank.own_ns for rank in busy]))
            self._skipper.begin(self._now_ns, [host_ns + own_ns + step.experts_ns for own_ns in slowest_ns])
        step.delivery = self._inbox.put(step, step.ends[-1])

    def _worker(self) -> Process:
        stages = [self._graph.names[place] for place in self._graph.executed]
        while True:
            step = yield self._inbox.message
            step.delivery = None  # breaks a reference cycle
            for rank, flight in step.launched:
                self._rank = rank
                for stage in stages:
                    self._stage = stage
                    if stage != "vision" or flight.batch.images:
                        flight.output = rank.parts.executor.run(stage, flight.batch)
            self._stage = "scheduler"

    def _allocator(self) -> Process:
        while True:
            step = yield self._ended.message
            self._waking = True
            self._now_ns = step.ends[-1]
            self._in_flight.popleft()
            if step.durations:
                self._count_skipped(step, step.durations)
            else:
                step.durations = [self._now_ns - step.start_ns]
            for rank in self.ranks:
                if rank.last_step == step.number:
                    self._rank = rank
                    rank.end_steps(step.number)

    def _count_skipped(self, run: GroupStep, durations: list[int]) -> None:
        skipped = len(durations) - 1
        for step in (run, *self._in_flight, self._next):
            step.number += skipped
        for rank in self.ranks:
            del rank.own_ns[:skipped]
        for behind in self._in_flight:  # it was scheduled when the run's last step began
            behind.scheduled_ns = self._now_ns - durations[-1]
            behind.previous_ends = run.ends
            behind.start_ns = self._now_ns

    def _notify(self) -> None:
        """The ranks' schedulers look now if all are idle, or else when the group's step ends."""
        if self._in_flight:
            self._skipper.cut_short()
        elif not self._waking:
            self._waking = True
            self._now_ns = now_ns(self._env)
            self._wake.put(None, self._now_ns)

    def _guarded(self, process: Process) -> Process:
        try:
            yield from process
        except (Exception, SchedulerOverdue) as error:
            raise self._rank.stopped_by(error, self._stage, self._env.active_process is self._admitting) from error
