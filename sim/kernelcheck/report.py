"""What `check-kernel` found, as `--json` prints it."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import dropwhile
from pathlib import Path
from typing import Literal, TypedDict

from sim.kernelcheck.case import Case, Seq
from sim.kernelcheck.causes import Cause
from sim.kernelcheck.check import Outcome
from sim.kernelcheck.keys_seen import KeysSeen
from sim.kernelcheck.options import FEATURES, KEYWORDS, Abilities
from sim.kernelcheck.reproducer import file_names
from sim.kernelcheck.traits import main_traits


class SequenceReport(TypedDict):
    kind: Literal["prefill", "decode"]
    slot: int
    cached: int
    rows: int
    blocks: tuple[int, ...]


class FailureReport(TypedDict):
    kind: str
    message: str
    case: str
    q_heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    blocks: int
    unused_slots_hold: str
    sequences: list[SequenceReport]
    batch: str  # the paths of the reproducer's two files
    test: str
    settings: dict[str, float | str]  # those of the smallest batch that are outside the plain contract
    wrong_rows: tuple[int, ...]  # of that batch
    wrong_heads: tuple[int, ...]
    wrong_dims: tuple[int, ...]
    wrong_values: int
    values: int
    largest_error: float
    slips: tuple[str, ...]  # known ones that give the same output
    cases_with_slips: int  # 0 if they fit only the smallest batch
    keys: dict[str, object] | None  # the fields of `KeysSeen`
    wider: dict[str, object] | None  # the same with its sizes, for a batch in which more keys are wrong
    shared: list[str]  # what the failing cases have, and passing ones lack
    passing_alike: int  # cases that passed, and have all of that
    cases: list[str]  # that failed for this cause


class CaseReport(TypedDict):
    case: str
    cause: int | None  # of its failure, from 1
    q_heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    scheduled: bool  # a scheduler built it
    prefills: int
    decodes: int
    rows: int
    wrong_rows: int
    longest: int  # of their contexts
    settings: dict[str, float | str]


class TraitReport(TypedDict):
    trait: str
    cases: int  # that ran, and have it
    failed: int


class KernelReport(TypedDict):
    passed: bool
    cases: int
    cases_passed: int
    skipped: int
    op: str
    rope: str
    dtype: str
    convention: str
    tensors: str
    device: str
    largest_pool: int
    tolerance_used: float  # the largest error of a case that passed, as a share of what is allowed
    closest_case: str  # the one with that error
    source: str
    quick: bool
    covered: list[str]  # the features and keywords that were tested
    not_covered: list[str]  # those that were asked for and could not be
    not_asked: list[str]
    untested_keywords: list[str]  # those of `not_asked` that the kernel takes
    failure: FailureReport | None  # the first of `causes`
    causes: list[FailureReport]


def kernel_report(
    abilities: Abilities, cases: Sequence[Case], skipped: int, quick: bool, outcome: Outcome, folder: Path
) -> KernelReport:
    options = abilities.options
    causes = [_failure_report(cause, folder, number) for number, cause in enumerate(outcome.causes, 1)]
    covered = {name for case in cases for name in case.needs}
    if outcome.not_run:
        covered.discard("big-pool")
    asked = [name for feature in options.features or () for name in (KEYWORDS if feature == "keywords" else [feature])]
    return KernelReport(
        passed=not causes,
        cases=len(cases) - len(outcome.not_run),
        cases_passed=len(outcome.passed),
        skipped=skipped,
        op=options.op,
        rope=options.rope,
        dtype=options.dtype,
        convention=options.convention,
        tensors=options.tensors,
        device=options.device,
        largest_pool=max(case.blocks for case in cases),
        tolerance_used=outcome.tolerance_used,
        closest_case=outcome.closest_case,
        source=abilities.source,
        quick=quick,
        covered=[name for name in (*KEYWORDS, *FEATURES) if name in covered],
        not_covered=[name for name in asked if name not in covered],
        not_asked=[name for name in (*KEYWORDS, *FEATURES) if name not in {*covered, *asked, "keywords"}],
        untested_keywords=[name for name in KEYWORDS if name in abilities.supported - abilities.tested],
        failure=next(iter(causes), None),
        causes=causes,
    )


def case_reports(outcome: Outcome) -> list[CaseReport]:
    """Every case that ran, failures first."""
    failed = [(case, number) for number, cause in enumerate(outcome.causes, 1) for case in cause.cases]
    return [
        CaseReport(
            case=case.id,
            cause=cause,
            q_heads=case.q_heads,
            kv_heads=case.kv_heads,
            head_dim=case.head_dim,
            block_size=case.block_size,
            scheduled=case.is_scheduled,
            prefills=sum(seq.prefill for seq in case.seqs),
            decodes=sum(not seq.prefill for seq in case.seqs),
            rows=sum(seq.rows for seq in case.seqs),
            wrong_rows=outcome.wrong_rows.get(case.id, 0),
            longest=case.longest,
            settings=_settings(case),
        )
        for case, cause in [*failed, *((case, None) for case in outcome.passed)]
    ]


def trait_reports(outcome: Outcome) -> list[TraitReport]:
    failed = [main_traits(case) for cause in outcome.causes for case in cause.cases]
    ran = failed + [main_traits(case) for case in outcome.passed]
    return [
        TraitReport(trait=name, cases=sum(has[name] for has in ran), failed=sum(has[name] for has in failed))
        for name in ran[0]
    ]


def _settings(case: Case) -> dict[str, float | str]:
    """The fields of `Case` from `window` on, where they are not at their defaults."""
    harder = dropwhile(lambda field: field.name != "window", fields(Case))
    return {field.name: value for field in harder if (value := getattr(case, field.name)) != field.default}


def _failure_report(cause: Cause, folder: Path, number: int) -> FailureReport:
    case, failure = cause.case, cause.failure
    batch_name, test_name = file_names(number)
    return FailureReport(
        kind=failure.kind,
        message=failure.message,
        case=case.id,
        q_heads=case.q_heads,
        kv_heads=case.kv_heads,
        head_dim=case.head_dim,
        block_size=case.block_size,
        blocks=case.blocks,
        unused_slots_hold="NaN" if case.nan_poison else "large numbers",
        sequences=[_sequence_report(seq) for seq in case.seqs],
        batch=str(folder / batch_name),
        test=str(folder / test_name),
        settings=_settings(case),
        wrong_rows=failure.diagnosis.rows,
        wrong_heads=failure.diagnosis.heads,
        wrong_dims=failure.diagnosis.dims,
        wrong_values=failure.diagnosis.wrong_values,
        values=failure.diagnosis.values,
        largest_error=failure.diagnosis.largest_error,
        slips=cause.likely_slips,
        cases_with_slips=cause.cases_with_slips,
        keys=failure.diagnosis.keys._asdict() if failure.diagnosis.keys else None,
        wider=_wider_report(*cause.wider) if cause.wider else None,
        shared=cause.shared,
        passing_alike=cause.passing_alike,
        cases=[case.id for case in cause.cases],
    )


def _wider_report(case: Case, keys: KeysSeen) -> dict[str, object]:
    (seq,) = case.seqs
    return {"cached": seq.cached, "rows": seq.rows, "window": case.window, **keys._asdict()}


def _sequence_report(seq: Seq) -> SequenceReport:
    return SequenceReport(
        kind="prefill" if seq.prefill else "decode", slot=seq.slot, cached=seq.cached, rows=seq.rows, blocks=seq.table
    )
