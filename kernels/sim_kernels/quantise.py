"""Rounding to the formats of a quantised KV cache. The results stay floats, which hold each such number exactly."""

from typing import NamedTuple

import numpy as np

from sim_kernels.arrays import Floats, KvFormat

_LARGEST: dict[KvFormat, float] = {"fp8": 448.0, "int8": 127.0}
_MANTISSA_BITS = 3  # of e4m3
_LEAST_EXPONENT = -6  # below it, numbers are denormal and evenly spaced


def quantise(x: Floats, format_: KvFormat) -> Floats:
    """To the nearest number of the format. What is too large for it saturates."""
    x = np.clip(x, -_LARGEST[format_], _LARGEST[format_])
    if format_ == "int8":
        return np.rint(x)
    exponents = np.maximum(np.frexp(x)[1] - 1, _LEAST_EXPONENT) - _MANTISSA_BITS
    rounded: Floats = np.ldexp(np.rint(np.ldexp(x, -exponents)), exponents)
    return rounded


class Quantiser(NamedTuple):
    """The cache holds keys and values divided by their scales."""

    format: KvFormat
    k_scale: float
    v_scale: float

    def encode(self, k: Floats, v: Floats) -> tuple[Floats, Floats]:
        return quantise(k / self.k_scale, self.format), quantise(v / self.v_scale, self.format)
