"""A table's rows as a trace."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from sim.core import limits
from sim.core.errors import InputError, brief, log, suggest
from sim.io import files, values
from sim.io.bad_rows import BadRows
from sim.io.table import Row, Table, plain
from sim.scenario.schema import Workload
from sim.workload.traces import cells, sessions
from sim.workload.traces.columns import CACHED_TOKENS, LENGTHS, find_columns, named_columns
from sim.workload.traces.sessions import Links
from sim.workload.traces.times import TimeColumn, not_negative
from sim.workload.traces.trace import Trace

T = TypeVar("T")
Times = list[int | None]

_READ_WHOLE_BYTES = 2**20
_LOOK_AHEAD_ROWS = 1000
_SAMPLE_ROWS = 50_000


class Reader:
    def __init__(
        self, table: Table, workload: Workload, bad_rows: BadRows, known: dict[str, str] | None = None
    ) -> None:
        """`known` gives the columns of a format that is not told by their names."""
        self._path = bad_rows.path
        self._table = table
        self._workload = workload
        self._bad_rows = bad_rows
        self._known = known
        self._length = partial(cells.length, table.delimiter)
        self._spelling: dict[str, str] = {}
        self._columns: dict[str, str] = {}
        self._names_seen = 0

        self._learn_columns()
        is_timed_at_once = "arrival" in self._columns
        head, self._rows = _peek(table.rows, _LOOK_AHEAD_ROWS)
        self._learn_columns()
        self._check_columns(head)
        self._time_column: TimeColumn | None = None
        if is_timed_at_once or self._is_timed(head):
            self._time_column = TimeColumn(self._path, self._spelling, self._columns, bool(table.document), workload)
        if bad_rows.skip:
            self._rows = self._good_rows(self._rows, head)

    def _learn_columns(self) -> None:
        """A line of JSON may have keys that those above it lack."""
        if self._names_seen == len(self._table.names):
            return
        self._spelling.update({plain(name): name for name in self._table.names[self._names_seen :]})
        self._names_seen = len(self._table.names)
        found = find_columns(self._spelling, self._workload)
        if self._known is not None:
            named = named_columns(self._workload)
            found = self._known | {role: name for role, name in found.items() if role in named}
        self._columns = found | self._columns

    def _check_columns(self, head: list[Row]) -> None:
        names = self._table.names
        for role, name in self._workload.columns.items():
            if plain(name) not in self._spelling:
                hint = suggest(name, names)
                raise InputError(f"{self._path}: has no column '{name}' (workload.columns.{role}). {hint}")
        if self._columns.keys() >= LENGTHS:
            return
        self._bad_rows.report(any_good=bool(head))
        if "total_input_tokens" in names:
            raise InputError(f"{self._path}: this result lists no requests. Save it with --save-detailed.")
        raise InputError(
            f"{self._path}: found no input and output lengths among {brief(names)}. Name their columns, "
            "as in workload.columns: {arrival: ts, input_len: prompt, output_len: completion}."
        )

    def _is_timed(self, head: list[Row]) -> bool:
        """For a file whose first line has no time."""
        name = self._columns.get("arrival")
        if name is None:
            return False
        return self._has_links or 2 * sum(name in row for _, row in head) >= len(head)

    @property
    def _has_links(self) -> bool:
        return "session" in self._columns or self._columns.keys() >= {"chat_id", "parent_chat_id"}

    def read(self) -> Trace:
        rows, times = self._first_rows()
        self._bad_rows.report(any_good=bool(rows))
        if not rows:
            raise InputError(f"{self._path}: has column names and no requests. Add a row.")
        links = self._links(rows, times)
        if links:
            order, arrivals = sessions.arrival_order(links.previous, times)
        else:
            arrivals = [time or 0 for time in times]
            order = sorted(range(len(rows)), key=arrivals.__getitem__)
        order = order[: self._workload.limit]
        chosen = [rows[place] for place in order]

        trace = Trace(
            input_len=self._column(chosen, "input_len", self._length),
            output_len=self._column(chosen, "output_len", self._length),
            hash_ids=self._optional(chosen, "hash_ids", cells.identifiers),
            image_tokens=self._optional(chosen, "image_tokens", cells.image_sizes),
            image_ids=self._optional(chosen, "image_ids", cells.identifiers),
            num_images=self._optional(chosen, "num_images", self._length),
            priority=self._optional(chosen, "priority", cells.priority),
            cached_tokens=self._optional(chosen, "cached_tokens", self._cached),
            lines=[line for line, _ in chosen],
        )
        if any(time is not None for time in times):
            origin = arrivals[order[0]]
            trace.arrival_ns = [arrivals[place] - origin for place in order]
            if self._time_column and times[order[0]] is not None:
                trace.clock_ns = self._time_column.time_of_day_ns(chosen[0], origin)
        if links:
            self._add_sessions(trace, chosen, links, order)
            self._make_prompts_whole(trace, times)
            self._report_untimed_sessions(trace, [times[place] for place in order])
        self._report_times(trace)
        self._report_unread_cache_hits(trace)
        if failed := trace.output_len.count(0):
            log.warning(
                f"{self._path}: {failed:,} of its requests have no output, as failed ones do. They are rejected, and "
                "miss any SLO. Set workload.skip_bad_rows: true to leave them out."
            )
        return trace

    def _cached(self, value: Any) -> int:
        return 0 if cells.is_empty(value) else self._length(value)

    def _output_length(self, value: Any) -> int:
        if not (length := self._length(value)):
            raise values.BadValue("is 0, as in a request that failed")
        return length

    def _report_unread_cache_hits(self, trace: Trace) -> None:
        name = next((self._spelling[name] for name in CACHED_TOKENS if name in self._spelling), None)
        if name and not (trace.cached_tokens or trace.hash_ids or trace.session):
            log.info(
                f"{self._path}: {name} is not used. For those cache hits, set workload.columns.cached_tokens: {name}."
            )

    def _first_rows(self) -> tuple[list[Row], Times]:
        """At least the first `limit` arrivals. A large file is read past them only if it proves to be out of order."""
        limit = self._workload.limit
        rows = self._take(limit)
        times = self._times(rows)
        if self._time_column is None or len(rows) != limit:
            return rows, times
        is_small = self._path.stat().st_size <= _READ_WHOLE_BYTES
        ahead, _ = _peek(self._rows, 100 * _LOOK_AHEAD_ROWS if is_small else _LOOK_AHEAD_ROWS)
        try:
            times = self._times(rows + ahead)
            rows += ahead
        except InputError:
            pass  # a bad row past the limit is not this run's concern
        given = [time for time in times if time is not None]
        if given != sorted(given):
            rows += self._take(None)
            times = self._times(rows)
        return rows, times

    def _take(self, limit: int | None) -> list[Row]:
        rows = list(itertools.islice(self._rows, limit or _SAMPLE_ROWS))
        if limit or len(rows) < _SAMPLE_ROWS:
            return rows
        if not self._has_too_many_lines(rows):
            rows += itertools.islice(self._rows, limits.REQUESTS + 1 - len(rows))
            if len(rows) <= limits.REQUESTS:
                return rows
        raise InputError(f"{self._path}: over the limit of {limits.REQUESTS:,} requests. Set workload.limit.")

    def _has_too_many_lines(self, first_rows: list[Row]) -> bool:
        """Counting lines is far quicker than reading rows. It settles the matter if each line is a row."""
        is_by_line = self._table.is_json_lines or not self._table.document
        first_line, last_line = first_rows[0][0], first_rows[-1][0]
        if not is_by_line or last_line - first_line >= len(first_rows) or not self._path.is_file():
            return False
        with files.open_text(self._path) as stream:
            lines = filter(str.strip, itertools.islice(stream, first_line - 1, None))
            return next(itertools.islice(lines, limits.REQUESTS, None), None) is not None

    def _times(self, rows: list[Row]) -> Times:
        self._learn_columns()
        times: Times = [None] * len(rows)
        if self._time_column is None:
            return times
        timed = [place for place, row in enumerate(rows) if not self._may_lack_time(row)] if self._has_links else None
        given = rows if timed is None else [rows[place] for place in timed]
        try:
            read = self._time_column.read(self._time_column.cells(given)) if given else []
        except values.BadValue as error:
            raise self._refusal(given[error.row][0], "arrival", error) from None
        if timed is None:
            return list(read)
        for place, time in zip(timed, read):
            times[place] = time
        return times

    def _may_lack_time(self, row: Row) -> bool:
        """It has none, and is a turn of a session."""
        if not cells.is_empty(self._cell(row, "arrival")):
            return False
        parent = self._cell(row, "parent_chat_id")
        has_parent = not cells.is_empty(parent) and cells.number(parent) != -1
        return has_parent or not cells.is_empty(self._cell(row, "session"))

    def _links(self, rows: list[Row], times: Times) -> Links | None:
        parents = self._optional(rows, "parent_chat_id", cells.name) if "chat_id" in self._columns else None
        if parents and any(parent not in sessions.NO_PARENT for parent in parents):
            try:
                return sessions.by_parent(self._column(rows, "chat_id", cells.name), parents)
            except values.BadValue as error:
                raise self._hard_refusal(rows[error.row][0], "parent_chat_id", error) from None
        names = self._optional(rows, "session", cells.name)
        if not names or not any(names):
            return None
        numbers = [cells.number(self._cell(row, "turn")) for row in rows] if "turn" in self._columns else []
        turns = [None if number is None else int(number) for number in numbers]
        return sessions.by_session(names, turns or [None] * len(rows), times)

    def _add_sessions(self, trace: Trace, rows: list[Row], links: Links, order: list[int]) -> None:
        new_place = {old: new for new, old in enumerate(order)}
        before = [links.previous[place] for place in order]
        trace.session = [links.session[place] for place in order]
        trace.previous = [None if place is None else new_place[place] for place in before]
        trace.think_ns = [None] * len(rows)

        delayed = [
            place
            for place, row in enumerate(rows)
            if before[place] is not None and not cells.is_empty(self._cell(row, "delay"))
        ]
        try:
            delays = not_negative([self._cell(rows[place], "delay") for place in delayed])
        except values.BadValue as error:
            raise self._refusal(rows[delayed[error.row]][0], "delay", error) from None
        scale = values.NS_PER_UNIT["s" if self._columns.get("delay") == "thinktimes" else "ms"]
        for place, delay in zip(delayed, delays):
            if delay * scale > limits.SECONDS * 10**9:
                problem = values.BadValue("is over the limit of ten years. Give it in ms")
                raise self._hard_refusal(rows[place][0], "delay", problem)
            trace.think_ns[place] = round(delay * scale)

    def _make_prompts_whole(self, trace: Trace, times: Times) -> None:
        """AIPerf's input files give each turn's new text. Logs with the same names give whole prompts."""
        has_aiperfs_names = (self._columns.get("session"), self._columns["input_len"]) == ("sessionid", "inputlength")
        is_log = None not in times and "delay" not in self._columns
        if not has_aiperfs_names or is_log or "input_len" in self._workload.columns:
            return
        if not sessions.gives_only_new_text(trace):
            return
        try:
            sessions.add_history(trace)
        except values.BadValue as error:
            raise self._hard_refusal(trace.lines[error.row], "input_len", error) from None
        name = self._spelling["inputlength"]
        log.info(
            f"{self._path}: {name} is taken as each turn's new text, as AIPerf takes it, and the earlier turns are "
            f"added. If it is the whole prompt, set workload.columns.input_len: {name}."
        )

    def _report_untimed_sessions(self, trace: Trace, times: Times) -> None:
        turns = zip(trace.lines, trace.previous or [], times)
        lines = [line for line, before, time in turns if before is None and time is None]
        if lines and trace.arrival_ns:
            log.warning(
                f"{self._path}: {len(lines):,} of its sessions begin with no time, as on line {min(lines)}. "
                "Each takes the time of the row above."
            )

    def _report_times(self, trace: Trace) -> None:
        others = set(self._spelling) - set(self._columns.values()) - {""}
        if self._time_column is None and "arrival" in self._columns:
            others.add(self._columns["arrival"])
        if trace.arrival_ns is None and others:
            log.warning(
                f"{self._path}: no arrival times were recognised, so workload.request_rate sets them. If one "
                f"of {brief(sorted(self._spelling[n] for n in others))} holds them, set workload.columns.arrival."
            )
        if self._time_column and self._time_column.guessed_unit and trace.arrival_ns:
            log.info(
                f"{self._path}: times are taken to be in {self._time_column.guessed_unit}, so {len(trace.lines):,} "
                f"requests span {trace.arrival_ns[-1] / 1e9:,.1f} s. If not, set workload.time_unit."
            )

    def _good_rows(self, rows: Iterator[Row], head: list[Row]) -> Iterator[Row]:
        """A value that is only ambiguous is not skipped: the file's other rows are likely to be misread with it."""
        checks: dict[str, Callable[[Any], object]] = {
            **dict.fromkeys(("input_len", "num_images"), self._length),
            "output_len": self._output_length,
            "cached_tokens": self._cached,
            **dict.fromkeys(("hash_ids", "image_ids"), cells.identifiers),
            "image_tokens": cells.image_sizes,
            "priority": cells.priority,
            "delay": lambda value: not self._has_links or cells.is_empty(value) or not_negative([value]),
        }
        first_times = self._time_column.cells(head) if self._time_column else []
        numbers = sum(value is not None and values.is_number(value) for value in first_times)
        are_numbers = numbers >= sum(isinstance(value, str) and ":" in value for value in first_times)
        for row in rows:
            self._learn_columns()
            try:
                for role in self._columns:
                    if role in checks:
                        checks[role](self._cell(row, role))
                    elif role == "arrival" and self._time_column and not self._may_lack_time(row):
                        self._time_column.check(self._time_column.cells([row])[0], are_numbers)
            except values.Ambiguous:
                pass
            except values.BadValue as error:
                self._bad_rows.add(row[0], self._problem(role, error))
                continue
            yield row

    def _cell(self, row: Row, role: str) -> Any:
        name = self._columns.get(role)
        return None if name is None else row[1].get(name)

    def _column(self, rows: list[Row], role: str, convert: Callable[[Any], T]) -> list[T]:
        name = self._columns[role]
        result = []
        for line, row in rows:
            try:
                result.append(convert(row.get(name)))
            except values.BadValue as error:
                raise self._refusal(line, role, error) from None
        return result

    def _optional(self, rows: list[Row], role: str, convert: Callable[[Any], T]) -> list[T] | None:
        name = self._columns.get(role)
        return self._column(rows, role, convert) if name and any(name in row for _, row in rows) else None

    def _problem(self, role: str, error: values.BadValue) -> str:
        name = self._columns[role]
        return f"{self._spelling.get(name, name)} {error}"

    def _refusal(self, line: int, role: str, error: values.BadValue) -> InputError:
        if isinstance(error, values.Ambiguous):
            return self._hard_refusal(line, role, error)
        return self._bad_rows.refusal(line, self._problem(role, error))

    def _hard_refusal(self, line: int, role: str, error: values.BadValue) -> InputError:
        """For what skipping a row does not fix."""
        return InputError(f"{self._path}, {self._bad_rows.unit} {line}: {self._problem(role, error)}.")


def _peek(rows: Iterator[Row], count: int) -> tuple[list[Row], Iterator[Row]]:
    """The first rows, and all of them again. A line that cannot be read is refused only once it is reached."""
    head: list[Row] = []
    try:
        head.extend(itertools.islice(rows, count))
    except InputError as error:
        return head, _then_raise(head, error)
    return head, itertools.chain(head, rows)


def _then_raise(rows: list[Row], error: InputError) -> Iterator[Row]:
    yield from rows
    raise error
