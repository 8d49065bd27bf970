"""Fits the common coefficients, and the factors of cards and engines, to the public serving runs.

A run's coefficient is the common value times a factor for each of its owners. Each pair of a model with a card and an
engine also gets factors, which are then thrown away. They take up what is peculiar to the pair, such as a launch flag
that was not recorded, so that a pair with many runs does not pull the shipped factors its way.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sim.assembly.setup import Setup, resolve
from sim.assembly.uncertainty import kinds_of
from sim.cost.coefficients import ENGINE_TIMES, Coefficients, Profile
from sim.cost.shipped import Factors, owners
from sim.cost.terms import TERMS
from sim.io import markup
from sim.studies.calibration.cells import TracedRun, Trust, cells_of
from sim.studies.calibration.regression import IS_EFFICIENCY, Array, Prior, costs_of, solve, values_of

PRIOR = Factors(**markup.read_mapping(Path(__file__).with_name("prior.yaml")))
# The weights are small because runs of one deployment repeat each other's errors.
TRUST = {"mean_tpot_ms": Trust(noise=0.05, weight=0.08), "mean_ttft_ms": Trust(noise=0.3, weight=0.12)}

# Engines and cards differ most in the kernels that only some models use.
_SPECIAL = (
    *("quantise", "qk_norm", "expert_8bit", "expert_4bit", "expert_weight_only", "shared_expert"),
    *("latent", "sparse_layer", "recurrent_layer", "weight_only", "kv_8bit"),
)
_IS_HOST = np.isin(TERMS, ENGINE_TIMES)
_IS_SPECIAL = np.array([term.startswith(_SPECIAL) for term in TERMS])
# How far, in logs, each kind of owner is expected to move an efficiency, a kernel's overhead and a host's time.
_SPREADS = {
    "common": (0.21, 0.42, 0.56),
    "family": (0.08, 0.12, 0.14),
    "card": (0.014, 0.02, 0.07),
    "engine": (0.06, 0.12, 0.56),
    "family and engine": (0.048, 0.1, 0.28),
    "pair": (0.1, 0.3, 0.6),
}
_SPECIAL_SPREAD = 4  # times wider, for cards and engines
_REPRICINGS = 2


class Run(NamedTuple):
    traced: TracedRun
    setup: Setup

    @property
    def model(self) -> str:
        return self.setup.deployment.model.name

    @property
    def card(self) -> str:
        return self.setup.deployment.hardware.name

    @property
    def engine(self) -> str:
        return self.setup.scenario.engine.scheduler

    @property
    def pair(self) -> str:
        return f"{self.model} {self.card} {self.engine}"

    @property
    def layout(self) -> str:
        """In any precision."""
        cluster = self.setup.scenario.cluster
        prefill = self.setup.for_role("prefill").deployment.layout
        return f"{self.pair} {cluster.replicas} {self.setup.deployment.layout} {cluster.prefill_replicas} {prefill}"

    @property
    def kinds(self) -> list[str]:
        return kinds_of(self.setup.scenario, self.setup.deployment)

    @property
    def owners(self) -> dict[str, str]:
        """By their kind."""
        return dict(zip(_SPREADS, ["common", *owners(self.setup.deployment.hardware, self.engine), self.pair]))

    @classmethod
    def of(cls, traced: TracedRun) -> "Run":
        return cls(traced, resolve(traced.scenario))

    def profile(self, factors: Factors) -> Profile:
        return Profile(coefficients=factors.combined(self.setup.deployment.hardware, self.engine))


def log_factors(factors: dict[str, float]) -> Array:
    """Of the costs."""
    return np.log([factors.get(term, 1) for term in TERMS]) * np.where(IS_EFFICIENCY, -1, 1)


def factors_of(logs: Array) -> dict[str, float]:
    factors = np.exp(logs * np.where(IS_EFFICIENCY, -1, 1))
    return {term: float(f"{factor:.3g}") for term, factor in zip(TERMS, factors) if abs(factor - 1) > 0.01}


def _spread(kind: str) -> Array:
    efficiency, overhead, host = _SPREADS[kind]
    spread = np.where(IS_EFFICIENCY, efficiency, np.where(_IS_HOST, host, overhead))
    return spread if kind in ("common", "pair") else spread * np.where(_IS_SPECIAL, _SPECIAL_SPREAD, 1)


class Regression:
    def __init__(self, runs: Sequence[Run], near: Sequence[Profile] = ()) -> None:
        """The runs are priced with the profiles `near`, or else with those that they were simulated with."""
        self._kinds = {owner: kind for run in runs for kind, owner in run.owners.items()}
        applies = np.array([np.isin(list(self._kinds), list(run.owners.values())) for run in runs], float)
        cells = cells_of([run.traced for run in runs], near or [run.setup.profile for run in runs], TRUST)
        self.cells = cells._replace(owners=applies[cells.run])

    def fit(self, chosen: np.ndarray) -> Factors:
        """To the runs for which `chosen` is true. It starts from the prior, so the others leave no trace."""
        logs = np.array([log_factors(PRIOR.factors.get(owner, {})) for owner in self._kinds])
        logs[0] = np.log(costs_of(Coefficients(**PRIOR.common)))
        prior = Prior(logs, np.array([_spread(kind) for kind in self._kinds.values()]))
        common, *others = solve(self.cells.rows(chosen[self.cells.run]), prior)[0]
        shipped = zip(list(self._kinds.items())[1:], others)
        factors = {owner: factors_of(own) for (owner, kind), own in shipped if kind != "pair"}
        return Factors(common=PRIOR.common | values_of(common), factors=dict(sorted(factors.items())))


def settled(runs: Sequence[Run]) -> Regression:
    """Priced near its own best fit."""
    regression = Regression(runs)
    for _ in range(_REPRICINGS):
        factors = regression.fit(np.ones(len(runs), bool))
        regression = Regression(runs, [run.profile(factors) for run in runs])
    return regression


def repriced_ms(runs: Sequence[Run], profiles: Sequence[Profile]) -> Array:
    """Each run's figures in the order of `TRUST`, if its schedule stayed as it was."""
    cells = cells_of([run.traced for run in runs], profiles, TRUST)
    costs = np.array([costs_of(profile.coefficients) for profile in profiles])[cells.run]
    return (cells.rest_ms + (cells.slopes * costs).sum(1)).reshape(len(runs), len(TRUST))
