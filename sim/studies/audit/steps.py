"""Counts a recording's steps, and keeps a bounded sample of them for the step inspector."""

from typing import TypedDict

from sim.checks.findings import LISTED_FINDINGS
from sim.studies.audit.recording import Pool, RequestId, Seq, Step
from sim.studies.audit.requests import Request
from sim.studies.audit.survey import Survey

_SAMPLED_STEPS = 1000
_SAMPLED_TABLE_ENTRIES = 1_000_000


class KeptStep(TypedDict):
    """A step of `record.json`. A recording has no times, so they are 0."""

    replica: int
    step: int
    line: int
    count: int
    start_ns: int
    end_ns: int
    limit: str
    preempted: list[RequestId]
    other_decoders: int
    pieces: list[tuple[RequestId, int, int, int, int]]  # request, 1 for a prefill, start, rows and table
    caches: dict[str, int]
    out_of_range: dict[str, list[int]]


class StepSample:
    def __init__(self, pool: Pool, survey: Survey) -> None:
        self._pool = pool
        self._stride = max(survey.steps // _SAMPLED_STEPS, survey.table_entries // _SAMPLED_TABLE_ENTRIES) + 1
        self._failing_kept = 0
        self.kept: dict[int, KeptStep] = {}
        self.tables: dict[tuple[int, ...], int] = {}
        self.mixed_steps = 0
        self.peak_prefills = 0
        self.peak_blocks = 0  # that one step reads

    def add(self, step: Step, listed: list[tuple[Request, Seq]], failing: bool) -> None:
        prefills = sum(_is_prefill(request, seq) for request, seq in listed)
        blocks = {block for _, seq in listed for block in self._used(seq)}
        self.mixed_steps += 0 < prefills < len(listed)
        self.peak_prefills = max(self.peak_prefills, prefills)
        self.peak_blocks = max(self.peak_blocks, len(blocks))
        self._failing_kept += failing
        if step.number % self._stride and not (failing and self._failing_kept <= LISTED_FINDINGS):
            return
        self.kept[step.number] = KeptStep(
            replica=0,
            step=step.number,
            line=step.line,
            count=1,
            start_ns=0,
            end_ns=0,
            limit="none",
            preempted=step.preempted,
            other_decoders=0,
            pieces=[
                (request.id, int(_is_prefill(request, seq)), seq.start, len(seq.token_ids), self._table_place(seq))
                for request, seq in listed
            ],
            caches={"base": self._pool.num_blocks},
            out_of_range={"base": sorted(block for block in blocks if not 0 <= block < self._pool.num_blocks)},
        )

    def _used(self, seq: Seq) -> list[int]:
        return seq.block_table[: self._pool.blocks_for(seq.end)]

    def _table_place(self, seq: Seq) -> int:
        return self.tables.setdefault(tuple(self._used(seq)), len(self.tables))


def _is_prefill(request: Request, seq: Seq) -> bool:
    return seq.start < max(request.input_len, len(request.text.prompt))
