"""The records of a plan's `summary.json`."""

from typing import Literal, NotRequired, TypedDict

from sim.assembly.standing import Standing
from sim.io.documents import Document, Overrides
from sim.studies.parallel.tasks import WorstMinute
from sim.studies.search.launch import Launch

Verdict = Literal["meets", "misses", "within the model's error"]


class HighestLoad(TypedDict):
    load: float
    unit: Literal["clients", "requests/s"]
    times_given: float | None  # the load over the scenario's own
    too_few_requests: bool  # no load that was tried missed the SLO
    overloaded: bool


class ChoiceFigures(TypedDict, total=False):
    """A choice that cannot run has none of these."""

    cost_per_million_output_tokens: float | None
    p99_ttft_ms: float | None
    p99_tpot_ms: float | None
    p99_e2el_ms: float | None
    output_throughput: float
    slo_attainment: float | None
    limited_by: str
    standing: Standing
    notes: list[str]
    worst_minute: WorstMinute
    blocking_bound: str | None


class ChoiceSummary(ChoiceFigures):
    settings: Overrides
    cards: int
    price_per_hour: float | None
    verdict: Verdict
    why: str | None  # it misses
    highest_load: NotRequired[HighestLoad | None]  # of today's choice and the proposed one
    fresh_seed_attainment: NotRequired[list[float]]  # of the proposed one


class Search(TypedDict):
    """What every plan has, whatever it found."""

    format_version: int
    kind: Literal["plan"]
    slo: Document  # the scenario's section
    points: int
    search_runs: int
    failed_on_fresh_seeds: list[Overrides]
    today: ChoiceSummary


class Proposal(Search, Launch):
    verdict: Verdict
    proposed: ChoiceSummary
    one_replica_fewer: ChoiceSummary | None
    assumptions: list[str]


class NoProposal(Search):
    verdict: Literal["misses"]
    proposed: None
    nearest: ChoiceSummary
    assumptions: list[str]


PlanSummary = Proposal | NoProposal
