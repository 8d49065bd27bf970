"""From slot order to prefill rows first, and back."""

import numpy as np

from sim_kernels.arrays import Floats, Ints


def regroup_order(seq_lens_encoder: Ints, seq_lens_this_time: Ints) -> Ints:
    """For each packed row, its row in slot order. Both arguments go by slot."""
    return np.argsort((seq_lens_encoder == 0).repeat(seq_lens_this_time), kind="stable")


def ungroup(packed: Floats, order: Ints) -> Floats:
    """The inverse of `x[order]`."""
    restored = np.empty_like(packed)
    restored[order] = packed
    return restored
