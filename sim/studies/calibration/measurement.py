"""One measured result: the settings that reproduce it, and the figures that it showed."""

import math
from dataclasses import dataclass, field
from typing import Any

from sim.core.errors import InputError, brief
from sim.io.documents import Overrides
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Scenario


@dataclass
class Measurement:
    label: str
    group: str  # cross-validation leaves out one group at a time
    overrides: Overrides
    figures: dict[str, float]
    ttfts_ms: list[float] = field(default_factory=list)  # by request, where the data has them
    is_table_row: bool = False


def keys_set(scenario: Scenario) -> set[str]:
    """The dotted keys that the scenario or its engine file sets. What a measurement only suggests yields to them."""
    given = loading.given_keys(scenario)
    given["engine"] = loading.given_keys(read_engine(scenario.engine).engine)
    return {dotted for dotted, _ in loading.leaves(given)}


def unless_set(given: set[str], suggestions: Overrides) -> Overrides:
    return {dotted: value for dotted, value in suggestions.items() if dotted not in given}


def positive(value: Any, where: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < 1e15:
        raise InputError(f"{where} is {brief(value)}. Give a number above 0.")
    return number
