"""Between text and tokens."""

import re
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sim.live.serve.engine import Tokens
from sim.models.weights import Model

_PIECE = re.compile(r" ?[A-Z]?[a-z]{1,8}| ?[A-Z]{1,3}| ?\d{1,3}| ?[^\w\s]{1,2}|\s+| ?.", re.S)
# Each is one token in every common tokenizer, so a client that counts for itself gets the same number.
_FILLER = re.findall(r" \w+", " the of and to in is that for it as with on be at by this not are from or have")
_FILLER_ODDS = 0.5 ** np.arange(1, len(_FILLER) + 1)
_LONGEST_CHARACTER = 4  # tokens

Encode = Callable[[str], Sequence[int]]


def estimate_tokens(text: str) -> list[int]:
    """Without a tokenizer: about as many as a real one gives, and equal for equal text."""
    return [zlib.crc32(piece.encode(errors="replace")) for piece in _PIECE.findall(text)]


class Logprob(NamedTuple):
    token: str
    logprob: float
    top: list[tuple[str, float]]  # the likeliest first


class Detokenizer:
    """Turns one request's tokens into text. With no numeric model the tokens are filler."""

    def __init__(self, model: Model | None, top: int | None) -> None:
        """`top` is the number of alternatives to list, or None for no log-probabilities."""
        self.count = 0
        self._model = model
        self._top = top
        self._before: list[int] = []  # the token before `_pending`, which settles a leading space
        self._pending: list[int] = []  # that end inside a character

    def write(self, tokens: Tokens, is_last: bool) -> tuple[str, list[Logprob]]:
        places = range(self.count, self.count + len(tokens.ids))
        self.count = places.stop
        if self._model is None:
            text = "".join([_FILLER[place % len(_FILLER)] for place in places])
            return text, [] if self._top is None else [_filler_logprob(place, self._top) for place in places]
        decode = self._model.decode
        self._pending += tokens.ids
        text = decode(self._before + self._pending)[len(decode(self._before)) :]
        if text.endswith("\ufffd") and len(self._pending) < _LONGEST_CHARACTER and not is_last:
            text = ""
        else:
            self._before = self._pending[-1:]
            self._pending = []
        return text, self._logprobs(self._model, tokens)

    def _logprobs(self, model: Model, tokens: Tokens) -> list[Logprob]:
        """Before the temperature, as vLLM gives them."""
        if self._top is None or tokens.logits is None:
            return []
        shifted = tokens.logits - tokens.logits.max(1, keepdims=True)
        rows = np.nan_to_num(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)), nan=-9999, neginf=-9999)
        found = []
        for token, row in zip(tokens.ids, rows):
            likeliest = sorted(np.argpartition(-row, self._top)[: self._top].tolist(), key=lambda other: -row[other])
            top = [(model.decode([other]), row.item(other)) for other in likeliest]
            found.append(Logprob(model.decode([token]), row.item(token), top))
        return found


def _filler_logprob(place: int, top: int) -> Logprob:
    logprobs = [
        (_FILLER[(place + rank) % len(_FILLER)], float(np.log(_FILLER_ODDS[rank]))) for rank in range(max(1, top))
    ]
    return Logprob(*logprobs[0], logprobs[:top])


class Stops:
    """Cuts a text at the first stop string. It holds back an end that may be the beginning of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.found = False
        self._strings = [string for string in strings if string]
        self._held = ""

    def pass_on(self, text: str, is_last: bool) -> str:
        if not self._strings:
            return text
        text = self._held + text
        if places := [text.index(string) for string in self._strings if string in text]:
            self.found = True
            return text[: min(places)]
        sent = len(text) if is_last else max(0, len(text) - max(map(len, self._strings)) + 1)
        self._held = text[sent:]
        return text[:sent]
