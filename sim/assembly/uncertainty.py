"""How far a real run may lie from a simulated one. `docs/accuracy.md` gives the method and the grounds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from sim.cost.coefficients import Load, Loads, Profile
from sim.cost.deployment import Deployment
from sim.cost.shipped import Novelty, ShippedFit, Spread
from sim.scenario.schema import Scenario

MEDIANS_TO_80 = 2.0  # 80% of errors lie within this many times their median
TABLE_ERRORS = (0.05, 0.10)  # medians of TPOT and TTFT with operator tables
LEAST_ERRORS = (0.02, 0.06)  # a few runs can agree by luck. Even a run that is repeated differs by 1.1% and 4.4%.
# Assumed, for each doubling beyond the fitted runs. Short requests and small batches leave less to go wrong.
_ABOVE_FITTED = Spread(0.15, 0.15, 0.08, 0.08)
_BELOW_FITTED = Spread(0.05, 0.05, 0.02, 0.02)
_UNKNOWN_FAMILY = Spread(0.5, 0.5, 0.35, 0.35)  # assumed too: every fitted card is one of NVIDIA's


def together(spreads: Iterable[Spread]) -> Spread:
    """The combined spread of independent errors: the root of the sum of their squares."""
    return Spread(*(math.hypot(*sides) for sides in zip(*spreads)))


@dataclass(frozen=True)
class Uncertainty:
    spread: Spread  # within `loads`
    loads: Loads

    def under(self, load: Load) -> Spread:
        """The spread at this load. It widens with the distance from the fitted loads."""
        spreads = [self.spread]
        for value, (_, (lowest, highest)) in zip(load, self.loads):
            if value > highest:
                per_doubling = _ABOVE_FITTED
                doublings = math.log2(value / highest)
            else:
                per_doubling = _BELOW_FITTED
                doublings = max(0, math.log2(lowest / value))
            spreads.append(Spread(*(side * doublings for side in per_doubling)))
        return together(spreads)


def kinds_of(scenario: Scenario, deployment: Deployment) -> list[str]:
    """The groups of similar deployments that this one is in, the narrowest first."""
    if scenario.cluster.prefill_replicas:
        return ["split"]
    model = "moe" if deployment.model.experts else "dense"
    return [f"{model} {scenario.engine.scheduler}", model]


def novelties(fit: ShippedFit, scenario: Scenario, deployment: Deployment) -> list[Novelty]:
    """What this deployment has that the shipped fit has not seen."""
    card = deployment.hardware
    engine = scenario.engine.scheduler
    found: list[Novelty] = []
    if not any(engine in engines for cards in fit.pairs.values() for engines in cards.values()):
        found.append("engine")
    if not any(card.name in cards for cards in fit.pairs.values()):
        found.append("card")
    parameters = deployment.model.language_params
    model = next((name for name, count in fit.parameters.items() if math.isclose(count, parameters, rel_tol=1e-3)), "")
    if not model:
        found.append("model")
    elif not found and engine not in fit.pairs[model].get(card.name, []):
        found.append("pair")
    return found


def unmeasured_features(scenario: Scenario, deployment: Deployment) -> list[str]:
    """What no run of the shipped fit had, whatever its model."""
    features = {
        "speculation": deployment.draft_tokens,
        "a pipeline": deployment.pp > 1,
        "eager mode": scenario.engine.enforce_eager,
    }
    return [name for name, is_used in features.items() if is_used]


def label_of(scenario: Scenario, deployment: Deployment) -> str:
    """What a calibration holds for, beside its model, card and engine."""
    layout = deployment.layout
    sizes = {"tp": layout.tp, "pp": layout.pp, "dp": layout.dp, "ep": layout.ep}
    words = [deployment.precision, *(f"{name}{size}" for name, size in sizes.items() if size > 1)]
    words += [f"{deployment.draft_tokens} drafts"] if deployment.draft_tokens else []
    words += ["split"] if scenario.cluster.prefill_replicas else []
    return " ".join(words)


def _usual(fit: ShippedFit, scenario: Scenario, deployment: Deployment) -> Spread:
    return next(fit.spreads[kind] for kind in kinds_of(scenario, deployment) if kind in fit.spreads)


def shipped_uncertainty(fit: ShippedFit, scenario: Scenario, deployment: Deployment) -> Uncertainty:
    spreads = [_usual(fit, scenario, deployment)]
    spreads += [fit.widenings[novelty] for novelty in novelties(fit, scenario, deployment)]
    spreads += [fit.widenings["pair"] for _ in unmeasured_features(scenario, deployment)]
    if not fit.knows_family(deployment.hardware):
        spreads.append(_UNKNOWN_FAMILY)
    return Uncertainty(together(spreads), fit.loads)


def unfounded_uncertainty(fit: ShippedFit, scenario: Scenario, deployment: Deployment) -> Uncertainty:
    """Of coefficients that were written by hand, or measured on something else."""
    spreads = [_usual(fit, scenario, deployment), _UNKNOWN_FAMILY, fit.widenings["model"]]
    return Uncertainty(together(spreads), fit.loads)


def profile_uncertainty(fit: ShippedFit, scenario: Scenario, deployment: Deployment, profile: Profile) -> Uncertainty:
    usual = _usual(fit, scenario, deployment)
    measured = usual
    if profile.tpot_error is not None:
        tpot = MEDIANS_TO_80 * math.log1p(max(profile.tpot_error, LEAST_ERRORS[0]))
        measured = measured._replace(tpot_below=tpot, tpot_above=tpot)
    if profile.ttft_error is not None:
        ttft = MEDIANS_TO_80 * math.log1p(max(profile.ttft_error, LEAST_ERRORS[1]))
        measured = measured._replace(ttft_below=ttft, ttft_above=ttft)
    spreads = [measured]
    if profile.models and deployment.model.name not in profile.models:
        spreads += [usual, fit.widenings["model"]]
    elif profile.deployments and label_of(scenario, deployment) not in profile.deployments:
        spreads.append(usual)
    if profile.schedulers and scenario.engine.scheduler not in profile.schedulers:
        spreads.append(fit.widenings["engine"])
    return Uncertainty(together(spreads), profile.loads or fit.loads)
