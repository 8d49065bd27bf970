"""Which node each engine is on, and the links between them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from sim.core.settings import Role

if TYPE_CHECKING:
    import networkx as nx


class Footprint(NamedTuple):
    """What an engine takes, and the kind of node that it needs."""

    role: Role
    cards: int
    card: str
    cards_per_node: int
    link_gb_s: float  # of each card, within its node
    network_gb_s: float  # of each node


def place(engines: Sequence[Footprint]) -> list[list[int]]:
    """The engines on each node, in order. One that is larger than a node has whole nodes, which count as one here."""
    nodes: list[list[int]] = []
    free = 0
    for index, engine in enumerate(engines):
        if engine.cards > free or engine.card != engines[index - 1].card:
            nodes.append([])
            free = engine.cards_per_node
        nodes[-1].append(index)
        free -= engine.cards
    return nodes


def topology(engines: Sequence[Footprint]) -> "nx.Graph[str]":
    """One switch joins the nodes. Links are full duplex, and one that can never hold a transfer back is unlimited."""
    import networkx as nx

    graph: nx.Graph[str] = nx.Graph()
    for number, members in enumerate(place(engines)):
        first = engines[members[0]]
        uplink_gb_s = first.network_gb_s * math.ceil(first.cards / first.cards_per_node)
        graph.add_edge(f"node {number}", "switch", gb_s=uplink_gb_s)
        all_cross_the_uplink = len({engines[index].role for index in members}) == 1
        for index in members:
            gb_s = engines[index].link_gb_s * engines[index].cards
            if all_cross_the_uplink and gb_s >= uplink_gb_s:
                gb_s = math.inf
            graph.add_edge(f"engine {index}", f"node {number}", gb_s=gb_s)
    return graph
