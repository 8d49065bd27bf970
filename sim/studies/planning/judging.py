"""Whether a choice meets the SLO: as predicted, and at the bad end of the prediction interval."""

import math
from collections.abc import Sequence

from sim.results.slowdown import Slowdown
from sim.studies.parallel.tasks import Outcome
from sim.studies.planning.choices import Choice
from sim.studies.planning.load import capacity
from sim.studies.planning.trials import Trial, Trials, attainment

_FRESH_SEEDS = (1001, 1002, 1003)


class Judge:
    """Judges by the prediction itself or, given the usual `bad_end`, by each run's own bad end."""

    def __init__(self, trials: Trials, bad_end: Slowdown | None = None) -> None:
        self._trials = trials
        self._is_strict = bad_end is not None
        self._stop_at = bad_end or Slowdown()

    def passes(self, choices: Sequence[Choice]) -> list[bool]:
        """On the scenario's own workload."""
        outcomes = self._trials.run([Trial(choice, stop_at=self._stop_at) for choice in choices])
        return [self._holds(outcome) for outcome in outcomes]

    def is_hopeless(self, choice: Choice) -> bool:
        """No number of replicas can help: the setting cannot run, or too many prompts miss on an idle engine."""
        if choice.setting.started.problem:
            return True
        return bool(choice.setting.scenario.slo.ttft_ms) and not self._holds(self._deciding_prompt(choice))

    def prompt_ms(self, choice: Choice) -> float:
        """How long an idle replica takes over the prompt that decides whether the bound on TTFT can be met."""
        outcome = self._deciding_prompt(choice)
        return ("summary" in outcome and outcome["summary"]["mean_ttft_ms"]) or math.inf

    def _deciding_prompt(self, choice: Choice) -> Outcome:
        tokens = self._trials.traffic(choice.setting).deciding_prompt(self._trials.target)
        alone = {"workload": {"requests": [{"input_len": max(1, tokens), "output_len": 1}]}}
        return self._trials.one(Trial(choice.smallest(), alone))

    def confirms(self, choice: Choice) -> bool:
        """It was not luck, and the queue does not grow however long the load lasts."""
        return self.holds_on_fresh_seeds(choice) and self.sustains(choice)

    def holds_on_fresh_seeds(self, choice: Choice) -> bool:
        fresh = fresh_outcomes(self._trials, choice)
        if self._is_strict:
            return all(map(self._holds, fresh))
        if min(map(attainment, fresh)) < 0:
            return False
        requests = sum(outcome["slo"]["requests"] for outcome in fresh)
        missed = sum(len(outcome["slo"]["missed"]) for outcome in fresh)
        return (requests - missed) / requests >= self._trials.target  # a mean of shares can round to just under it

    def sustains(self, choice: Choice) -> bool:
        rate = self._trials.traffic(choice.setting).steady_rate
        if rate is None:
            return True
        slowdown = self._trials.one(Trial(choice))["slo"]["bad_end"].tpot if self._is_strict else 1
        return rate * slowdown <= capacity(self._trials, choice)

    def _holds(self, outcome: Outcome) -> bool:
        if not self._trials.meets(outcome):
            return False
        return not self._is_strict or outcome["slo"]["if_slower"] >= self._trials.target


def fresh_outcomes(trials: Trials, choice: Choice) -> list[Outcome]:
    """A seed draws only the workload and the accepted drafts. Without either, the run is not made again."""
    setup = choice.setting.started.setup
    assert setup is not None
    if not setup.acceptance and not trials.traffic(choice.setting).depends_on_seed:
        return trials.run([Trial(choice)] * len(_FRESH_SEEDS))
    return trials.run([Trial(choice, {"seed": setup.scenario.seed + seed}) for seed in _FRESH_SEEDS])
