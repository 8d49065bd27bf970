"""What a load generator recorded of one run, whichever tool it was."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from sim.io.documents import Document
from sim.workload.traces import cells


@dataclass
class Sent:
    """A request that succeeded. Its lengths are as the file has them, for the trace's reader to check."""

    number: int  # of its line, or its place in the file
    record: Document  # by plain names, for `workload.columns`
    input_len: Any
    output_len: Any
    start_ns: int | None
    end_ns: int | None
    ttft_ms: float | None
    tpot_ms: float | None  # without the first token
    e2e_ms: float | None
    session: str | None = None
    think_ns: int | None = None


@dataclass
class Totals:
    """All that is known of a run that does not list every request."""

    requests: int
    input_len: float  # means
    output_len: float
    rate: float | None  # requests a second
    figures: dict[str, float]


@dataclass
class Run:
    requests: list[Sent] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    warm_up: int = 0  # requests, also left out
    label: str = ""  # among the runs of one file
    model: str | None = None
    clients: int | None = None  # of a closed loop
    totals: Totals | None = None


def first_of(record: Document, *names: str) -> Any:
    """Releases of a tool differ in their names."""
    return next((record[name] for name in names if not cells.is_empty(record.get(name))), None)


def scaled(value: Any, factor: float = 1) -> float | None:
    """None unless it is a number above 0."""
    number = cells.number(value)
    return float(number) * factor if number is not None and 0 < number < 10**15 else None


def as_ns(value: Any, ns_per_unit: int) -> int | None:
    number: Decimal | None = cells.number(value)
    return None if number is None else round(number * ns_per_unit)


def settle_sessions(requests: list[Sent]) -> None:
    """A request alone is in no session. A later turn thinks for as long as its client waited."""
    members = defaultdict(list)
    for request in requests:
        if request.session is not None and request.start_ns is not None:
            members[request.session].append(request)
        request.session = None
    for name, turns in members.items():
        if len(turns) == 1:
            continue
        turns.sort(key=lambda turn: turn.start_ns or 0)
        for turn in turns:
            turn.session = name
        for before, turn in itertools.pairwise(turns):
            if before.end_ns is not None and turn.start_ns is not None:
                turn.think_ns = max(0, turn.start_ns - before.end_ns)
