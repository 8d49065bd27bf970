"""What a check reports."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypedDict

from sim.core.evidence import ForwardId
from sim.core.violations import Violation

STAGES = ("scheduler", "vision", "base", "verify", "draft")
LISTED_FINDINGS = 200
KEPT_FINDINGS = 10_000  # of one kind, by a server


class ListedFinding(TypedDict):
    """A finding as the summary has it."""

    check: str
    stage: str
    step: int
    request: int | None
    message: str
    replica: int


@dataclass(frozen=True)
class Finding:
    check: str
    stage: str
    replica: int
    step: int
    request: int | None
    message: str
    order: float = math.inf  # of the forward that it belongs to, or between two
    layer: int | None = None
    kernel: str | None = None
    rows: tuple[int, ...] = ()  # of the packed batch
    positions: tuple[int, ...] = ()  # of those rows in the request

    @classmethod
    def of(cls, violation: Violation, replica: int, step: int, stage: str = "scheduler") -> "Finding":
        return cls(violation.check, stage, replica, step, violation.request, violation.message)

    @classmethod
    def in_forward(
        cls,
        forward: ForwardId,
        check: str,
        request: int | None,
        message: str,
        *,
        kernel: str,
        stage: str | None = None,
        layer: int | None = None,
        rows: tuple[int, ...] = (),
        positions: tuple[int, ...] = (),
    ) -> "Finding":
        return cls(
            check=check,
            stage=stage or forward.stage,
            replica=forward.replica,
            step=forward.step,
            request=request,
            message=message,
            order=forward.order,
            layer=layer,
            kernel=kernel,
            rows=rows,
            positions=positions,
        )

    @property
    def rank(self) -> tuple[float, int]:
        return self.order, STAGES.index(self.stage)

    def listed(self) -> ListedFinding:
        return ListedFinding(
            check=self.check,
            stage=self.stage,
            step=self.step,
            request=self.request,
            message=self.message,
            replica=self.replica,
        )


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """A check is listed once for each stage and request."""
    firsts: dict[tuple[str, str, int | None], Finding] = {}
    for finding in findings:
        firsts.setdefault((finding.check, finding.stage, finding.request), finding)
    return list(firsts.values())
