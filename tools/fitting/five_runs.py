"""Calibrates each deployment on five of its runs, and predicts the others."""

import random
from collections.abc import Sequence

from sim.cost.coefficients import Profile
from sim.studies.calibration.calibrate import calibrate
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.prediction import Predictor
from sim.studies.calibration.validate import Score, score

_FITTED = 5
_FEWEST_OTHERS = 3


def deployments_in(measurements: Sequence[Measurement], versions: Sequence[str]) -> list[list[int]]:
    """The numbers of the runs of each deployment that has enough. Another engine version is another deployment."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for n, (measurement, version) in enumerate(zip(measurements, versions)):
        numbers.setdefault((measurement.group, version), []).append(n)
    return [own for own in numbers.values() if len(own) >= _FITTED + _FEWEST_OTHERS]


def after_five_runs(
    predictor: Predictor,
    measurements: Sequence[Measurement],
    deployments: Sequence[list[int]],
    priors: Sequence[Profile | None],
) -> Score:
    """The five are drawn at random. `priors` has one for each run."""
    draw = random.Random(0)
    jobs = []
    for numbers in deployments:
        fitted = draw.sample(numbers, _FITTED)
        profile, _ = calibrate(predictor, [measurements[n] for n in fitted], priors[numbers[0]])
        jobs += [(measurements[n], profile) for n in numbers if n not in fitted]
    return score([measurement for measurement, _ in jobs], predictor.all(jobs))
