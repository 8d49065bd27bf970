"""Builds cases for any head size and block size: from lengths, or by running the real scheduler."""

import random
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, Unpack

from sim.core.records import Request, StepOutput
from sim.core.settings import EngineSettings
from sim.kernelcheck.case import Case, Seq
from sim.kv.content import prompt_content
from sim.scheduling.builtin import BuiltinScheduler, Ordering
from sim.scheduling.parts import SchedulerParts
from sim.workload.spec import RequestSpec

HEAD_SIZES = (16, 32, 64, 80, 96, 112, 128, 192, 256)
BLOCK_SIZES = (1, 4, 8, 16, 24, 32, 64, 128, 256)
_IDLE_BLOCKS = 3
_IDLE_SLOTS = 2

Pattern = Callable[[int, int], list[Case]]
"""From a head size and a block size to cases."""
Sized = tuple[Pattern, int, int]
"""A pattern, with its usual head size and block size."""


class CaseOptions(TypedDict, total=False):
    """The fields of `Case` that have defaults."""

    q_heads: int
    kv_heads: int
    spread: float
    offset: float
    scale: float
    needles: bool
    faint: bool
    nan_poison: bool
    spare_columns: int
    window: int | None
    frees_blocks: bool
    softcap: float | None
    sinks: float | None
    k_scale: float
    v_scale: float
    value_dim: int | None
    strided: Literal["", "gaps", "permuted"]
    big_pool: bool
    empty_seqs: int
    padded_rows: int


def from_lengths(
    name: str,
    lengths: Callable[[int], Sequence[tuple[int, int, bool]]],
    order: Literal["shuffled", "rising", "falling"] = "shuffled",
    *,
    ahead: int = 0,
    pool: int = 0,
    **options: Unpack[CaseOptions],
) -> Pattern:
    """`lengths` gives (cached, rows, prefill) for a block size. Slots are shuffled, with idle ones between.

    `order` is that of the block ids. Each sequence holds `ahead` blocks beyond its length.
    `pool` asks for a pool of that many blocks.
    """

    def make(head_dim: int, size: int) -> list[Case]:
        rng = random.Random(name)
        wanted = lengths(size)
        counts = [-(-(cached + rows) // size) + ahead for cached, rows, _ in wanted]
        used = sum(counts)
        # A large pool of large blocks would take gigabytes, so it shrinks with them.
        affordable = min(pool, 2**23 // (size * head_dim * options.get("kv_heads", 2)))
        if order == "shuffled":
            blocks = max(affordable, used + _IDLE_BLOCKS)
            ids = _shuffled(blocks, rng)[:used]
            slots = _shuffled(len(wanted) + _IDLE_SLOTS, rng)
        else:
            blocks = max(affordable, used)
            ids = sorted(range(blocks - used, blocks), reverse=order == "falling")
            slots = _shuffled(len(wanted), rng)
        seqs = [Seq(*row, slot, tuple(ids.pop(0) for _ in range(n))) for row, slot, n in zip(wanted, slots, counts)]
        return [Case(name, head_dim, size, _packed(seqs), blocks, **options)]

    return make


def _shuffled(count: int, rng: random.Random) -> list[int]:
    """Unlike `shuffle`, `random()` gives the same numbers in every version of Python."""
    return sorted(range(count), key=lambda _: rng.random())


def _packed(seqs: list[Seq]) -> tuple[Seq, ...]:
    return tuple(sorted(seqs, key=lambda seq: (not seq.prefill, seq.slot)))


def scheduled(rules: Literal["fastdeploy", "vllm"], k: int) -> Pattern:
    """The first step of each kind that the built-in scheduler builds for many requests in a small pool."""

    def make(head_dim: int, size: int) -> list[Case]:
        rng = random.Random(k)
        unit = min(max(size, 8), 32)
        prefix = 2 * size + 1
        settings = EngineSettings(
            block_size=size,
            num_blocks=-(-(prefix + 14 * unit) // size) + 4,
            max_num_seqs=6,
            max_num_batched_tokens=3 * unit,
            num_speculative_tokens=k,
            lookahead_slots=max(0, k - 1),
            enable_prefix_caching=True,
            rules=rules,
            draft_model=k > 0,
        )
        scheduler = BuiltinScheduler(settings, SchedulerParts(), Ordering(), numbered=True)
        for index in range(14):
            input_len = prefix + 1 + int(rng.random() * 4 * unit)
            output_len = 4 + int(rng.random() * 5 * unit)
            spec = RequestSpec(index, 0, input_len, output_len, prefix if index % 3 else 0)
            scheduler.add(Request(index, 0, input_len, output_len, content=tuple(prompt_content(spec))))
        found: dict[str, Case] = {}
        also_seen: dict[str, Case] = {}  # in a step that stands for another kind
        preempted: set[int] = set()
        while batch := scheduler.schedule():
            preempted.update(batch.preempted)
            chunks = batch.prefills + batch.decodes
            firsts = [chunk.block_tables[0][0] for chunk in chunks]
            kinds = {
                "mixed": batch.prefills and len(batch.decodes) > 1,
                "prefills": len(batch.prefills) > 1,
                "decodes": len(batch.decodes) > 2 and not batch.prefills,
                "chunked": batch.decodes and any(not chunk.samples for chunk in batch.prefills),
                "shared": len(set(firsts)) < len(firsts) and batch.prefills,
                "recompute": any(chunk.request in preempted for chunk in batch.prefills),
            }
            seqs = [
                Seq(c.start, c.rows, n < len(batch.prefills), c.slot, c.block_tables[0]) for n, c in enumerate(chunks)
            ]
            new_kinds = [kind for kind, holds in kinds.items() if holds and kind not in found]
            for kind in new_kinds:
                case = Case(f"{rules}-k{k}-{kind}", head_dim, size, _packed(seqs), settings.num_blocks)
                (found if kind == new_kinds[0] else also_seen).setdefault(kind, case)
            tokens = {chunk.request: (0,) * (1 + int(rng.random() * chunk.rows)) for chunk in batch.decodes}
            tokens |= {chunk.request: (0,) for chunk in batch.prefills if chunk.samples}
            scheduler.update(batch, StepOutput(tokens, dict.fromkeys(tokens, (0,) * k)))
        return list((also_seen | found).values())

    return make


def mixed(b: int) -> list[tuple[int, int, bool]]:
    """Prefills and decodes, for the block size `b`."""
    return [(0, b + 3, True), (b + 1, 5, True), (2 * b, 1, False), (3 * b - 2, 4, False), (7, 2, False)]


def fixed(lengths: list[tuple[int, int, bool]]) -> Callable[[int], list[tuple[int, int, bool]]]:
    return lambda block_size: lengths


def around(*edges: int) -> list[int]:
    """Each edge, and the lengths on both sides of it."""
    return sorted({max(1, edge + step) for edge in edges for step in (-1, 0, 1)})
