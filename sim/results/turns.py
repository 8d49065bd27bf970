"""Latency by turn."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from sim.results.latencies import Latencies, statistics
from sim.workload.progress import RequestProgress

_LISTED_TURNS = 64


class TurnSummary(TypedDict):
    turn: int  # the last that is listed stands for all later ones too
    completed: int
    mean_input_len: float
    prefix_cache_hit_rate: float
    cpu_cache_hit_rate: float
    mean_ttft_ms: float | None
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None
    mean_e2el_ms: float | None


def by_turn(requests: Sequence[RequestProgress], latencies: Latencies) -> list[TurnSummary]:
    """Completed requests by turn. A request outside a session counts as turn 0. Empty if all are turn 0."""
    numbers = np.fromiter((request.spec.turn.number if request.spec.turn else 0 for request in requests), np.int64)
    if not numbers.any():
        return []
    numbers = np.minimum(numbers, _LISTED_TURNS - 1)
    rows = []
    for number in sorted(set(numbers[latencies.completed].tolist())):
        own = np.flatnonzero(latencies.completed & (numbers == number))
        prompt_tokens = int(latencies.input_len[own].sum())
        ttft = statistics(latencies.ms["ttft_ms"][own])
        rows.append(
            TurnSummary(
                turn=number,
                completed=len(own),
                mean_input_len=prompt_tokens / len(own),
                prefix_cache_hit_rate=int(latencies.cached_tokens[own].sum()) / prompt_tokens,
                cpu_cache_hit_rate=sum(requests[place].cpu_cached_tokens for place in own.tolist()) / prompt_tokens,
                mean_ttft_ms=ttft.mean,
                p99_ttft_ms=ttft.p99,
                mean_tpot_ms=statistics(latencies.ms["tpot_ms"][own]).mean,
                mean_e2el_ms=statistics(latencies.ms["e2el_ms"][own]).mean,
            )
        )
    return rows
