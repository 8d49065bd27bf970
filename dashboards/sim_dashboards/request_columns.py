"""`requests.csv` as columns."""

import csv
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]
_NUMBERS = (
    *("request", "arrival_s", "input_len", "output_len", "cached_tokens", "preemptions", "replica", "turn"),
    *("frontend_ms", "queue_ms", "kv_load_ms", "ttft_ms", "tpot_ms", "e2el_ms"),
)
_WORDS = ("status", "meets_slo", "reason", "session")
_ROWS_AT_ONCE = 8192


class Requests(NamedTuple):
    """A folder from an earlier release lacks some columns."""

    columns: dict[str, Column]  # NaN is an empty cell; a text column holds indexes into `words`
    words: dict[str, list[str]]

    def where(self, name: str, word: str) -> NDArray[np.bool_]:
        place = self.words[name].index(word) if word in self.words[name] else -1
        return np.equal(self.columns[name], place)


def read_requests(lines: Iterable[str], expected: int) -> Requests | None:
    """None for an audit, whose requests have no times. Raises `ValueError` unless it has `expected` whole rows."""
    rows = csv.reader(lines)
    header = next(rows, [])
    if "first_step" in header:
        return None
    if "request" not in header:
        raise ValueError("it has no column names")
    places: dict[str, dict[str, int]] = {name: {} for name in header if name in _WORDS}
    columns: dict[str, Column] = {
        name: np.zeros(expected, np.int32 if name in _WORDS else float) for name in header if name in _NUMBERS + _WORDS
    }
    found = 0
    while some := list(islice(filter(None, rows), _ROWS_AT_ONCE)):
        if min(map(len, some)) < len(header):
            raise ValueError("a row is cut short")
        at = slice(found, found + len(some))
        found += len(some)
        for name, cells in zip(header, zip(*some)) if found <= expected else ():
            if name in places:
                columns[name][at] = [places[name].setdefault(cell, len(places[name])) for cell in cells]
            elif name in columns:
                columns[name][at] = [float(cell or "nan") for cell in cells]
    if found != expected:
        raise ValueError(f"it has {found:,} requests, and the run had {expected:,}")
    return Requests(columns, {name: list(own) for name, own in places.items()})
