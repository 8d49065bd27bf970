"""A plan's runs. Each is made once, and its outcome is kept."""

from collections.abc import Sequence
from typing import NamedTuple

from sim.io.documents import Document, Overrides
from sim.results.slowdown import Slowdown
from sim.results.summary import passed
from sim.studies.parallel.replays import Alone, Replay
from sim.studies.parallel.tasks import Outcome, Probe, Task
from sim.studies.parallel.workers import Workers
from sim.studies.planning.choices import PREFILL_REPLICAS, REPLICAS, Choice, Setting
from sim.studies.planning.traffic import Traffic


class Trial(NamedTuple):
    choice: Choice
    more: Overrides | None = None
    workload: Replay | Alone | None = None
    stop_at: Slowdown | None = None

    @property
    def overrides(self) -> Overrides:
        return self.choice.overrides | (self.more or {})

    @property
    def key(self) -> str:
        """The same for every way to spell the numbers of replicas."""
        choice = self.choice
        counts = {REPLICAS: choice.replicas, PREFILL_REPLICAS: choice.prefill_replicas}
        return repr((sorted((counts | self.overrides).items()), self.workload))


def attainment(outcome: Outcome) -> float:
    """The share of requests that met the SLO, or -1 if the run could not start, was stopped or failed a check."""
    if "summary" not in outcome or not passed(outcome["summary"]):
        return -1.0
    return outcome["summary"]["slo_attainment"] or 0.0


class Trials:
    def __init__(self, given: Document, workers: Workers, target: float) -> None:
        self.target = target
        self.made = 0
        self._given = given
        self._workers = workers
        self._outcomes: dict[tuple[str, Slowdown | None], Outcome] = {}  # a stopped run is kept under its `stop_at`
        self._traffic: dict[str, Traffic] = {}

    def run(self, trials: Sequence[Trial]) -> list[Outcome]:
        new: dict[str, Trial] = {}
        for trial in trials:
            if problem := trial.choice.setting.started.problem:
                self._outcomes[trial.key, None] = {"reason": problem}
            elif self.known(trial) is None:
                new[trial.key] = trial
        tasks = [Task(self._given, each.overrides, probe=Probe(each.workload, each.stop_at)) for each in new.values()]
        for (key, trial), outcome in zip(new.items(), self._workers.run(tasks)):
            self._outcomes[key, trial.stop_at if "stopped_at" in outcome else None] = outcome
        self.made += len(tasks)
        return [self.known(trial) or {} for trial in trials]

    def one(self, trial: Trial) -> Outcome:
        return self.run([trial])[0]

    def known(self, trial: Trial) -> Outcome | None:
        """A run that missed as predicted would also miss on a slower engine."""
        stops = (None, Slowdown(), trial.stop_at) if trial.stop_at else (None,)
        return next(filter(None, (self._outcomes.get((trial.key, stop)) for stop in stops)), None)

    def meets(self, outcome: Outcome) -> bool:
        return attainment(outcome) >= self.target

    def traffic(self, setting: Setting) -> Traffic:
        """A search may vary the workload too."""
        scenario = setting.scenario
        key = repr((scenario.seed, scenario.workload)) if self._varies_traffic(setting) else ""
        if key not in self._traffic:
            self._traffic[key] = Traffic(scenario)
        return self._traffic[key]

    @staticmethod
    def _varies_traffic(setting: Setting) -> bool:
        return any(dotted.startswith(("seed", "workload")) for dotted in setting.overrides)
