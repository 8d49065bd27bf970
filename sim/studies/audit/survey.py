"""A quick first pass over a recording. It finds malformed lines, and sizes the replay before any of it is done."""

from dataclasses import dataclass, field

from sim.core import limits
from sim.core.errors import InputError, log
from sim.studies.audit.recording import Pool, Recording, Seq

_WARN_MINUTES = 5

_SLOT_BYTES = 430  # the embedded model's keys and values, and the ledger's entry
_REQUEST_BYTES = 1000
_TOKEN_BYTES = 24
_ROW_BYTES = 6000  # while its step runs

# Rough CPU seconds, for the kernels and the reference together.
_STEP_S = 6e-4
_SEQ_S = 2e-4
_ROW_S = 2e-5
_KEY_S = 2e-7  # for each key that a sequence reads
_PAIR_S = 1e-8  # for each query and key


@dataclass
class Survey:
    steps: int = 0
    table_entries: int = 0
    seconds: float = 0.0
    blocks: set[int] = field(default_factory=set)  # those of the pool that are read or written
    lengths: dict[str, int] = field(default_factory=dict)  # by request
    tokens: int = 0  # their sum

    def add(self, seq: Seq, pool: Pool) -> None:
        rows = len(seq.token_ids)
        table = seq.blocks(pool)
        written = [slot // pool.block_size for slot in seq.slot_mapping or ()]
        self.blocks.update(block for block in {*table, *written} - self.blocks if 0 <= block < pool.num_blocks)
        self.table_entries += len(table) + 8

        keys = min(seq.end, len(table) * pool.block_size)  # rows past the table are a finding, and do not run
        before = self.lengths.get(str(seq.request), 0)
        after = self.lengths[str(seq.request)] = max(before, keys, len(seq.prompt_token_ids or ()))
        self.tokens += after - before
        pairs = rows * max(keys - rows / 2, 0) + (after**2 - before**2) / 2
        self.seconds += _SEQ_S + rows * _ROW_S + keys * _KEY_S + pairs * _PAIR_S


def survey(recording: Recording, max_minutes: float) -> Survey:
    found = Survey()
    for step in recording.steps():
        found.steps += 1
        found.seconds += _STEP_S
        for seq in step.seqs:
            found.add(seq, recording.pool)
        size = len(found.blocks) * recording.pool.block_size * _SLOT_BYTES
        size += len(found.lengths) * _REQUEST_BYTES + found.tokens * _TOKEN_BYTES
        size += sum(len(seq.token_ids) for seq in step.seqs) * _ROW_BYTES
        refusal = f"{recording.path}, line {step.line}: by this line, the replay would"
        fix = "Audit only the lines before it"
        if size > limits.NUMERIC_BYTES:
            raise InputError(f"{refusal} pass the limit of {limits.NUMERIC_BYTES >> 30} GiB. {fix}.")
        if found.seconds > 60 * max_minutes:
            raise InputError(f"{refusal} take over {max_minutes:g} minutes. {fix}, or raise numerics.max_minutes.")
    if not found.lengths:
        raise InputError(f"{recording.path}: no step has any seqs. Record the engine while it serves requests.")
    if found.seconds > 60 * _WARN_MINUTES:
        log.warning(f"{recording.path}: the replay will take about {found.seconds / 60:.0f} minutes.")
    return found
