"""A sweep's folder. Runs are stored as they end, so that the sweep can resume."""

import hashlib
import io
import json
from pathlib import Path

from sim.core.errors import InputError
from sim.io import files, markup
from sim.io.documents import Document
from sim.results import folder
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.parallel.tasks import Outcome
from sim.studies.search.points import SweepRow, SweepSummary

FORMAT_VERSION = 1
_FILES = ("sweep.json", "scenario.yaml", "runs.jsonl", "results.csv", "summary.json", "dashboard.html")


def _digests(given: Document, inputs: list[Path]) -> dict[str, str]:
    digests = {"the scenario": hashlib.sha256(repr(_ordered(given)).encode()).hexdigest()}
    for file in inputs:
        with file.open("rb") as stream:
            digests[str(file)] = hashlib.file_digest(stream, "sha256").hexdigest()
    return digests


def default_folder(name: str, scenario: Scenario) -> Path:
    """The folder under `runs` that holds this very sweep, so that it resumes, or else a new one."""
    digests = _digests(loading.given_keys(scenario), loading.files_named(scenario))

    def same_sweep(path: Path) -> bool:
        began = path / "sweep.json"
        return began.is_file() and folder.read_json(began, FORMAT_VERSION).get("inputs") == digests

    return next(folder.default_paths(name, same_sweep))


class Store:
    def __init__(self, path: Path, given: Document, inputs: list[Path], force: bool) -> None:
        self._path, self._journal = path, path / "runs.jsonl"
        digests = _digests(given, inputs)
        if (path / "sweep.json").is_file() and not force:
            stored = folder.read_json(path / "sweep.json", FORMAT_VERSION).get("inputs", {})
            if changed := [name for name in digests if stored.get(name) != digests[name]]:
                raise InputError(
                    f"--out {path}: {changed[0]} has changed since this sweep began. "
                    "Add --force to start again, or choose another folder."
                )
            return
        folder.check_free(path, force)
        folder.clear(path)
        files.write_whole(path / folder.MARKER, "\n".join(_FILES) + "\n")
        files.write_whole(path / "scenario.yaml", markup.to_yaml(given))
        files.write_whole(path / "sweep.json", markup.to_json({"format_version": FORMAT_VERSION, "inputs": digests}))

    def finished(self) -> dict[int, Outcome]:
        """The stored runs. A last line that a kill cut short is dropped."""
        text = self._journal.read_text("utf-8", "replace") if self._journal.exists() else ""
        files.write_whole(self._journal, whole := text[: text.rfind("\n") + 1])
        try:
            return {entry.pop("run"): entry for entry in map(json.loads, whole.splitlines())}
        except (ValueError, KeyError, AttributeError, TypeError):
            raise InputError(f"{self._journal}: is damaged. Add --force to start again.") from None

    def add(self, index: int, outcome: Outcome) -> None:
        with self._journal.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps({"run": index, **outcome}) + "\n")

    def finish(self, rows: list[SweepRow], summary: SweepSummary, dashboard: bool) -> None:
        table = io.StringIO()
        folder.write_csv(table, list(rows[0]), ([folder.as_text(value) for value in row.values()] for row in rows))
        files.write_whole(self._path / "results.csv", table.getvalue())
        files.write_whole(self._path / "summary.json", markup.to_json(summary))
        if dashboard:
            folder.add_dashboard(self._path, self._path)


def _ordered(given: Document) -> tuple[str, list[str]]:
    """The order of a scenario's keys means nothing, except in the grid, where it numbers the runs."""
    return json.dumps(given, sort_keys=True, default=str), list(given.get("sweep", {}).get("grid", {}))
