"""Turns simulated runs and their measurements into the rows of a regression."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sim.assembly.setup import resolve
from sim.cost.coefficients import Profile
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.prediction import Prediction
from sim.studies.calibration.regression import Cells, costs_of
from sim.studies.calibration.slopes import Slopes, ms_by_term


class Trust(NamedTuple):
    """How much one kind of figure counts in a fit."""

    noise: float
    weight: float


class TracedRun(NamedTuple):
    scenario: Scenario
    measured: dict[str, float]
    slopes: dict[str, Slopes]

    @classmethod
    def of(cls, scenario: Scenario, measurement: Measurement, prediction: Prediction) -> "TracedRun":
        return cls(loading.override(scenario, prediction.overrides), measurement.figures, prediction.slopes)


def cells_of(runs: Sequence[TracedRun], profiles: Sequence[Profile], trust: Mapping[str, Trust]) -> Cells:
    """Each run is linearised around its own profile. All rows share one set of coefficients."""
    rows = []
    for number, (run, profile) in enumerate(zip(runs, profiles)):
        setup = resolve(run.scenario, profile)
        for name, (noise, weight) in trust.items():
            if name in run.measured:
                slopes = run.slopes[name]
                per_cost = ms_by_term(setup, slopes) / costs_of(profile.coefficients)
                rows.append((number, name, per_cost, slopes.rest_ms, run.measured[name], noise, weight, [1.0]))
    return Cells(*map(np.array, zip(*rows)))
