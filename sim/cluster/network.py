"""The links that KV crosses. Transfers that share a link share its bandwidth, max-min fairly."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from simpy import Environment, Event

from sim.engine.clock import ARRIVAL, Mailbox, Process, now_ns

if TYPE_CHECKING:
    import networkx as nx

Link = tuple[str, str]


def topology(engines: int, cards: int, cards_per_node: int, link_gb_s: float, network_gb_s: float) -> "nx.Graph[str]":
    """Engines of `cards` cards fill nodes in order, and one switch joins the nodes. Links are full duplex."""
    import networkx as nx

    graph: nx.Graph[str] = nx.Graph()
    for engine in range(engines):
        node = f"node {engine // max(1, cards_per_node // cards)}"
        graph.add_edge(f"engine {engine}", node, gb_s=link_gb_s * cards)
        graph.add_edge(node, "switch", gb_s=network_gb_s * math.ceil(cards / cards_per_node))
    return graph


@dataclass
class _Transfer:
    order: int
    links: list[Link]
    bytes_left: float
    done: Callable[[], None]
    rate: float = 0.0  # bytes a nanosecond


class Network:
    def __init__(self, env: Environment, graph: "nx.Graph[str]") -> None:
        self._env, self._graph = env, graph
        self._transfers: list[_Transfer] = []
        self._alarm = Mailbox(env, ARRIVAL)
        self._next_alarm: Event | None = None
        self._route = functools.cache(self._find_route)
        self.process = env.process(self._carry())

    def _find_route(self, source: int, target: int) -> list[Link]:
        import networkx as nx

        return list(pairwise(nx.shortest_path(self._graph, f"engine {source}", f"engine {target}")))

    def send(self, source: int, target: int, size: float, order: int, done: Callable[[], None]) -> None:
        """`order` settles which of the transfers that end in one instant is told first."""
        self._transfers.append(_Transfer(order, self._route(source, target), size, done))
        if self._next_alarm:
            self._alarm.cancel(self._next_alarm)
        self._next_alarm = self._alarm.put(None, now_ns(self._env))

    def _carry(self) -> Process:
        settled_ns = 0
        while True:
            yield self._alarm.message
            elapsed = now_ns(self._env) - settled_ns
            settled_ns += elapsed
            for transfer in self._transfers:
                transfer.bytes_left -= transfer.rate * elapsed
            ordered = sorted(self._transfers, key=lambda transfer: transfer.order)
            self._transfers = [transfer for transfer in ordered if transfer.bytes_left >= 1]
            self._share()
            self._next_alarm = None
            if self._transfers:
                wait_ns = math.ceil(min(transfer.bytes_left / transfer.rate for transfer in self._transfers))
                self._next_alarm = self._alarm.put(None, settled_ns + wait_ns)
            for transfer in ordered:
                if transfer.bytes_left < 1:
                    transfer.done()

    def _share(self) -> None:
        """Fix the rates on the tightest link, take them off the others, and repeat."""
        open_transfers = self._transfers
        room = {link: self._graph.edges[link]["gb_s"] for t in open_transfers for link in t.links}
        while open_transfers:
            users = Counter(link for transfer in open_transfers for link in transfer.links)
            rate, tightest = min((room[link] / count, link) for link, count in users.items())
            for transfer in open_transfers:
                if tightest in transfer.links:
                    transfer.rate = rate
                    for link in transfer.links:
                        room[link] -= rate
            open_transfers = [transfer for transfer in open_transfers if tightest not in transfer.links]
