"""Rotary position embedding, on three axes."""

import numpy as np
from numpy.typing import NDArray

from sim_kernels.arrays import Floats, Ints

_SIGNS = np.array([[-1], [1]], np.float32)


def rope_tables(positions: Ints, inv_freq: NDArray[np.float64], axes: Ints) -> tuple[Floats, Floats]:
    """cos and sin [rows, head_dim / 2] for positions [rows, 3]. `axes` names the axis of each frequency."""
    angles = positions[:, axes] * inv_freq
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


class RopeCache:
    """`rope_tables` with each angle worked out once, as engines do. It grows with the positions."""

    def __init__(self, inv_freq: NDArray[np.float64], axes: Ints) -> None:
        self._inv_freq = inv_freq
        self._axes = axes
        self._frequencies = np.arange(len(inv_freq))
        self._fill(1)

    def _fill(self, count: int) -> None:
        cos, sin = rope_tables(np.arange(count)[:, None], self._inv_freq, 0 * self._axes)
        self._cos, self._sin = cos.ravel(), sin.ravel()

    def tables(self, positions: Ints) -> tuple[Floats, Floats]:
        places = positions.take(self._axes, 1) * len(self._frequencies) + self._frequencies
        try:
            return self._cos.take(places), self._sin.take(places)
        except IndexError:
            self._fill(2 * int(np.abs(positions).max()))
            return self._cos.take(places), self._sin.take(places)


def rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """Rotate the two halves of each head of x [rows, heads, head_dim]."""
    halves = x.reshape(*x.shape[:2], 2, -1)
    rotated: Floats = halves * cos[:, None, None]
    rotated += halves[:, :, ::-1] * (sin[:, None, None] * _SIGNS)
    return rotated.reshape(x.shape)
