"""A run's figures, named and defined as `vllm bench serve` has them."""

import math
from collections import Counter
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, TypedDict

import numpy as np

from sim.assembly.simulation import Simulation
from sim.assembly.standing import Standing
from sim.checks.findings import LISTED_FINDINGS, ListedFinding, first_of_each
from sim.core.records import Limit
from sim.core.settings import Role
from sim.cost.memory import Breakdown
from sim.engine.gaps import Gaps
from sim.engine.step_log import StepLog
from sim.results.interval import PredictionInterval, prediction_interval
from sim.results.latencies import Latencies, Statistics, statistics
from sim.results.slowdown import attainment_interval
from sim.results.time_shares import time_shares
from sim.results.turns import TurnSummary, by_turn
from sim.scheduling.base import SchedulerBase

if TYPE_CHECKING:
    from sim.checks.checker import Correctness

FORMAT_VERSION = 1


class LatencyFigures(TypedDict):
    mean_ttft_ms: float | None
    median_ttft_ms: float | None
    std_ttft_ms: float | None
    p90_ttft_ms: float | None
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None
    median_tpot_ms: float | None
    std_tpot_ms: float | None
    p90_tpot_ms: float | None
    p99_tpot_ms: float | None
    mean_itl_ms: float | None
    median_itl_ms: float | None
    std_itl_ms: float | None
    p90_itl_ms: float | None
    p99_itl_ms: float | None
    mean_e2el_ms: float | None
    median_e2el_ms: float | None
    std_e2el_ms: float | None
    p90_e2el_ms: float | None
    p99_e2el_ms: float | None
    mean_queue_ms: float | None


class Acceptance(TypedDict):
    """Each is None if nothing was drafted."""

    spec_decode_acceptance_rate: float | None  # in percent
    spec_decode_acceptance_length: float | None
    spec_decode_per_position_acceptance_rates: list[float] | None
    fastdeploy_accept_ratio: float | None
    fastdeploy_accept_ratio_per_head: list[float] | None


class ReplicaSummary(TypedDict):
    replica: int
    role: Role
    hardware: str
    cards: int
    num_gpu_blocks: int
    completed: int
    output_throughput: float
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None
    prefix_cache_hit_rate: float
    busy: float  # the share of the run's duration in which it had a batch in flight
    steps: int
    mixed_steps: int
    preemptions: int


class Summary(LatencyFigures, Acceptance):
    """A run's `summary.json`."""

    format_version: int
    kind: Literal["run"]
    mode: str
    served_model: str
    parameters: int  # of its language model, without draft layers or a vision tower
    precision: str
    kv_cache_dtype: str
    weights_gb: float  # on one GPU
    kv_bytes_per_token: float  # on one GPU, once past every window
    memory_gb: Breakdown
    numeric_model: str | None
    hardware: str
    scheduler: str
    cards: int
    completed: int
    rejected: int
    aborted: int
    duration: float  # in seconds
    total_input_tokens: int
    total_output_tokens: int
    request_throughput: float
    output_throughput: float
    total_token_throughput: float
    request_goodput: float | None  # None without an SLO
    slo_attainment: float | None
    slo_attainment_interval: list[float] | None
    steps: int
    mixed_steps: int
    peak_prefills_per_step: int
    preemptions: int
    num_gpu_blocks: int
    profile_blocks: int
    peak_used_blocks: int
    peak_window_blocks: int | None  # of the numeric model's window layer, if it has one
    prefix_cache_hit_rate: float
    cpu_cache_hit_rate: float  # included in `prefix_cache_hit_rate`
    limited_by: str
    overloaded: bool
    limit_shares: dict[str, float]
    time_shares: dict[str, float]
    standing: Standing
    prediction_interval: PredictionInterval
    rejections: dict[str, int]  # by reason
    notes: list[str]
    turns: list[TurnSummary]  # empty without sessions
    replicas: list[ReplicaSummary]  # empty if there is only one
    engine_findings: list[ListedFinding]  # in timing mode
    correctness: "Correctness | None"  # in numeric mode


def summarise(run: Simulation, latencies: Latencies) -> Summary:
    setup = run.setup
    scenario = setup.scenario
    deployment = setup.deployment
    logs = [engine.log for engine in run.engines]
    roles = [engine.replica.settings.role for engine in run.engines]
    done = latencies.completed
    completed = int(done.sum())
    aborted = int(latencies.aborted.sum())
    prompt = int(latencies.input_len[done].sum())
    output = int(latencies.output_len[done].sum())
    duration = int(latencies.end_ns[done].max() - latencies.sent_ns.min()) / 1e9 if completed else 0.0
    rate = 1 / duration if duration else 0.0
    good = int(latencies.meets_slo.sum())
    judged = int(latencies.judged.sum())
    has_slo = bool(scenario.slo.bounds)
    limit_ns = {limit.name.lower(): sum(log.limit_ns[limit] for log in logs) for limit in Limit}
    busy_ns = sum(limit_ns.values())
    held_back = {name: ns for name, ns in limit_ns.items() if name != "none" and ns > 0.05 * busy_ns}
    stalled = any(finding.check == "progress" for finding in run.findings)
    overloaded = _overloaded(run, latencies)
    longest = int((latencies.input_len + latencies.output_len)[done].max(initial=0))
    notes = [*run.notes, *setup.cost.notes(max(log.peak_decoders for log in logs), longest)]
    figures = _latency_figures(latencies, run.gaps)
    cpu_cached_tokens = sum(r.cpu_cached_tokens for r in run.requests if r.loaded and r.completed)
    if overloaded:
        notes.append("Overloaded: the queue grew without bound, so latencies grow with the length of the workload.")
    if _stores_outrun_the_link(run, duration):
        notes.append("The link to host memory could not carry all the evicted KV, so real hits there would be fewer.")
    means = [figures["mean_ttft_ms"], figures["mean_tpot_ms"]]
    interval = prediction_interval(run, latencies, figures["mean_ttft_ms"], figures["mean_tpot_ms"])
    slo_interval = attainment_interval(latencies, scenario.slo, interval, means) if has_slo and judged else None
    return {
        "format_version": FORMAT_VERSION,
        "kind": "run",
        "mode": scenario.mode,
        "served_model": deployment.model.name,
        "parameters": deployment.model.language_params,
        "precision": deployment.precision,
        "kv_cache_dtype": deployment.kv_cache_dtype,
        "weights_gb": setup.pool.weights_gb,
        "kv_bytes_per_token": setup.pool.kv_bytes_per_token,
        "memory_gb": setup.pool.memory,
        "numeric_model": run.numeric.model.name if run.numeric else None,
        "hardware": deployment.hardware.name,
        "scheduler": cls.__name__ if (cls := setup.classes.any_scheduler) else scenario.engine.scheduler,
        "cards": sum(setup.for_role(role).deployment.cards_per_engine for role in roles),
        "completed": completed,
        "rejected": len(done) - completed - aborted,
        "aborted": aborted,
        "duration": duration,
        "total_input_tokens": prompt,
        "total_output_tokens": output,
        "request_throughput": completed * rate,
        "output_throughput": output * rate,
        "total_token_throughput": (prompt + output) * rate,
        "request_goodput": good * rate if has_slo else None,
        "slo_attainment": good / judged if has_slo and judged else None,
        "slo_attainment_interval": slo_interval,
        **figures,
        **_acceptance(
            [log for log, role in zip(logs, roles) if role != "prefill"], scenario.engine.scheduler == "fastdeploy"
        ),
        "steps": sum(log.steps for log in logs),
        "mixed_steps": sum(log.mixed_steps for log in logs),
        "peak_prefills_per_step": max(log.peak_prefills for log in logs),
        "preemptions": sum(log.preemptions for log in logs),
        "num_gpu_blocks": setup.blocks,
        "profile_blocks": setup.profile_blocks,
        "peak_used_blocks": max(log.peak_blocks for log, role in zip(logs, roles) if setup.for_role(role) is setup),
        "peak_window_blocks": run.numeric.peak_window_blocks if run.numeric else None,
        "prefix_cache_hit_rate": int(latencies.cached_tokens[done].sum()) / max(prompt, 1),
        "cpu_cache_hit_rate": cpu_cached_tokens / max(prompt, 1),
        "limited_by": "stall" if stalled else max(held_back, key=held_back.__getitem__, default="none"),
        "overloaded": overloaded,
        "limit_shares": {name: ns / max(busy_ns, 1) for name, ns in limit_ns.items()},
        "time_shares": time_shares(run),
        "standing": setup.standing,
        "prediction_interval": interval,
        "rejections": dict(
            Counter(request.reason for request in run.requests if request.reason and not request.aborted)
        ),
        "notes": notes,
        "turns": by_turn(run.requests, latencies),
        "replicas": _replicas(run, latencies, rate) if len(logs) > 1 else [],
        "engine_findings": [] if run.numeric else [f.listed() for f in first_of_each(run.findings)[:LISTED_FINDINGS]],
        "correctness": run.correctness,
    }


def findings_of(summary: Summary) -> list[ListedFinding]:
    """The run's findings in either mode, earliest first."""
    checks = summary.get("correctness")
    return list((checks and checks.get("findings")) or summary.get("engine_findings") or [])


def passed(summary: Summary) -> bool:
    return not findings_of(summary)


def figure_of(summary: Summary, name: str) -> float | None:
    """A number whose name is known only at run time, such as one that a measurement gives."""
    value = dict(summary)[name]
    assert value is None or isinstance(value, int | float), name
    return value


def _latency_figures(latencies: Latencies, gaps: Gaps) -> LatencyFigures:
    ttft = statistics(latencies.ms["ttft_ms"])
    tpot = statistics(latencies.ms["tpot_ms"])
    itl = _gap_statistics(gaps)
    e2el = statistics(latencies.ms["e2el_ms"])
    return LatencyFigures(
        mean_ttft_ms=ttft.mean,
        median_ttft_ms=ttft.median,
        std_ttft_ms=ttft.std,
        p90_ttft_ms=ttft.p90,
        p99_ttft_ms=ttft.p99,
        mean_tpot_ms=tpot.mean,
        median_tpot_ms=tpot.median,
        std_tpot_ms=tpot.std,
        p90_tpot_ms=tpot.p90,
        p99_tpot_ms=tpot.p99,
        mean_itl_ms=itl.mean,
        median_itl_ms=itl.median,
        std_itl_ms=itl.std,
        p90_itl_ms=itl.p90,
        p99_itl_ms=itl.p99,
        mean_e2el_ms=e2el.mean,
        median_e2el_ms=e2el.median,
        std_e2el_ms=e2el.std,
        p90_e2el_ms=e2el.p90,
        p99_e2el_ms=e2el.p99,
        mean_queue_ms=statistics(latencies.ms["queue_ms"]).mean,
    )


def _gap_statistics(gaps: Gaps) -> Statistics:
    if not gaps.count:
        return Statistics()
    return Statistics(
        mean=gaps.total / gaps.count / 1e6,
        median=gaps.percentile_ns(50) / 1e6,
        std=math.sqrt(gaps.count * gaps.squares - gaps.total**2) / gaps.count / 1e6,
        p90=gaps.percentile_ns(90) / 1e6,
        p99=gaps.percentile_ns(99) / 1e6,
    )


def _acceptance(logs: list[StepLog], is_fastdeploy: bool) -> Acceptance:
    by_accepted = np.sum([log.rounds_by_accepted for log in logs], 0)
    reaching = by_accepted[::-1].cumsum()[::-1].tolist()  # rounds with at least this many accepted
    rounds = reaching[0]
    accepted = sum(reaching[1:])
    drafted = sum(log.drafted for log in logs)
    logged = rounds and is_fastdeploy
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted if rounds else None,
        "spec_decode_acceptance_length": 1 + accepted / rounds if rounds else None,
        "spec_decode_per_position_acceptance_rates": [n / rounds for n in reaching[1:]] if rounds else None,
        "fastdeploy_accept_ratio": accepted / (rounds + accepted) if logged else None,
        "fastdeploy_accept_ratio_per_head": [b / a if a else 0.0 for a, b in pairwise(reaching)] if logged else None,
    }


def _overloaded(run: Simulation, latencies: Latencies) -> bool:
    """In an open loop, the wait rises through every quarter of the arrivals, by over 5% of their span."""
    done = latencies.completed
    waits, sent_ms = (latencies.ms["frontend_ms"] + latencies.ms["queue_ms"])[done], latencies.sent_ns[done] / 1e6
    in_order = sent_ms.argsort(kind="stable")
    waits, sent_ms = waits[in_order], sent_ms[in_order]
    if run.workload.max_concurrency or len(waits) < 16 or sent_ms[0] == sent_ms[-1]:
        return False
    means = [quarter.mean() for quarter in np.array_split(waits, 4)]
    return all(a < b for a, b in pairwise(means)) and bool(means[-1] - means[0] > 0.05 * (sent_ms[-1] - sent_ms[0]))


def _stores_outrun_the_link(run: Simulation, duration: float) -> bool:
    """Stores take no time in the simulation, as engines make them in the background."""
    for replica, _, _ in run.engines:
        if isinstance(scheduler := replica.parts.scheduler, SchedulerBase):
            deployment = run.setup.for_role(replica.settings.role).deployment
            stored_gb = scheduler.stored_blocks * replica.settings.block_size * deployment.stored_bytes_per_token / 1e9
            if stored_gb > duration * deployment.cards_per_engine * deployment.hardware.host_link_gb_s > 0:
                return True
    return False


def _replicas(run: Simulation, latencies: Latencies, rate: float) -> list[ReplicaSummary]:
    rows: list[ReplicaSummary] = []
    completed = np.flatnonzero(latencies.completed)
    by_replica = completed[latencies.replica[completed].argsort(kind="stable")]
    firsts = latencies.replica[by_replica].searchsorted(np.arange(1, len(run.engines)))
    for (replica, log, _), own in zip(run.engines, np.split(by_replica, firsts)):
        deployment = run.setup.for_role(replica.settings.role).deployment
        rows.append(
            {
                "replica": replica.index,
                "role": replica.settings.role,
                "hardware": deployment.hardware.name,
                "cards": deployment.cards_per_engine,
                "num_gpu_blocks": replica.settings.num_blocks,
                "completed": len(own),
                "output_throughput": int(latencies.output_len[own].sum()) * rate,
                "p99_ttft_ms": statistics(latencies.ms["ttft_ms"][own]).p99,
                "mean_tpot_ms": statistics(latencies.ms["tpot_ms"][own]).mean,
                "prefix_cache_hit_rate": int(latencies.cached_tokens[own].sum())
                / max(1, int(latencies.input_len[own].sum())),
                "busy": log.busy_ns / 1e9 * rate,
                "steps": log.steps,
                "mixed_steps": log.mixed_steps,
                "preemptions": log.preemptions,
            }
        )
    return rows
