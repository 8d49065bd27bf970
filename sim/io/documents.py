"""Names for the mappings whose keys are open. A mapping with known keys is a typed record instead."""

from collections.abc import Mapping
from typing import Any

Document = dict[str, Any]
"""A file, or a part of one, as plain data: not validated yet, or about to be written."""

Overrides = dict[str, Any]
"""Dotted scenario keys and their values, as in `{"engine.max_num_seqs": 64}`."""

UserMapping = Mapping[str, Any]
"""A document or overrides from a caller of the public API. It is never changed."""


def dig(value: Any, *keys: str) -> Any:
    """The value under these nested keys, or None if the document has another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
