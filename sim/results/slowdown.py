"""Which requests would meet the SLO on an engine that is slower or faster than predicted."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.results.interval import PredictionInterval
from sim.results.latencies import Latencies
from sim.scenario.schema import Slo

Mean = Literal["mean_ttft_ms", "mean_tpot_ms"]
MEANS: tuple[Mean, Mean] = ("mean_ttft_ms", "mean_tpot_ms")


class Slowdown(NamedTuple):
    """Factors on every request's latencies, in the order of `MEANS`."""

    ttft: float = 1.0
    tpot: float = 1.0


def meet_slo(latencies: Latencies, slo: Slo, slowdown: Slowdown) -> NDArray[np.bool_]:
    """Which requests would meet every bound on an engine that is slower by these factors."""
    ttft_ms = latencies.ms["ttft_ms"]
    decode_ms = latencies.ms["e2el_ms"] - ttft_ms
    slower = {
        "ttft_ms": slowdown.ttft * ttft_ms,
        "tpot_ms": slowdown.tpot * latencies.ms["tpot_ms"],
        "e2el_ms": latencies.ms["e2el_ms"] + (slowdown.ttft - 1) * ttft_ms + (slowdown.tpot - 1) * decode_ms,
    }
    met = latencies.completed.astype(bool)
    for name, bound in slo.bounds.items():
        met &= ~(slower[name] > bound)
    return met


def attainment_at(latencies: Latencies, slo: Slo, slowdown: Slowdown) -> float:
    return judged_share(meet_slo(latencies, slo, slowdown), latencies)


def judged_share(met: NDArray[np.bool_], latencies: Latencies) -> float:
    return int(met.sum()) / max(1, int(latencies.judged.sum()))


def interval_end(intervals: PredictionInterval, means: Sequence[float | None], end: int) -> Slowdown:
    """`end` is 0 for the fast end, and 1 for the slow one."""
    factors = []
    for name, mean in zip(MEANS, means):
        interval = intervals[name]
        factors.append(interval[end] / mean if interval and mean else 1.0)
    return Slowdown(*factors)


def attainment_interval(
    latencies: Latencies, slo: Slo, intervals: PredictionInterval, means: Sequence[float | None]
) -> list[float]:
    """At the slow end, and at the fast one."""
    return [attainment_at(latencies, slo, interval_end(intervals, means, end)) for end in (1, 0)]
