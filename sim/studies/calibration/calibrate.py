"""Fits the cost model's coefficients to a user's measurements. What they cannot fix keeps its shipped value."""

import math
from collections.abc import Hashable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from sim.assembly.setup import resolve
from sim.assembly.uncertainty import LEAST_ERRORS, MEDIANS_TO_80, label_of
from sim.core.errors import InputError, log
from sim.cost.coefficients import Coefficients, Loads, Profile
from sim.cost.hardware import load_hardware
from sim.cost.terms import TERMS
from sim.scenario import loading
from sim.studies.calibration.cells import TracedRun, Trust, cells_of
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.overshoot import best_share, part_way
from sim.studies.calibration.prediction import Prediction, Predictor
from sim.studies.calibration.regression import IS_EFFICIENCY, Array, Cells, Prior, costs_of, solve, values_of
from sim.studies.calibration.validate import Score, score

_TRUST = {"mean_tpot_ms": Trust(noise=0.03, weight=2), "mean_ttft_ms": Trust(noise=0.16, weight=2)}
_SPREAD = np.where(IS_EFFICIENCY, 0.4, 0.8)  # how far, in logs, a coefficient is expected to lie from its shipped value
_FIXED_SHARE = 0.7  # the data fixes a coefficient if it leaves at most this share of that spread
_HOPELESS = 3  # a median misfit of this factor is no fit
_LEAST_TTFT_SHARE = 0.01  # below it, the unit is wrong
_SIMULATIONS = 2  # rounds of fitting and simulating again
_REPRICINGS = 2  # fits in each round, which price the kept steps again
_MOST_FOLDS = 6
_ROUNDING = 1e-4  # of an error, as a profile stores it


class Fit(TypedDict):
    """How well a profile predicts the measurements."""

    folds: int  # 0 if nothing could be held out
    fitted: Score
    held_out: Score


def calibrate(
    predictor: Predictor, measurements: list[Measurement], prior: Profile | None = None
) -> tuple[Profile, Fit]:
    """The profile, and its errors. `prior` stands in for the shipped profile."""
    scenario = predictor.scenario
    _refuse_unfit(predictor, measurements)

    def simulated(profile: Profile | None) -> list[Prediction]:
        return predictor.all([(measurement, profile) for measurement in measurements], with_slopes=True)

    predictions = simulated(prior)
    setups = [resolve(loading.override(scenario, prediction.overrides), prior) for prediction in predictions]
    prior = fitted_profile = setups[0].profile
    has_open_loop = not all(setup.scenario.workload.max_concurrency for setup in setups)
    for _ in range(_SIMULATIONS):
        start, before = fitted_profile, predictions
        fitted_profile = _fit([TracedRun.of(scenario, *pair) for pair in zip(measurements, before)], prior, start)
        predictions = simulated(fitted_profile)
        if has_open_loop and (share := best_share(measurements, before, predictions, _TRUST)) < 1:
            fitted_profile = part_way(start, fitted_profile, share, prior)
            predictions = simulated(fitted_profile)
    fitted = score(measurements, predictions)
    _refuse_hopeless(fitted)

    folds = _folds(measurements)
    held_out = Score(median_error={}, within_interval={}, rows=[])
    if folds:
        runs = [TracedRun.of(scenario, *pair) for pair in zip(measurements, predictions)]
        without = {fold: _fit([r for r, f in zip(runs, folds) if f != fold], prior, prior) for fold in set(folds)}
        held_out = score(measurements, predictor.all([(m, without[fold]) for m, fold in zip(measurements, folds)]))

    card = setups[0].deployment.hardware.name
    tpot, ttft = (_typical_error(name, fitted, held_out) for name in _TRUST)
    profile = Profile(
        fitted_to=f"{len(measurements)} measurements on {card}",
        hardware=card,
        models=sorted({setup.deployment.model.name for setup in setups}),
        schedulers=sorted({setup.scenario.engine.scheduler for setup in setups}),
        deployments=sorted({label_of(setup.scenario, setup.deployment) for setup in setups}),
        loads=Loads.spanning([prediction.load for prediction in predictions]),
        coefficients=fitted_profile.coefficients,
        host_time_hidden=bool(setups[0].scenario.engine.async_scheduling),
        context_skew=prior.context_skew,
        unfixed=fitted_profile.unfixed,
        tpot_error=tpot and round(tpot, 4),
        ttft_error=ttft and round(ttft, 4),
    )
    return profile, Fit(folds=len(set(folds)), fitted=fitted, held_out=held_out)


def _typical_error(name: str, fitted: Score, held_out: Score) -> float | None:
    """The held-out median. It is raised if the interval that it gives would leave out many of the fitted runs."""
    error = held_out["median_error"].get(name)
    if error is None:
        return None
    rows = [row for row in fitted["rows"] if row["metric"] == name]
    misfits = np.abs(np.log1p([row["error"] or 0 for row in rows]))
    needed = math.expm1(np.quantile(misfits, 0.8, method="inverted_cdf") / MEDIANS_TO_80)
    if needed <= max(error, dict(zip(_TRUST, LEAST_ERRORS))[name]):
        return error
    worst = rows[misfits.argmax()]
    log.warning(
        f"{worst['label']}: the profile gives {worst['predicted']:.4g} for {name}, and {worst['measured']:.4g} was "
        "measured. Its intervals are widened for that. More runs at other loads would help."
    )
    return needed + _ROUNDING


def _refuse_unfit(predictor: Predictor, measurements: Sequence[Measurement]) -> None:
    scenario = predictor.scenario
    if scenario.profile:
        raise InputError("profile: calibrate makes a new one. Remove the key, or add --set profile=null.")
    cards = {
        load_hardware(name).name for name in {m.overrides.get("hardware", scenario.hardware) for m in measurements}
    }
    if len(cards) > 1:
        raise InputError(f"The data covers {', '.join(sorted(cards))}. Calibrate one kind of GPU at a time.")
    for measurement in measurements:
        if not measurement.figures.keys() & _TRUST.keys():
            raise InputError(f"{measurement.label}: has no mean TTFT or TPOT to fit to. Add one, or leave it out.")


def _refuse_hopeless(fitted: Score) -> None:
    """A real TTFT can be several times too long for no cause that we model, such as a warm-up."""
    misfits = {}
    for name in _TRUST:
        if ratios := [1 + (row["error"] or 0) for row in fitted["rows"] if row["metric"] == name]:
            misfits[name] = float(np.median(ratios))
    for name, ratio in misfits.items():
        if 1 / _HOPELESS < ratio < _HOPELESS:
            continue
        found = f"gives {ratio:.3g} times the measured {name}"
        if name == "mean_tpot_ms" or len(misfits) == 1 or not _LEAST_TTFT_SHARE < ratio < 1:
            raise InputError(
                f"No profile fits the data: the best {found}. Check that latencies are in milliseconds, and that "
                "the scenario has the measured model, GPU and sizes."
            )
        log.warning(f"The profile {found}. Check that the server was warm, and that no other limit held it back.")


def _folds(measurements: Sequence[Measurement]) -> list[int]:
    """The fold of each measurement, or nothing if there is only one. A group stays together."""
    groups = [measurement.group for measurement in measurements]
    names: Sequence[Hashable] = groups if len(set(groups)) > 1 else list(range(len(measurements)))
    fold_of = {name: n % _MOST_FOLDS for n, name in enumerate(dict.fromkeys(names))}
    return [fold_of[name] for name in names] if len(names) > 1 else []


def _fit(runs: Sequence[TracedRun], prior: Profile, start: Profile) -> Profile:
    prior_logs = np.log(costs_of(prior.coefficients))
    profile = start
    for _ in range(_REPRICINGS):
        logs, is_fixed = fit_cells(cells_of(runs, [profile] * len(runs), _TRUST), prior_logs)
        values = {name: value for (name, value), fixed in zip(values_of(logs).items(), is_fixed) if fixed}
        coefficients = Coefficients(**prior.coefficients.model_dump() | values)
        unfixed = [name for name in Coefficients.model_fields if name not in values]
        profile = prior.model_copy(update={"coefficients": coefficients, "unfixed": unfixed})
    return profile


def fit_cells(cells: Cells, prior_logs: Array) -> tuple[Array, NDArray[np.bool_]]:
    """The logs of the costs, and which of them the data fixes. The others are those of the prior."""
    may_move = np.ones(len(TERMS), bool)
    logs = _solve(cells, prior_logs, may_move)
    while True:
        is_fixed = _fixed_by(cells, logs, may_move)
        logs = _solve(cells, prior_logs, is_fixed)
        past_peak = is_fixed & IS_EFFICIENCY & (logs <= 0)  # the data asks for more than the card has
        if not past_peak.any():
            return logs, is_fixed
        may_move &= ~past_peak


def _solve(cells: Cells, prior_logs: Array, may_move: NDArray[np.bool_]) -> Array:
    """Starting from two overall speeds keeps the robust loss out of false minima."""
    prior = Prior(prior_logs[None], _SPREAD[None] * may_move)
    shift = np.median(np.log(cells.measured_ms / cells.predicted_ms(prior.logs)))
    logs, _ = min((solve(cells, prior, prior.logs + move) for move in (0, shift)), key=lambda found: found[1])
    return np.asarray(logs[0])


def _fixed_by(cells: Cells, logs: Array, candidates: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Drops the loosest coefficient until none is loose. One is loose if it does little, or others can stand in."""
    shares = cells.slopes * np.exp(logs) / cells.predicted_ms(logs[None])[:, None]
    sensitivity = shares * _SPREAD * (np.sqrt(2 * cells.weight) / cells.noise)[:, None]
    kept = candidates.copy()
    while kept.any():
        columns = sensitivity[:, kept]
        left = np.sqrt(np.diag(np.linalg.inv(columns.T @ columns + np.eye(kept.sum()))))
        if left.max() <= _FIXED_SHARE:
            break
        kept[np.flatnonzero(kept)[left.argmax()]] = False
    return kept
