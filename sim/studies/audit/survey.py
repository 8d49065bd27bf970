"""A quick first pass over a recording. It finds malformed lines, and sizes the replay before any of it is done."""

from dataclasses import dataclass, field

from sim.core import limits
from sim.core.errors import InputError
from sim.studies.audit.recording import Pool, Recording, Seq, Step

MAX_LENGTH = 262_144  # tokens of one request
MAX_STEP_ROWS = 2 * MAX_LENGTH
MAX_REQUESTS = 1_000_000
_SLOT_BYTES = 430  # the embedded model's keys and values, and the ledger's entry
_TOKEN_BYTES = 24  # of a request that has not finished

# Rough CPU seconds, for the kernels and the reference together.
_STEP_S = 6e-4
_SEQ_S = 2e-4
_ROW_S = 2e-5
_KEY_S = 2e-7  # for each key that a sequence reads
_PAIR_S = 1e-8  # for each query and key


@dataclass
class Survey:
    steps: int = 0
    rows: int = 0
    table_entries: int = 0
    seconds: float = 0.0
    blocks: set[int] = field(default_factory=set)  # those of the pool that are read or written


def survey(recording: Recording, max_minutes: float) -> Survey:
    surveyor = _Surveyor(recording, max_minutes)
    for step in recording.steps():
        surveyor.add(step)
    if not surveyor.found.rows:
        raise InputError(f"{recording.path}: no step has any rows in seqs. Record the engine while it serves requests.")
    return surveyor.found


def _blocks_used(seq: Seq, pool: Pool) -> list[int]:
    written = [slot // pool.block_size for slot in seq.slot_mapping or ()]
    return seq.block_table[: pool.blocks_for(seq.end)] + written


class _Surveyor:
    def __init__(self, recording: Recording, max_minutes: float) -> None:
        self._recording = recording
        self._max_minutes = max_minutes
        self.found = Survey()
        self._lengths: dict[str, int] = {}  # by request; 0 once it has finished
        self._live_tokens = 0

    def add(self, step: Step) -> None:
        found = self.found
        pool = self._recording.pool
        found.steps += 1
        found.seconds += _STEP_S
        used = {slot // pool.block_size for slot in step.padding_slots}
        for place, seq in enumerate(step.seqs):
            if seq.prompt_token_ids is None and str(seq.request) not in self._lengths:
                raise self._recording.malformed(step.line, f"seqs[{place}].prompt_token_ids", "is missing")
            self._add_seq(step, seq)
            used.update(_blocks_used(seq, pool))
        found.blocks.update(block for block in used - found.blocks if 0 <= block < pool.num_blocks)
        for name in self._lengths.keys() & set(map(str, step.finished)):
            self._live_tokens -= self._lengths[name]
            self._lengths[name] = 0
        self._check_limits(step)

    def _add_seq(self, step: Step, seq: Seq) -> None:
        rows = len(seq.token_ids)
        # A start far past the table is a finding, and is not replayed.
        keys = min(seq.end, len(seq.block_table) * self._recording.pool.block_size + rows)
        length = max(keys, len(seq.prompt_token_ids or ()))
        if length > MAX_LENGTH:
            raise self._refusal(step, f"a request has {length:,} tokens, over the limit of {MAX_LENGTH:,}")
        name = str(seq.request)
        before = self._lengths.get(name, 0)
        after = self._lengths[name] = max(before, length)
        self._live_tokens += after - before
        pairs = rows * (keys - rows / 2) + (after**2 - before**2) / 2
        self.found.rows += rows
        self.found.table_entries += len(seq.block_table) + 8
        self.found.seconds += _SEQ_S + rows * _ROW_S + keys * _KEY_S + pairs * _PAIR_S

    def _check_limits(self, step: Step) -> None:
        found = self.found
        rows = sum(len(seq.token_ids) for seq in step.seqs) + len(step.padding_slots)
        size = len(found.blocks) * self._recording.pool.block_size * _SLOT_BYTES + self._live_tokens * _TOKEN_BYTES
        if rows > MAX_STEP_ROWS:
            raise self._refusal(step, f"the step has {rows:,} rows, over the limit of {MAX_STEP_ROWS:,}")
        if len(self._lengths) > MAX_REQUESTS:
            raise self._refusal(step, f"the recording passes the limit of {MAX_REQUESTS:,} requests")
        if size > limits.NUMERIC_BYTES:
            raise self._refusal(
                step, f"the blocks and tokens in use pass the limit of {limits.NUMERIC_BYTES >> 30} GiB"
            )
        if found.seconds > 60 * self._max_minutes:
            problem = f"the replay would take more than numerics.max_minutes ({self._max_minutes:g})"
            raise self._refusal(step, problem, ", or raise that key with --set")

    def _refusal(self, step: Step, problem: str, other_cure: str = "") -> InputError:
        place = f"{self._recording.path}, line {step.line}"
        return InputError(f"{place}: {problem}. Audit only the lines before this one{other_cure}.")
