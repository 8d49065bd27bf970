"""One of the data-parallel engines that share their experts. `rank_group.py` steps them together."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from sim.core.records import RankShare, StepCost
from sim.core.settings import EngineSettings
from sim.engine.base import OnFinish, Parts, ReplicaBase
from sim.engine.flight import Flight, Timeline
from sim.engine.stages import StageGraph

_NEVER = -1
_NO_COST = StepCost(0, 0, 0, 0, 0, 0, 0, 0, 0)


class GroupStep(Timeline, eq=False):
    """A step of all ranks, or a run of steps. Each links to the next, for the ranks that sleep through them."""

    number: int  # of its last step, once it has ended
    launched: list[tuple["Rank", Flight]]  # the batches that were scheduled for it, and not just repeated
    start_ns: int = 0
    exposed_host_ns: int = 0  # of the slowest host's time, the part that did not pass during the step before
    experts_ns: int = 0
    following: "GroupStep | None" = None

    @classmethod
    def blank(cls, number: int) -> "GroupStep":
        return cls(_NO_COST, 0, (), ends=[], delivery=None, durations=None, number=number, launched=[])


class Group(NamedTuple):
    """What a rank needs from its group."""

    experts_ns: Callable[[int], int]  # the experts' time that is in the price of a batch of so many tokens
    notify: Callable[[], None]


class Rank(ReplicaBase):
    """While its batches would only repeat, it gives the group their prices in advance, and makes no passes."""

    def __init__(
        self, index: int, settings: EngineSettings, graph: StageGraph, parts: Parts, on_finish: OnFinish, group: Group
    ) -> None:
        super().__init__(index, settings, graph, parts, on_finish)
        self._group = group
        self.needs_pass = False  # its scheduler has something to look at
        self.last_step = _NEVER  # the group's step with which its oldest flight ends

        # Its work in the group's coming steps. With no `own_ns` left, it runs a dummy batch.
        self.tokens = 0
        self.host_ns = 0
        self.own_ns: list[int] = []  # for each step: its GPU's time, without the shared experts

        self._first: GroupStep | None = None  # the group's step with which its oldest flight starts
        self._prices: list[int] = []  # of each step that its flights stand for, and of the repeats after them

    def notify(self) -> None:
        self.needs_pass = True
        self._group.notify()

    def _is_skipping(self) -> bool:
        return len(self._prices) > len(self.in_flight)

    def schedule(self, step: GroupStep) -> None:
        if self._is_skipping():
            self.end_steps(step.number - self.settings.depth)
        self._tell_scheduler()
        scheduler = self.parts.scheduler
        if batch := scheduler.schedule():
            for observer in self.parts.batch_observers:
                observer.on_schedule(self.steps + len(self.in_flight), batch, scheduler.usage())
            self._launch(Flight(self.parts.cost_model.price(batch), 0, (), [], None, None, batch), step)
        else:
            self.needs_pass = False
        self._after_pass()
        if batch and self.repeats and not batch.decodes and (steady := self.repeats.find()):
            prices = self.repeats.price(steady)
            self._add_prices(prices)
            self.last_step += len(prices)
            self.needs_pass = False

    def _launch(self, flight: Flight, step: GroupStep) -> None:
        """The flight's times are filled in when it ends."""
        if not self.in_flight:
            self._first = step
            self.last_step = step.number
        self.in_flight.append(flight)
        step.launched.append((self, flight))
        cost = flight.cost
        self.tokens = cost.decode_rows + cost.prefill_rows
        self.host_ns = cost.host_ns
        self._add_prices([cost.host_ns + cost.gpu_ns])

    def _add_prices(self, prices: list[int]) -> None:
        self._prices += prices
        not_own_ns = self.host_ns + self._group.experts_ns(self.tokens)
        self.own_ns += [price - not_own_ns for price in prices]

    def end_steps(self, last: int) -> None:
        """End its oldest flight, which stands for the group's steps up to that one."""
        flight = self.in_flight[0]
        cost = flight.cost
        priced_experts_ns = self._group.experts_ns(cost.decode_rows + cost.prefill_rows)
        first = step = self._first
        assert first
        durations = []
        spared_ns = hidden_host_ns = 0
        while step and step.number <= last:
            flight.ends = step.ends
            assert step.durations
            durations += step.durations
            if priced_experts_ns > step.experts_ns:
                spared_ns += (priced_experts_ns - step.experts_ns) * len(step.durations)
            if cost.host_ns > step.exposed_host_ns:
                hidden_host_ns += (cost.host_ns - step.exposed_host_ns) * len(step.durations)
            step = step.following

        steps = len(durations)
        first_step_ns = self._prices[0] - priced_experts_ns + first.experts_ns
        flight.cost = replace(cost, base_ns=first_step_ns - cost.host_ns - cost.vision_ns - cost.draft_ns)
        flight.scheduled_ns = first.scheduled_ns
        flight.previous_ends = first.previous_ends
        flight.durations = durations
        flight.share = RankShare(sum(self._prices[:steps]), spared_ns, hidden_host_ns)

        behind = len(self.in_flight) - 1  # a later flight now belongs to the step after `last`
        self._prices = self._prices[steps : steps + behind]
        self._first = step if behind else None
        self.last_step = last + 1 if behind else _NEVER
        self.own_ns.clear()
        self.needs_pass = True
        self.commit(first.start_ns)
