"""A run's steps as trace events, the JSON format that Perfetto opens. A replica is a process, and a stage a thread."""

import json
from collections.abc import Mapping, Sequence
from typing import IO

from sim.core.records import Step
from sim.engine.stages import OTHER_RANKS, StageGraph

_STEPS = "steps"


class TraceWriter:
    def __init__(self, stream: IO[str]) -> None:
        self.slices = 0  # on the tracks of steps
        self.busy_ns = 0
        self._stream = stream
        self._tracks: dict[tuple[int, str], int] = {}
        self._separator = "\n"
        stream.write('{"displayTimeUnit":"ms","traceEvents":[')

    def close(self) -> None:
        self._stream.write("\n]}\n")

    def add_step(self, step: Step, graph: StageGraph) -> None:
        batch, cost = step.batch, step.cost
        kind = "mixed" if batch.prefills and cost.decoders else "prefill" if batch.prefills else "decode"
        facts: dict[str, object] = {"step": step.number, "decoders": cost.decoders, "waiting": step.usage.waiting}
        if batch.prefills:
            facts |= {"prefill_tokens": cost.prefill_rows, "prefilling": [chunk.request for chunk in batch.prefills]}
        if batch.preempted:
            facts["preempted"] = batch.preempted
        self._add_busy(step.replica, kind, step.start_ns, step.end_ns, facts)
        spans = graph.spans(cost, step.scheduled_ns, step.previous_ends)
        spans.append((OTHER_RANKS, max(end_ns for _, _, end_ns in spans), step.end_ns))
        for stage, start_ns, end_ns in spans:  # among ranks that share experts, a step may be shorter than its price
            if start_ns < (end_ns := min(end_ns, step.end_ns)):
                self._add_slice(step.replica, stage, stage, start_ns, end_ns, {"step": step.number})

    def add_series(self, replica: int, series: Mapping[str, Sequence[int]]) -> None:
        """For a run whose single steps are not known: a slice for each stored point."""
        for end_ns, busy_ns, steps in zip(series["end_ns"], series["busy_ns"], series["steps"]):
            self._add_busy(replica, "steps", end_ns - busy_ns, end_ns, {"steps": steps})

    def _add_busy(self, replica: int, name: str, start_ns: int, end_ns: int, facts: dict[str, object]) -> None:
        self.slices += 1
        self.busy_ns += end_ns - start_ns
        self._add_slice(replica, _STEPS, name, start_ns, end_ns, facts)

    def _add_slice(
        self, replica: int, track: str, name: str, start_ns: int, end_ns: int, facts: dict[str, object]
    ) -> None:
        place = {"pid": replica + 1, "tid": self._track(replica, track)}
        times_us = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        category = "step" if track == _STEPS else "stage"
        self._write({"ph": "X", "name": name, "cat": category, **place, **times_us, "args": facts})

    def _track(self, replica: int, name: str) -> int:
        if (replica, name) not in self._tracks:
            self._tracks[replica, name] = 10_000 + len(self._tracks)  # above every process id
            named = {"ph": "M", "pid": replica + 1, "tid": self._tracks[replica, name]}
            self._write({**named, "name": "process_name", "args": {"name": f"replica {replica}"}})
            self._write({**named, "name": "thread_name", "args": {"name": name}})
        return self._tracks[replica, name]

    def _write(self, event: Mapping[str, object]) -> None:
        self._stream.write(self._separator + json.dumps(event, separators=(",", ":")))
        self._separator = ",\n"
