"""A gated linear recurrence."""

import numpy as np

from sim_kernels.arrays import Floats


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(-x))
    return result


def scan(state: Floats, keep: Floats, value: Floats) -> Floats:
    """[rows + 1, width]: `state`, and then the state after each row, which is keep * state + (1 - keep) * value."""
    states = np.concatenate([state[None], (1 - keep) * value])
    for row, share in enumerate(keep):
        states[row + 1] += share * states[row]
    return states
