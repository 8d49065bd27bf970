"""A trace's arrival times, in nanoseconds from any one origin."""

import re
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import Any

from sim.core.errors import InputError
from sim.io import values
from sim.io.table import Row
from sim.scenario.schema import Workload

EXPORTED = "thestarttime"  # the column that the reader of an export fills, whose unit no setting changes
_UNIT_BY_NAME = {"queuedts": "s", "arrivedat": "s", "arrivals": "s", "timestamps": "s"}
_UNIT_BY_NAME |= {"arrivalms": "ms", "timestampms": "ms"}
_RECENT_NS = (1.5e18, 2.5e18)  # from 2017 to 2049


class TimeColumn:
    def __init__(
        self, path: Path, spelling: dict[str, str], columns: dict[str, str], is_json: bool, workload: Workload
    ) -> None:
        self.name = columns["arrival"]
        self.guessed_unit: str | None = None
        self._path = path
        self._spelling = spelling
        self._has_mooncakes_names = (self.name, columns["input_len"]) == ("timestamp", "inputlength")
        self._is_json = is_json
        self._workload = workload

    def cells(self, rows: list[Row]) -> list[Any]:
        """A column of dates is joined to a column of times of day."""
        column = [row.get(self.name) for _, row in rows]
        if self.name == "date" or "date" not in self._spelling:
            return column
        return [
            f"{row.get('date', '')} {cell}" if re.match(r"\s*\d\d?:", str(cell)) else cell
            for (_, row), cell in zip(rows, column)
        ]

    def read(self, column: list[Any]) -> list[int]:
        if not values.is_number(column[0]) and not values.is_number(column[-1]):
            return values.dates_ns(column, self._workload.date_order)
        numbers = not_negative(column)
        scale = values.NS_PER_UNIT[self._unit(numbers)]
        return [round(number * scale) for number in numbers]

    def time_of_day_ns(self, row: Row, time_ns: int) -> int | None:
        """For a row whose time was read as `time_ns`. None if the times count from no known moment."""
        (cell,) = self.cells([row])
        if not values.is_number(cell):
            return values.time_of_day_ns(str(cell))
        return time_ns % values.DAY_NS if _RECENT_NS[0] < time_ns < _RECENT_NS[1] else None

    def check(self, cell: Any, is_number: bool) -> None:
        """Raises `BadValue` if this cell is bad whatever the other rows hold."""
        if is_number:
            not_negative([cell])
        else:
            values.dates_ns([cell], self._workload.date_order)

    def _unit(self, times: list[Decimal]) -> str:
        if self.name == EXPORTED:
            return "ns"
        if unit := self._workload.time_unit or _UNIT_BY_NAME.get(self.name):
            return unit
        if self.name == "timestamp" and self._has_any(("chatid", "requesttokens")):  # Bailian, BurstGPT
            return "s"
        since_1970 = (u for u, ns in values.NS_PER_UNIT.items() if _RECENT_NS[0] < times[0] * ns < _RECENT_NS[1])
        unit = next(since_1970, None)
        if unit is None and self._has_mooncakes_names:
            if self._has_any(("hashids", "imagetokens", "delay")):
                return "ms"
            if self._is_json or all(time % 1 == 0 for time in times):
                unit = "ms"
        self.guessed_unit = unit
        if unit is None:
            raise InputError(
                f"{self._path}: '{self._spelling[self.name]}' holds numbers of no known unit. "
                "Set workload.time_unit to s, ms, us or ns."
            )
        return unit

    def _has_any(self, names: Collection[str]) -> bool:
        return any(name in self._spelling for name in names)


def not_negative(column: list[Any]) -> list[Decimal]:
    numbers = values.numbers(column)
    if numbers and (earliest := min(numbers)) < 0:
        raise values.BadValue(f"is {earliest}. Give a time of 0 or more", numbers.index(earliest))
    return numbers
