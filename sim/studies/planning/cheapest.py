"""The cheapest choice that a judge passes.

It assumes that adding replicas never lowers attainment. So one miss rules out the rest of its ladder below, and
nothing is run that could not be cheaper than the best so far.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sim.studies.planning.choices import Choice, Ladder, Setting
from sim.studies.planning.judging import Judge

_WAVE = 4  # ladders probed at once; fixed, so that the answer does not depend on the workers
_RUNGS_BELOW = 3  # tried under the winner, since chance can break the assumption near the target

Progress = Callable[[float], None]
"""Told the share of the ladders that are settled."""


@dataclass
class _Climb:
    rungs: Ladder  # those that are still open
    is_proven: bool = False  # the rung above them passes
    misses: int = 0

    @property
    def is_slow(self) -> bool:
        """A pipeline is simulated step by step, and a run that passes is never cut short."""
        return self.rungs[0].setting.is_pipeline

    def next_rung(self, has_best: bool) -> int:
        if self.is_proven:  # a run that misses is cheaper than one that passes, so aim low
            return min(len(self.rungs) // 2, math.isqrt(2 * len(self.rungs)))
        if self.is_slow and not has_best:
            return min(2 ** max(0, self.misses - 1), len(self.rungs)) - 1
        return len(self.rungs) - 1


class Search:
    def __init__(self, judge: Judge) -> None:
        self.unconfirmed: list[Choice] = []  # they passed, and then failed on fresh seeds or under a lasting load
        self.hopeless: set[Setting] = set()  # no number of replicas can help these
        self._judge = judge

    def cheapest(self, ladders: list[Ladder], best: Choice | None, progress: Progress) -> Choice | None:
        """`best` is already confirmed, and stays unless another is cheaper."""
        while (found := self._passing(ladders, best, progress)) is not best:
            assert found is not None
            if self._judge.confirms(found):
                return found
            self.unconfirmed.append(found)
            ladders = [ladder[ladder.index(found) + 1 :] if found in ladder else ladder for ladder in ladders]
        return best

    def _passing(self, ladders: list[Ladder], best: Choice | None, progress: Progress) -> Choice | None:
        climbs = [_Climb(ladder) for ladder in ladders]
        while True:
            for climb in climbs:
                climb.rungs = [rung for rung in climb.rungs if best is None or rung.cost < best.cost]
            climbs = [climb for climb in climbs if climb.rungs]
            progress(1 - len(climbs) / max(1, len(ladders)))
            if not climbs:
                return self._lowest_near(best, ladders)
            wave = self._wave(climbs, best is not None)
            places = [climb.next_rung(best is not None) for climb in wave]
            probes = [climb.rungs[place] for climb, place in zip(wave, places)]
            for climb, place, choice, passes in zip(wave, places, probes, self._judge.passes(probes)):
                if passes:
                    best = choice if best is None or choice.cost < best.cost else best
                    climb.rungs = climb.rungs[:place]
                    climb.is_proven = True
                else:
                    climb.rungs = climb.rungs[place + 1 :]
                    climb.misses += 1

    def _wave(self, climbs: list[_Climb], has_best: bool) -> list[_Climb]:
        """A proven ladder lowers the bar first, so that the others need one run each."""
        if proven := [climb for climb in climbs if climb.is_proven]:
            return proven[:1]
        quick = [climb for climb in climbs if not climb.is_slow]
        waiting = quick or sorted(climbs, key=lambda climb: len(climb.rungs))
        size = _WAVE if quick and has_best else _WAVE // 2
        wave = []
        for climb in waiting:
            if self._judge.is_hopeless(climb.rungs[0]):
                self.hopeless.add(climb.rungs[0].setting)
                climb.rungs = []
                continue
            wave.append(climb)
            if len(wave) == size:
                break
        return wave

    def _lowest_near(self, best: Choice | None, ladders: list[Ladder]) -> Choice | None:
        ladder = next((ladder for ladder in ladders if best in ladder), None)
        while best and ladder:
            below = ladder[: ladder.index(best)][-_RUNGS_BELOW:]
            passing = [choice for choice, passes in zip(below, self._judge.passes(below)) if passes]
            if not passing:
                break
            best = passing[0]
        return best
