"""Groups failing cases by their likely cause."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sim.kernelcheck.case import Case
from sim.kernelcheck.keys_seen import KeysSeen
from sim.kernelcheck.slips import Diagnosis


class Failure(NamedTuple):
    kind: str
    message: str
    diagnosis: Diagnosis = Diagnosis()
    place: str = ""  # of an exception

    @property
    def symptom(self) -> str:
        """Reading an unused slot gives NaN or a mismatch, by what the slot holds."""
        return "values" if self.kind in ("mismatch", "nan") else f"{self.kind} {self.place}"


@dataclass
class Cause:
    case: Case  # the first of `cases`, until it is shrunk
    failure: Failure
    slips: tuple[str, ...]
    cases: list[Case] = field(default_factory=list)
    failing_nearby: list[Case] = field(default_factory=list)  # those that shrinking tried
    passing_nearby: list[Case] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    cases_with_slips: int = 0
    passing_alike: int = 0  # cases that passed, and have all of `shared`
    wider: tuple[Case, KeysSeen] | None = None  # a case near the shrunk one, in which more keys are wrong

    @property
    def likely_slips(self) -> tuple[str, ...]:
        """A mistake that is off by one cannot lose or add several keys."""
        slips = self.slips or self.failure.diagnosis.slips
        return tuple(slip for slip in slips if not (self.wider and self.wider[1].wrong > 1 and "off by one" in slip))


def causes_of(failures: Sequence[tuple[Case, Failure]], pass_when_plain: Collection[Case]) -> list[Cause]:
    """A case joins a cause that has its symptom and its slip, and that needs no feature which the case lacks.

    One that passes without its features does not join a cause that needs none.
    """
    causes: list[Cause] = []
    for case, failure in sorted(failures, key=lambda pair: (len(pair[0].needs), not pair[1].diagnosis.slips)):
        slips = failure.diagnosis.slips
        alike = [cause for cause in causes if cause.failure.symptom == failure.symptom]
        same_slip = [cause for cause in alike if set(slips) & set(cause.slips)]
        simpler = [cause for cause in alike if cause.case.needs <= case.needs and not (slips and cause.slips)]
        if case in pass_when_plain:
            simpler = [cause for cause in simpler if cause.case.needs]
        cause = next(iter(same_slip + simpler), None)
        if cause is None:
            cause = Cause(case, failure, slips)
            causes.append(cause)
        cause.cases.append(case)
        cause.cases_with_slips += bool(set(slips) & set(cause.slips))
        if same_slip:
            cause.slips = tuple(slip for slip in cause.slips if slip in slips)
    return causes


def merged(causes: Sequence[Cause]) -> list[Cause]:
    """Causes are one if they shrank to the same lengths, with the same wrong keys."""
    by_outcome: dict[object, Cause] = {}
    for number, cause in enumerate(causes):
        keys = cause.failure.diagnosis.keys
        lengths = tuple((seq.cached, seq.rows) for seq in cause.case.seqs)
        outcome = (lengths, cause.case.needs, keys.missed, keys.extra) if keys and keys.wrong else number
        first = by_outcome.setdefault(outcome, cause)
        if first is not cause:
            first.cases += cause.cases
            first.failing_nearby += cause.failing_nearby
            first.passing_nearby += cause.passing_nearby
    return list(by_outcome.values())
