"""Kernels that treat each row alone, and the vision tower."""

import numpy as np

from sim_kernels.arrays import Floats, Ints, cumulative

MLP_ROWS = 256  # few enough to stay in the processor's cache


def rms_norm(x: Floats, weight: Floats, eps: float) -> Floats:
    """Normalise the last axis of x."""
    result: Floats = x / np.sqrt(np.vecdot(x, x) / x.shape[-1] + eps)[..., None]
    result *= weight
    return result


def silu(x: Floats) -> Floats:
    """Far below 0, exp overflows and the result is rightly 0."""
    scratch = np.negative(x)
    np.exp(scratch, out=scratch)
    scratch += 1
    return np.divide(x, scratch, out=scratch)


def gated_mlp(x: Floats, gate_up: Floats, down: Floats) -> Floats:
    """x [rows, hidden], gate_up [hidden, 2 * ffn], down [ffn, hidden]."""
    if len(x) > MLP_ROWS:
        return np.concatenate([gated_mlp(x[at : at + MLP_ROWS], gate_up, down) for at in range(0, len(x), MLP_ROWS)])
    gated = silu(x @ gate_up[:, : len(down)])
    gated *= x @ gate_up[:, len(down) :]
    result: Floats = gated.dot(down)
    return result


def encode_images(pixels: Floats, cells: Ints, patch: Floats, pool: Floats, out: Floats) -> Floats:
    """Features [sum(cells), hidden] of images packed end to end. Each cell also sees its own image's mean."""
    embedded = silu(pixels @ patch)
    means = (np.add.reduceat(embedded, cumulative(cells)[:-1]) / cells[:, None]).astype(embedded.dtype)
    return silu(embedded + (means @ pool).repeat(cells, 0)) @ out
