"""Output folders: written whole or not at all, and never over somebody else's files."""

import csv
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import IO

from sim.core import limits
from sim.core.errors import InputError
from sim.io import files, markup
from sim.io.documents import Document
from sim.results.claims import claimed

MARKER = ".mixstep"  # lists the files that are ours


def default_paths(name: str, reusable: Callable[[Path], bool] = lambda path: False) -> Iterator[Path]:
    """The folders of this name under `runs` that do not exist yet, or are `reusable`."""
    paths = (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))
    return (path for path in paths if not path.exists() or reusable(path))


def _our_files(path: Path) -> list[str] | None:
    if (path / MARKER).is_file():
        return [name for name in (path / MARKER).read_text("utf-8", "replace").split() if name == Path(name).name]
    run = ["summary.json", "scenario.yaml", "requests.csv", "record.json"]  # a copy may have lost the marker
    optional = ["outputs.jsonl", "dashboard.html", "perfetto.json"]
    return [*run, *optional] if all((path / name).is_file() for name in run) else None


def add_to_marker(path: Path, name: str) -> None:
    """List a file that was made from the folder later, so that it is removed with the results that it shows."""
    if (path / MARKER).is_file() and name not in (names := _our_files(path) or []):
        files.write_whole(path / MARKER, "".join(f"{each}\n" for each in sorted([*names, name])))


def check_usable(path: Path) -> None:
    nearest = next(parent for parent in (path.absolute(), *path.absolute().parents) if os.path.lexists(parent))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out {path}: {nearest} is not a folder that can be written. Choose another place.")


def reserved(path: Path) -> AbstractContextManager[None]:
    """While it is open, no other command may write there."""
    check_usable(path)
    return claimed(path)


def check_free(path: Path, force: bool) -> None:
    """Raises if results cannot go there, so that a command fails before it does its work."""
    check_usable(path)
    if path.is_dir() and any(not entry.name.endswith(".partial") for entry in path.iterdir()):
        if _our_files(path) is None:
            raise InputError(f"--out {path}: holds files that are not a finished run. Choose a new or empty folder.")
        if not force:
            raise InputError(
                f"--out {path}: already holds results. Choose another, or replace them with --force (force=True)."
            )


@contextmanager
def writing(path: Path, force: bool) -> Iterator[Path]:
    """Gives a staging folder whose files become `path`'s if all goes well. Other files in `path` stay."""
    with reserved(path):
        check_free(path, force)
        staging = (path if path.is_dir() else path.parent) / f".mixstep.{os.getpid()}.partial"
        staging.mkdir(parents=True)
        try:
            yield staging
            (staging / MARKER).write_text("".join(f"{entry.name}\n" for entry in sorted(staging.iterdir())), "utf-8")
            _move_in(staging, path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _move_in(source: Path, path: Path) -> None:
    if not path.is_dir():
        source.replace(path)
        return
    clear(path)
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == "summary.json"):
        _move_in(entry, path / entry.name)


def clear(path: Path) -> None:
    """Remove our files. Without summary.json a folder is no finished run, so that goes first and comes back last."""
    for name in sorted(_our_files(path) or [], key=lambda name: name != "summary.json"):
        if not (path / name).is_dir():
            (path / name).unlink(missing_ok=True)


def save_report(path: Path, force: bool, summary: Mapping[str, object], texts: dict[str, str], dashboard: bool) -> None:
    """A folder for a result that is one document, such as a plan."""
    with writing(path, force) as staging:
        for name, text in {"summary.json": markup.to_json(summary), **texts}.items():
            files.write_whole(staging / name, text)
        if dashboard:
            add_dashboard(staging, path)


def add_dashboard(staging: Path, path: Path) -> None:
    from sim_dashboards import page_pieces

    with files.replacing(staging / "dashboard.html") as page:
        page.writelines(page_pieces([staging], [str(path)]))


def write_csv(stream: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)


def as_text(value: object) -> object:
    """A cell that a spreadsheet will not take for a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value


def read_json(path: Path, version: int) -> Document:
    """One of our own JSON files, if this release can read it."""
    if not path.is_file():
        raise InputError(f"{path.parent}: has no {path.name}. Give a folder that mixstep wrote with --out.")
    try:
        document = json.loads(files.read_text(path, limits.JSON_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: is damaged ({error}). Make the run again.") from None
    markup.check_version(path, document.get("format_version") if isinstance(document, dict) else None, version)
    return dict(document)
