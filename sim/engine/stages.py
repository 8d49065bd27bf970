"""The stages of a step, as a graph of what waits for what. It sets when each stage runs."""

from collections.abc import Sequence
from typing import NamedTuple

import networkx as nx

from sim.core.records import StepCost

HOST = "host"
EARLIER_STEP = "earlier step"


class Wait(NamedTuple):
    """A part of a step's critical path."""

    stage: str
    ns: int


def _dependencies(vision: bool, speculation: bool) -> "nx.DiGraph[str]":
    """Within one step. A node names its processor, and the field of `StepCost` that holds its time."""
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_node(HOST, processor="CPU", time="host_ns")
    graph.add_node("base", processor="GPU", time="base_ns")
    graph.add_edge(HOST, "base", carries="the batch")
    if vision:
        graph.add_node("vision", processor="GPU", time="vision_ns")
        graph.add_edge(HOST, "vision", carries="pixels")
        graph.add_edge("vision", "base", carries="image features")
    if speculation:
        graph.add_node("verify", processor="GPU", time=None)  # priced with the base's head
        graph.add_node("draft", processor="GPU", time="draft_ns")
        graph.add_edge("base", "verify", carries="logits")
        graph.add_edge("base", "draft", carries="hidden states")
        graph.add_edge("verify", "draft", carries="emitted tokens")
    return graph


class _Stage(NamedTuple):
    time: int | None  # its place in a StepCost
    waits_for: tuple[int, ...]  # stages of the same step
    follows: int  # the stage of the step before that frees its processor


class StageGraph:
    """A stage starts when its inputs are ready and its processor has finished the step before."""

    def __init__(self, graph: "nx.DiGraph[str]") -> None:
        self.names = list(nx.topological_sort(graph))
        self.idle = [0] * len(self.names)  # the ends of the step before the first
        direct = nx.transitive_reduction(graph)
        last_on = {graph.nodes[name]["processor"]: place for place, name in enumerate(self.names)}
        self._stages = [
            _Stage(
                time=StepCost._fields.index(field) if (field := graph.nodes[name]["time"]) else None,
                waits_for=tuple(map(self.names.index, direct.predecessors(name))),
                follows=last_on[graph.nodes[name]["processor"]],
            )
            for name in self.names
        ]

    @classmethod
    def of(cls, vision: bool, speculation: bool) -> "StageGraph":
        return cls(_dependencies(vision, speculation))

    def ends(self, cost: StepCost, scheduled_ns: int, previous_ends: Sequence[int]) -> list[int]:
        """When each stage of a step ends, in the order of `names`."""
        ends: list[int] = []
        for time, waits_for, follows in self._stages:
            start = previous_ends[follows]
            if start < scheduled_ns:
                start = scheduled_ns
            for stage in waits_for:
                if start < ends[stage]:
                    start = ends[stage]
            ends.append(start if time is None else start + cost[time])
        return ends

    def critical_path(self, cost: StepCost, scheduled_ns: int, previous_ends: Sequence[int]) -> list[Wait]:
        """The chain of waits from a step's scheduling to its end. Shortening anything else would not end it sooner."""
        ends = self.ends(cost, scheduled_ns, previous_ends)
        path = []
        place: int | None = ends.index(max(ends))
        while place is not None:
            stage = self._stages[place]
            duration = 0 if stage.time is None else cost[stage.time]
            start = ends[place] - duration
            path.append(Wait(self.names[place], duration))
            place = next((earlier for earlier in stage.waits_for if ends[earlier] == start), None)
        path.append(Wait(EARLIER_STEP, start - scheduled_ns))
        return [wait for wait in reversed(path) if wait.ns]
