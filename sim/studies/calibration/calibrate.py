"""Fits the cost model's coefficients to measurements.

Latencies are nearly linear in the overheads and in the inverses of the efficiencies. So the simulator is run once
for each coefficient to get the slopes, scipy fits that linear model under a robust loss, and a few more runs
correct for what is not linear.
"""

from collections.abc import Hashable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from sim.assembly.setup import resolve
from sim.core.errors import InputError
from sim.cost.hardware import Coefficients, Profile, load_hardware, shipped_profile
from sim.results.summary import Summary
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.calibration.measurement import Measurement
from sim.studies.calibration.validate import Score, predict, predicted_figure, score
from sim.studies.parallel.workers import Workers

Vector = NDArray[np.float64]
NAMES = list(Coefficients.model_fields)
_IS_EFFICIENCY = np.array([name.endswith("efficiency") for name in NAMES])
_NOISE = {"mean_tpot_ms": 0.02, "mean_ttft_ms": 0.08}  # the relative scatter expected of each figure
_PRIOR = np.where(_IS_EFFICIENCY, 0.7, 1.2)  # how far, in logs, a coefficient is expected to lie from its default
_UNFIXED = np.where(_IS_EFFICIENCY, 0.15, 0.5)  # an uncertainty, in logs, beyond which a fitted value means little
_HOPELESS = 3  # a median misfit of this factor is no fit
_STEP, _CORRECTIONS, _MOST_FOLDS = 0.25, 3, 6


class Fit(TypedDict):
    """How well a profile predicts the measurements."""

    folds: int  # 0 if nothing could be held out
    fitted: Score
    held_out: Score


def _costs(coefficients: Coefficients) -> Vector:
    values = np.maximum([getattr(coefficients, name) for name in NAMES], 1e-3)
    return np.where(_IS_EFFICIENCY, 1 / values, values)


def _coefficients(costs: Vector) -> Coefficients:
    values = np.where(_IS_EFFICIENCY, 1 / costs, costs)
    return Coefficients(**{name: float(f"{value:.4g}") for name, value in zip(NAMES, values)})


class _Fitter:
    def __init__(self, workers: Workers, scenario: Scenario, measurements: list[Measurement]) -> None:
        self._workers, self._scenario, self._measurements = workers, scenario, measurements
        self._cells = [(n, name) for n, m in enumerate(measurements) for name in m.figures if name in _NOISE]
        self._owner = np.array([n for n, _ in self._cells])
        self._measured = np.array([measurements[n].figures[name] for n, name in self._cells])
        self._noise = np.array([_NOISE[name] for _, name in self._cells])
        self.defaults = _costs(Coefficients())
        self._start, *moved = self._figures([self.defaults, *(self.defaults * (1 + _STEP * np.eye(len(NAMES))))])
        self._slopes = np.maximum(0, (np.array(moved) - self._start).T / (_STEP * self.defaults))

    def summaries(self, costs: Vector, chosen: Sequence[int]) -> list[Summary]:
        profile = Profile(coefficients=_coefficients(costs)).model_dump()
        return predict(self._workers, self._scenario, [(self._measurements[n], profile) for n in chosen])

    def _figures(self, all_costs: Sequence[Vector]) -> list[Vector]:
        runs = [self.summaries(costs, range(len(self._measurements))) for costs in all_costs]
        return [np.array([predicted_figure(summaries[n], name) for n, name in self._cells]) for summaries in runs]

    def fit(self, chosen: Sequence[int], prior: Vector) -> Vector:
        """Costs that fit the `chosen` measurements. No other measured figure is looked at."""
        used = np.isin(self._owner, chosen)
        costs, figures = self.defaults, self._start[used]
        for correction in range(_CORRECTIONS):
            if correction:
                summaries = dict(zip(chosen, self.summaries(costs, chosen)))
                figures = np.array([predicted_figure(summaries[n], name) for n, name in self._cells if n in summaries])
            costs = self._solve(used, costs, figures, prior)
        return costs

    def _solve(self, used: NDArray[np.bool_], at: Vector, figures: Vector, prior: Vector) -> Vector:
        def residuals(logs: Vector) -> Vector:
            predicted = np.maximum(figures + self._slopes[used] @ (np.exp(logs) - at), 0.02 * figures)
            misfit = np.log(predicted / self._measured[used]) / self._noise[used]
            cauchy = np.sign(misfit) * np.sqrt(4 * np.log1p(misfit**2 / 4))  # a wild point barely pulls
            return np.concatenate([cauchy, (logs - np.log(prior)) / _PRIOR])

        # No efficiency passes 1. Starting from several overall speeds keeps the robust loss out of false minima.
        low, high = np.where(_IS_EFFICIENCY, 0, -6.0), np.where(_IS_EFFICIENCY, 6.0, 15.0)
        shift = float(np.median(np.log(self._measured[used] / figures)))
        starts = [np.clip(np.log(at) + move, low + 1e-6, high - 1e-6) for move in (0, shift)]
        best = min((least_squares(residuals, start, bounds=(low, high)) for start in starts), key=lambda fit: fit.cost)
        return np.asarray(np.exp(best.x))

    def unfixed(self, costs: Vector) -> list[str]:
        """Coefficients that the data barely moves, alone or because others can stand in for them."""
        sensitivity = self._slopes * costs / (self._measured * self._noise)[:, None]
        spread = np.sqrt(np.diag(np.linalg.inv(sensitivity.T @ sensitivity + np.diag(_PRIOR**-2))))
        at_peak = _IS_EFFICIENCY & (costs < 1.001)  # the data asks for more than the card has
        return [name for name, loose in zip(NAMES, (spread > _UNFIXED) | at_peak) if loose]


def _folds(measurements: list[Measurement]) -> list[list[int]]:
    groups = [measurement.group for measurement in measurements]
    names: Sequence[Hashable] = groups if len(set(groups)) > 1 else list(range(len(measurements)))
    fold_of = {name: n % _MOST_FOLDS for n, name in enumerate(dict.fromkeys(names))}
    folds = [[n for n, name in enumerate(names) if fold_of[name] == fold] for fold in set(fold_of.values())]
    return folds if len(folds) > 1 else []


def calibrate(
    scenario: Scenario, measurements: list[Measurement], jobs: int | None, from_defaults: bool = False
) -> tuple[Profile, Fit]:
    """The profile, and its errors. What the data cannot fix stays near the hardware preset's value."""
    if scenario.profile:
        raise InputError("profile: calibrate makes a new one. Remove the key, or add --set profile=null.")
    cards = {
        load_hardware(name).name: name
        for name in {m.overrides.get("hardware", scenario.hardware) for m in measurements}
    }
    if len(cards) > 1:
        raise InputError(f"The data covers {', '.join(sorted(cards))}. Calibrate one kind of card at a time.")
    (card, source), everything = cards.popitem(), list(range(len(measurements)))
    with Workers(jobs) as workers:
        fitter = _Fitter(workers, scenario, measurements)
        costs = fitter.fit(
            everything, fitter.defaults if from_defaults else _costs(shipped_profile(source).coefficients)
        )
        summaries = fitter.summaries(costs, everything)
        fitted = score(measurements, summaries)
        for name in _NOISE:
            ratios = [1 + (row["error"] or 0) for row in fitted["rows"] if row["metric"] == name]
            if ratios and not 1 / _HOPELESS < (ratio := float(np.median(ratios))) < _HOPELESS:
                raise InputError(
                    f"No profile fits the data: the best gives {ratio:.3g} times the measured {name}. Check that "
                    "latencies are in milliseconds, and that the scenario has the measured model, card and sizes."
                )
        # Folds start from the round defaults: the presets were fitted to public data, which may be this data.
        held: dict[int, Summary] = {}
        for fold in (folds := _folds(measurements)):
            fold_costs = fitter.fit([n for n in everything if n not in fold], fitter.defaults)
            held |= dict(zip(fold, fitter.summaries(fold_costs, fold)))
    held_out = score(measurements, [held[n] for n in everything]) if held else Score(median_error={}, rows=[])
    tpot, ttft = (held_out["median_error"].get(name) for name in _NOISE)
    as_fitted = resolve(loading.override(scenario, measurements[0].overrides), Profile())
    profile = Profile(
        fitted_to=f"{len(measurements)} measurements on {card}",
        hardware=card,
        models=sorted({summary["served_model"] for summary in summaries}),
        coefficients=_coefficients(costs),
        host_time_hidden=bool(as_fitted.scenario.engine.async_scheduling),
        unfixed=fitter.unfixed(costs),
        tpot_error=tpot and round(tpot, 4),
        ttft_error=ttft and round(ttft, 4),
    )
    return profile, Fit(folds=len(folds), fitted=fitted, held_out=held_out)
