"""Rows of a CSV, JSON Lines or JSON file, however it was saved."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from sim.core import limits
from sim.core.errors import InputError, brief
from sim.io import files, values
from sim.io.documents import Document

_HEADER_WITHIN_LINES = 50
Row = tuple[int, Document]
"""A line number, and the line's values by plain column name."""


def plain(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", str(name).lower())


@dataclass
class Table:
    names: list[str]  # as the file spells them
    rows: Iterator[Row]
    delimiter: str = ","
    document: Document | None = None  # the file, if it is one JSON object


def number_column(path: Path, rows: list[Row], name: str) -> list[float]:
    """One column of finite numbers, whichever decimal mark and separators it was saved with."""
    try:
        return [float(number) for number in values.numbers([row.get(plain(name), "") for _, row in rows])]
    except values.BadValue as error:
        raise InputError(f"{path}, line {rows[error.row][0]}: {name} {error}.") from None


def read_table(path: Path, stream: IO[str], is_header: Callable[[set[str]], bool]) -> Table:
    """The table in `stream`. Lines above the first that `is_header` accepts are a title."""
    lines = _lines(path, stream)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not head:
        raise InputError(f"{path}: the file is empty. Give one with a row for each request.")
    for skipped, (_, line) in enumerate(head):
        rest = itertools.chain(head[skipped:], lines)
        if re.match(r"\s*(\{|\[\s*(\{|$))", line):
            return _json_table(path, line, rest)
        for delimiter in ",;\t|":
            if is_header({plain(name) for name in line.split(delimiter)}):
                return _csv_table(path, rest, delimiter)
    widest = max(head[:5], key=lambda entry: len(re.findall(r"[,;\t|]", entry[1])))[1]
    return Table([name.strip(' "\n') for name in re.split(r"[,;\t|]", widest)], iter(()))


def _lines(path: Path, stream: IO[str]) -> Iterator[tuple[int, str]]:
    size = 0
    for number, line in enumerate(iter(lambda: stream.readline(limits.JSON_BYTES), ""), 1):
        size += len(line)
        if size > limits.TRACE_BYTES:
            raise InputError(f"{path}: over the limit of {limits.TRACE_BYTES >> 30} GiB. Set workload.limit.")
        if "\0" in line or (len(line) > limits.LINE_CHARS and line[0] not in "{["):
            raise InputError(f"{path}, line {number}: this is not a text table. Save it as CSV in UTF-8.")
        if line.strip(' \t\n,;"\x1a') and not line.startswith(("# ", "```")):  # but #DIV/0! is a value
            yield number, line


def _csv_table(path: Path, lines: Iterable[tuple[int, str]], delimiter: str) -> Table:
    number = 0

    def texts() -> Iterator[str]:
        nonlocal number
        for number, line in lines:  # noqa: B007 - `rows` reads it
            yield line

    def records() -> Iterator[list[str]]:
        try:
            yield from csv.reader(texts(), delimiter=delimiter, skipinitialspace=True)
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {error}. Check the quotes up to there.") from None

    def rows() -> Iterator[Row]:
        for cells in reader:
            if len(cells) > width and any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{path}, line {number}: {len(cells)} values under {width} column names. "
                    f"Quote any value that holds '{delimiter}'."
                )
            if cells != names:  # files joined end to end repeat their header
                yield number, dict(zip(keys, cells))

    reader = records()
    names = next(reader)
    keys, width = [plain(name) for name in names], len(names)
    if repeated := [name for name, key in zip(names, keys) if key and keys.count(key) > 1]:
        raise InputError(f"{path}, line {number}: two columns are called '{repeated[0]}'. Rename one.")
    return Table([name.strip() for name in names], rows(), delimiter)


def _json_table(path: Path, first: str, lines: Iterator[tuple[int, str]]) -> Table:
    whole_object = first.lstrip().startswith("{") and first.rstrip().rstrip(",").endswith("}")
    if whole_object:
        entries = ((number, _json(path, number, line.rstrip().rstrip(","))) for number, line in lines)
    else:
        whole = _json(path, 0, files.read_text(path, limits.JSON_BYTES))
        entries = (entry for entry in enumerate(whole if isinstance(whole, list) else [whole], 1))
    spellings: dict[str, str] = {}

    def rows(entries: Iterable[tuple[int, Any]]) -> Iterator[Row]:
        for number, value in entries:
            if not isinstance(value, dict):
                raise InputError(f"{path}, line {number}: expected an object, found {brief(value)}. Fix it.")
            value = _flat(value) if nested else value
            if not value.keys() <= spellings.keys():
                spellings.update({name: plain(name) for name in value})
            yield number, {spellings[name]: item for name, item in value.items()}

    head = list(itertools.islice(entries, 1))
    document = head[0][1] if head and isinstance(head[0][1], dict) else None
    nested = any(isinstance(item, dict) for item in (document or {}).values())
    return Table(list(_flat(document or {})), rows(itertools.chain(head, entries)), document=document)


def _flat(record: Document) -> Document:
    """With the fields of inner objects too, as in `usage.prompt_tokens`."""
    groups = ((name, group) for name, group in record.items() if isinstance(group, dict))
    return record | {f"{name}.{key}": item for name, group in groups for key, item in group.items()}


def _json(path: Path, number: int, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {number or error.lineno}: {error.msg}. Fix the JSON.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {number or 1}: the JSON is too deep or too long. Fix it.") from None
