"""Data-parallel engines that share their experts, and so step together.

A step starts when every rank's host is ready, and ends for all at once. It takes the slowest rank's own part, and the
experts' time for the tokens of all ranks. A rank with nothing to run has a dummy batch of one token.
"""

import functools
from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace
from simpy import Environment

from sim.core.protocols import SharedExperts, SteadySteps
from sim.core.records import StepCost
from sim.core.settings import EngineSettings
from sim.core.violations import SchedulerOverdue
from sim.engine.base import OnFinish, Parts
from sim.engine.clock import ADMISSION, Mailbox, Process, at, now_ns
from sim.engine.flight import Flight, Timeline
from sim.engine.rank import Offer, Rank
from sim.engine.skipping import Stretcher
from sim.engine.stages import StageGraph


class GroupFlight(Timeline, eq=False):
    members: list[tuple[Rank, Flight]]  # the ranks that have real batches


class RankGroup:
    """It has the processes of a `Replica`, and each serves every rank."""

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
        self.ranks = [
            Rank(index, settings, graph, own, on_finish, self._notify) for index, own in enumerate(parts, first_index)
        ]
        self._env = env
        self._graph = graph
        self._depth = settings.depth
        self._experts_ns = functools.lru_cache(8192)(experts.shared_experts_ns)
        self._in_flight: deque[GroupFlight] = deque()
        self._now_ns = 0  # when admission was last woken
        self._waking = False
        self._serving = self.ranks[0]  # the rank that an error now would belong to

        self._phase = ADMISSION + first_index
        self._wake = Mailbox(env, self._phase)
        self._ended = Mailbox(env)
        self._inboxes = {place: Mailbox(env) for place in graph.executed[:-1]}
        self._inboxes[graph.executed[-1]] = Mailbox(env, then=(self._ended, self._wake))  # it ends the step
        self._stretcher = Stretcher(env, self._in_flight, self._inboxes[graph.base], graph.base)
        self._admitting = env.process(self._guarded("scheduler", self._admission()))
        env.process(self._guarded("scheduler", self._allocator()))
        for place, following in zip(graph.executed, [*graph.executed[1:], None]):
            env.process(self._guarded(graph.names[place], self._stage(place, following)))

    def _admission(self) -> Process:
        while True:
            yield self._wake.message
            yield at(self._env, self._now_ns, self._phase)
            self._waking = False
            while len(self._in_flight) < self._depth and (offers := self._offers()):
                self._launch(offers)

    def _offers(self) -> list[Offer]:
        offers = []
        for rank in self.ranks:
            if rank.awake:
                self._serving = rank
                if offer := rank.offer():
                    offers.append(offer)
        return offers

    def _launch(self, offers: list[Offer]) -> None:
        graph = self._graph
        now = self._now_ns
        surplus_ns = self._surplus_ns(offers)
        cost = _slowest(offers, surplus_ns)
        previous_ends = self._in_flight[-1].ends if self._in_flight else graph.idle
        flight = GroupFlight(cost, now, previous_ends, graph.ends(cost, now, previous_ends), None, None, [])
        for offer, surplus in zip(offers, surplus_ns):
            flight.members.append((offer.rank, offer.rank.launch(offer, flight, surplus)))
        self._in_flight.append(flight)
        if len(self._in_flight) == self._depth:
            self._skip_ahead(offers, surplus_ns)
        first = graph.executed[0] if any(offer.batch.images for offer in offers) else graph.base
        flight.delivery = self._inboxes[first].put(flight, flight.ends[first])

    def _stage(self, place: int, following: int | None) -> Process:
        name = self._graph.names[place]
        while True:
            flight = yield self._inboxes[place].message
            flight.delivery = None  # it refers back to the flight
            for self._serving, own in flight.members:
                if name != "vision" or own.batch.images:
                    own.output = self._serving.parts.executor.run(name, own.batch)
            if following:
                self._inboxes[following].put(flight, flight.ends[following])

    def _allocator(self) -> Process:
        previous_end_ns = 0
        while True:
            flight = yield self._ended.message
            self._waking = True
            self._in_flight.popleft()
            for self._serving, _ in flight.members:
                self._serving.end_step(previous_end_ns)
            self._now_ns = previous_end_ns = flight.ends[-1]

    def _surplus_ns(self, offers: list[Offer]) -> list[int]:
        """For each offer: the experts' time in its price, less the time that they take for the tokens of all."""
        ranks = len(self.ranks)
        tokens = [offer.cost.decode_rows + offer.cost.prefill_rows for offer in offers]
        together_ns = self._experts_ns(sum(tokens) + ranks - len(offers))
        return [self._experts_ns(own * ranks) - together_ns for own in tokens]

    def _skip_ahead(self, offers: list[Offer], surplus_ns: list[int]) -> None:
        """Stretch the oldest flight over the steps in which every rank would only repeat its batch."""
        if len(self._in_flight[0].members) != len(offers) or any(offer.batch.decodes for offer in offers):
            return
        found = []
        for rank, _, _ in offers:
            if not (steady := rank.repeats and rank.repeats.find()):
                return
            found.append(steady)
        steps = min(len(steady.contexts) for steady in found)
        host_ns = self._in_flight[-1].cost.host_ns
        by_rank = []
        for (rank, _, cost), steady, surplus in zip(offers, found, surplus_ns):
            assert rank.repeats
            prices = rank.repeats.price(SteadySteps(steady.contexts[:steps], steady.longests[:steps]))
            rank.expect(prices)
            shift_ns = host_ns - cost.host_ns - surplus
            by_rank.append([price + shift_ns for price in prices])
        self._stretcher.begin(self._now_ns, [max(totals) for totals in zip(*by_rank)])

    def _notify(self) -> None:
        """The ranks' schedulers look now if all are idle, or else when the group's step ends."""
        if self._in_flight:
            self._stretcher.cut_short()
        elif not self._waking:
            self._waking = True
            self._now_ns = now_ns(self._env)
            self._wake.put(None, self._now_ns)

    def _guarded(self, stage: str, process: Process) -> Process:
        try:
            yield from process
        except (Exception, SchedulerOverdue) as error:
            raise self._serving.stopped_by(error, stage, self._env.active_process is self._admitting) from error


def _slowest(offers: list[Offer], surplus_ns: list[int]) -> StepCost:
    """The group's step: the slowest host, and then the slowest GPU."""
    gpu_ns = [offer.cost.gpu_ns - surplus for offer, surplus in zip(offers, surplus_ns)]
    slowest = gpu_ns.index(max(gpu_ns))
    cost = offers[slowest].cost
    host_ns = max(offer.cost.host_ns for offer in offers)
    return replace(cost, host_ns=host_ns, base_ns=cost.base_ns - surplus_ns[slowest])
