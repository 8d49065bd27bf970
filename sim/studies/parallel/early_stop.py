"""Ends a run as soon as so many requests have missed the SLO that it cannot be met."""

from collections import Counter

from sim.assembly.simulation import Simulation
from sim.results.latencies import Latencies
from sim.results.slowdown import Slowdown, meet_slo

_LOOKS = 40  # in a whole run


class SloMissed(Exception):
    """Its arguments are the attainment among the requests that had ended, and what befell most that missed."""


class EarlyStop:
    """A run's `progress`. It makes `run` raise `SloMissed`."""

    def __init__(self, simulation: Simulation, slowdown: Slowdown) -> None:
        self._env = simulation.env
        self._slo = simulation.setup.scenario.slo
        self._slowdown = slowdown
        self._unseen = simulation.requests
        self._missed = 0
        self._causes: Counter[str] = Counter()

    def __call__(self, ended: int, total: int) -> None:
        if ended % max(1, total // _LOOKS):
            return
        newly_ended = [request for request in self._unseen if request.ended]
        if not any(request.finished or request.aborted for request in newly_ended):
            return  # a run that is fast-forwarded whole fills them in at its end
        self._unseen = [request for request in self._unseen if not request.ended]
        latencies = Latencies(newly_ended, self._slo)
        met = meet_slo(latencies, self._slo, self._slowdown)[latencies.judged]
        self._missed += len(met) - int(met.sum())
        self._causes["were rejected"] += int((~latencies.completed & ~latencies.aborted).sum())
        for name, within in latencies.within.items():
            self._causes[f"were over slo.{name}"] += int((latencies.completed & ~within).sum())
        if (total - self._missed) / total < self._slo.attainment:
            # Raised here, it would count as a crash of the engine that called.
            self._env.event().fail(SloMissed(1 - self._missed / ended, self._causes.most_common(1)[0][0]))
