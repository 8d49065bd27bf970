"""Inter-token gaps, in memory that does not grow with their number."""

import math
from array import array
from collections.abc import Sequence
from operator import mul

import numpy as np

from sim.core.protocols import Ints

_BIN_RATIO = math.log(1.001)
_FLUSH_GAPS = 16_384


class Gaps:
    """Exact sums, and a histogram with bins 0.1% wide."""

    def __init__(self) -> None:
        self.count = self.total = self.squares = 0
        self._bins = np.zeros(int(63 * math.log(2) / _BIN_RATIO) + 1)
        self._gaps_ns = array("q")  # not yet added up
        self._runs: list[int] = []  # pairs: a number of those gaps, and how many requests had each of them

    def add_one(self, gap_ns: int) -> None:
        self.add_steps((gap_ns,), 1)

    def add_steps(self, durations: Sequence[int], requests: int) -> None:
        """Each of these requests emitted at the end of each of these steps, and at the end of the step before."""
        self._gaps_ns.extend(durations)
        self._runs += len(durations), requests
        if len(self._gaps_ns) >= _FLUSH_GAPS:
            self.flush()

    def flush(self) -> None:
        lengths, requests = np.array(self._runs, np.int64).reshape(-1, 2).T
        self.add(np.frombuffer(self._gaps_ns, np.int64), requests.repeat(lengths))
        self._gaps_ns = array("q")
        self._runs = []

    def add(self, gaps_ns: Ints, counts: Ints) -> None:
        """Each gap occurred as often as its entry in `counts` says."""
        # Squares overflow 64 bits, so they are summed by digits in base 2^16.
        shifts = range(0, int(gaps_ns.max(initial=1)).bit_length(), 16)
        digits = gaps_ns >> np.array(shifts)[:, None] & 0xFFFF
        weighted = digits * counts
        places = [1 << shift for shift in shifts]
        self.count += int(counts.sum())
        self.total += sum(map(mul, weighted.sum(1).tolist(), places))
        self.squares += sum(map(mul, (weighted @ digits.T).ravel().tolist(), (a * b for a in places for b in places)))
        bins = np.log(np.maximum(gaps_ns, 1)) / _BIN_RATIO
        self._bins += np.bincount(bins.astype(np.int64), counts, len(self._bins))

    def percentile_ns(self, percent: float) -> float:
        rank = (self.count - 1) * percent / 100
        bins = np.searchsorted(self._bins.cumsum(), [math.floor(rank), math.ceil(rank)], "right")
        low, high = np.exp((bins + 0.5) * _BIN_RATIO).tolist()
        return float(low + (high - low) * (rank % 1))
