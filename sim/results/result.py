"""What `sim.run` returns."""

import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

import msgspec
import numpy as np

from sim.assembly.simulation import Simulation
from sim.io import files, markup
from sim.results import folder
from sim.results.latencies import Latencies
from sim.results.record import Record, build_record
from sim.results.summary import Summary, figure_of, passed, summarise
from sim.scenario.schema import Scenario

_ROWS_AT_A_TIME = 2048
_REQUESTS_IN_FULL = 1000


class RequestRow(TypedDict):
    """A row of `requests.csv`. A latency is None if the request has none."""

    request: int
    status: Literal["completed", "rejected", "aborted"]
    input_len: int
    output_len: int
    arrival_s: float
    queue_ms: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    e2el_ms: float | None
    frontend_ms: float | None
    cached_tokens: int
    preemptions: int
    images: int
    replica: int | None
    meets_slo: bool | None  # None without an SLO, or if its client left before it had missed it
    reason: str
    priority: int
    session: str | None
    turn: int  # from 0
    cpu_cached_tokens: int  # of `cached_tokens`
    kv_load_ms: float  # of `queue_ms`


class Output(TypedDict):
    """A line of `outputs.jsonl`."""

    request: int
    token_ids: list[int]
    text: str


def _text_cell(text: str) -> str:
    text = str(folder.as_text(text))
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,"\r\n]', text) else text


def _plain_cells(values: list[float | None]) -> list[str]:
    """Numbers and truth values as text. msgspec writes a float ten times as fast as Python does."""
    text = msgspec.json.encode(values).decode().strip("[]")
    return text.replace("null", "").replace("true", "True").replace("false", "False").split(",")


class Result:
    """A finished run. `summary` is what `--json` prints, and `scenario` has every default filled in."""

    def __init__(self, run: Simulation) -> None:
        self.simulation = run
        self.scenario: Scenario = run.setup.scenario
        self.latencies = Latencies(run.requests, self.scenario.slo)
        self.summary: Summary = summarise(run, self.latencies)

    @property
    def passed(self) -> bool:
        """False if any check failed."""
        return passed(self.summary)

    @property
    def requests(self) -> list[RequestRow]:
        """The rows of `requests.csv`."""
        columns = self._columns(slice(None))
        return cast(list[RequestRow], [dict(zip(columns, row)) for row in zip(*columns.values())])

    @functools.cached_property
    def outputs(self) -> list[Output]:
        """The lines of `outputs.jsonl`; none in timing mode."""
        if (numeric := self.simulation.numeric) is None:
            return []
        verdicts = numeric.checker.verdicts
        tokens = [verdicts[r.index].token_ids if r.index in verdicts else [] for r in self.simulation.requests]
        return [{"request": n, "token_ids": ids, "text": numeric.model.decode(ids)} for n, ids in enumerate(tokens)]

    @property
    def accepted(self) -> list[list[int]]:
        """A numeric run's accepted drafts by request and round, for `sim.run(..., accepted=...)` to replay."""
        verdicts = self.simulation.numeric.checker.verdicts if self.simulation.numeric else {}
        return [verdicts[r.index].accepted if r.index in verdicts else [] for r in self.simulation.requests]

    def save(self, path: str | os.PathLike[str], *, force: bool = False, dashboard: bool = True) -> Path:
        """Write the run folder, whole or not at all. `force` replaces a finished run there."""
        with folder.writing(Path(path), force) as staging:
            self._write(staging)
            if dashboard:
                folder.add_dashboard(staging, Path(path))
        return Path(path)

    @functools.cached_property
    def _record(self) -> Record:
        return build_record(self.simulation)

    def _write(self, staging: Path) -> None:
        files.write_whole(staging / "summary.json", markup.to_json(self.summary))
        files.write_whole(staging / "scenario.yaml", self._scenario_yaml())
        files.write_whole(staging / "record.json", json.dumps(self._record, separators=(",", ":")))
        with (staging / "requests.csv").open("w", encoding="utf-8", newline="") as stream:
            stream.writelines(self._csv_lines())
        if self.outputs:
            files.write_whole(staging / "outputs.jsonl", "".join(json.dumps(line) + "\n" for line in self.outputs))

    def _scenario_yaml(self) -> str:
        """A long list of requests is written without default values, to stay under a scenario's size limit."""
        requests = self.scenario.workload.requests
        if len(requests) <= _REQUESTS_IN_FULL:
            return markup.to_yaml(self.scenario.model_dump())
        document = self.scenario.model_dump(exclude={"workload": {"requests"}})
        workload = document.pop("workload")
        # JSON is YAML too, and is written fifty times as fast.
        lines = "".join(f"  - {request.model_dump_json(exclude_defaults=True)}\n" for request in requests)
        return f"{markup.to_yaml(document | {'workload': workload})}  requests:\n{lines}"

    def _csv_lines(self) -> Iterator[str]:
        """Several times as fast as the csv module, since only two columns may need quotes."""
        yield ",".join(self._columns(slice(0))) + "\n"
        for start in range(0, len(self.simulation.requests), _ROWS_AT_A_TIME):
            columns = self._columns(slice(start, start + _ROWS_AT_A_TIME))
            for name, values in columns.items():
                if name in ("reason", "session"):
                    columns[name] = [_text_cell(text) if text else "" for text in values]
                elif name != "status":
                    columns[name] = _plain_cells(values)
            yield "\n".join(map(",".join, zip(*columns.values()))) + "\n"

    def _columns(self, at: slice) -> dict[str, list[Any]]:
        requests, latencies = self.simulation.requests[at], self.latencies
        judged = latencies.judged[at] & bool(self.scenario.slo.bounds)
        turns = [request.spec.turn for request in requests]
        return {
            "request": [request.index for request in requests],
            "status": [
                ("aborted" if request.aborted else "rejected") if request.reason else "completed"
                for request in requests
            ],
            "input_len": latencies.input_len[at].tolist(),
            "output_len": latencies.output_len[at].tolist(),
            "arrival_s": (latencies.sent_ns[at] / 1e9).tolist(),
            **{key: [ms if ms == ms else None for ms in all_ms[at].tolist()] for key, all_ms in latencies.ms.items()},
            "cached_tokens": latencies.cached_tokens[at].tolist(),
            "preemptions": latencies.preemptions[at].tolist(),
            "images": [len(request.spec.images) for request in requests],
            "replica": [request.replica if request.replica >= 0 else None for request in requests],
            "meets_slo": np.where(judged, latencies.meets_slo[at].astype(object), np.array(None)).tolist(),
            "reason": [request.reason for request in requests],
            "priority": [request.spec.priority for request in requests],
            "session": [turn.session if turn else None for turn in turns],
            "turn": [turn.number if turn else 0 for turn in turns],
            "cpu_cached_tokens": [request.cpu_cached_tokens if request.loaded else 0 for request in requests],
            "kv_load_ms": [request.load_ns and request.load_ns / 1e6 for request in requests],
        }

    def __repr__(self) -> str:
        figures = {name: figure_of(self.summary, name) for name in ("completed", "output_throughput", "mean_ttft_ms")}
        return f"Result(passed={self.passed}, {', '.join(f'{k}={v}' for k, v in figures.items())})"

    def _repr_html_(self) -> str:
        """The dashboard, for notebooks."""
        import html
        import tempfile

        with tempfile.TemporaryDirectory() as scratch:
            page = (self.save(Path(scratch) / "run") / "dashboard.html").read_text("utf-8")
        return f'<iframe srcdoc="{html.escape(page)}" style="width:100%;height:900px;border:0"></iframe>'
