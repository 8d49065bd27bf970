"""The links that KV crosses. Transfers that share a link share its bandwidth, max-min fairly."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
from simpy import Environment

from sim.engine.mailbox import ARRIVAL, Mailbox
from sim.engine.replica import Process

Link = tuple[str, str]


def topology(engines: int, cards: int, cards_per_node: int, link_gb_s: float, network_gb_s: float) -> "nx.Graph[str]":
    """Engines of `cards` cards fill nodes in order, and one switch joins the nodes. Links are full duplex."""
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
        self._alarm_set = False
        self._route = functools.cache(self._find_route)
        self.process = env.process(self._carry())

    def _find_route(self, source: int, target: int) -> list[Link]:
        return list(pairwise(nx.shortest_path(self._graph, f"engine {source}", f"engine {target}")))

    def send(self, source: int, target: int, size: float, order: int, done: Callable[[], None]) -> None:
        """`order` settles which of the transfers that end in one instant is told first."""
        self._transfers.append(_Transfer(order, self._route(source, target), size, done))
        if self._alarm_set:
            self._alarm.redeliver(0)
        else:
            self._alarm_set = True
            self._alarm.put(None)

    def _carry(self) -> Process:
        settled_ns = 0.0
        while True:
            yield self._alarm.get()
            elapsed, settled_ns = self._env.now - settled_ns, self._env.now
            for transfer in self._transfers:
                transfer.bytes_left -= transfer.rate * elapsed
            ordered = sorted(self._transfers, key=lambda transfer: transfer.order)
            self._transfers = [transfer for transfer in ordered if transfer.bytes_left >= 1]
            self._share()
            self._alarm_set = bool(self._transfers)
            if self._transfers:
                self._alarm.put(None, math.ceil(min(t.bytes_left / t.rate for t in self._transfers)))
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
