"""Fits coefficients to latencies that are linear in them, with priors and a loss that wild points barely pull.

It works on the logarithms of costs. A cost is an overhead, or the inverse of an efficiency.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from sim.cost.coefficients import Coefficients
from sim.cost.terms import TERMS

Array = NDArray[np.float64]
IS_EFFICIENCY = np.array([name.endswith("efficiency") for name in TERMS])
_SIGN = np.where(IS_EFFICIENCY, -1, 1)
_PAST_PEAK = 0.01  # how far, in logs, an efficiency may be pushed past 1


class Cells(NamedTuple):
    """Measured latencies, one in each row."""

    run: NDArray[np.int64]
    figure: NDArray[np.str_]
    slopes: Array  # milliseconds for a cost of 1, by term
    rest_ms: Array
    measured_ms: Array
    noise: Array  # the relative scatter that is expected
    weight: Array
    owners: Array  # 1 for each set of logs that applies to the row. The sets add up.

    def rows(self, chosen: NDArray[np.bool_]) -> "Cells":
        return Cells._make(column[chosen] for column in self)

    def predicted_ms(self, logs: Array) -> Array:
        return np.asarray(self.rest_ms + (self.slopes * np.exp(self.owners @ logs)).sum(1))


class Prior(NamedTuple):
    """By owner and term."""

    logs: Array
    spread: Array  # 0 fixes it


def costs_of(coefficients: Coefficients) -> Array:
    """A coefficient that is unset or 0 is charged no time, so any cost stands for it."""
    return np.asarray(np.array([getattr(coefficients, name) or 1.0 for name in TERMS]) ** _SIGN)


def values_of(logs: Array) -> dict[str, float]:
    values = np.exp(logs * _SIGN)
    within_limits = np.where(IS_EFFICIENCY, np.clip(values, 1e-3, 1), np.minimum(values, 1e7))
    return {name: float(f"{value:.4g}") for name, value in zip(TERMS, within_limits)}


def solve(cells: Cells, prior: Prior, start: Array | None = None) -> tuple[Array, float]:
    """The likeliest logs, and their loss. The scatter has Cauchy's distribution."""
    combinations = np.unique(cells.owners, axis=0)

    def loss(moves: Array) -> tuple[float, Array]:
        logs = prior.logs + prior.spread * moves.reshape(prior.logs.shape)
        by_term = cells.slopes * np.exp(np.clip(cells.owners @ logs, -30, 30))
        predicted = np.maximum(cells.rest_ms + by_term.sum(1), 1e-9)
        misfit = np.log(predicted / cells.measured_ms) / cells.noise
        pull = cells.weight * 2 * misfit / (1 + misfit**2) / cells.noise / predicted
        past_peak = np.minimum(0, combinations @ logs) * IS_EFFICIENCY / _PAST_PEAK
        gradient = cells.owners.T @ (by_term * pull[:, None]) + combinations.T @ past_peak / _PAST_PEAK
        total = cells.weight @ np.log1p(misfit**2) + (moves @ moves + (past_peak**2).sum()) / 2
        return float(total), (gradient * prior.spread).ravel() + moves

    first = np.zeros_like(prior.logs)
    if start is not None:
        np.divide(start - prior.logs, prior.spread, out=first, where=prior.spread > 0)
    best = minimize(loss, first.ravel(), jac=True, method="L-BFGS-B", options={"ftol": 1e-8})
    return prior.logs + prior.spread * best.x.reshape(prior.logs.shape), float(best.fun)
