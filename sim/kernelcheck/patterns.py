"""The cases that every kernel gets. None is ever added, so a kernel that has passed keeps passing."""

from collections.abc import Iterator

from sim.kernelcheck.building import (
    BLOCK_SIZES,
    HEAD_SIZES,
    CaseOptions,
    Sized,
    around,
    fixed,
    from_lengths,
    mixed,
    scheduled,
)


def plain_patterns() -> Iterator[Sized]:
    yield from_lengths("one-token", lambda b: [(0, 1, True)], "rising"), 64, 16
    yield from_lengths("one-decode", lambda b: [(b + 2, 1, False)], "rising"), 64, 16
    yield from_lengths("one-prefill", lambda b: [(0, b + 2, True)], "rising"), 64, 16
    for size in BLOCK_SIZES:
        yield (
            from_lengths("decode-edges", lambda b: [(n - 1, 1, False) for n in around(b, 2 * b, 3 * b) if n > 1]),
            32,
            size,
        )
        yield (
            from_lengths(
                "draft-edges", lambda b: [(max(1, b - n), 1 + k, False) for k in (1, 3, 5) for n in (0, 1, k, k + 1)]
            ),
            32,
            size,
        )
        yield (
            from_lengths("prefill-edges", lambda b: [(c, n, True) for c in (0, b) for n in around(min(b, 64))]),
            16,
            size,
        )
        yield from_lengths("mixed-nan", mixed, nan_poison=True), 64, size
    for head_dim in HEAD_SIZES:
        yield from_lengths("mixed", mixed), head_dim, 16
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
        yield from_lengths(f"heads-{q_heads}-{kv_heads}", mixed, q_heads=q_heads, kv_heads=kv_heads), 32, 8
    yield (
        from_lengths(
            "one-token-chunks", lambda b: [(b, 1, True), (0, 1, True), (0, 3, True), (5, 1, False), (b, 2, False)]
        ),
        64,
        16,
    )
    yield from_lengths("plain-decodes-mixed", lambda b: [(3, 7, True), (b, 1, False), (2 * b - 1, 1, False)]), 64, 16
    yield from_lengths("equal-rows", lambda b: [(0, 3, True), (b, 3, True), (4, 3, False), (b + 4, 3, False)]), 64, 16
    yield from_lengths("equal-lengths", lambda b: [(2 * b - n, n, n > 2) for n in (1, 2, min(5, b + 1))]), 64, 16
    yield from_lengths("all-draft-counts", lambda b: [(0, 2, True)] + [(b + n, n, False) for n in range(1, 10)]), 64, 16
    for order in ("rising", "falling"):
        yield from_lengths(f"full-pool-{order}", lambda b: [(0, 2 * b, True), (2 * b - 2, 2, False)], order), 64, 16
    yield from_lengths("blocks-ahead", mixed, ahead=2, nan_poison=True), 64, 16
    yield from_lengths("wide-table", mixed, spare_columns=70), 64, 16
    for pool, size in ((300, 16), (5000, 8), (70_000, 4)):
        yield from_lengths(f"pool-{pool}", mixed, "falling", pool=pool, kv_heads=1), 16, size
    for count in (9, 33, 65, 130, 260, 520, 1030):
        crowd = [(1 + n * 7 % 23, 1 + (n % 5 == 0), n % 16 == 0) for n in range(count)]
        yield from_lengths(f"batch-{count}", fixed(crowd), q_heads=2, kv_heads=1), 16, 8
    for rows in (127, 129, 257, 513, 1030, 2050):
        heads: CaseOptions = {"q_heads": 2 if rows < 600 else 1, "kv_heads": 1}
        yield from_lengths(f"chunk-{rows}", fixed([(rows % 7, rows, True), (9, 2, False)]), **heads), 16, 16
    for edge in (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536):
        # The longest contexts are slow, so they get fewer decodes.
        decodes = [] if edge > 8192 else [edge, edge + 1] if edge > 4096 else around(edge)
        long = [(n - 1, 1, False) for n in decodes] + [(edge + 30, 3, True), (3, 1, False)]
        yield from_lengths(f"context-{edge}", fixed(long), needles=True, q_heads=8, kv_heads=1), 16, 64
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
        yield from_lengths(f"scores-{name}", lambda b: [*mixed(b), (300, 2, False)], **options), 64, 16
    yield scheduled("fastdeploy", 0), 128, 16
    yield scheduled("fastdeploy", 1), 128, 64
    yield scheduled("fastdeploy", 3), 64, 8
    yield scheduled("vllm", 2), 64, 16
