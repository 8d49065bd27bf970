"""What a plan needs from a run beyond its summary."""

from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from sim.core.errors import InputError
from sim.results.latencies import Latencies
from sim.results.result import Result
from sim.results.slowdown import MEANS, Slowdown, attainment_at, interval_end, judged_share, meet_slo
from sim.scenario.schema import Slo

_HALVINGS = 12


class Load(TypedDict):
    """Some of a run's requests, with their mean lengths."""

    requests: int
    rate: float | None
    input_len: int
    output_len: int


class WorstMinute(TypedDict):
    start_s: int
    requests: int
    missed: int


class SloDetail(TypedDict):
    requests: int
    missed: list[int]  # by their place in the workload
    late: list[int]  # those of them that were not rejected
    by_bound: dict[str, float]
    bad_end: Slowdown  # of the prediction interval
    if_slower: float  # attainment at that end
    if_faster: float  # and at the other
    tolerated: Slowdown  # the nearest to the bad end at which the SLO still holds
    offered_rate: float | None  # None if all requests are sent at once
    service_rate: float  # requests' worth of work a second, up to the last admission
    busiest_minute: Load
    at_risk: Load | None  # the requests that meet the SLO as predicted, and not with TTFT at its bad end
    worst_minute: WorstMinute


def slo_detail(result: Result) -> SloDetail:
    latencies = result.latencies
    if not latencies.judged.any():
        raise InputError("workload: every request is aborted, so none shows whether the SLO is met. Abort fewer.")
    slo = result.scenario.slo
    means = [result.summary[name] for name in MEANS]
    bad_end = interval_end(result.summary["prediction_interval"], means, 1)
    assert result.summary["slo_attainment_interval"]  # a plan has an SLO, and some requests are judged
    if_slower, if_faster = result.summary["slo_attainment_interval"]
    minutes, inverse, sent = np.unique(latencies.sent_ns // (60 * 10**9), return_inverse=True, return_counts=True)
    missed = latencies.judged & ~latencies.meets_slo
    misses = np.bincount(inverse, missed)
    strain = np.nan_to_num(np.fmax.reduce([latencies.ms[name] / ms for name, ms in slo.bounds.items()]))
    worst = np.lexsort((np.bincount(inverse, strain) / sent, misses))[-1]
    at_risk = latencies.meets_slo & ~meet_slo(latencies, slo, Slowdown(ttft=bad_end.ttft))
    return {
        "requests": int(latencies.judged.sum()),
        "missed": np.flatnonzero(missed).tolist(),
        "late": np.flatnonzero(latencies.completed & ~latencies.meets_slo).tolist(),
        "by_bound": {name: judged_share(within, latencies) for name, within in latencies.within.items()},
        "bad_end": bad_end,
        "if_slower": if_slower,
        "if_faster": if_faster,
        "tolerated": _tolerated(latencies, slo, bad_end),
        "offered_rate": _rate(latencies.sent_ns),
        "service_rate": _service_rate(latencies),
        "busiest_minute": _load(latencies, (inverse == sent.argmax()) & latencies.completed),
        "at_risk": _load(latencies, at_risk) if at_risk.any() else None,
        "worst_minute": {
            "start_s": 60 * int(minutes[worst]),
            "requests": int(sent[worst]),
            "missed": int(misses[worst]),
        },
    }


def _tolerated(latencies: Latencies, slo: Slo, bad_end: Slowdown) -> Slowdown:
    """If one of the two latencies is harmless even at its bad end, it stays there and only the other is lowered."""

    def holds(slowdown: Slowdown) -> bool:
        return attainment_at(latencies, slo, slowdown) >= slo.attainment

    if holds(bad_end):
        return bad_end
    candidates = (Slowdown(ttft=bad_end.ttft), Slowdown(tpot=bad_end.tpot))
    harmless = [slowdown for slowdown in candidates if holds(slowdown)]
    good = harmless[0] if len(harmless) == 1 else Slowdown()
    bad = bad_end
    for _ in range(_HALVINGS):
        between = Slowdown((good.ttft + bad.ttft) / 2, (good.tpot + bad.tpot) / 2)
        if holds(between):
            good = between
        else:
            bad = between
    return good


def _service_rate(latencies: Latencies) -> float:
    """A request that is running at the last admission counts by the share of its time that has passed."""
    done = latencies.completed
    if not done.any():
        return 0.0
    waits_ms = latencies.ms["frontend_ms"] + latencies.ms["queue_ms"]
    admitted_ms = (latencies.sent_ns / 1e6 + waits_ms)[done]
    ended_ms = latencies.end_ns[done] / 1e6
    until_ms = admitted_ms.max() if admitted_ms.max() > ended_ms.min() else ended_ms.max()
    served = np.clip((until_ms - admitted_ms) / (ended_ms - admitted_ms), 0, 1).sum()
    return float(1e3 * served / (until_ms - admitted_ms.min()))


def _rate(sent_ns: NDArray[np.int64]) -> float | None:
    return (len(sent_ns) - 1) / span * 1e9 if len(sent_ns) and (span := int(np.ptp(sent_ns))) else None


def _load(latencies: Latencies, chosen: NDArray[np.bool_]) -> Load:
    count = max(1, int(chosen.sum()))
    return Load(
        requests=count,
        rate=_rate(latencies.sent_ns[chosen]),
        input_len=int(latencies.input_len[chosen].sum()) // count,
        output_len=int(latencies.output_len[chosen].sum()) // count,
    )
