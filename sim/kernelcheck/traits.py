"""What a case has that a kernel may get wrong, and which of those things the failing cases share."""

from collections.abc import Sequence

from sim.kernelcheck.case import Case

_MOST_TRAITS = 4
_MOST_LEFT = 0.8  # a trait that leaves this share of the passing cases may be shared by chance
_MOST_BLOCKS = 32  # that a trait counts one by one
_ROUND_COUNTS = {
    "a context over {:,}": (64, 128, 256, 512, 1024, 2048, 4096, 8192),
    "a chunk over {:,} rows": (16, 128),
    "over {:,} sequences": (8, 64),
    "a block id over {:,}": (255, 65_535),
}


def shared_by(failing: Sequence[Case], passing: Sequence[Case]) -> list[str]:
    """Traits of every failing case. The first rules out most of the passing ones, the next most of the rest."""
    candidates = [trait for trait in _traits(failing[0]) if all(trait in _traits(case) for case in failing)]
    if len({case.id for case in failing}) == 1:  # shrinking keeps the sizes, so it says nothing about them
        candidates = [trait for trait in candidates if trait not in _sizes(failing[0])]
    left = [_traits(case) for case in passing]
    shared: list[str] = []
    while candidates and len(shared) < _MOST_TRAITS:
        best = min(candidates, key=lambda trait: sum(trait in traits for traits in left))
        still = [traits for traits in left if best in traits]
        if len(still) >= _MOST_LEFT * len(left):
            break
        shared.append(best)
        left = still
    return shared


def count_having(traits: Sequence[str], cases: Sequence[Case]) -> int:
    return sum(set(traits) <= set(_traits(case)) for case in cases)


def _traits(case: Case) -> list[str]:
    """In order of preference: of two that rule out as many passing cases, the earlier is reported."""
    traits = [name for name, does in _kinds(case).items() if does]
    for words, count in _counts(case).items():
        traits += [words.format(2**bits) for bits in range((count - 1).bit_length() - 1, 3, -1)]
    blocks = -(-case.longest // case.block_size)
    traits += [f"a sequence in more than {fewer} blocks" for fewer in range(min(blocks - 1, _MOST_BLOCKS), 1, -1)]
    return traits + _sizes(case)


def main_traits(case: Case) -> dict[str, bool]:
    """Fewer, for a table. Every case gives the same names, and says whether it has each."""
    over = {
        words.format(bound): count > bound for words, count in _counts(case).items() for bound in _ROUND_COUNTS[words]
    }
    return _kinds(case) | over


def _kinds(case: Case) -> dict[str, bool]:
    seqs, size = case.seqs, case.block_size
    blocks = [block for seq in seqs for block in seq.table]
    group = case.q_heads // case.kv_heads
    lengths = [seq.cached + seq.rows for seq in seqs]
    holds = {
        "blocks behind the window that hold anything": case.frees_blocks and case.blocks_behind_window(),
        "a window": case.window,
        "a window shorter than its context": case.window and case.longest > case.window,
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
        "several rows that start inside a block": any(seq.rows > 1 and seq.cached % size for seq in seqs),
        "a decode with draft rows": any(seq.rows > 1 and not seq.prefill for seq in seqs),
        "a sequence with one row": any(seq.rows == 1 for seq in seqs),
        "only sequences with one row": all(seq.rows == 1 for seq in seqs),
        "several sequences": len(seqs) > 1,
        "prefills beside decodes": len({seq.prefill for seq in seqs}) > 1,
        "blocks that sequences share": len(set(blocks)) < len(blocks),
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
    return {name: bool(does) for name, does in holds.items()}


def _counts(case: Case) -> dict[str, int]:
    rows, highest_block = max(seq.rows for seq in case.seqs), max(max(seq.table) for seq in case.seqs)
    return dict(zip(_ROUND_COUNTS, (case.longest, rows, len(case.seqs), highest_block)))


def _sizes(case: Case) -> list[str]:
    return [f"head size {case.head_dim}", f"block size {case.block_size}"]
