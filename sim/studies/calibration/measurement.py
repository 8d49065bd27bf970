"""One measured result: the settings that reproduce it, and the figures that it showed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sim.core.errors import InputError, brief, log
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


def latency_figures(ttfts_ms: Sequence[float], tpots_ms: Sequence[float], e2es_ms: Sequence[float]) -> dict[str, float]:
    """From the latencies of single requests. A figure is left out unless it is above 0."""
    figures = {}
    if ttfts_ms:
        figures["mean_ttft_ms"] = statistics.fmean(ttfts_ms)
        figures["p99_ttft_ms"] = float(np.percentile(ttfts_ms, 99))
    if tpots_ms:
        figures["mean_tpot_ms"] = statistics.fmean(tpots_ms)
    if e2es_ms:
        figures["mean_e2el_ms"] = statistics.fmean(e2es_ms)
    return {name: value for name, value in figures.items() if value > 0}


def keys_set(scenario: Scenario) -> set[str]:
    """The dotted keys that the scenario or its engine file sets. What a measurement only suggests yields to them."""
    given = loading.given_keys(scenario)
    given["engine"] = loading.given_keys(read_engine(scenario.engine).engine)
    return {dotted for dotted, _ in loading.leaves(given)}


def unless_set(given: set[str], suggestions: Overrides) -> Overrides:
    return {dotted: value for dotted, value in suggestions.items() if dotted not in given}


def acceptance_keys(scenario: Scenario, key: str, value: float | list[float], where: str) -> Overrides:
    """The acceptance that a measured engine reported, unless the scenario gives its own."""
    draft = read_engine(scenario.engine).engine.speculation
    prefix = "engine.speculative_config"
    if draft is None and "speculative_config" in scenario.engine.model_fields_set:
        log.warning(f"{where}: its engine speculated, and the scenario turns that off.")
        return {}
    if draft is None and isinstance(value, list):
        log.info(f"{where}: its engine drafted {len(value)} tokens a round, which are simulated as MTP.")
        return {f"{prefix}.method": "mtp", f"{prefix}.num_speculative_tokens": len(value), f"{prefix}.{key}": value}
    if draft is None:
        raise InputError(f"{where}: its engine speculated. Give the method and the number of drafts in {prefix}.")
    if draft.acceptance_keys:
        return {}
    return {f"{prefix}.num_speculative_tokens": draft.num_speculative_tokens, f"{prefix}.{key}": value}


def positive(value: Any, where: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 < number < 1e15:
        raise InputError(f"{where} is {brief(value)}. Give a number above 0.")
    return number
