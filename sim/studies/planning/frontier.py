"""Tokens a second per GPU against tokens a second per user, for closed loops at the workload's mean lengths."""

import math
from collections.abc import Sequence

from sim.studies.parallel.tasks import Outcome
from sim.studies.planning.choices import Choice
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
    runs = []
    for choice in choices:
        copies = math.gcd(choice.replicas, choice.prefill_replicas)
        unit = choice.with_replicas(choice.replicas // copies, choice.prefill_replicas // copies)
        runs += [_closed_loop(trials, unit, clients) for clients in _client_counts(trials, unit)]
    points = [_point(run, outcome) for run, outcome in zip(runs, trials.run(runs)) if _is_whole(outcome)]
    highest = 0.0
    for point in sorted(points, key=lambda point: (point["speed_per_user"], point["throughput_per_card"]))[::-1]:
        point["on_frontier"] = point["throughput_per_card"] > highest
        highest = max(highest, point["throughput_per_card"])
    return points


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
    return FrontierPoint(
        layout=unit.layout.removeprefix("1 x ") if not unit.prefill_replicas else unit.layout,
        settings=plain(unit.setting.overrides),
        cards=unit.gpus,
        clients=clients,
        speed_per_user=1e3 / summary["mean_tpot_ms"],
        throughput_per_card=throughput / unit.gpus,
        mean_ttft_ms=summary["mean_ttft_ms"],
        cost_per_million_output_tokens=unit.price and 1e6 * unit.price / (3600 * throughput),
        on_frontier=False,
    )
