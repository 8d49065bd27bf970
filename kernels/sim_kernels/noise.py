"""Counter-based random numbers: a draw depends on its key alone, never on the draws before it."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_G, _M1, _M2, _S30, _S27, _S31, _S11 = (np.uint64(n) for n in (_GOLDEN, *_MULTIPLIERS, 30, 27, 31, 11))


class Stream(IntEnum):
    """Independent uses of one seed."""

    SAMPLE = 1
    ACCEPT = 2
    RESAMPLE = 3
    ACCEPTANCE = 4
    CONTENT = 5
    PIXELS = 6
    ABORT = 7


def make_key(*parts: int) -> int:
    """Fold integers into one 64-bit key with the SplitMix64 finaliser."""
    x = 0
    for part in parts:
        x = (x + part + _GOLDEN) & _MASK
        x = ((x ^ (x >> 30)) * _MULTIPLIERS[0]) & _MASK
        x = ((x ^ (x >> 27)) * _MULTIPLIERS[1]) & _MASK
        x ^= x >> 31
    return x


def uniform(keys: ArrayLike, counters: ArrayLike) -> NDArray[np.float64]:
    """Draws in (0, 1), one for each broadcast pair of key and counter. `counters` has an axis or more."""
    x = np.asarray(counters).astype(np.uint64) * _G + np.asarray(keys, np.uint64)
    x ^= x >> _S30
    x *= _M1
    x ^= x >> _S27
    x *= _M2
    x ^= x >> _S31
    x >>= _S11
    draws: NDArray[np.float64] = np.maximum(x.view(np.int64) * 2.0**-53, 2.0**-54)
    return draws


def gumbel(keys: ArrayLike, positions: ArrayLike, vocab_size: int) -> NDArray[np.float32]:
    """Gumbel noise [rows, vocab] for the token at `positions` [rows] of the requests with `keys` [rows]."""
    counters = np.asarray(positions, np.int64)[:, None] * vocab_size + np.arange(vocab_size)
    draws = uniform(np.asarray(keys, np.uint64).reshape(-1, 1), counters)
    noise: NDArray[np.float32] = (-np.log(-np.log(draws))).astype(np.float32)
    return noise
