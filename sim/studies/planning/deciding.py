"""Why a choice only may meet the SLO, and what to measure to decide."""

from sim.results.slowdown import MEANS
from sim.studies.planning.choices import Choice
from sim.studies.planning.judging import fresh_outcomes
from sim.studies.planning.launch.benchmark import Benchmark
from sim.studies.planning.load import capacity
from sim.studies.planning.summary import Threshold
from sim.studies.planning.trials import Trial, Trials
from sim_dashboards.words import percent


def doubt(trials: Trials, choice: Choice) -> str:
    """What goes wrong at the bad end of the prediction interval."""
    own = trials.one(Trial(choice))["slo"]["if_slower"]
    if own < trials.target:
        return f"{percent(own, trials.target)} of requests meet it, against {percent(trials.target)}"
    fresh = min(outcome["slo"]["if_slower"] for outcome in fresh_outcomes(trials, choice))
    if fresh < trials.target:
        return f"{percent(fresh, trials.target)} of requests meet it on a fresh seed, against {percent(trials.target)}"
    return "the queue would grow at the given rate"


def thresholds(trials: Trials, choice: Choice, usual: Benchmark, long: Benchmark | None) -> list[Threshold]:
    """A benchmark may be slower than predicted by as much as the SLO tolerates on every seed."""
    factors = _tolerated(trials, choice)
    found = []
    for benchmark in [usual, long] if long else [usual]:
        names = MEANS if benchmark is usual else MEANS[:1]  # long prompts test only TTFT
        summary = trials.one(Trial(choice, benchmark.overrides))["summary"]
        for name in names:
            if name in factors and (predicted := summary[name]):
                at_most = predicted * factors[name]
                found.append(
                    Threshold(metric=name, input_len=benchmark.input_len, predicted=predicted, at_most=at_most)
                )
    return found


def _tolerated(trials: Trials, choice: Choice) -> dict[str, float]:
    """For each mean that the SLO does not tolerate at its bad end."""
    runs = [outcome["slo"] for outcome in (trials.one(Trial(choice)), *fresh_outcomes(trials, choice))]
    rate = trials.traffic(choice.setting).steady_rate
    factors: dict[str, float] = {}
    for place, name in enumerate(MEANS):
        limits = [run["tolerated"][place] for run in runs if run["tolerated"][place] < run["bad_end"][place]]
        if rate and name == "mean_tpot_ms" and (spare := capacity(trials, choice) / rate) < runs[0]["bad_end"].tpot:
            limits.append(spare)
        if limits:
            factors[name] = min(limits)
    return factors
