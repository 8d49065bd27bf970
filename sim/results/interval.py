"""Where a real run's mean latencies should fall."""

import math
from typing import TypedDict

from sim.assembly.simulation import Simulation
from sim.cost.coefficients import Load
from sim.results.latencies import Latencies


class PredictionInterval(TypedDict):
    """Where 80% of real runs should fall, as `[low, high]`. None if the run has no such figure."""

    mean_ttft_ms: list[float] | None
    mean_tpot_ms: list[float] | None


def load_of(run: Simulation, latencies: Latencies) -> Load:
    """The mean lengths and concurrency per engine. At least one request must have completed."""
    done = latencies.completed
    sent_ns, end_ns = latencies.sent_ns[done], latencies.end_ns[done]
    in_flight = float((end_ns - sent_ns).sum(dtype=float) / (end_ns.max() - sent_ns.min()))
    engines = sum(engine.replica.settings.role != "prefill" for engine in run.engines)
    return Load(
        input_len=max(1.0, float(latencies.input_len[done].mean())),
        output_len=max(1.0, float(latencies.output_len[done].mean())),
        concurrency=max(1.0, in_flight / engines),
    )


def prediction_interval(
    run: Simulation, latencies: Latencies, ttft_ms: float | None, tpot_ms: float | None
) -> PredictionInterval:
    if ttft_ms is None:
        return PredictionInterval(mean_ttft_ms=None, mean_tpot_ms=None)
    spread = run.setup.uncertainty.under(load_of(run, latencies))
    return PredictionInterval(
        mean_ttft_ms=_around(ttft_ms, spread.ttft_below, spread.ttft_above),
        mean_tpot_ms=None if tpot_ms is None else _around(tpot_ms, spread.tpot_below, spread.tpot_above),
    )


def _around(ms: float, below: float, above: float) -> list[float]:
    return [ms * math.exp(-below), ms * math.exp(above)]
