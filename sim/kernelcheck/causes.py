"""Groups failing cases by their likely cause, and finds what they have that passing cases lack."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sim.kernelcheck.case import Case
from sim.kernelcheck.slips import Diagnosis

_MOST_TRAITS = 4
_MOST_BLOCKS = 32  # that a trait counts one by one


class Failure(NamedTuple):
    kind: str
    message: str
    diagnosis: Diagnosis = Diagnosis()
    place: str = ""  # of an exception

    @property
    def symptom(self) -> str:
        """Reading an unused slot gives NaN or a mismatch, by what the slot holds."""
        return "values" if self.kind in ("mismatch", "nan") else f"{self.kind} {self.place}"


@dataclass
class Cause:
    case: Case  # the first of `cases`, until it is shrunk
    failure: Failure
    slips: tuple[str, ...]
    cases: list[Case] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)


def causes_of(failures: Sequence[tuple[Case, Failure]]) -> list[Cause]:
    """A case joins a cause that has its symptom and its slip, and that needs no feature which the case lacks."""
    causes: list[Cause] = []
    for case, failure in sorted(failures, key=lambda pair: (len(pair[0].needs), not pair[1].diagnosis.slips)):
        slips = failure.diagnosis.slips
        alike = [cause for cause in causes if cause.failure.symptom == failure.symptom]
        same_slip = [cause for cause in alike if set(slips) & set(cause.slips)]
        simpler = [cause for cause in alike if cause.case.needs <= case.needs and not (slips and cause.slips)]
        cause = next(iter(same_slip + simpler), None)
        if cause is None:
            cause = Cause(case, failure, slips)
            causes.append(cause)
        cause.cases.append(case)
        if same_slip:
            cause.slips = tuple(slip for slip in cause.slips if slip in slips)
    return causes


def shared_by(failing: Sequence[Case], passing: Sequence[Case]) -> list[str]:
    """Traits of every failing case. The first rules out most of the passing ones, the next most of the rest."""
    candidates = [trait for trait in _traits(failing[0]) if all(trait in _traits(case) for case in failing)]
    left = [_traits(case) for case in passing]
    shared: list[str] = []
    while candidates and len(shared) < _MOST_TRAITS:
        best = min(candidates, key=lambda trait: sum(trait in traits for traits in left))
        still = [traits for traits in left if best in traits]
        if len(still) == len(left):
            break
        shared.append(best)
        left = still
    return shared


def _traits(case: Case) -> list[str]:
    """In order of preference: of two that rule out as many passing cases, the earlier is reported."""
    seqs, size = case.seqs, case.block_size
    group = case.q_heads // case.kv_heads
    lengths = [seq.cached + seq.rows for seq in seqs]
    holds = {
        "blocks behind the window that hold anything": case.frees_blocks and case.blocks_behind_window(),
        "a window": case.window,
        "a soft cap": case.softcap,
        "sinks": case.sinks is not None,
        "k_scale": case.k_scale != 1,
        "v_scale": case.v_scale != 1,
        "values narrower than the keys": case.value_dim,
        "strided tensors": case.strided,
        "offsets past 2^31": case.big_pool,
        "sequences without rows": case.empty_seqs,
        "padded rows": case.padded_rows,
        "more than 16 query heads for a KV head": "wide-groups" in case.needs,
        "NaN in unused slots": case.nan_poison,
        "scores far from zero": case.offset or case.spread > 5,
        "a scale other than 1 / sqrt(head_dim)": case.scale != 1,
        "a sequence with several rows": any(seq.rows > 1 for seq in seqs),
        "several rows after cached tokens": any(seq.rows > 1 and seq.cached for seq in seqs),
        "a sequence with one row": any(seq.rows == 1 for seq in seqs),
        "only sequences with one row": all(seq.rows == 1 for seq in seqs),
        "several sequences": len(seqs) > 1,
        "prefills beside decodes": len({seq.prefill for seq in seqs}) > 1,
        "several KV heads": case.kv_heads > 1,
        "several query heads for a KV head": group > 1,
        "one query head for each KV head": group == 1,
        "a group of heads that is not a power of two": group.bit_count() > 1,
        "a head size that is not a power of two": case.head_dim.bit_count() > 1,
        "a block size that is not a power of two": size.bit_count() > 1,
        "a sequence in several blocks": max(lengths) > size,
        "a last block that is not full": any(length % size for length in lengths),
        "a last block that is full": any(length % size == 0 for length in lengths),
        "blocks that are not in rising order": any(list(seq.table) != sorted(seq.table) for seq in seqs),
    }
    counts = {
        "a context over {:,}": max(lengths),
        "a chunk over {:,} rows": max(seq.rows for seq in seqs),
        "over {:,} sequences": len(seqs),
        "a block id over {:,}": max(max(seq.table) for seq in seqs),
    }
    traits = [name for name, does in holds.items() if does]
    for words, count in counts.items():
        traits += [words.format(2**bits) for bits in range((count - 1).bit_length() - 1, 3, -1)]
    blocks = -(-max(lengths) // size)
    traits += [f"a sequence in more than {fewer} blocks" for fewer in range(min(blocks - 1, _MOST_BLOCKS), 1, -1)]
    return [*traits, f"head size {case.head_dim}", f"block size {size}"]
