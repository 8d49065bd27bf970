"""What a run's step times rest on."""

import math
from typing import TypedDict

from sim.assembly import uncertainty
from sim.assembly.uncertainty import MEDIANS_TO_80, TABLE_ERRORS, Uncertainty
from sim.cost.coefficients import Profile
from sim.cost.deployment import Deployment
from sim.cost.shipped import Novelty, shipped_fit
from sim.scenario.schema import ENGINE_NAMES, Scenario

# Assumed relative errors of TPOT and TTFT, where none was measured.
_OTHER_MODEL_ERRORS = (0.10, 0.25)
_UNMEASURED_ERRORS = (0.30, 0.50)


class Standing(TypedDict):
    """What the step times rest on, and their typical relative errors."""

    calibrated: bool
    basis: str
    tpot_error: float
    ttft_error: float


def standing_of(
    scenario: Scenario, deployment: Deployment, profile: Profile, tables: bool, foreign: bool
) -> tuple[Standing, Uncertainty]:
    """`foreign` says that the profile or the tables were measured on something else."""
    if foreign:
        return _uncalibrated(scenario, deployment, "measurements of another GPU or model")
    if tables:
        tpot, ttft = TABLE_ERRORS
        as_profile = Profile(schedulers=["vllm"], tpot_error=tpot, ttft_error=ttft)
        return _from_profile(scenario, deployment, as_profile, "operator tables measured on the card")
    if profile.fitted_to:
        return _from_profile(scenario, deployment, profile, f"fitted to {profile.fitted_to}")
    if scenario.profile:
        return _uncalibrated(scenario, deployment, "a profile that was fitted to nothing")
    return _from_shipped_fit(scenario, deployment)


def _uncalibrated(scenario: Scenario, deployment: Deployment, source: str) -> tuple[Standing, Uncertainty]:
    tpot, ttft = _UNMEASURED_ERRORS
    standing = Standing(calibrated=False, basis=f"uncalibrated: {source}", tpot_error=tpot, ttft_error=ttft)
    return standing, uncertainty.unfounded_uncertainty(shipped_fit(), scenario, deployment)


def _from_profile(
    scenario: Scenario, deployment: Deployment, profile: Profile, basis: str
) -> tuple[Standing, Uncertainty]:
    tpot = _UNMEASURED_ERRORS[0] if profile.tpot_error is None else profile.tpot_error
    ttft = _UNMEASURED_ERRORS[1] if profile.ttft_error is None else profile.ttft_error
    engine = scenario.engine
    doubts = []
    if profile.models and deployment.model.name not in profile.models:
        doubts.append(f", none of them of {deployment.model.name}")
    if profile.schedulers and engine.scheduler not in profile.schedulers:
        doubts.append(f"; {ENGINE_NAMES[engine.scheduler]}'s timing was not measured")
    elif profile.fitted_to and engine.async_scheduling and not profile.host_time_hidden:
        doubts.append("; those runs were synchronous, so the gain from asynchronous scheduling is not validated")
    if doubts:
        tpot = max(tpot, _OTHER_MODEL_ERRORS[0])
        ttft = max(ttft, _OTHER_MODEL_ERRORS[1])
    standing = Standing(calibrated=True, basis=basis + "".join(doubts), tpot_error=tpot, ttft_error=ttft)
    return standing, uncertainty.profile_uncertainty(shipped_fit(), scenario, deployment, profile)


def _from_shipped_fit(scenario: Scenario, deployment: Deployment) -> tuple[Standing, Uncertainty]:
    fit = shipped_fit()
    novelties = uncertainty.novelties(fit, scenario, deployment)
    model = deployment.model.name
    card = deployment.hardware.name
    engine = ENGINE_NAMES[scenario.engine.scheduler]
    names: dict[Novelty, str] = {"pair": f"{model} on {card} under {engine}", "model": model, "card": card}
    lacking = [names[novelty] for novelty in novelties if novelty in names]
    lacking += uncertainty.unmeasured_features(scenario, deployment)

    calibrated = fit.knows_family(deployment.hardware)
    basis = f"fitted to {fit.runs:,} public runs"
    if not calibrated:
        basis = f"uncalibrated: {card}'s data sheet, with the efficiencies of other cards"
    elif lacking:
        basis += f", none of them with {' or '.join(lacking)}"
    elif not novelties:
        basis += f", some of them with {names['pair']}"
    if "engine" in novelties:
        basis += f"; {engine}'s own times come from five other runs, of one model"

    found = uncertainty.shipped_uncertainty(fit, scenario, deployment)
    spread = found.spread
    tpot = math.expm1((spread.tpot_below + spread.tpot_above) / 2 / MEDIANS_TO_80)
    ttft = math.expm1((spread.ttft_below + spread.ttft_above) / 2 / MEDIANS_TO_80)
    return Standing(calibrated=calibrated, basis=basis, tpot_error=round(tpot, 3), ttft_error=round(ttft, 3)), found
