"""Shortens a step of the fit that went too far.

The fit takes the schedule as fixed. In an open loop, slower steps also make batches larger, so a latency moves further
than the fit expects.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sim.cost.coefficients import Coefficients, Profile
from sim.studies.calibration.cells import Trust
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.prediction import Prediction

_SHARES = np.linspace(1, 0, 21)


def best_share(
    measurements: Sequence[Measurement],
    before: Sequence[Prediction],
    after: Sequence[Prediction],
    trust: Mapping[str, Trust],
) -> float:
    """Of the way from the profile that predicted `before` to the one that predicted `after`."""
    loss = np.zeros_like(_SHARES)
    for measurement, *ends in zip(measurements, before, after):
        for name in trust.keys() & measurement.figures.keys():
            start, end = (np.log(prediction.figure(name) / measurement.figures[name]) for prediction in ends)
            misfit = (start + _SHARES * (end - start)) / trust[name].noise
            loss += trust[name].weight * np.log1p(misfit**2)
    return float(_SHARES[loss.argmin()])


def part_way(start: Profile, end: Profile, share: float, prior: Profile) -> Profile:
    values = start.coefficients.model_dump()
    for name, value in end.coefficients:
        if value != values[name]:
            values[name] = float(f"{values[name] + share * (value - values[name]):.4g}")
    unfixed = [name for name in end.unfixed if values[name] == getattr(prior.coefficients, name)]
    return end.model_copy(update={"coefficients": Coefficients(**values), "unfixed": unfixed})
