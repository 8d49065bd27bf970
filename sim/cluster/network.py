"""The links that KV crosses. Transfers that share a link share its bandwidth, max-min fairly."""

import functools
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from simpy import Environment, Event

from sim.engine.clock import ARRIVAL, Mailbox, Process, now_ns

if TYPE_CHECKING:
    import networkx as nx


class _Transfer(NamedTuple):
    ends_at: float  # the reading of its route's meter at which it ends; before it starts, its size
    order: int
    done: Callable[[], None]


@dataclass(eq=False, slots=True)
class _Link:
    """One direction of an edge."""

    gb_s: float
    transfers: int = 0
    routes: dict["_Route", None] = field(default_factory=dict)  # that have transfers, as an ordered set

    # While the bandwidth is being shared out.
    room: float = 0.0
    unserved: int = 0


@dataclass(eq=False, slots=True)
class _Route:
    """Transfers over the same links have the same rate, so one meter serves any number of them."""

    links: tuple[_Link, ...]
    transfers: list[_Transfer] = field(default_factory=list)  # a heap
    meter: float = 0.0  # bytes that a transfer would have moved since the route was last empty
    rate: float = 0.0  # bytes a nanosecond, for each


class Network:
    def __init__(self, env: Environment, graph: "nx.Graph[str]") -> None:
        self._env = env
        self._graph = graph
        self._link = functools.cache(self._new_link)
        self._route_over = functools.cache(_Route)
        self._route = functools.cache(self._find_route)
        self._busy_routes: dict[_Route, None] = {}
        self._busy_links: dict[_Link, None] = {}
        self._sent: list[tuple[_Route, _Transfer]] = []  # in this instant
        self._alarm = Mailbox(env, ARRIVAL)
        self._next_alarm: Event | None = None
        self.process = env.process(self._carry())

    def _new_link(self, ends: tuple[str, str]) -> _Link:
        return _Link(self._graph.edges[ends]["gb_s"])

    def _find_route(self, source: int, target: int) -> _Route:
        import networkx as nx

        links = map(self._link, pairwise(nx.shortest_path(self._graph, f"engine {source}", f"engine {target}")))
        return self._route_over(tuple(link for link in links if link.gb_s < math.inf))

    def send(self, source: int, target: int, size: float, order: int, done: Callable[[], None]) -> None:
        """`order` settles which of the transfers that end in one instant is told first."""
        if not self._sent:
            if self._next_alarm:
                self._alarm.cancel(self._next_alarm)
            self._next_alarm = self._alarm.put(None, now_ns(self._env))
        self._sent.append((self._route(source, target), _Transfer(size, order, done)))

    def _carry(self) -> Process:
        settled_ns = 0
        while True:
            yield self._alarm.message
            elapsed = now_ns(self._env) - settled_ns
            settled_ns += elapsed
            ended = self._advance(elapsed)
            for route, transfer in sorted(self._sent, key=lambda sent: sent[1].order):
                self._start(route, transfer)
            self._sent.clear()
            self._next_alarm = None
            if self._busy_routes:
                self._next_alarm = self._alarm.put(None, settled_ns + math.ceil(self._share()))
            for transfer in sorted(ended, key=lambda transfer: transfer.order):
                transfer.done()

    def _advance(self, elapsed_ns: int) -> list[_Transfer]:
        """Returns the transfers that end."""
        ended = []
        for route in list(self._busy_routes):
            route.meter += route.rate * elapsed_ns
            while route.transfers and route.transfers[0].ends_at - route.meter < 1:
                ended.append(self._end_first(route))
        return ended

    def _start(self, route: _Route, transfer: _Transfer) -> None:
        heapq.heappush(route.transfers, _Transfer(route.meter + transfer.ends_at, transfer.order, transfer.done))
        self._busy_routes[route] = None
        for link in route.links:
            link.transfers += 1
            link.routes[route] = None
            self._busy_links[link] = None

    def _end_first(self, route: _Route) -> _Transfer:
        transfer = heapq.heappop(route.transfers)
        if not route.transfers:
            route.meter = 0.0
            del self._busy_routes[route]
        for link in route.links:
            link.transfers -= 1
            if not route.transfers:
                del link.routes[route]
            if not link.transfers:
                del self._busy_links[link]
        return transfer

    def _share(self) -> float:
        """Set each route's max-min fair rate. Returns the nanoseconds until the next transfer ends.

        It fixes the rates on the most congested link, subtracts them from the other links, and repeats.
        """
        tightest = []  # a heap; a link's fair share only rises, so an entry is checked when it comes up
        for place, link in enumerate(self._busy_links):
            link.room = link.gb_s
            link.unserved = link.transfers
            tightest.append((link.room / link.unserved, place, link))
        heapq.heapify(tightest)
        open_routes = set(self._busy_routes)
        soonest_ns = math.inf
        while open_routes:
            listed_rate, place, link = heapq.heappop(tightest)
            if not link.unserved:
                continue
            rate = link.room / link.unserved
            if rate > listed_rate:
                heapq.heappush(tightest, (rate, place, link))
                continue
            for route in link.routes:
                if route in open_routes:
                    open_routes.remove(route)
                    route.rate = rate
                    count = len(route.transfers)
                    for crossed in route.links:
                        crossed.room -= rate * count
                        crossed.unserved -= count
                    if (left_ns := (route.transfers[0].ends_at - route.meter) / rate) < soonest_ns:
                        soonest_ns = left_ns
        return soonest_ns
