"""One of the data-parallel engines that share their experts. `rank_group.py` steps them together."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sim.core.records import Batch, RankShare, StepCost
from sim.core.settings import EngineSettings
from sim.engine.base import OnFinish, Parts, ReplicaBase
from sim.engine.flight import Flight, Timeline
from sim.engine.stages import StageGraph


class Offer(NamedTuple):
    """What a rank brings to the group's next step."""

    rank: "Rank"
    batch: Batch
    cost: StepCost


class Rank(ReplicaBase):
    def __init__(
        self,
        index: int,
        settings: EngineSettings,
        graph: StageGraph,
        parts: Parts,
        on_finish: OnFinish,
        notify_group: Callable[[], None],
    ) -> None:
        super().__init__(index, settings, graph, parts, on_finish)
        self._notify_group = notify_group
        self.awake = False  # something has changed since its scheduler last had nothing to run
        self._timelines: deque[Timeline] = deque()  # the group's, for each of its own steps in flight
        self._prices: list[int] = []  # of each of those steps, and then of each that would repeat the newest
        self._surplus: deque[int] = deque()  # for each in flight: the experts' time in its price, less their real time

    def notify(self) -> None:
        self.awake = True
        self._notify_group()

    def _is_skipping(self) -> bool:
        return bool(self._timelines and self._timelines[0].durations)

    def offer(self) -> Offer | None:
        """None if it will run a dummy batch."""
        scheduler = self.parts.scheduler
        batch = scheduler.schedule()
        if batch:
            for observer in self.parts.batch_observers:
                observer.on_schedule(self.steps + len(self.in_flight), batch, scheduler.usage())
        else:
            self.awake = False
        if self.after_scheduling:
            self.after_scheduling()
        return Offer(self, batch, self.parts.cost_model.price(batch)) if batch else None

    def launch(self, offer: Offer, timeline: Timeline, surplus_ns: int) -> Flight:
        cost = offer.cost
        self._timelines.append(timeline)
        self._prices.append(cost.host_ns + cost.gpu_ns)
        self._surplus.append(surplus_ns)
        if surplus_ns:
            cost = replace(cost, base_ns=cost.base_ns - surplus_ns)
        flight = Flight(cost, timeline.scheduled_ns, timeline.previous_ends, timeline.ends, None, None, offer.batch)
        self.in_flight.append(flight)
        return flight

    def expect(self, prices: Sequence[int]) -> None:
        """Its steps in flight may come to stand for these repeats too."""
        self._prices.extend(prices)

    def end_step(self, previous_end_ns: int) -> None:
        timeline = self._timelines.popleft()
        flight = self.in_flight[0]
        flight.ends = timeline.ends
        flight.durations = timeline.durations
        steps = len(timeline.durations) if timeline.durations else 1
        priced_ns = sum(self._prices[:steps])
        self._prices = self._prices[steps : steps + len(self._timelines)]
        flight.share = RankShare(timeline.cost, priced_ns, steps * max(0, self._surplus.popleft()))
        self.awake = True
        self.commit(previous_end_ns)
