"""The one error that users are meant to see, and helpers that word it."""

import difflib
import logging
from collections.abc import Iterable

log = logging.getLogger("mixstep")


class InputError(ValueError):
    """Bad input. The message names the file, the key or line, and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.55):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_lower.values())}."


def brief(value: object) -> str:
    """A value as it may stand in a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
