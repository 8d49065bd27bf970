"""What a check reports."""

from dataclasses import dataclass
from typing import Any

from sim.executors.evidence import ForwardId

STAGES = ("scheduler", "vision", "base", "verify", "draft")


@dataclass(frozen=True)
class Finding:
    check: str
    stage: str
    replica: int
    step: int
    request: int | None
    message: str
    order: float  # of the forward that it belongs to, or between two
    layer: int | None = None
    kernel: str | None = None
    rows: tuple[int, ...] = ()  # of the packed batch
    positions: tuple[int, ...] = ()  # of those rows in the request

    @classmethod
    def in_forward(cls, forward: ForwardId, check: str, request: int | None, message: str, **more: Any) -> "Finding":
        stage = more.pop("stage", forward.stage)
        return cls(check, stage, forward.replica, forward.step, request, message, forward.order, **more)

    @property
    def rank(self) -> tuple[float, int]:
        return self.order, STAGES.index(self.stage)

    def summary(self) -> dict[str, Any]:
        names = ("check", "stage", "step", "request", "message", "replica")
        return {name: getattr(self, name) for name in names}
