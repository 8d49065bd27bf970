"""A request's tokens, as far as the recording shows them, and a key for each prefix."""

import numpy as np
from numpy.typing import NDArray

from sim_kernels.arrays import Ints

PLACEHOLDER = -1  # a token whose id the recorder did not know
NO_TOKENS: Ints = np.zeros(0, np.int64)
Keys = NDArray[np.uint64]


def scramble(values: Ints | Keys) -> Keys:
    """SplitMix64: different 64-bit inputs give different, unrelated outputs."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def prefix_keys(tokens: Ints, first: int = 0) -> Keys:
    """Running sums over tokens at positions from `first`. Equal keys stand for equal real ids at every position."""
    positions = np.arange(first, first + len(tokens), dtype=np.uint64)
    return scramble(scramble(tokens) + positions).cumsum(dtype=np.uint64)


class Text:
    """`tokens` ends with the latest drafts, which may have been rejected. The first `certain` are not drafts."""

    def __init__(self, prompt: Ints) -> None:
        self.prompt = prompt
        self.tokens = prompt
        self.keys = prefix_keys(prompt)
        self.certain = len(prompt)
        self.exact = True  # false once it reads KV that no single text gives, because of placeholders

    def first_change(self, start: int, tokens: Ints) -> int | None:
        """The first position at which `tokens`, placed from `start`, replace another token."""
        old = self.tokens[start : start + len(tokens)]
        changed = np.flatnonzero(old != tokens[: len(old)])
        return start + int(changed[0]) if len(changed) else None

    def place(self, start: int, tokens: Ints) -> None:
        """What follows `tokens` stays if they change nothing, as in a recompute. Otherwise only the prompt does."""
        end = start + len(tokens)
        if self.first_change(start, tokens) is None:
            rest = self.tokens[end:]
        else:
            rest = self.prompt[end:]
            self.certain = len(self.prompt)
        self.certain = max(self.certain, start + 1)
        kept = min(start, len(self.tokens))
        self.tokens = np.concatenate([self.tokens[:kept], np.full(start - kept, PLACEHOLDER), tokens, rest])
        keys = prefix_keys(self.tokens[kept:], kept)
        if kept:
            keys += self.keys[kept - 1]
        if not self.exact:  # its KV must not pass for that of an exact text
            keys += np.uint64(1)
        self.keys = np.concatenate([self.keys[:kept], keys])

    def adopt(self, tokens: Ints, keys: Keys) -> None:
        """Take the leading tokens from a cache hit, where the recording left them open."""
        self.place(0, tokens)
        self.exact = self.exact and bool((prefix_keys(tokens) == keys).all())
        self.keys[: len(keys)] = keys

    def first_placeholder(self) -> int:
        """From here on, the real ids behind its KV are not all known."""
        if not self.exact:
            return 0
        found = np.flatnonzero(self.tokens == PLACEHOLDER)
        return int(found[0]) if len(found) else len(self.tokens)

    def for_reference(self, length: int) -> Ints:
        """The first `length` tokens, with the prompt as it was declared and not as it was fed."""
        tokens = self.tokens[:length].copy()
        fed = tokens[: len(self.prompt)]
        np.copyto(fed, self.prompt[:length], where=fed != PLACEHOLDER)
        return tokens
