"""`record.json`: the steps and the checks' evidence, for the dashboard and `explain`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np

from sim.assembly.simulation import Simulation
from sim.checks.blame import Blame, blame
from sim.checks.continuation import Continuations
from sim.checks.findings import LISTED_FINDINGS
from sim.core.evidence import Forward
from sim.core.records import Step
from sim.engine.notable_steps import Pause, Wanted
from sim.engine.stages import OTHER_RANKS, StageGraph, Wait
from sim.engine.step_log import SAMPLED_STEPS
from sim.results.layout import ClusterLayout, cluster_layout
from sim.results.summary import FORMAT_VERSION
from sim.workload.build import TraceSource

if TYPE_CHECKING:
    from sim.assembly.numeric_run import NumericRun

PieceRow = tuple[int, int, int, int, int | None]
"""(request, 1 for a prefill or 0 for a decode, start, rows, index of its table in `block_tables`)."""


class RecordedStep(TypedDict):
    replica: int
    step: int
    count: int
    start_ns: int
    end_ns: int
    critical_path: list[Wait]  # of the first of `count` steps
    limit: str
    preempted: Sequence[int]
    other_decoders: int
    pieces: list[PieceRow]
    caches: NotRequired[dict[str, int]]
    padding_rows: NotRequired[int]
    out_of_range: NotRequired[dict[str, list[int]]]
    notable: NotRequired[bool]  # a page that must drop steps drops these last


class RecordedCheck(TypedDict):
    request: int
    diverged: bool
    errors: list[tuple[int, int, float]]
    first_wrong_token: NotRequired[int]
    text: NotRequired[list[str]]  # before that token, the token, and the rest
    reference: NotRequired[list[str]]


class Record(TypedDict):
    format_version: int
    series: list[dict[str, list[int]]]
    series_thinned: bool
    acceptance_by_batch: list[list[int]]
    steps: list[RecordedStep]
    block_tables: list[Sequence[int]]
    checks: list[RecordedCheck]
    blame: Blame | None
    pauses: list[Pause]
    followed_requests: list[int]  # whose steps were kept
    wanted: Wanted
    can_repeat: bool  # its scenario gives the same steps again
    block_size: int
    logit_tolerance: float
    cluster_layout: ClusterLayout
    trace: TraceSource | None


def build_record(run: Simulation) -> Record:
    logs = [engine.log for engine in run.engines]
    if run.whole_run:
        run.whole_run.keep_steps(logs, run.notable, len(run.engines[0].replica.graph.names))
    by_batch: dict[int, list[int]] = {}
    for log in logs:
        for size, counts in log.by_batch.items():
            by_batch[size] = [a + b for a, b in zip(counts, by_batch.get(size, (0, 0)))]
    forwards: dict[tuple[int, int], list[Forward]] = {}
    for forward in run.numeric.checker.forwards if run.numeric else []:
        forwards.setdefault((forward.replica, forward.step), []).append(forward)
    tables: dict[tuple[int, ...], int] = {}  # a table lasts many steps, so each is stored once
    notable = {(step.replica, step.number): step for step in run.notable.steps}
    sample = [step for log in logs for step in log.sample]
    if run.numeric:
        notable |= _steps_with_findings(run.numeric)
    else:
        sample = sample[:: len(sample) // SAMPLED_STEPS + 1]
    steps = []
    for key, step in sorted((notable | {(step.replica, step.number): step for step in sample}).items()):
        steps.append(_recorded(step, run.engines[step.replica].replica.graph, forwards.get(key, []), tables))
        if key in notable:
            steps[-1]["notable"] = True
    return Record(
        format_version=FORMAT_VERSION,
        series=[log.series() for log in logs],
        series_thinned=any(log.thinned for log in logs),
        acceptance_by_batch=[[size, *counts] for size, counts in sorted(by_batch.items())],
        steps=steps,
        block_tables=list(tables),
        checks=_checks(run, run.numeric) if run.numeric else [],
        blame=_blame(run),
        pauses=run.notable.pauses,
        followed_requests=run.notable.requests,
        wanted=run.notable.wanted,
        can_repeat=not run.is_endless,
        logit_tolerance=run.setup.scenario.numerics.logit_tolerance,
        block_size=run.engines[0].replica.settings.block_size,
        cluster_layout=cluster_layout(run.setup),
        trace=run.workload.source,
    )


def _steps_with_findings(numeric: "NumericRun") -> dict[tuple[int, int], Step]:
    """Wrong logits are found only when their request has ended, so a server's sample may lack their steps."""
    places = {(finding.replica, finding.step) for finding in numeric.checker.findings[:LISTED_FINDINGS]}
    return {place: step for step in numeric.checker.steps if (place := (step.replica, step.number)) in places}


def _recorded(
    step: Step, graph: StageGraph, forwards: list[Forward], tables: dict[tuple[int, ...], int]
) -> RecordedStep:
    batch = step.batch
    recorded = RecordedStep(
        replica=step.replica,
        step=step.number,
        count=len(step.durations),
        start_ns=step.start_ns,
        end_ns=step.end_ns,
        critical_path=_critical_path(step, graph),
        limit=batch.limit.name.lower(),
        preempted=batch.preempted,
        other_decoders=batch.cohort.decoders if batch.cohort else 0,
        pieces=[
            (chunk.request, int(n < len(batch.prefills)), chunk.start, chunk.rows, None)
            for n, chunk in enumerate(batch.prefills + batch.decodes)
        ],
    )
    if forwards:
        recorded["pieces"] = [
            (piece.request, int(piece.prefill), piece.start, piece.rows, tables.setdefault(piece.table, len(tables)))
            for piece in forwards[0].pieces
        ]
        recorded["caches"] = {forward.stage: forward.cache_blocks for forward in forwards}
        if padding_rows := len(forwards[0].slots) - len(forwards[0].meant_slots):
            recorded["padding_rows"] = padding_rows
    for forward in forwards:
        if outside := {block for _, block in forward.stray_reads}:
            by_cache = recorded.setdefault("out_of_range", {})
            by_cache[forward.stage] = sorted(outside.union(by_cache.get(forward.stage, ())))
    return recorded


def _critical_path(step: Step, graph: StageGraph) -> list[Wait]:
    path = graph.critical_path(step.cost, step.scheduled_ns, step.previous_ends)
    if step.share:
        end_ns = step.start_ns + step.durations[0]
        if waited_ns := end_ns - step.scheduled_ns - sum(wait.ns for wait in path):
            path.append(Wait(OTHER_RANKS, waited_ns))
    return path


def _checks(run: Simulation, numeric: "NumericRun") -> list[RecordedCheck]:
    def around(tokens: list[int], at: int) -> list[str]:
        return [numeric.model.decode(part) for part in (tokens[:at], tokens[at : at + 1], tokens[at + 1 :])]

    continuations = Continuations(run.setup.scenario, numeric.model)
    earliest = {finding.request: n for n, finding in reversed(list(enumerate(numeric.checker.findings)))}
    checks = []
    for verdict in sorted(numeric.checker.verdicts.values(), key=lambda verdict: earliest.get(verdict.request, 0)):
        errors = [(replica, step, float(f"{error:.3g}")) for replica, step, error in verdict.errors]
        check = RecordedCheck(request=verdict.request, diverged=verdict.diverged, errors=errors)
        pairs = enumerate(zip(verdict.token_ids, verdict.reference_ids))
        if (first := next((n for n, (own, right) in pairs if own != right), None)) is not None:
            check["first_wrong_token"] = first
            check["text"] = around(verdict.token_ids, first)
            right = verdict.reference_ids[: first + 1]
            assert verdict.prompt is not None
            right += continuations.after(run.requests[verdict.request].spec, np.append(verdict.prompt, right))
            check["reference"] = around(right, first)
        checks.append(check)
    return sorted(checks, key=lambda check: check["request"])


def _blame(run: Simulation) -> Blame | None:
    if run.numeric is None or not run.numeric.checker.findings:
        return None
    settings = run.engines[0].replica.settings
    return blame(run.numeric.checker, run.workload.specs, settings.block_size, settings.num_speculative_tokens)
