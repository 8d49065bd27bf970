"""The fit that ships: common coefficients, factors on them for each card and engine, and its held-out errors."""

import functools
from typing import Literal, NamedTuple

from pydantic import BaseModel

from sim.cost.coefficients import ENGINE_TIMES, Coefficients, Loads, Profile
from sim.cost.hardware import PRESETS, Hardware
from sim.io import markup

# Cards with a lower peak come nearer to it. This is an assumption, between the fits for the H100 and the RTX cards.
_SLOW_CARD_TFLOPS = 500
_SLOW_CARD_EFFICIENCIES = {"compute_efficiency": 0.7, "compute_8bit_efficiency": 0.6}

Novelty = Literal["pair", "model", "card", "engine"]
"""What a deployment has that no fitted run had. A pair is a model on a card and an engine."""


class Spread(NamedTuple):
    """How far 80% of measurements lie from their predictions, as natural logarithms."""

    ttft_below: float
    ttft_above: float
    tpot_below: float
    tpot_above: float


class Factors(BaseModel):
    common: dict[str, float]
    factors: dict[str, dict[str, float]]  # by owner

    def combined(self, card: Hardware, scheduler: str) -> Coefficients:
        values = dict(self.common)
        for owner in owners(card, scheduler):
            for name, factor in self.factors.get(owner, {}).items():
                values[name] *= factor
        if card.tflops < _SLOW_CARD_TFLOPS:
            values |= _SLOW_CARD_EFFICIENCIES
        for name, value in values.items():
            values[name] = float(f"{min(value, 1) if name.endswith('efficiency') else value:.4g}")
        return Coefficients(**values)


class ShippedFit(Factors):
    profiles: dict[str, Profile]  # of cards that have a fit of their own
    runs: int
    parameters: dict[str, int]  # of each model in those runs, to recognise it under another name
    pairs: dict[str, dict[str, list[str]]]  # by model and card, the engines
    loads: Loads
    spreads: dict[str, Spread]  # on held-out layouts, by kind of deployment
    widenings: dict[Novelty, Spread]

    def knows_family(self, card: Hardware) -> bool:
        return card.family in self.factors


def owners(card: Hardware, scheduler: str) -> list[str]:
    """The names whose factors apply."""
    return [card.family, card.name, scheduler, f"{card.family} {scheduler}"]


@functools.cache
def shipped_fit() -> ShippedFit:
    return ShippedFit.model_validate(markup.read_packaged(PRESETS / "coefficients.yaml"))


def shipped_profile(card: Hardware, scheduler: str) -> Profile:
    fit = shipped_fit()
    combined = fit.combined(card, scheduler)
    own = fit.profiles.get(card.name)
    if own is None:
        return Profile(coefficients=combined)
    if scheduler in own.schedulers:
        return own
    engine_times = combined.model_dump(include=set(ENGINE_TIMES))
    return own.model_copy(update={"coefficients": own.coefficients.model_copy(update=engine_times)})


def fitted_to(card: Hardware) -> str:
    """Empty if nothing like the card was measured."""
    fit = shipped_fit()
    if card.name in fit.profiles:
        return fit.profiles[card.name].fitted_to
    if models := [model for model, cards in fit.pairs.items() if card.name in cards]:
        return f"public runs of {', '.join(models)}"
    return f"public runs on other {card.family} cards" if fit.knows_family(card) else ""
