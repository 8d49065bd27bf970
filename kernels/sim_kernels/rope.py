"""Rotary position embedding, on three axes."""

import numpy as np
from numpy.typing import NDArray

from sim_kernels.arrays import Floats, Ints

_SIGNS = np.array([[-1], [1]], np.float32)


def rope_tables(positions: Ints, inv_freq: NDArray[np.float64], axes: Ints) -> tuple[Floats, Floats]:
    """cos and sin [rows, head_dim / 2] for positions [rows, 3]. `axes` names the axis of each frequency."""
    angles = positions[:, axes] * inv_freq
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """Rotate the two halves of each head of x [rows, heads, head_dim]."""
    halves = x.reshape(*x.shape[:2], 2, -1)
    rotated: Floats = halves * cos[:, None, None]
    rotated += halves[:, :, ::-1] * (sin[:, None, None] * _SIGNS)
    return rotated.reshape(x.shape)
