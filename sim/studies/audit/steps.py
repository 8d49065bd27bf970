"""Counts a recording's steps, and keeps a bounded sample of them for the step inspector."""

from sim.checks.findings import LISTED_FINDINGS
from sim.io.documents import Document
from sim.studies.audit.recording import Pool, Step
from sim.studies.audit.requests import Request
from sim.studies.audit.survey import Survey

_SAMPLED_STEPS = 1000
_SAMPLED_TABLE_ENTRIES = 1_000_000


class StepLog:
    def __init__(self, pool: Pool, survey: Survey) -> None:
        self._pool = pool
        self._stride = max(survey.steps // _SAMPLED_STEPS, survey.table_entries // _SAMPLED_TABLE_ENTRIES) + 1
        self._failing_steps = 0
        self.sample: dict[int, Document] = {}  # as `record.json` has them, with recorded ids and no times
        self.tables: dict[tuple[int, ...], int] = {}
        self.mixed_steps = 0
        self.peak_prefills = 0
        self.peak_blocks = 0  # that one step reads

    def add(self, step: Step, requests: list[Request], failing: bool) -> None:
        prefills = [seq.start < len(request.prompt) for request, seq in zip(requests, step.seqs)]
        tables = [tuple(seq.blocks(self._pool)) for seq in step.seqs]
        blocks: set[int] = set().union(*tables)
        if any(prefills) and not all(prefills):
            self.mixed_steps += 1
        self.peak_prefills = max(self.peak_prefills, sum(prefills))
        self.peak_blocks = max(self.peak_blocks, len(blocks))
        if failing:
            self._failing_steps += 1
        if step.number % self._stride and not (failing and self._failing_steps <= LISTED_FINDINGS):
            return
        self.sample[step.number] = {
            "replica": 0,
            "step": step.number,
            "count": 1,
            "start_ns": 0,
            "end_ns": 0,
            "limit": "none",
            "preempted": step.preempted,
            "other_decoders": 0,
            "pieces": [
                (seq.request, int(prefill), seq.start, len(seq.token_ids), self._table_number(table))
                for seq, prefill, table in zip(step.seqs, prefills, tables)
            ],
            "caches": {"base": self._pool.num_blocks},
            "out_of_range": {"base": sorted(block for block in blocks if not 0 <= block < self._pool.num_blocks)},
        }

    def _table_number(self, table: tuple[int, ...]) -> int:
        return self.tables.setdefault(table, len(self.tables))
