"""Ends a run as soon as so many requests have missed the SLO that it cannot be met."""

from sim.assembly.simulation import Simulation
from sim.results.latencies import Latencies
from sim.studies.parallel.slo_detail import Slowdown, meet_slo

_LOOKS = 40  # in a whole run


class SloMissed(Exception):
    """Its argument is the attainment among the requests that had ended."""


class EarlyStop:
    """A run's `progress`. It makes `run` raise `SloMissed`."""

    def __init__(self, simulation: Simulation, slowdown: Slowdown) -> None:
        self._env = simulation.env
        self._slo = simulation.setup.scenario.slo
        self._slowdown = slowdown
        self._unseen = simulation.requests
        self._missed = 0

    def __call__(self, ended: int, total: int) -> None:
        if ended % max(1, total // _LOOKS):
            return
        newly_ended = [request for request in self._unseen if request.ended]
        self._unseen = [request for request in self._unseen if not request.ended]
        latencies = Latencies(newly_ended, self._slo)
        met = meet_slo(latencies, self._slo, self._slowdown)[latencies.judged]
        self._missed += len(met) - int(met.sum())
        if (total - self._missed) / total < self._slo.attainment:
            # Raised here, it would count as a crash of the engine that called.
            self._env.event().fail(SloMissed(1 - self._missed / ended))
