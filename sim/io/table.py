"""Rows of a CSV, JSON Lines or JSON file, however it was saved."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from sim.core import limits
from sim.core.errors import InputError, brief
from sim.io import files, values
from sim.io.bad_rows import BadRows
from sim.io.documents import Document

_HEADER_WITHIN_LINES = 50
_TOTALS = {"Total", "TOTAL", "Totals", "Grand Total", "Grand total", "Sum"}  # as spreadsheets label such a row
Row = tuple[int, Document]
"""A line number, and the line's values by plain column name."""


def plain(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", str(name).lower())


@dataclass
class Table:
    names: list[str]  # as the file spells them; more join as lines of JSON are read
    rows: Iterator[Row]
    delimiter: str = ","
    document: Document | None = None  # the file's first JSON object
    is_json_lines: bool = False


def number_column(path: Path, rows: list[Row], name: str) -> list[float]:
    """One column of finite numbers, whichever decimal mark and separators it was saved with."""
    try:
        return [float(number) for number in values.numbers([row.get(plain(name), "") for _, row in rows])]
    except values.BadValue as error:
        raise InputError(f"{path}, line {rows[error.row][0]}: {name} {error}.") from None


def read_table(
    path: Path, stream: IO[str], is_header: Callable[[set[str]], bool], bad_rows: BadRows | None = None
) -> Table:
    """The table in `stream`. Lines above the first that `is_header` accepts are a title."""
    bad_rows = bad_rows or BadRows(path)
    lines = _lines(path, stream, bad_rows)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not head:
        bad_rows.report(any_good=False)
        raise InputError(f"{path}: the file is empty. Give one with a row for each request.")
    for skipped, (number, line) in enumerate(head):
        rest = itertools.chain(head[skipped:], lines)
        if re.match(r"\s*(\{|\[\s*(\{|$))", line):
            first_lines = [text for _, text in head[skipped : skipped + 2]]
            if _is_json_lines(first_lines):
                return replace(_json_table(_json_lines(rest, bad_rows), bad_rows), is_json_lines=True)
            return _json_table(_json_document(path, number), bad_rows)
        for delimiter in ",;\t|":
            if is_header({plain(name) for name in line.split(delimiter)}):
                return _csv_table(path, rest, delimiter, bad_rows)
    widest = max(head[:5], key=lambda entry: len(re.findall(r"[,;\t|]", entry[1])))[1]
    return Table([name.strip(' "\n') for name in re.split(r"[,;\t|]", widest)], iter(()))


def _lines(path: Path, stream: IO[str], bad_rows: BadRows) -> Iterator[tuple[int, str]]:
    size = 0
    for number, line in enumerate(iter(lambda: stream.readline(limits.JSON_BYTES), ""), 1):
        size += len(line)
        if size > limits.TRACE_BYTES:
            raise InputError(f"{path}: over the limit of {limits.TRACE_BYTES >> 30} GiB. Set workload.limit.")
        if "\0" in line or (len(line) > limits.LINE_CHARS and line[0] not in "{["):
            problem = "this is not a text table. Save it as CSV in UTF-8"
            if number == 1:
                raise InputError(f"{path}, line 1: {problem}.")
            bad_rows.add(number, problem)
        elif line.strip(' \t\n,;"\x1a') and not line.startswith(("# ", "```")):  # but #DIV/0! is a value
            yield number, line


def _csv_table(path: Path, lines: Iterable[tuple[int, str]], delimiter: str, bad_rows: BadRows) -> Table:
    number = 0
    has_ended = False

    def texts() -> Iterator[str]:
        nonlocal number, has_ended
        for number, line in lines:  # noqa: B007 - `rows` reads it
            yield line
        has_ended = True

    def records() -> Iterator[list[str]]:
        try:
            yield from csv.reader(texts(), delimiter=delimiter, skipinitialspace=True)
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {error}. Check the quotes up to there.") from None

    def rows() -> Iterator[Row]:
        for cells in reader:
            if has_ended and bad_rows.skip and cells[-1].count("\n") > 1:  # or many rows would be skipped as one
                raise InputError(f"{path}: a quote is never closed, before {brief(cells[-1])}. Close or remove it.")
            if len(cells) > width and any(cell.strip() for cell in cells[width:]):
                problem = f"{len(cells)} values under {width} column names. Quote any value that holds '{delimiter}'"
                bad_rows.add(number, problem)
            elif cells[0] in _TOTALS and bad_rows.option:
                bad_rows.add(number, "is a total of other rows. Remove it")
            elif cells != names:  # files joined end to end repeat their header
                yield number, dict(zip(keys, cells))

    reader = records()
    names = next(reader)
    keys, width = [plain(name) for name in names], len(names)
    if repeated := [name for name, key in zip(names, keys) if key and keys.count(key) > 1]:
        raise InputError(f"{path}, line {number}: two columns are called '{repeated[0]}'. Rename one.")
    return Table([name.strip() for name in names], rows(), delimiter)


def _is_json_lines(first_lines: list[str]) -> bool:
    """The first line is a whole object, or is cut short above one."""
    first = first_lines[0].strip().rstrip(",")
    if first.startswith("{") and first.endswith("}"):
        return True
    return (
        first.startswith('{"')
        and not first.endswith(("[", ":"))
        and first_lines[-1].startswith('{"')
        and len(first_lines) > 1
    )


def _json_table(entries: Iterator[tuple[int, Any]], bad_rows: BadRows) -> Table:
    names: list[str] = []
    spellings: dict[str, str] = {}

    def objects() -> Iterator[Row]:
        for number, value in entries:
            if isinstance(value, dict):
                yield number, value
            else:
                bad_rows.add(number, f"expected an object, found {brief(value)}. Fix it")

    def row(number: int, record: Document) -> Row:
        record = flat(record)
        if not record.keys() <= spellings.keys():
            new = [name for name in record if name not in spellings]
            names.extend(new)
            spellings.update({name: plain(name) for name in new})
        return number, {spellings[name]: item for name, item in record.items()}

    rest = objects()
    first = next(rest, None)
    if first is None:
        return Table([], iter(()))
    rows = itertools.chain([row(*first)], itertools.starmap(row, rest))
    return Table(names, rows, document=first[1])


def _json_lines(lines: Iterator[tuple[int, str]], bad_rows: BadRows) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        try:
            yield number, json.loads(line.rstrip().rstrip(","))
        except json.JSONDecodeError as error:
            bad_rows.add(number, f"{error.msg}. Fix the JSON")
        except (RecursionError, ValueError):
            bad_rows.add(number, "the JSON is too deep or too long. Fix it")


def _json_document(path: Path, first_line: int) -> Iterator[tuple[int, Any]]:
    """The one value that starts on `first_line`, below any title, or its items."""
    title_lines = first_line - 1
    text = files.read_text(path, limits.JSON_BYTES).split("\n", title_lines)[-1].rstrip().removesuffix("```")
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {title_lines + error.lineno}: {error.msg}. Fix the JSON.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {first_line}: the JSON is too deep or too long. Fix it.") from None
    return enumerate(whole if isinstance(whole, list) else [whole], 1)


def flat(record: Document, depth: int = limits.CONFIG_DEPTH) -> Document:
    """With the fields of inner objects too, as in `usage.prompt_tokens`."""
    if depth == 0 or dict not in map(type, record.values()):
        return record
    result = dict(record)
    for name, group in record.items():
        if isinstance(group, dict):
            result |= {f"{name}.{key}": item for key, item in flat(group, depth - 1).items()}
    return result
