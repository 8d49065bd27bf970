"""Times, with each nanosecond charged to the coefficient that sets it.

The charges give a report its shares, and a fit its slopes: time is proportional to an overhead, and to the inverse
of an efficiency.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.cost.coefficients import SHAPES, Coefficients

TERMS = [name for name in Coefficients.model_fields if name not in SHAPES]
Times = NDArray[np.float64]
"""Nanoseconds for each of `TERMS`."""

_UNITS = dict(zip(TERMS, np.eye(len(TERMS))))
_WEIGHTS = ("bandwidth_efficiency", "expert_bandwidth_efficiency", "weight_only_efficiency")
_COMMUNICATION = (
    *("link_efficiency", "all_reduce_us", "collective_us", "large_collective_us"),
    *("all_to_all_efficiency", "all_to_all_us"),
)


class Price(NamedTuple):
    total: int
    weights: int
    compute: int
    communication: int
    overhead: int
    draft: int


def _part(term: str) -> str:
    if term in _WEIGHTS:
        return "weights"
    if term in _COMMUNICATION:
        return "communication"
    return "overhead" if term.endswith("_us") else "compute"


_PARTS = np.array([[_part(term) == part for term in TERMS] for part in Price._fields[1:-1]], float)


def price(base: Times, draft: Times | None = None) -> Price:
    parts = [round(ns) for ns in (_PARTS @ base).tolist()]
    parts.append(0 if draft is None else round(draft.sum()))
    return Price(sum(parts), *parts)


def no_time() -> Times:
    return np.zeros(len(TERMS))


def charge(term: str, ns: float) -> Times:
    return ns * _UNITS[term]


class Meter:
    def __init__(self, coefficients: Coefficients) -> None:
        self._values: dict[str, float] = coefficients.model_dump(exclude_none=True)

    def slowed(self, *efficiencies: str) -> Times:
        """What a nanosecond of work at the card's peak takes. The first of `efficiencies` that is set applies."""
        term = next(name for name in efficiencies if name in self._values)
        return charge(term, 1 / self._values[term])

    def each(self, overhead_us: str) -> Times:
        return charge(overhead_us, 1e3 * self._values[overhead_us])
