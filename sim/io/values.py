"""Counts, numbers and times as people and spreadsheets spell them. An ambiguous one is refused."""

import math
import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from sim.core.errors import brief

NS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
DAY_NS = 86_400 * 10**9
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f’])\d{3}(\1\d{3})*")
_NUMBER = re.compile(r"[-+]?[\d.,' \u00a0\u202f’]*\d\.?([eE][-+]?\d{1,3})?")
# The digits before a decimal mark. Separators stand between groups of three, or of two as in India.
_WHOLE_PART = re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([,.' \u00a0\u202f’]\d{2,3})*[,.' \u00a0\u202f’]\d{3})")
_PLAIN = re.compile(r"[0-9]{1,30}(\.[0-9]+)?")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d{1,9})?)?")
_DAY_OR_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d\d)(?!\d)")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d[\d:.,]*\s*([AaPp][Mm])?$")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class BadValue(ValueError):
    """A value that cannot be read. `row` is its place in the column."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row


class Ambiguous(BadValue):
    """A value that can be read in two ways."""


def count(value: Any, delimiter: str = ",") -> int:
    """A whole number that is not negative."""
    if isinstance(value, str):
        text = value.strip().lstrip("'")
        if text.isdecimal() and len(text) < 20:
            return int(text)
        if match := _GROUPED.fullmatch(text):
            decimal_marks = ".," if delimiter == ";" else "."
            if match[1] in decimal_marks and not match[2] and text.endswith("000"):
                raise Ambiguous(f"{brief(value)} may be a thousand times off. Save it without separators")
            return int(text.replace(match[1], ""))
        value = _decimal(text, ",") if _NUMBER.fullmatch(text) and "." not in text else _decimal(text, ".")
    if type(value) in (int, float, Decimal) and 0 <= value < 2**63 and value == int(value):
        return int(value)
    found = "is missing" if value is None else f"is {brief(str(value))}"
    raise BadValue(f"{found}. Give a whole number, 0 or more")


def _decimal(text: str, mark: str) -> Decimal | str:
    """The number, with `mark` as its decimal mark. Returns the text itself if it cannot be read that way."""
    if not _NUMBER.fullmatch(text):
        return text
    mantissa = text.lower().partition("e")[0].removesuffix(".")
    whole, _, fraction = mantissa.partition(mark)
    if not _WHOLE_PART.fullmatch(re.sub(r"^([-+]) ", r"\1", whole)) or "." in fraction or "," in fraction:
        return text
    digits = re.sub(r"[^\d+\-eE" + mark + "]", "", text).replace(",", ".")
    return Decimal(digits) if digits.count(".") <= 1 else text


def is_number(value: Any) -> bool:
    return not isinstance(value, str) or bool(_NUMBER.fullmatch(value.strip().lstrip("'")))


def numbers(column: Sequence[Any]) -> list[Decimal]:
    """A column of finite numbers. Whether a comma is the decimal mark is settled by the whole column."""
    texts = [value.strip().lstrip("'") if isinstance(value, str) else repr(value) for value in column]
    if all(map(_PLAIN.fullmatch, texts)):
        return list(map(Decimal, texts))
    mark = "."
    if commas := [row for row, text in enumerate(texts) if "," in text]:
        unambiguous = [texts[row] for row in commas if not _GROUPED.fullmatch(texts[row])]
        if unambiguous:
            mark = "," if unambiguous[0].rfind(",") > unambiguous[0].rfind(".") else "."
        elif not any("." in text or text.count(",") > 1 for text in texts):
            problem = f"{brief(texts[commas[0]])} may have a decimal comma or a thousands separator"
            raise Ambiguous(f"{problem}. Save it with a decimal point and no separators", commas[0])
    result = []
    for row, text in enumerate(texts):
        value = _decimal(text, mark)
        if isinstance(value, str) and commas and isinstance(_decimal(text, "." if mark == "," else ","), Decimal):
            problem = f"{brief(text)} has another decimal mark than the rest of its column"
            raise Ambiguous(f"{problem}. Save it with a decimal point and no separators", row)
        if isinstance(value, str) or not math.isfinite(value):
            found = "missing" if column[row] is None else brief(column[row])
            raise BadValue(f"is {found}. Give a finite number", row)
        result.append(value)
    return result


def dates_ns(column: Sequence[Any], date_order: str | None) -> list[int]:
    """A column of dates, as nanoseconds from any one origin."""
    texts = [str(value or "").strip() for value in column]
    if all(_ISO.fullmatch(text) and "1700" < text < "2200" for text in texts):
        try:
            return list(np.array(texts, "datetime64[ns]").astype(np.int64).tolist())
        except ValueError:
            pass  # the slow path names the line
    if all(map(_TIME_OF_DAY.match, texts)):
        times = _parse_dates(texts, False)
        if back := [row for row in range(1, len(times)) if abs(times[row] - times[row - 1]) > DAY_NS // 2]:
            raise Ambiguous(f"{brief(texts[back[0]])} may be on another day than the row above. Add dates", back[0])
        return times
    if date_order is not None:
        return _parse_dates(texts, date_order == "day_first")
    pairs = {(int(m[1]), int(m[2])): row for row, text in enumerate(texts) if (m := _DAY_OR_MONTH.search(text))}
    day_first = any(first > 12 for first, _ in pairs)
    if len(pairs) > 1 and all(max(pair) <= 12 for pair in pairs):
        row = min(pairs.values())
        problem = f"{brief(texts[row])} may have the day or the month first"
        raise Ambiguous(f"{problem}. Set workload.date_order to day_first or month_first", row)
    return _parse_dates(texts, day_first)


def time_of_day_ns(date: str) -> int:
    """Of a date that `dates_ns` reads, in the date's own time zone."""
    if _ISO.fullmatch(date.strip()):  # saves the import of dateutil
        return dates_ns([date], None)[0] % DAY_NS
    return _parse_dates([date.strip()], False, in_utc=False)[0] % DAY_NS


def _parse_dates(texts: list[str], day_first: bool, in_utc: bool = True) -> list[int]:
    from dateutil import parser

    result, zones = [], set()

    def offset(name: str | None, seconds: int | None) -> int:
        zones.add("given" if seconds is not None else name)
        return (seconds or 0) if in_utc else 0

    for row, text in enumerate(texts):
        try:
            if not re.search(r"\d:\d\d|\dT\d{4}", text) or re.fullmatch(r"\d+:\d\d[.,]\d+", text):
                raise ValueError  # no time of day, or a spreadsheet has cut it to minutes and seconds
            with warnings.catch_warnings(action="ignore"):
                swap = day_first and bool(_DAY_OR_MONTH.search(text))
                spaced = re.sub(r"(?<=/\d{4}):| @ ", " ", text)  # nginx's and Kibana's
                moment = parser.parse(spaced, dayfirst=swap, tzinfos=offset, default=datetime(2000, 1, 1))
            result.append((moment - _EPOCH) // timedelta(microseconds=1) * 1000)
        except (ValueError, ArithmeticError, TypeError):
            raise BadValue(f"is {brief(text)}. Give a time such as 2024-01-31 18:15:46.68", row) from None
        if len(zones) > 1:
            raise Ambiguous(f"{brief(text)} is in another time zone than the rows above. Give offsets", row)
    return result
