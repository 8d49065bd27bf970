"""Reads parts of a YAML document that may have any shape."""

import json
import re
from typing import Any

from sim.io.documents import Document
from sim.scenario.launches import shell


def mapping(value: Any) -> Document:
    return {str(key): inner for key, inner in value.items()} if isinstance(value, dict) else {}


def mappings(value: Any) -> list[Document]:
    return [mapping(item) for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text(value: Any) -> str:
    """As a program would be given it."""
    if isinstance(value, bool | dict | list):
        return json.dumps(value, default=str, skipkeys=True)
    return "" if value is None else str(value)


def words(value: Any, source: str) -> list[str]:
    """A command or its arguments, written as a list or as one string."""
    if isinstance(value, list):
        return [text(item) for item in value]
    return shell.split(text(value), source)


def whole_number(value: Any) -> int | None:
    return int(value) if re.fullmatch(r"\d{1,9}", text(value)) else None
