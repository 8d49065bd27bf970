"""Acceptance under load, against that of the same prompts alone."""

import math
from typing import NamedTuple

from sim.live.probe.records import Drafts, Trial, requests_in

_CLEAR_FALL = 0.08
_DEVIATIONS = 4


class Acceptance(NamedTuple):
    seen: Drafts
    alone: Drafts  # summed over the same requests
    independent: float  # drafts of different prompts, since copies of one say nothing new

    @property
    def fall(self) -> float:
        return self.alone.rate - self.seen.rate

    @property
    def falls_clearly(self) -> bool:
        """Rounding may lead a text elsewhere, so the two are taken as separate samples."""
        rate = (self.alone.rate + self.seen.rate) / 2
        variance = max(0.0, rate * (1 - rate)) * (1 / self.independent + 1 / min(self.independent, self.seen.drafted))
        return self.fall > max(_CLEAR_FALL, _DEVIATIONS * math.sqrt(variance))


def acceptance_in(trial: Trial, seen: Drafts | None) -> Acceptance | None:
    """None if the server drafted nothing, or drafted for requests that were not taken alone."""
    requests = [request for request in requests_in(trial) if request.output_len > 1]
    subjects = [request.subject for request in requests if request.subject and not request.skipped]
    independent = sum(subject.drafts_alone.drafted for subject in set(subjects))
    if not seen or seen.drafted <= 0 or independent <= 0 or len(subjects) < len(requests):
        return None
    return Acceptance(seen, Drafts(*map(sum, zip(*(subject.drafts_alone for subject in subjects)))), independent)
