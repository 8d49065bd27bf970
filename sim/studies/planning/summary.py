"""The records of a plan's `summary.json`."""

from typing import Literal, NotRequired, TypedDict

from sim.assembly.standing import Standing
from sim.io.documents import Document, Overrides
from sim.results.interval import PredictionInterval
from sim.studies.parallel.slo_detail import WorstMinute
from sim.studies.planning.launch.commands import Command
from sim.studies.planning.launch.files import Launch

Answer = Literal["meets", "may meet", "misses"]
"""The SLO holds at the bad end of the prediction interval, only at its middle, or not even there."""
Verdict = Literal["meets", "misses", "within the model's error"]
"""The SLO holds at both ends of the interval, at neither, or only at the good one."""


class HighestLoad(TypedDict):
    load: float
    unit: Literal["clients", "requests/s"]
    times_given: float | None  # the load over the scenario's own
    too_few_requests: bool  # no number of clients that was tried missed the SLO
    overloaded: bool  # never true; the key is kept for older readers
    capacity: float | None  # the requests a second above which the queue grows; None for a closed loop
    limited_by: Literal["slo", "capacity"]


class MissedAlone(TypedDict):
    """Requests that miss the SLO even with the deployment to themselves."""

    requests: int
    shortest_prompt: int
    longest_prompt: int
    bound: str  # that most of them miss


class ChoiceFigures(TypedDict, total=False):
    """A choice that cannot run has none of these."""

    cost_per_million_output_tokens: float | None
    cost_per_million_tokens: float | None  # prompts and outputs together
    gpu_hours_per_million_output_tokens: float | None
    hardware: str
    precision: str
    mean_ttft_ms: float | None
    mean_tpot_ms: float | None
    prediction_interval: PredictionInterval
    p99_ttft_ms: float | None
    p99_tpot_ms: float | None
    p99_e2el_ms: float | None
    output_throughput: float
    slo_attainment: float | None
    slo_attainment_interval: list[float]  # at the bad end of the prediction interval, and at the good one
    limited_by: str
    rejections: dict[str, int]  # by reason
    standing: Standing
    notes: list[str]
    worst_minute: WorstMinute
    blocking_bound: str | None
    missed_alone: MissedAlone | None


class ChoiceSummary(ChoiceFigures):
    settings: Overrides
    layout: str
    cards: int
    price_per_hour: float | None
    answer: Answer
    verdict: Verdict
    why: str | None  # it misses
    highest_load: NotRequired[HighestLoad | None]  # of today's choice, the proposed one and the safe one
    fresh_seed_attainment: NotRequired[list[float]]  # of the proposed one


class FrontierPoint(TypedDict):
    """A row of `frontier.csv`."""

    layout: str
    cards: int
    clients: int
    speed_per_user: float  # output tokens a second
    throughput_per_card: float
    mean_ttft_ms: float
    tpot_low_ms: float | None  # the prediction interval of the mean TPOT
    tpot_high_ms: float | None
    cost_per_million_output_tokens: float | None
    on_frontier: bool  # no layout has more throughput at this speed
    settings: Overrides


class Candidate(TypedDict):
    """A setting that the search had, at the size that decided its fate."""

    settings: Overrides
    layout: str
    cards: int
    price_per_hour: float | None
    why_lost: str


class Threshold(TypedDict):
    """A figure of the benchmark that decides whether the plan meets its SLO."""

    metric: str
    input_len: int  # of the benchmark that measures it
    predicted: float
    at_most: float


class Change(TypedDict):
    """A scenario key that the proposal sets to another value than today's."""

    key: str
    today: object
    proposed: object


class Findings(TypedDict):
    """What every plan has, whatever it found."""

    format_version: int
    kind: Literal["plan"]
    slo: Document  # the scenario's section
    points: int
    search_runs: int
    searched_keys: list[str]  # those of `plan.search`; none if it searched layouts
    failed_on_fresh_seeds: list[Overrides]
    not_sustained: list[Overrides]  # they meet the SLO only because the workload ends
    today: ChoiceSummary
    refused_today: list[str]  # why the real engine would not start with the settings as given
    frontier: list[FrontierPoint]
    candidates: list[Candidate]  # all but the chosen setting, the cheapest first
    assumptions: list[str]


class Proposal(Findings, Launch):
    answer: Answer
    verdict: Verdict
    proposed: ChoiceSummary
    changes: list[Change]
    one_replica_fewer: ChoiceSummary | None
    safe: ChoiceSummary | None  # the cheapest that meets the SLO, if the proposed one only may
    safe_commands: list[Command]  # that start it
    doubt: str | None  # what goes wrong at the bad end, if the proposed one only may meet the SLO
    to_measure: list[Threshold]
    benchmark: str  # a command line
    benchmark_note: str
    long_benchmark: str | None  # a second line, if the doubt is about far longer prompts
    long_benchmark_note: str | None
    benchmark_settings: Overrides  # on the proposed scenario, to simulate the benchmark


class NoProposal(Findings):
    answer: Literal["misses"]
    verdict: Literal["misses"]
    proposed: None
    nearest: ChoiceSummary


PlanSummary = Proposal | NoProposal
