"""Reads a result folder. Its files are data: nothing in them is ever run."""

import csv
import functools
import json
import time
import zlib
from pathlib import Path

import numpy as np
import yaml

from sim_dashboards import FolderError
from sim_dashboards.request_columns import Column, Requests, read_requests
from sim_dashboards.words import LATENCIES, Stored, figure

FORMAT_VERSION = 1
_DEFAULT_TARGET = 0.99


class Folder:
    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label
        self.summary = self._json("summary.json")

    def text(self, name: str) -> str:
        try:
            return (self.path / name).read_text("utf-8-sig", "replace")
        except OSError:
            raise FolderError(f"{self.label}: has no {name}. Give a finished folder that mixstep wrote.") from None

    def _json(self, name: str) -> Stored:
        try:
            document = dict(json.loads(self.text(name)))
            newer = document["format_version"] > FORMAT_VERSION
        except FolderError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            raise FolderError(f"{self.label}: {name} is damaged, or is not ours. Make the run again.") from None
        if newer:
            raise FolderError(f"{self.label}: format_version {document['format_version']} is too new. Upgrade mixstep.")
        return document

    @functools.cached_property
    def record(self) -> Stored:
        return self._json("record.json")

    @functools.cached_property
    def scenario(self) -> Stored:
        """A long list of requests would take a second to parse. Only its checksum is given, to compare runs by."""
        text, is_long, requests = self.text("scenario.yaml").partition('\n  requests:\n  - {"')
        if is_long:
            text += f"\n  requests: a long list, with checksum {zlib.crc32(requests.encode()):08x}"
        try:
            return dict(yaml.load(text, yaml.CSafeLoader))
        except yaml.YAMLError:
            raise FolderError(f"{self.label}: scenario.yaml is damaged. Make the run again.") from None

    @functools.cached_property
    def fuzz_report(self) -> Stored:
        """Empty unless `fuzz` wrote the folder."""
        if self.summary["kind"] == "fuzz":
            return self.summary
        return self._json("fuzz.json") if (self.path / "fuzz.json").exists() else {}

    @property
    def target(self) -> float:
        """The share of requests that must meet the SLO."""
        return float(self.scenario.get("slo", {}).get("attainment", _DEFAULT_TARGET))

    @property
    def bounds(self) -> dict[str, float]:
        """The SLO's bounds in ms, by the name of the latency."""
        return {key: ms for key, ms in self.scenario.get("slo", {}).items() if key in LATENCIES and ms}

    @functools.cached_property
    def misses_by_bound(self) -> dict[str, int]:
        """How many completed requests miss each bound, the highest count first."""
        counts = {key: int((self.completed(key) > ms).sum()) for key, ms in self.bounds.items()}
        return {key: counts[key] for key in sorted(counts, key=lambda key: -counts[key]) if counts[key]}

    @functools.cached_property
    def diverged(self) -> dict[int, bool]:
        """The requests whose logits are wrong, and whether their text is too."""
        return {check["request"]: "text" in check for check in self.record["checks"] if check["diverged"]}

    @property
    def trace(self) -> Stored:
        """Where the requests are in their trace. Empty if there is none, or release 1 wrote the folder."""
        return self.record.get("trace") or {}

    def moment(self, seconds: float) -> str:
        """With the time of day, if the trace has one."""
        if (clock_s := self.trace.get("clock_s")) is None:
            return f"{figure(seconds)} s"
        return f"{figure(seconds)} s ({time.strftime('%H:%M:%S', time.gmtime(clock_s + seconds))})"

    @property
    def wanted_step(self) -> tuple[int, int] | None:
        """The replica and the step of `--show-step`."""
        step, _ = self.record.get("wanted", (None, None))
        return (step[0], step[1]) if step else None

    @property
    def wanted_request(self) -> int | None:
        _, request = self.record.get("wanted", (None, None))
        return None if request is None else int(request)

    @functools.cached_property
    def requests(self) -> Requests | None:
        expected = sum(self.summary.get(status) or 0 for status in ("completed", "rejected", "aborted"))
        try:
            with (self.path / "requests.csv").open(encoding="utf-8-sig", errors="replace", newline="") as lines:
                return read_requests(lines, expected)
        except (OSError, csv.Error):
            raise FolderError(f"{self.label}: has no requests.csv that can be read. Make the run again.") from None
        except ValueError as error:
            raise FolderError(f"{self.label}: requests.csv is damaged ({error}). Make the run again.") from None

    def completed(self, name: str) -> Column:
        """A column of `requests.csv`, for the completed requests."""
        return self.requests.columns[name][self.requests.where("status", "completed")] if self.requests else np.zeros(0)

    @functools.cached_property
    def texts(self) -> dict[int, str]:
        lines = map(json.loads, self.text("outputs.jsonl").splitlines())
        return {line["request"]: line["text"] for line in lines}
