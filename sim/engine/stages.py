"""The stages of a step, as a graph of what waits for what. It sets when each stage runs."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from sim.core.records import StepCost

HOST = "host"
EARLIER_STEP = "earlier step"
OTHER_RANKS = "other ranks"
_EXECUTED = ("vision", "base", "verify", "draft")  # the other stages only take time


class Wait(NamedTuple):
    """A part of a step's critical path."""

    stage: str
    ns: int


class Stage(NamedTuple):
    processor: str
    time: Callable[[StepCost], int] | None
    inputs: tuple[str, ...] = ()  # stages of the same step


def _pipeline_time(stage: int) -> Callable[[StepCost], int]:
    return lambda cost: cost.pipeline_ns[stage]


def _stages(vision: bool, speculation: bool, pipeline_stages: int) -> dict[str, Stage]:
    """`base` is the last stage of a pipeline, and so the only one if there is no pipeline."""
    stages = {HOST: Stage("CPU", attrgetter("host_ns"))}
    inputs: tuple[str, ...] = (HOST,)
    if vision:
        stages["vision"] = Stage("GPU 1", attrgetter("vision_ns"), inputs)
        inputs = (HOST, "vision")
    for number in range(1, pipeline_stages):
        stages[f"stage {number}"] = Stage(f"GPU {number}", _pipeline_time(number - 1), inputs)
        inputs = (HOST, f"stage {number}")
    last_gpu = f"GPU {pipeline_stages}"
    stages["base"] = Stage(last_gpu, attrgetter("base_ns"), inputs)
    if speculation:
        stages["verify"] = Stage(last_gpu, None, ("base",))  # priced with the base's head
        stages["draft"] = Stage(last_gpu, attrgetter("draft_ns"), ("base", "verify"))  # hidden states, and tokens
    return stages


def _direct_inputs(stages: dict[str, Stage]) -> dict[str, Sequence[str]]:
    """The stages in an order in which they can run, each with the inputs that no other of its inputs waits for."""
    if len(stages) <= 2:  # nothing to work out, and importing networkx is a tenth of a short run
        return {name: stage.inputs for name, stage in stages.items()}
    import networkx as nx

    graph = nx.DiGraph((source, name) for name, stage in stages.items() for source in stage.inputs)
    direct = nx.transitive_reduction(graph)
    return {name: list(direct.predecessors(name)) for name in nx.topological_sort(graph)}


class StageGraph:
    """A stage starts when its inputs are ready and its processor has finished the step before."""

    def __init__(self, stages: dict[str, Stage]) -> None:
        inputs = _direct_inputs(stages)
        self.names = list(inputs)
        self.idle = [0] * len(self.names)  # the ends of the step before the first
        last_on = {stages[name].processor: place for place, name in enumerate(self.names)}
        self.executed = [place for place, name in enumerate(self.names) if name in _EXECUTED]
        self.base = self.names.index("base")
        self.frees_first_gpu = last_on["GPU 1"]
        # For each stage: its time, the stages that it waits for, and the one that frees its processor.
        self._plan = [
            (stages[name].time, tuple(map(self.names.index, inputs[name])), last_on[stages[name].processor])
            for name in self.names
        ]
        is_chain = all(waits_for == (place,) for place, (_, waits_for, _) in enumerate(self._plan[1:]))
        self._chain = [time for time, _, _ in self._plan] if is_chain else []

    @classmethod
    def of(cls, vision: bool, speculation: bool, pipeline_stages: int = 1) -> "StageGraph":
        return cls(_stages(vision, speculation, pipeline_stages))

    def ends(self, cost: StepCost, scheduled_ns: int, previous_ends: Sequence[int]) -> list[int]:
        """When each stage of a step ends, in the order of `names`."""
        ends: list[int] = []
        if previous_ends is self.idle and self._chain:  # the usual case, in which times just add up
            for time in self._chain:
                if time:
                    scheduled_ns += time(cost)
                ends.append(scheduled_ns)
            return ends
        for time, waits_for, follows in self._plan:
            start = previous_ends[follows]
            if start < scheduled_ns:
                start = scheduled_ns
            for stage in waits_for:
                if start < ends[stage]:
                    start = ends[stage]
            ends.append(start if time is None else start + time(cost))
        return ends

    def spans(self, cost: StepCost, scheduled_ns: int, previous_ends: Sequence[int]) -> list[tuple[str, int, int]]:
        """Each stage that takes time, with its start and its end."""
        stages = zip(self.names, self._plan, self.ends(cost, scheduled_ns, previous_ends))
        return [(name, end - time(cost), end) for name, (time, _, _), end in stages if time and time(cost)]

    def critical_path(self, cost: StepCost, scheduled_ns: int, previous_ends: Sequence[int]) -> list[Wait]:
        """The chain of waits from a step's scheduling to its end. Shortening anything else would not end it sooner."""
        ends = self.ends(cost, scheduled_ns, previous_ends)
        path = []
        place: int | None = ends.index(max(ends))
        while place is not None:
            time, waits_for, _ = self._plan[place]
            duration = 0 if time is None else time(cost)
            start = ends[place] - duration
            path.append(Wait(self.names[place], duration))
            place = next((earlier for earlier in waits_for if ends[earlier] == start), None)
        path.append(Wait(EARLIER_STEP, start - scheduled_ns))
        return [wait for wait in reversed(path) if wait.ns]
