"""One cell of a trace, as the value that its column holds."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

from sim.core import limits
from sim.core.errors import brief
from sim.io import values

T = TypeVar("T")

_NO_VALUE = ("", "null", "none", "nan", "na", "n/a", "#n/a", "<na>")


def is_empty(value: Any) -> bool:
    """Also as data frames and spreadsheets write nothing."""
    if isinstance(value, str):
        return value.strip().lower() in _NO_VALUE
    return value is None or value != value


def length(delimiter: str, value: Any) -> int:
    if type(value) is int and 0 <= value <= limits.TOKENS:
        return value
    if type(value) is str and len(value) < 8 and value.isdecimal():
        return int(value)
    if (number := values.count(value, delimiter)) > limits.TOKENS:
        raise values.BadValue(f"is {number:,}, over the limit of {limits.TOKENS:,}. Check the column")
    return number


def identifiers(value: Any) -> list[int]:
    if type(value) is list and set(map(type, value)) == {int}:
        return value
    return _list(value, _identifier)


def image_sizes(value: Any) -> list[int | str]:
    return _list(value, _image_size)


def name(value: Any) -> str | None:
    """Of a session or a turn. A data frame writes 7 as 7.0 in a column that has gaps."""
    if is_empty(value) or isinstance(value, dict | list | bool):
        return None
    text = str(value).strip()
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", text)
    return whole[1] if whole else text


def number(value: Any) -> Decimal | None:
    """None if the cell holds none."""
    try:
        return values.numbers([value])[0]
    except values.BadValue:
        return None


def _list(value: Any, convert: Callable[[Any], T]) -> list[T]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;|\[\]\"']+", value)
    return [convert(item) for item in (value if isinstance(value, list) else [value] if value else [])]


def _identifier(value: Any) -> int:
    if type(value) is int:
        return value
    if type(value) is float and value.is_integer() and abs(value) < 2**53:  # a larger one has lost digits
        return int(value)
    if isinstance(value, str) and value:
        return int(value) if re.fullmatch(r"-?\d{1,40}", value) else int.from_bytes(value.encode(errors="replace"))
    raise values.BadValue(f"holds {brief(json.dumps(value))}. Give a list of whole numbers or names")


def priority(value: Any) -> int:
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
