"""Progress bars and printing."""

import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from sim.io import markup

T = TypeVar("T")

_QUIET_SECONDS = 10
_VERDICT_STYLES = {"good": "bold green", "bad": "bold red", "plain": "bold"}


@contextmanager
def progress_bar(what: str, lines: bool = False) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. Elsewhere, a line per 10% of the work: from the start with `lines`, else after 10 s."""
    if not sys.stderr.isatty():
        quiet_until = time.monotonic() + (0 if lines else _QUIET_SECONDS)

        def line(done: int, total: int) -> None:
            if time.monotonic() >= quiet_until:
                print(f"{what}: {done}/{total}", file=sys.stderr)

        yield _throttled(line, 10)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(what, total=None)
        yield _throttled(lambda done, total: bar.update(task, completed=done, total=total), 500)


def _throttled(report: Callable[[int, int], None], parts: int) -> Callable[[int, int], None]:
    """Divides the work into equal `parts`, and calls `report` once per part."""
    last_part = 0

    def progress(done: int, total: int) -> None:
        nonlocal last_part
        if (part := parts * done // total) != last_part:
            last_part = part
            report(done, total)

    return progress


def show(args: Namespace, document: T, report: Callable[[T], None], path: Path | None = None) -> None:
    """Print the result as JSON or for people, say where it was saved, and open its page if asked."""
    if args.json:
        sys.stdout.write(markup.to_json(document))
    else:
        report(document)
    if path is not None:
        page = path / "dashboard.html" if (path / "dashboard.html").exists() else path
        print(f"Saved: {page}", file=sys.stderr if args.json else sys.stdout)
        if getattr(args, "open", False) and page.suffix == ".html":
            import webbrowser

            webbrowser.open(page.resolve().as_uri())


def _console() -> Any:
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 110)


def _printable(text: object) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return "".join(c if c.isprintable() else " " for c in str(text)).encode(encoding, "replace").decode(encoding)


def say(text: str = "", style: str | None = None, wrap: bool = True) -> None:
    _console().print(_printable(text), style=style, soft_wrap=not wrap)


def say_verdict(state: str, text: str) -> None:
    say(text, _VERDICT_STYLES[state])


def say_command(label: str, *words: object) -> None:
    """A command to copy, quoted for a shell and on one line."""
    say(f"{label}: {shlex.join(map(str, words))}", wrap=False)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.table import Table

    from sim_dashboards.words import figure

    rows = list(rows)
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for n, name in enumerate(header):
        numeric = any(isinstance(row[n], int | float) for row in rows)
        grid.add_column(_printable(name), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(_printable(figure(cell)) for cell in row))
    _console().print(grid)
