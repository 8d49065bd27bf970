"""Sizes the prediction intervals from held-out errors, and scores them on errors that did not size them.

A miss is ln(measured / predicted). An array of them has a row for each run, and the columns TPOT and TTFT.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fitting.held_out import folds_of
from fitting.serving import Run
from sim.cost.shipped import Spread

_COVERAGE = 0.85  # of the runs that size them. Runs of a deployment err together, so about 80% of new ones fit.
_LEAST_WIDENING = 0.04  # what was not measured is never as sure as what was
_FEWEST_RUNS = 50  # of a kind that gets its own interval


def _spread(below: np.ndarray, above: np.ndarray) -> Spread:
    return Spread(*(round(float(side), 3) for side in (below[1], above[1], below[0], above[0])))


def _sides(runs: Sequence[Run], spreads: Mapping[str, Spread]) -> tuple[np.ndarray, np.ndarray]:
    """Below and above, shaped as misses."""
    own = np.array([next(spreads[kind] for kind in run.kinds if kind in spreads) for run in runs])
    return own[:, [2, 0]], own[:, [3, 1]]


def spreads_of(runs: Sequence[Run], misses: np.ndarray) -> dict[str, Spread]:
    """By kind of deployment, from held-out layouts."""
    spreads = {}
    for kind in sorted({kind for run in runs for kind in run.kinds}):
        own = misses[[kind in run.kinds for run in runs]]
        if len(own) >= _FEWEST_RUNS or " " not in kind:
            low, high = np.quantile(own, [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2], axis=0)
            spreads[kind] = _spread(np.maximum(-low, _LEAST_WIDENING), np.maximum(high, _LEAST_WIDENING))
    return spreads


def widening_of(runs: Sequence[Run], spreads: Mapping[str, Spread], misses: np.ndarray) -> Spread:
    """The independent error that must be added to `spreads` for them to hold that share of `misses`."""
    below, above = _sides(runs, spreads)
    needed = np.sqrt(np.maximum(0, misses**2 - np.where(misses < 0, below, above) ** 2))
    extra = np.maximum(np.quantile(needed, _COVERAGE, axis=0), _LEAST_WIDENING)
    return _spread(extra, extra)


def scored(runs: Sequence[Run], misses: Mapping[str, np.ndarray], scheme: str) -> tuple[np.ndarray, np.ndarray]:
    """For TPOT and TTFT: the share inside their intervals, and the median of high / low.

    Each fold's intervals are sized on the other folds.
    """
    folds = folds_of(runs, scheme)
    inside, widths = [], []
    for fold in set(folds):
        own = folds == fold
        others = [run for run, is_own in zip(runs, own) if not is_own]
        spreads = spreads_of(others, misses["layout"][~own])
        below, above = _sides([run for run, is_own in zip(runs, own) if is_own], spreads)
        if scheme != "layout":
            widening = widening_of(others, spreads, misses[scheme][~own])
            extra = [widening.tpot_below, widening.ttft_below]
            below, above = np.hypot(below, extra), np.hypot(above, extra)
        inside.append((-below <= misses[scheme][own]) & (misses[scheme][own] <= above))
        widths.append(np.exp(below + above))
    return np.vstack(inside).mean(0), np.median(np.vstack(widths), axis=0)
