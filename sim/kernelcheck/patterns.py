"""Every case: boundary patterns, and batches from the real scheduler."""

import random
from collections.abc import Callable, Iterator, Sequence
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


Pattern = Callable[[int, int], list[Case]]
"""From a head size and a block size to cases."""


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


def _made(
    name: str,
    lengths: Callable[[int], Sequence[tuple[int, int, bool]]],
    order: str = "shuffled",
    *,
    ahead: int = 0,
    pool: int = 0,
    **options: Unpack[CaseOptions],
) -> Pattern:
    """`lengths` gives (cached, rows, prefill) for a block size. Slots are shuffled, with idle ones between.

    Each sequence holds `ahead` blocks beyond its length. `pool` asks for a pool of that many blocks.
    """

    def make(head_dim: int, size: int) -> list[Case]:
        rng = random.Random(name)
        wanted = lengths(size)
        counts = [-(-(cached + rows) // size) + ahead for cached, rows, _ in wanted]
        used = sum(counts)
        # A large pool of large blocks would take gigabytes, so it shrinks with them.
        affordable = min(pool, 2**23 // (size * head_dim * options.get("kv_heads", 2)))
        blocks = max(affordable, used + 3 * (order == "shuffled"))
        ids = (
            sorted(range(blocks), key=lambda _: rng.random())[:used]
            if order == "shuffled"
            else list(range(blocks - used, blocks))
        )
        ids = ids[::-1] if order == "falling" else ids
        slots = sorted(range(len(wanted) + 2 * (order == "shuffled")), key=lambda _: rng.random())
        seqs = [Seq(*row, slot, tuple(ids.pop(0) for _ in range(n))) for row, slot, n in zip(wanted, slots, counts)]
        return [Case(name, head_dim, size, _packed(seqs), blocks, **options)]

    return make


def _packed(seqs: list[Seq]) -> tuple[Seq, ...]:
    return tuple(sorted(seqs, key=lambda seq: (not seq.prefill, seq.slot)))


def _scheduled(rules: Literal["fastdeploy", "vllm"], k: int) -> Pattern:
    """The first step of each kind that the built-in scheduler builds for a crowd in a small pool."""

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
            for kind in [kind for kind, holds in kinds.items() if holds and kind not in found][:1]:
                found[kind] = Case(f"{rules}-k{k}-{kind}", head_dim, size, _packed(seqs), settings.num_blocks)
            tokens = {chunk.request: (0,) * (1 + int(rng.random() * chunk.rows)) for chunk in batch.decodes}
            tokens |= {chunk.request: (0,) for chunk in batch.prefills if chunk.samples}
            scheduler.update(batch, StepOutput(tokens, dict.fromkeys(tokens, (0,) * k)))
        return list(found.values())

    return make


def _mixed(b: int) -> list[tuple[int, int, bool]]:
    return [(0, b + 3, True), (b + 1, 5, True), (2 * b, 1, False), (3 * b - 2, 4, False), (7, 2, False)]


def _fixed(lengths: list[tuple[int, int, bool]]) -> Callable[[int], list[tuple[int, int, bool]]]:
    return lambda block_size: lengths


def _around(*edges: int) -> list[int]:
    return sorted({max(1, edge + step) for edge in edges for step in (-1, 0, 1)})


def _patterns() -> Iterator[tuple[Pattern, int, int]]:
    """Each pattern, with its usual head size and block size."""
    yield _made("one-token", lambda b: [(0, 1, True)], "rising"), 64, 16
    yield _made("one-decode", lambda b: [(b + 2, 1, False)], "rising"), 64, 16
    yield _made("one-prefill", lambda b: [(0, b + 2, True)], "rising"), 64, 16
    for size in BLOCK_SIZES:
        yield (
            _made("decode-edges", lambda b: [(n - 1, 1, False) for n in _around(b, 2 * b, 3 * b) if n > 1]),
            32,
            size,
        )
        yield (
            _made(
                "draft-edges", lambda b: [(max(1, b - n), 1 + k, False) for k in (1, 3, 5) for n in (0, 1, k, k + 1)]
            ),
            32,
            size,
        )
        yield _made("prefill-edges", lambda b: [(c, n, True) for c in (0, b) for n in _around(min(b, 64))]), 16, size
        yield _made("mixed-nan", _mixed, nan_poison=True), 64, size
    for head_dim in HEAD_SIZES:
        yield _made("mixed", _mixed), head_dim, 16
    for q_heads, kv_heads in (
        (1, 1),
        (4, 4),
        (8, 1),
        (6, 2),
        (6, 3),
        (20, 4),
        (28, 4),
        (32, 8),
        (16, 1),
        (64, 8),
        (40, 40),
    ):
        yield _made(f"heads-{q_heads}-{kv_heads}", _mixed, q_heads=q_heads, kv_heads=kv_heads), 32, 8
    yield (
        _made("one-token-chunks", lambda b: [(b, 1, True), (0, 1, True), (0, 3, True), (5, 1, False), (b, 2, False)]),
        64,
        16,
    )
    yield _made("plain-decodes-mixed", lambda b: [(3, 7, True), (b, 1, False), (2 * b - 1, 1, False)]), 64, 16
    yield _made("equal-rows", lambda b: [(0, 3, True), (b, 3, True), (4, 3, False), (b + 4, 3, False)]), 64, 16
    yield _made("equal-lengths", lambda b: [(2 * b - n, n, n > 2) for n in (1, 2, min(5, b + 1))]), 64, 16
    yield _made("all-draft-counts", lambda b: [(0, 2, True)] + [(b + n, n, False) for n in range(1, 10)]), 64, 16
    for order in ("rising", "falling"):
        yield _made(f"full-pool-{order}", lambda b: [(0, 2 * b, True), (2 * b - 2, 2, False)], order), 64, 16
    yield _made("blocks-ahead", _mixed, ahead=2, nan_poison=True), 64, 16
    yield _made("wide-table", _mixed, spare_columns=70), 64, 16
    for pool, size in ((300, 16), (5000, 8), (70_000, 4)):
        yield _made(f"pool-{pool}", _mixed, "falling", pool=pool, kv_heads=1), 16, size
    for count in (9, 33, 65, 130, 260, 520, 1030):
        crowd = [(1 + n * 7 % 23, 1 + (n % 5 == 0), n % 16 == 0) for n in range(count)]
        yield _made(f"batch-{count}", _fixed(crowd), q_heads=2, kv_heads=1), 16, 8
    for rows in (127, 129, 257, 513, 1030, 2050):
        heads: CaseOptions = {"q_heads": 2 if rows < 600 else 1, "kv_heads": 1}
        yield _made(f"chunk-{rows}", _fixed([(rows % 7, rows, True), (9, 2, False)]), **heads), 16, 16
    for edge in (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536):
        long = [(n - 1, 1, False) for n in _around(edge)[edge > 4096 :]] + [(edge + 30, 3, True), (3, 1, False)]
        long = long[-2:] if edge > 8192 else long
        yield _made(f"context-{edge}", _fixed(long), needles=True, q_heads=8, kv_heads=1), 16, 64
    scores: dict[str, CaseOptions] = {
        "flat": {"spread": 0.0},
        "gentle": {"spread": 0.3},
        "sharp": {"spread": 8},
        "huge": {"spread": 60},
        "all-high": {"offset": 120},
        "all-low": {"offset": -120},
        "all-very-low": {"offset": -15_000},
        "faint": {"faint": True},
        "scale-small": {"scale": 0.37},
        "scale-large": {"scale": 2.5},
    }
    for name, options in scores.items():
        yield _made(f"scores-{name}", lambda b: [*_mixed(b), (300, 2, False)], **options), 64, 16
    yield _scheduled("fastdeploy", 0), 128, 16
    yield _scheduled("fastdeploy", 1), 128, 64
    yield _scheduled("fastdeploy", 3), 64, 8
    yield _scheduled("vllm", 2), 64, 16


def catalogue(head_sizes: Sequence[int] | None, block_sizes: Sequence[int] | None) -> tuple[list[Case], int]:
    """The cases, smallest first, and how many were skipped.

    A skipped pattern runs at the nearest of our sizes that the device supports, so a limit costs little coverage.
    """
    heads, blocks = (
        [n for n in ours if not given or n in given]
        for ours, given in ((HEAD_SIZES, head_sizes), (BLOCK_SIZES, block_sizes))
    )
    cases: dict[str, Case] = {}
    skipped = 0
    for pattern, head_dim, size in _patterns():
        made = pattern(head_dim, size)
        if head_dim not in heads or size not in blocks:
            skipped += len(made)
            nearest = [
                min(allowed, key=lambda n: abs(n - usual), default=0)
                for allowed, usual in ((heads, head_dim), (blocks, size))
            ]
            made = pattern(*nearest) if all(nearest) else []
        cases |= {case.id: case for case in made}
    return sorted(cases.values(), key=lambda case: case.size), skipped
