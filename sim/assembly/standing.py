"""What a run's step times rest on."""

from typing import TypedDict

from sim.cost.deployment import Deployment
from sim.cost.hardware import Profile
from sim.scenario.schema import ENGINE_NAMES, Scenario

# Relative errors on TPOT and TTFT that `plan` allows for; docs/accuracy.md gives their grounds.
_TABLE_ERRORS, _OTHER_MODEL_ERRORS, _UNMEASURED_ERRORS = (0.05, 0.10), (0.10, 0.25), (0.30, 0.50)


class Standing(TypedDict):
    """What the step times rest on, and the relative errors that `plan` allows for."""

    calibrated: bool
    basis: str
    tpot_error: float
    ttft_error: float


def _at_least(errors: tuple[float | None, float | None], floor: tuple[float, float]) -> tuple[float, float]:
    return max(errors[0] or 0, floor[0]), max(errors[1] or 0, floor[1])


def standing_of(scenario: Scenario, deployment: Deployment, profile: Profile, tables: bool, foreign: bool) -> Standing:
    calibrated = (tables or bool(profile.fitted_to)) and not foreign
    basis = "operator tables measured on the card" if tables else f"fitted to {profile.fitted_to}"
    errors: tuple[float | None, float | None] = (profile.tpot_error, profile.ttft_error)
    if not calibrated:
        sheet = f"{deployment.hardware.name}'s data sheet alone, with assumed efficiencies"
        basis, errors = f"uncalibrated: {'measurements of another card or model' if foreign else sheet}", (None, None)
    elif tables:
        errors = _TABLE_ERRORS
    elif scenario.profile and profile.models and deployment.model.name not in profile.models:
        basis += f", none of them of {deployment.model.name}"
        errors = _at_least(errors, _OTHER_MODEL_ERRORS)
    engine = scenario.engine
    scheduler = engine.scheduler
    from_vllm = calibrated and (tables or not scenario.profile)  # what was measured is another engine
    if scheduler in ("sglang", "trtllm") or (scheduler == "fastdeploy" and from_vllm):
        basis += f"; {ENGINE_NAMES[scheduler]}'s timing is not validated"
        errors = (None, None) if from_vllm and not tables else errors
    elif scheduler == "vllm" and calibrated and not tables and engine.async_scheduling and not profile.host_time_hidden:
        basis += "; those runs were fitted as synchronous, so the gain from asynchronous scheduling is not validated"
        errors = errors if None in errors else _at_least(errors, _OTHER_MODEL_ERRORS)
    tpot, ttft = (fallback if error is None else error for error, fallback in zip(errors, _UNMEASURED_ERRORS))
    return {"calibrated": calibrated, "basis": basis, "tpot_error": tpot, "ttft_error": ttft}
