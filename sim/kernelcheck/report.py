"""What `check-kernel` found, as `--json` prints it."""

from pathlib import Path
from typing import Literal, TypedDict

from sim.kernelcheck.case import Case, Seq
from sim.kernelcheck.child import Failure
from sim.kernelcheck.data import Options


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
    failure: FailureReport | None


def kernel_report(
    options: Options, cases: list[Case], cases_passed: int, skipped: int, failure: FailureReport | None
) -> KernelReport:
    return KernelReport(
        passed=failure is None,
        cases=len(cases),
        cases_passed=cases_passed,
        skipped=skipped,
        op=options.op,
        rope=options.rope,
        dtype=options.dtype,
        convention=options.convention,
        tensors=options.tensors,
        device=options.device,
        largest_pool=max(case.blocks for case in cases),
        failure=failure,
    )


def failure_report(case: Case, failure: Failure, reproducer: Path) -> FailureReport:
    kind, message = failure
    return FailureReport(
        kind=kind,
        message=message,
        case=case.id,
        q_heads=case.q_heads,
        kv_heads=case.kv_heads,
        head_dim=case.head_dim,
        block_size=case.block_size,
        blocks=case.blocks,
        unused_slots_hold="NaN" if case.nan_poison else "large numbers",
        sequences=[_sequence_report(seq) for seq in case.seqs],
        batch=str(reproducer / "batch.npz"),
        test=str(reproducer / "test_reproducer.py"),
    )


def _sequence_report(seq: Seq) -> SequenceReport:
    return SequenceReport(
        kind="prefill" if seq.prefill else "decode", slot=seq.slot, cached=seq.cached, rows=seq.rows, blocks=seq.table
    )
