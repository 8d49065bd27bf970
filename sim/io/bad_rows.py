"""Handling of rows that cannot be read."""

from dataclasses import dataclass
from pathlib import Path

from sim.core.errors import InputError, log

_LINES_SHOWN = 5


@dataclass
class BadRows:
    """Raises at the first bad row. With `skip`, it collects them all and reports them once."""

    path: Path
    skip: bool = False
    option: str | None = None  # the key that sets `skip`, if the file's reader has one
    unit: str = "line"  # what a row's number counts

    def __post_init__(self) -> None:
        self._problems: dict[int, str] = {}

    def refusal(self, line: int, problem: str) -> InputError:
        fix = f" Or set {self.option}: true to leave out such rows." if self.option and not self.skip else ""
        return InputError(f"{self.path}, {self.unit} {line}: {problem}.{fix}")

    def add(self, line: int, problem: str) -> None:
        if not self.skip:
            raise self.refusal(line, problem) from None
        self._problems[line] = problem

    def report(self, any_good: bool) -> None:
        if not self._problems:
            return
        lines = sorted(self._problems)
        first = f"{self.unit} {lines[0]}: {self._problems[lines[0]]}."
        if not any_good:
            raise InputError(f"{self.path}: no row can be read ({len(lines):,} tried). The first is {first}")
        shown = ", ".join(map(str, lines[:_LINES_SHOWN])) + (", ..." if len(lines) > _LINES_SHOWN else "")
        plural = "s" if len(lines) > 1 else ""
        log.warning(
            f"{self.path}: skipped {len(lines):,} bad row{plural} ({self.unit}{plural} {shown}). The first is {first}"
        )
        self._problems.clear()
