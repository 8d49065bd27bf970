"""Predicts each serving run with a fit that never saw its layout, its pair, its model and so on."""

from collections.abc import Sequence

import numpy as np

from fitting.serving import Regression, Run
from sim.cost.coefficients import Profile

SCHEMES = ("layout", "pair", "model", "card", "engine")
_MOST_FOLDS = {"layout": 10}  # elsewhere each group is a fold


def folds_of(runs: Sequence[Run], scheme: str) -> np.ndarray:
    _, groups = np.unique([getattr(run, scheme) for run in runs], return_inverse=True)
    return groups % _MOST_FOLDS.get(scheme, len(runs))


def held_out_profiles(runs: Sequence[Run], regression: Regression, scheme: str) -> list[Profile]:
    folds = folds_of(runs, scheme)
    without = {fold: regression.fit(folds != fold) for fold in set(folds)}
    return [run.profile(without[fold]) for run, fold in zip(runs, folds)]
