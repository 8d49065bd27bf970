"""A sweep's points: means over seeds, confidence intervals, the best, and the Pareto front."""

import json
import math
import statistics
from typing import Any, Literal, TypedDict

from sim.io.documents import Overrides

SweepRow = dict[str, Any]
"""A row of `results.csv`: the swept keys, `status`, `reason`, `passed`, and the scalars of the run's summary."""

# Whether more is better.
METRICS = {
    "output_throughput": True,
    "throughput_per_card": True,
    "speed_per_user": True,
    "request_goodput": True,
    "slo_attainment": True,
    "mean_ttft_ms": False,
    "p99_ttft_ms": False,
    "mean_tpot_ms": False,
    "p99_itl_ms": False,
    "p99_e2el_ms": False,
    "spec_decode_acceptance_rate": True,
    "preemptions": False,
}
_RANKED = ("output_throughput", "request_goodput", "slo_attainment", "p99_ttft_ms", "mean_tpot_ms")


class Point(TypedDict):
    settings: Overrides
    status: Literal["ok", "failed", "impossible"]
    reason: str
    cards: int | None
    rejected: int
    aborted: int
    mean: dict[str, float]  # by metric
    ci95: dict[str, float | None]


class Points(TypedDict):
    runs: int
    seeds: int
    points: list[Point]
    best: dict[str, int]  # by metric, an index into `points`
    pareto_front: list[int]


class SweepSummary(Points):
    """A sweep's `summary.json`."""

    format_version: int
    kind: Literal["sweep"]
    notes: list[str]
    simulated: list[str]  # each model, card and engine


def _figures(row: SweepRow) -> SweepRow:
    per_card = row["output_throughput"] / row["cards"]
    return row | {"throughput_per_card": per_card, "speed_per_user": row["mean_tpot_ms"] and 1e3 / row["mean_tpot_ms"]}


def half_width(values: list[float]) -> float | None:
    """Of the 95% confidence interval of the mean, by Student's t."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))


def plain(value: Any) -> Any:
    """A swept value as strict JSON can hold it."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda name: ".nan" if name == "NaN" else ".inf")


def summarise_points(settings: list[Overrides], rows: list[SweepRow]) -> Points:
    seeds = len(rows) // len(settings)
    points: list[Point] = []
    for index, swept in enumerate(settings):
        own = rows[index * seeds : (index + 1) * seeds]
        ran = [_figures(row) for row in own if row["status"] != "impossible"]
        samples = {name: values for name in METRICS if (values := [r[name] for r in ran if r[name] is not None])}
        worst = next((row for row in own if row["status"] != "ok"), own[0])
        points.append(
            {
                "settings": plain(swept),
                "status": worst["status"],
                "reason": worst["reason"],
                "cards": ran[0]["cards"] if ran else None,
                "rejected": sum(row["rejected"] for row in ran),
                "aborted": sum(row.get("aborted") or 0 for row in ran),  # a resumed sweep may lack it
                "mean": {name: statistics.fmean(values) for name, values in samples.items()},
                "ci95": {name: half_width(values) for name, values in samples.items()},
            }
        )
    # A point can look fast by being wrong, or by turning requests away.
    correct = {index: point for index, point in enumerate(points) if point["status"] == "ok"}
    fewest = min((point["rejected"] for point in correct.values()), default=0)
    means = {index: point["mean"] for index, point in correct.items() if point["rejected"] == fewest}
    best = {
        name: (max if METRICS[name] else min)(having, key=lambda index: means[index][name])
        for name in _RANKED
        if (having := [index for index in means if name in means[index]])
    }
    front: list[int] = []
    speeds = [(m["speed_per_user"], m["throughput_per_card"], -n) for n, m in means.items() if "speed_per_user" in m]
    for _, throughput, index in sorted(speeds, reverse=True):
        if not front or throughput > means[front[-1]]["throughput_per_card"]:
            front.append(-index)
    return {"runs": len(rows), "seeds": seeds, "points": points, "best": best, "pareto_front": front}
