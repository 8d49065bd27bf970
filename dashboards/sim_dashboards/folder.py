"""Reads a result folder. Its files are data: nothing in them is ever run."""

import csv
import functools
import json
from pathlib import Path

import yaml

from sim_dashboards import FolderError
from sim_dashboards.words import Stored

FORMAT_VERSION = 1


class Folder:
    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label
        self.summary = self._json("summary.json")

    def _text(self, name: str) -> str:
        try:
            return (self.path / name).read_text("utf-8-sig", "replace")
        except OSError:
            raise FolderError(f"{self.label}: has no {name}. Give a finished folder that mixstep wrote.") from None

    def _json(self, name: str) -> Stored:
        try:
            document = dict(json.loads(self._text(name)))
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
        try:
            return dict(yaml.safe_load(self._text("scenario.yaml")))
        except yaml.YAMLError:
            raise FolderError(f"{self.label}: scenario.yaml is damaged. Make the run again.") from None

    @functools.cached_property
    def completed(self) -> dict[str, list[float]]:
        """Columns of `requests.csv` for the completed requests, with NaN for an empty cell."""
        names = ("request", "arrival_s", "frontend_ms", "queue_ms", "ttft_ms", "tpot_ms", "e2el_ms")
        columns: dict[str, list[float]] = {name: [] for name in names}
        for row in csv.DictReader(self._text("requests.csv").splitlines()):
            if row["status"] == "completed":
                for name, column in columns.items():
                    column.append(float(row[name] or "nan"))
        return columns

    @functools.cached_property
    def texts(self) -> dict[int, str]:
        lines = map(json.loads, self._text("outputs.jsonl").splitlines())
        return {line["request"]: line["text"] for line in lines}
