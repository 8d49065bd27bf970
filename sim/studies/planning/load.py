"""The highest load that a choice can take for as long as it lasts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from sim.results.slowdown import Slowdown
from sim.studies.parallel.replays import Replay
from sim.studies.planning.choices import Choice
from sim.studies.planning.summary import HighestLoad
from sim.studies.planning.trials import Trial, Trials

_PRECISION = 1.04
_LOWEST_SHARE = 1 / 4096  # of the capacity
_USABLE_SHARE = 0.95  # nearer to the capacity, a queue takes too long to clear
_FEWEST_REQUESTS = 500
_MOST_REQUESTS = 20_000
_TURNOVERS = 4  # a long run has this many requests for each that is in the system at once


def concurrency(trials: Trials, choice: Choice) -> int:
    """About the most requests that one replica runs at once."""
    setup = choice.setting.started.setup
    assert setup is not None
    engine = setup.scenario.engine
    assert engine.max_num_seqs and engine.block_size
    traffic = trials.traffic(choice.setting)
    new_tokens = (
        sum(traffic.new_tokens) / len(traffic.specs) if engine.enable_prefix_caching else traffic.mean_input_len
    )
    fitting = setup.blocks * engine.block_size / max(1, new_tokens + traffic.mean_output_len / 2)
    return max(1, min(engine.max_num_seqs, int(fitting))) * setup.deployment.dp


def capacity(trials: Trials, choice: Choice) -> float:
    """The requests a second that it serves while its queue is never empty. At any higher rate the queue grows."""
    unit = choice.smallest_in_ratio()
    copies = choice.replicas // unit.replicas
    traffic = trials.traffic(choice.setting)
    count = _steady_state_requests(unit.replicas * concurrency(trials, unit), min(len(traffic.specs), _MOST_REQUESTS))
    shares_prefixes = any(spec.hash_ids or spec.images for spec in traffic.specs)
    is_dealt = shares_prefixes and choice.setting.scenario.cluster.router != "prefix_aware"
    burst = Replay(count, math.inf, replicas=copies if is_dealt else 1)
    if traffic.has_sessions:  # with all begun at once, each would have lost its cache by its next turn
        burst = replace(burst, clients=2 * unit.replicas * concurrency(trials, unit), thinking=False)
    outcome = trials.one(Trial(unit, traffic.drawn(count), burst))
    return copies * outcome["slo"]["service_rate"] if "slo" in outcome else 0.0


def highest_load(trials: Trials, choice: Choice, is_hopeless: bool) -> HighestLoad:
    """In clients for a closed loop, else in requests a second."""
    traffic = trials.traffic(choice.setting)
    sustained = None if traffic.clients else capacity(trials, choice)
    given = traffic.clients or traffic.rate
    if sustained is None:
        ceiling = max(traffic.clients or 0, 2.0 * choice.replicas * concurrency(trials, choice))
    else:
        ceiling = _USABLE_SHARE * sustained
    load = 0.0
    if ceiling and not is_hopeless:
        load = _largest_load(
            lambda loads: _slo_holds_at(trials, choice, loads), given, ceiling, is_integer=sustained is None
        )
    return HighestLoad(
        load=round(load) if traffic.clients else load,
        unit="clients" if traffic.clients else "requests/s",
        times_given=load / given if given else None,
        too_few_requests=sustained is None and load == ceiling,
        overloaded=False,
        capacity=sustained,
        limited_by="capacity" if load and load == ceiling else "slo",
    )


def _steady_state_requests(in_system: float, given: int) -> int:
    return max(given, _FEWEST_REQUESTS, min(_MOST_REQUESTS, math.ceil(_TURNOVERS * in_system)))


def _slo_holds_at(trials: Trials, choice: Choice, loads: Sequence[float]) -> list[bool]:
    """Whether the SLO holds at each load: on the given requests, and then on enough of them to reach a steady state."""
    traffic = trials.traffic(choice.setting)
    longer = {}
    for load, outcome in zip(
        loads, trials.run([_trial_at(trials, choice, load, len(traffic.specs)) for load in loads])
    ):
        if trials.meets(outcome):
            seconds = (outcome["summary"]["mean_e2el_ms"] or 0) / 1e3 + traffic.mean_think_s
            in_system = load if traffic.clients else load * seconds
            longer[load] = _trial_at(trials, choice, load, _steady_state_requests(in_system, len(traffic.specs)))
    outcomes = dict(zip(longer, trials.run(list(longer.values()))))
    return [
        load in outcomes and trials.meets(outcomes[load]) and not outcomes[load]["summary"]["overloaded"]
        for load in loads
    ]


def _trial_at(trials: Trials, choice: Choice, load: float, count: int) -> Trial:
    traffic = trials.traffic(choice.setting)
    is_longer = count > len(traffic.specs)
    more = traffic.drawn(count) if is_longer else {}
    replay = None
    if traffic.clients:
        if is_longer or load != traffic.clients:
            replay = Replay(count, math.inf, clients=round(load))
    elif traffic.rate:
        if load != traffic.rate:
            more["workload.time_scale"] = choice.setting.scenario.workload.time_scale * traffic.rate / load
        replay = Replay(count) if is_longer else None
    else:
        replay = Replay(count, load)
    return Trial(choice, more, replay, Slowdown())


def _largest_load(
    hold: Callable[[list[float]], list[bool]], given: float | None, ceiling: float, is_integer: bool
) -> float:
    """The largest load up to `ceiling` that holds, or 0. Two are tried at a time."""
    lowest = 1 if is_integer else _LOWEST_SHARE * ceiling
    low = 0.0
    high = math.inf
    loads = [given, ceiling] if given and given < ceiling else [ceiling]
    while loads:
        for load, holds in zip(loads, hold(loads)):
            if not holds:
                high = load
                break
            low = load
        if low == ceiling or high <= low * _PRECISION:
            break
        if low:
            loads = [low * (high / low) ** (1 / 3), low * (high / low) ** (2 / 3)]
        else:
            loads = [max(lowest, high / 4), max(lowest, high / 1.25)]
        loads = sorted({load for load in (map(round, loads) if is_integer else loads) if low < load < high})
    return low
