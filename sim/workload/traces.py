"""Request logs, recognised by their columns."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from sim.core import limits
from sim.core.errors import InputError, brief, log, suggest
from sim.io import files, values
from sim.io.documents import Document
from sim.io.table import Row, Table, plain, read_table
from sim.scenario.schema import Workload
from sim.workload.fastdeploy_log import is_fastdeploy_log, logged_requests

T = TypeVar("T")

_NAMES = {
    "input_len": "inputlength inputlen contexttokens numprefilltokens requesttokens inputtoks inputtokens "
    "prompttokens promptlen promptlength isl usageprompttokens usageinputtokens",
    "output_len": "outputlength outputlen generatedtokens numdecodetokens responsetokens outputtoks "
    "outputtokens completiontokens osl usagecompletiontokens usageoutputtokens",
    "arrival": "queuedts arrivedat arrivals arrivalms timestamps timestampms timestamp arrivaltime arrival "
    "starttime time datetime createdat created date",
    "hash_ids": "hashids",
    "image_tokens": "imagetokens",
    "image_ids": "imageids",
    "num_images": "numimages",
    "priority": "",  # read only from a column that the scenario names
}
_UNIT_BY_NAME = {"queuedts": "s", "arrivedat": "s", "arrivals": "s", "timestamps": "s"}
_UNIT_BY_NAME |= {"arrivalms": "ms", "timestampms": "ms"}
_RECENT_NS = (1.5e18, 2.5e18)  # from 2017 to 2049
_READ_WHOLE_BYTES = 2**20
_LOOK_AHEAD_ROWS = 1000


@dataclass
class Trace:
    """Columns in order of arrival. One that the file lacks is None."""

    input_len: list[int]
    output_len: list[int]
    arrival_ns: list[int] | None = None
    hash_ids: list[list[int]] | None = None
    image_tokens: list[list[int | str]] | None = None
    image_ids: list[list[int]] | None = None
    num_images: list[int] | None = None
    priority: list[int] | None = None
    cached_tokens: list[int] | None = None  # that the engine found in its prefix cache
    session: list[str | None] | None = None  # its name; None for a request that belongs to none
    previous: list[int | None] | None = None  # the place of the turn before, which is always an earlier one
    think_ns: list[int | None] | None = None  # from the end of that turn
    max_concurrency: int | None = None
    lines: list[int] = field(default_factory=list)


def read_trace(path: Path, workload: Workload) -> Trace:
    def is_header(names: set[str]) -> bool:
        return {"input_len", "output_len"} <= _find_columns(names, workload).keys()

    if is_fastdeploy_log(path):
        return _fastdeploy_trace(path, workload.limit)
    with files.open_text(path) as stream:
        table = read_table(path, stream, is_header)
        concurrency = None
        if table.document and "output_lens" in table.document:
            concurrency = _closed_loop(table.document)
            table = benchmark_table(path, table.document)
        trace = _Reader(path, table, workload).read()
    trace.max_concurrency = concurrency
    return trace


def _fastdeploy_trace(path: Path, limit: int | None) -> Trace:
    requests = list(itertools.islice(logged_requests(path), limits.REQUESTS + 1))
    if len(requests) > limits.REQUESTS and not limit:
        raise InputError(f"{path}: over the limit of {limits.REQUESTS:,} requests. Set workload.limit.")
    requests = sorted(requests, key=lambda request: request.arrival_s)[:limit]
    return Trace(
        input_len=[request.input_len for request in requests],
        output_len=[request.output_len for request in requests],
        arrival_ns=[10**6 * round(1e3 * (request.arrival_s - requests[0].arrival_s)) for request in requests],
        cached_tokens=[request.cached_tokens for request in requests],
        lines=[request.line for request in requests],
    )


def _closed_loop(result: Document) -> int | None:
    clients = result.get("max_concurrency")
    return clients if type(clients) is int and clients > 0 and not result.get("start_times") else None


def benchmark_table(path: Path, result: Document) -> Table:
    """The requests of a detailed benchmark result. FastDeploy's `input_lens` holds cached tokens instead."""
    columns = {
        "inputlen": result.get("infer_input_lens") or result.get("input_lens"),
        "outputlen": result["output_lens"],
    }
    if result.get("start_times"):
        columns["arrivals"] = result["start_times"]
    lists = [column for column in columns.values() if isinstance(column, list)]
    if len(lists) < len(columns) or len(set(map(len, lists))) != 1:
        raise InputError(f"{path}: input_lens, output_lens and start_times should be lists of one length.")
    return Table(list(columns), enumerate((dict(zip(columns, row)) for row in zip(*lists)), 1))


def _find_columns(names: set[str], workload: Workload) -> dict[str, str]:
    mapped = {str(role): plain(name) for role, name in workload.columns.items()}
    found = {}
    for role, known in _NAMES.items():
        candidates = [mapped[role]] if role in mapped else known.split()
        if name := next((name for name in candidates if name in names), None):
            found[role] = name
    return found


class _Reader:
    def __init__(self, path: Path, table: Table, workload: Workload) -> None:
        self.path, self.table, self.workload = path, table, workload
        self.spelling = {plain(name): name for name in table.names}
        self._guessed_unit: str | None = None
        self.columns = _find_columns(set(self.spelling), workload)
        for role, name in workload.columns.items():
            if role not in self.columns:
                hint = suggest(name, table.names)
                raise InputError(f"{path}: has no column '{name}' (workload.columns.{role}). {hint}")
        if not {"input_len", "output_len"} <= self.columns.keys():
            if "total_input_tokens" in table.names:
                raise InputError(f"{path}: this result lists no requests. Save it with --save-detailed.")
            raise InputError(
                f"{path}: found no input and output lengths among {brief(table.names)}. Name their columns, "
                "as in workload.columns: {arrival: ts, input_len: prompt, output_len: completion}."
            )
        # A line of JSON may leave out a list that later lines have.
        self.columns |= {r: _NAMES[r] for r in ("hash_ids", "image_tokens", "image_ids") if r not in self.columns}

    def read(self) -> Trace:
        rows, arrivals = self._first_rows()
        if not rows:
            raise InputError(f"{self.path}: has column names and no requests. Add a row.")
        if arrivals is None and (others := set(self.spelling) - set(self.columns.values()) - {""}):
            log.warning(
                f"{self.path}: no arrival times were recognised, so workload.request_rate sets them. If one "
                f"of {brief(sorted(self.spelling[n] for n in others))} holds them, set workload.columns.arrival."
            )
        if self._guessed_unit and arrivals:
            log.info(
                f"{self.path}: times are taken to be in {self._guessed_unit}, so {len(rows):,} requests span "
                f"{arrivals[-1] / 1e9:,.1f} s. If not, set workload.time_unit."
            )
        return Trace(
            self._column(rows, "input_len", self._count),
            self._column(rows, "output_len", self._count),
            arrivals,
            self._optional(rows, "hash_ids", lambda value: _list(value, _identifier)),
            self._optional(rows, "image_tokens", lambda value: _list(value, _image_size)),
            self._optional(rows, "image_ids", lambda value: _list(value, _identifier)),
            self._optional(rows, "num_images", self._count),
            self._optional(rows, "priority", _priority),
            lines=[line for line, _ in rows],
        )

    def _first_rows(self) -> tuple[list[Row], list[int] | None]:
        """The first `limit` arrivals. A large file is read past them only if it proves to be out of order."""
        limit = self.workload.limit
        rows = self._take(limit)
        if "arrival" not in self.columns or not rows:
            return rows, None
        times = self._times(rows)
        if len(rows) == limit:
            small = self.path.stat().st_size <= _READ_WHOLE_BYTES
            ahead = _until_bad(itertools.islice(self.table.rows, None if small else _LOOK_AHEAD_ROWS))
            try:
                longer = rows + list(itertools.islice(ahead, 100 * _LOOK_AHEAD_ROWS))
                rows, times = longer, self._times(longer)
            except InputError:
                pass  # a bad row past the limit is not this run's concern
            if times != sorted(times):
                rows += self._take(None)
                times = self._times(rows)
        order = sorted(range(len(rows)), key=times.__getitem__)[:limit]
        return [rows[i] for i in order], [times[i] - times[order[0]] for i in order]

    def _take(self, limit: int | None) -> list[Row]:
        rows = list(itertools.islice(self.table.rows, limit or limits.REQUESTS + 1))
        if len(rows) > limits.REQUESTS:
            raise InputError(f"{self.path}: over the limit of {limits.REQUESTS:,} requests. Set workload.limit.")
        return rows

    def _times(self, rows: list[Row]) -> list[int]:
        name = self.columns["arrival"]
        column = [row.get(name) for _, row in rows]
        if name != "date" and "date" in self.spelling and re.match(r"\s*\d\d?:", str(column[0])):
            column = [f"{row.get('date', '')} {row.get(name, '')}" for _, row in rows]
        try:
            if not values.is_number(column[0]) and not values.is_number(column[-1]):
                return values.dates_ns(column, self.workload.date_order)
            numbers = values.numbers(column)
            if (earliest := min(numbers)) < 0:
                raise values.BadValue(f"is {earliest}. Give a time of 0 or more", numbers.index(earliest))
        except values.BadValue as error:
            raise self._bad(rows[error.row][0], name, error) from None
        scale = values.NS_PER_UNIT[self._time_unit(name, numbers)]
        return [round(number * scale) for number in numbers]

    def _time_unit(self, name: str, times: list[Decimal]) -> str:
        if unit := self.workload.time_unit or _UNIT_BY_NAME.get(name):
            return unit
        if name == "timestamp" and self.spelling.keys() & {"chatid", "requesttokens"}:  # Bailian, BurstGPT
            return "s"
        since_1970 = (u for u, ns in values.NS_PER_UNIT.items() if _RECENT_NS[0] < times[0] * ns < _RECENT_NS[1])
        if not (unit := next(since_1970, None)) and (name, self.columns["input_len"]) == ("timestamp", "inputlength"):
            if self.spelling.keys() & {"hashids", "imagetokens"}:  # Mooncake
                return "ms"
            if self.table.document or all(time % 1 == 0 for time in times):
                unit = "ms"
        self._guessed_unit = unit
        if unit is None:
            raise InputError(
                f"{self.path}: '{self.spelling[name]}' holds numbers of no known unit. "
                "Set workload.time_unit to s, ms, us or ns."
            )
        return unit

    def _count(self, value: Any) -> int:
        if type(value) is str and len(value) < 8 and value.isdecimal():
            return int(value)
        if (number := values.count(value, self.table.delimiter)) > limits.TOKENS:
            raise values.BadValue(f"is {number:,}, over the limit of {limits.TOKENS:,}. Check the column")
        return number

    def _column(self, rows: list[Row], role: str, convert: Callable[[Any], T]) -> list[T]:
        name, result = self.columns[role], []
        for line, row in rows:
            try:
                result.append(convert(row.get(name)))
            except values.BadValue as error:
                raise self._bad(line, name, error) from None
        return result

    def _optional(self, rows: list[Row], role: str, convert: Callable[[Any], T]) -> list[T] | None:
        name = self.columns.get(role)
        return self._column(rows, role, convert) if name and any(name in row for _, row in rows) else None

    def _bad(self, line: int, name: str, error: values.BadValue) -> InputError:
        return InputError(f"{self.path}, line {line}: {self.spelling.get(name, name)} {error}.")


def _until_bad(rows: Iterator[Row]) -> Iterator[Row]:
    try:
        yield from rows
    except InputError:
        return


def _list(value: Any, convert: Callable[[Any], T]) -> list[T]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;|\[\]\"']+", value)
    return [convert(item) for item in (value if isinstance(value, list) else [value] if value else [])]


def _identifier(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, str) and value:
        return int(value) if re.fullmatch(r"-?\d{1,40}", value) else int.from_bytes(value.encode(errors="replace"))
    raise values.BadValue(f"holds {brief(json.dumps(value))}. Give a list of whole numbers or names")


def _priority(value: Any) -> int:
    """A whole number of either sign. An empty cell is 0."""
    text = "" if value is None else str(value).strip()
    if not re.fullmatch(r"([-+]?\d{1,18}(\.0*)?)?", text):
        raise values.BadValue(f"is {brief(text)}. Give a whole number; lower ones go first")
    return int(text.partition(".")[0] or 0)


def _image_size(value: Any) -> int | str:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,5}[x×][1-9]\d{0,5}", value):
        return value
    if not 0 < (tokens := values.count(value)) <= limits.TOKENS:
        raise values.BadValue(f"holds {tokens}. Give each image at least one token, or WIDTHxHEIGHT")
    return tokens


def read_prompts(path: Path, limit: int | None) -> list[str]:
    prompts = []
    with files.open_text(path) as stream:
        table = read_table(path, stream, lambda names: False)
        for line, row in itertools.islice(table.rows, limit or limits.REQUESTS):
            if not isinstance(prompt := row.get("prompt"), str):
                raise InputError(f'{path}, line {line}: has no prompt. Write {{"prompt": "text"}}.')
            if "\ufffd" in prompt:
                log.warning(f"{path}, line {line}: some characters could not be read. Save it as UTF-8.")
            prompts.append(prompt)
    if not prompts:
        raise InputError(f'{path}: has no prompts. Write one {{"prompt": "text"}} on each line.')
    return prompts
