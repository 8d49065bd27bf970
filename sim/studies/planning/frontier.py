"""Tokens a second per GPU against tokens a second per user, for closed loops at the workload's mean lengths."""

from collections.abc import Sequence

import numpy as np

from sim.studies.parallel.tasks import Outcome
from sim.studies.planning.choices import Choice
from sim.studies.planning.describing import per_million_tokens
from sim.studies.planning.load import concurrency
from sim.studies.planning.summary import FrontierPoint
from sim.studies.planning.trials import Trial, Trials, attainment
from sim.studies.search.points import plain

_REQUESTS_PER_CLIENT = 3
_CLIENTS_STEP = 4
_MOST_CLIENTS = 256  # of one engine
_MOST_CLIENTS_IN_ALL = 1024
_SPREAD = 0.1  # of the lengths around their mean; with none, the clients would move in lockstep


def frontier(trials: Trials, choices: Sequence[Choice]) -> list[FrontierPoint]:
    """A curve for one replica of each choice, or for the smallest split in its ratio."""
    units = [choice.smallest_in_ratio() for choice in choices]
    runs = [_closed_loop(trials, unit, clients) for unit in units for clients in _client_counts(trials, unit)]
    curves: dict[Choice, list[FrontierPoint]] = {}
    for run, outcome in zip(runs, trials.run(runs)):
        if _is_whole(outcome):
            curves.setdefault(run.choice, []).append(_point(run, outcome))
    points = [point for curve in curves.values() for point in curve]
    for point in points:
        best = max(_throughput_at(point["speed_per_user"], curve) for curve in curves.values())
        point["on_frontier"] = point["throughput_per_card"] >= best
    return points


def _throughput_at(speed: float, curve: list[FrontierPoint]) -> float:
    """The most that a layout gives at this speed or a higher one. Between its points, it is interpolated."""
    speeds, throughputs = zip(*sorted((point["speed_per_user"], point["throughput_per_card"]) for point in curve))
    faster = [throughput for own, throughput in zip(speeds, throughputs) if own >= speed]
    return max(float(np.interp(speed, speeds, throughputs)), *faster) if faster else 0.0


def _client_counts(trials: Trials, unit: Choice) -> list[int]:
    setup = unit.setting.started.setup
    assert setup is not None
    engines = unit.replicas * setup.deployment.dp
    most = min(unit.replicas * concurrency(trials, unit), engines * _MOST_CLIENTS, _MOST_CLIENTS_IN_ALL)
    counts = [engines * _CLIENTS_STEP**power for power in range(10)]
    return [*(count for count in counts if 1.5 * count <= most), most]


def _closed_loop(trials: Trials, unit: Choice, clients: int) -> Trial:
    def around(mean: float, least: int) -> list[int]:
        return [max(least, round(mean * (1 + side * _SPREAD))) for side in (-1, 1)]

    traffic = trials.traffic(unit.setting)
    workload = {
        "input_len": around(traffic.mean_input_len, 1),
        "output_len": around(traffic.mean_output_len, 2),
        "num_prompts": _REQUESTS_PER_CLIENT * clients,
        "max_concurrency": clients,
    }
    return Trial(unit, {"workload": workload})


def _is_whole(outcome: Outcome) -> bool:
    return attainment(outcome) >= 0 and not outcome["summary"]["rejected"]


def _point(run: Trial, outcome: Outcome) -> FrontierPoint:
    summary = outcome["summary"]
    unit = run.choice
    assert run.more and summary["mean_ttft_ms"] and summary["mean_tpot_ms"] and summary["mean_e2el_ms"]
    clients = run.more["workload"]["max_concurrency"]
    # By Little's law. The run's own throughput would count its end, when clients have nothing left to send.
    requests_per_s = 1e3 * clients / summary["mean_e2el_ms"]
    throughput = requests_per_s * summary["total_output_tokens"] / summary["completed"]
    low_ms, high_ms = summary["prediction_interval"]["mean_tpot_ms"] or (None, None)
    return FrontierPoint(
        layout=unit.layout.removeprefix("1 x ") if not unit.prefill_replicas else unit.layout,
        settings=plain(unit.setting.overrides),
        cards=unit.gpus,
        clients=clients,
        speed_per_user=1e3 / summary["mean_tpot_ms"],
        throughput_per_card=throughput / unit.gpus,
        mean_ttft_ms=summary["mean_ttft_ms"],
        tpot_low_ms=low_ms,
        tpot_high_ms=high_ms,
        cost_per_million_output_tokens=per_million_tokens(unit.price, throughput),
        on_frontier=False,
    )
