"""Array types, and the index arithmetic of ragged batches."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

KvFormat = Literal["fp8", "int8"]
Floats = NDArray[np.float32]
Ints = NDArray[np.signedinteger[Any]]


def cumulative(lengths: Ints) -> Ints:
    """[n] lengths to [n + 1] offsets that start at 0."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=offsets[1:])
    return offsets


def ragged_range(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, end to end."""
    ends = lengths.cumsum()
    index: Ints = np.arange(ends[-1] if len(ends) else 0) + (starts - ends + lengths).repeat(lengths)
    return index
