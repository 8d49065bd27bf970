"""Each request's latencies, as columns. They are NaN where a request has none."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.scenario.schema import Slo
from sim.workload.progress import RequestProgress

Doubles = NDArray[np.float64]


class Latencies:
    def __init__(self, requests: Sequence[RequestProgress], slo: Slo) -> None:
        def column(name: str) -> NDArray[np.int64]:
            return np.fromiter(map(attrgetter(name), requests), np.int64, len(requests))

        self.completed = np.array([not request.reason for request in requests])
        self.aborted = np.array([request.aborted for request in requests], bool)
        self.input_len, self.output_len = column("spec.input_len"), column("spec.output_len")
        self.cached_tokens, self.preemptions, self.replica = map(column, ("cached_tokens", "preemptions", "replica"))
        self.sent_ns, self.end_ns = column("sent_ns"), column("last_token_ns")
        queued, scheduled, first = map(column, ("queued_ns", "scheduled_ns", "first_token_ns"))
        decoded = np.where(self.output_len > 1, self.output_len - 1, np.nan)
        spans_ns = {
            "queue_ms": scheduled - queued,
            "ttft_ms": first - self.sent_ns,
            "tpot_ms": (self.end_ns - first) / decoded,
            "e2el_ms": self.end_ns - self.sent_ns,
            "frontend_ms": queued - self.sent_ns,
        }
        self.ms: dict[str, Doubles] = {
            name: np.where(self.completed, ns / 1e6, np.nan) for name, ns in spans_ns.items()
        }
        self.within = {name: self.completed & ~(self.ms[name] > bound) for name, bound in slo.bounds.items()}
        self.meets_slo = np.logical_and.reduce([self.completed, *self.within.values()])
        self.judged = ~self.aborted
        """Whether each request counts for the SLO. An aborted one counts only if it had already missed a bound."""
        for place in np.flatnonzero(self.aborted).tolist():
            self.judged[place] = _was_late(requests[place], slo)


def _was_late(request: RequestProgress, slo: Slo) -> bool:
    first_token_ns = request.first_token_ns if 0 < request.first_token_ns < request.left_ns else request.left_ns
    waits_ns = {"ttft_ms": first_token_ns - request.sent_ns, "e2el_ms": request.left_ns - request.sent_ns}
    return any(waits_ns.get(name, 0) > bound * 1e6 for name, bound in slo.bounds.items())


class Statistics(NamedTuple):
    """Each is None if there were no values."""

    mean: float | None = None
    median: float | None = None
    std: float | None = None
    p90: float | None = None
    p99: float | None = None


def statistics(values: Doubles) -> Statistics:
    values = values[~np.isnan(values)]
    if not len(values):
        return Statistics()
    ranks = np.array([0.5, 0.9, 0.99]) * (len(values) - 1)  # as np.percentile, which is slow to load
    median, p90, p99 = np.interp(ranks, np.arange(len(values)), np.sort(values)).tolist()
    return Statistics(mean=float(values.mean()), median=median, std=float(values.std()), p90=p90, p99=p99)
