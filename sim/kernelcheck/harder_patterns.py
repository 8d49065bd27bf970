"""The cases that `--features`, `--quick` and the presets add.

A real kernel has several paths: for prefills and for decodes, with and without groups of heads, with a context in one
piece or in several. Each path has its own copy of a feature, so each setting is tried on a shape for each path.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sim.kernelcheck.building import CaseOptions, Sized, around, fixed, from_lengths, mixed


class _Shape(NamedTuple):
    lengths: list[tuple[int, int, bool]]  # cached, rows, prefill
    q_heads: int
    kv_heads: int
    head_dim: int
    block_size: int


def _decodes(*lengths: int) -> list[tuple[int, int, bool]]:
    return [(length - 1, 1, False) for length in lengths]


_SHAPES = {
    "mixed": _Shape([(0, 37, True), (70, 21, True), (45, 1, False), (90, 4, False), (3, 2, False)], 4, 2, 64, 16),
    "decodes": _Shape(_decodes(2, 33, 100, 290), 6, 2, 80, 16),
    "ungrouped": _Shape(_decodes(3, 64, 300), 2, 2, 96, 32),
    "drafts": _Shape([(130, 3, False), (31, 2, False), (62, 4, False)], 8, 2, 32, 16),
    "chunk": _Shape([(150, 140, True), (5, 1, False)], 3, 1, 96, 32),
}
_LARGE_SHAPES = {
    "long": _Shape([(4500, 1, False), (1100, 3, False)], 2, 1, 32, 64),
    "crowd": _Shape(_decodes(*(2 + n * 7 % 40 for n in range(20))), 2, 1, 32, 16),
}
_ON_LARGE_SHAPES = ("paths", "window-freed", "softcap-3", "sinks", "scales", "strided-gaps", "big-pool", "padding")
_SCALES: CaseOptions = {"k_scale": 0.11, "v_scale": 2.7}
_SETTINGS: dict[str, CaseOptions] = {
    "paths": {"nan_poison": True},
    "paths-sharp": {"spread": 8, "scale": 0.37},
    "paths-all-low": {"offset": -120},
    "window-5": {"window": 5},
    "window-40": {"window": 40},
    "window-freed": {"window": 24, "frees_blocks": True, "nan_poison": True},
    "softcap-3": {"softcap": 3.4, "scale": 2.5},
    "softcap-30": {"softcap": 30.0, "spread": 12},
    "softcap-all-low": {"softcap": 8.0, "offset": -12},
    "sinks": {"sinks": 3.0},
    "sinks-all-high": {"sinks": 3.0, "offset": 120},
    "k-scale": {"k_scale": 1.9},
    "v-scale": {"v_scale": 0.06},
    "scales": _SCALES,
    "window-softcap": {"window": 16, "softcap": 5.0},
    "window-sinks": {"window": 33, "sinks": 2.0},
    "softcap-sinks": {"softcap": 0.7, "sinks": 4.0},
    "softcap-scales": {"softcap": 4.0, **_SCALES},
    "sinks-scales": {"sinks": 2.0, **_SCALES},
    "every-keyword": {"window": 20, "softcap": 4.0, "sinks": 1.0, **_SCALES},
    "strided-gaps": {"strided": "gaps"},
    "strided-permuted": {"strided": "permuted"},
    "big-pool": {"big_pool": True},
    "padding": {"empty_seqs": 3, "padded_rows": 5},
}
_ON_ONE_SHAPE: dict[str, CaseOptions] = {
    "window-1": {"window": 1},
    "window-2": {"window": 2},
    "window-longer": {"window": 4096},
    "window-all-very-low": {"window": 9, "offset": -15_000},
    "window-freed-numbers": {"window": 24, "frees_blocks": True},
    "softcap-all-high": {"softcap": 50.0, "offset": 60},
    "softcap-gentle": {"softcap": 30.0},
    "softcap-huge": {"softcap": 2.0, "spread": 200},
    "sinks-above-all": {"sinks": 100.0},
    "sinks-below-all": {"sinks": -100.0},
    "sinks-negative": {"sinks": -2.0, "spread": 0.3},
    "sinks-all-low": {"sinks": 2.0, "offset": -120},
    "padded-rows": {"padded_rows": 7},
    "empty-sequences": {"empty_seqs": 2},
}


def _on_shape(shape_name: str, name: str, setting: CaseOptions) -> Sized:
    shape = (_SHAPES | _LARGE_SHAPES)[shape_name]
    options: CaseOptions = {"q_heads": shape.q_heads, "kv_heads": shape.kv_heads, **setting}
    return from_lengths(f"{name}-{shape_name}", fixed(shape.lengths), **options), shape.head_dim, shape.block_size


def harder_patterns() -> Iterator[Sized]:
    for name, setting in _SETTINGS.items():
        yield from (_on_shape(shape, name, setting) for shape in _SHAPES)
    yield from (_on_shape(shape, name, _SETTINGS[name]) for name in _ON_LARGE_SHAPES for shape in _LARGE_SHAPES)
    yield from (_on_shape("mixed", name, setting) for name, setting in _ON_ONE_SHAPE.items())
    yield from _window_edges()
    yield from_lengths("paths-long-decodes", fixed(_decodes(1025, 2100)), needles=True, q_heads=8, kv_heads=1), 32, 16
    for q_heads, kv_heads in ((17, 1), (20, 1), (32, 1), (48, 1), (48, 2), (71, 1), (128, 1), (128, 2)):
        heads: CaseOptions = {"q_heads": q_heads, "kv_heads": kv_heads}
        yield (
            from_lengths(f"group-{q_heads}-{kv_heads}", fixed([(3, 5, True), (20, 1, False), (17, 2, False)]), **heads),
            32,
            16,
        )
        yield from_lengths(f"group-{q_heads}-{kv_heads}-decodes", fixed(_decodes(2, 40)), **heads), 32, 16


def _window_edges() -> Iterator[Sized]:
    """Kernels skip whole blocks and tiles, so a window's first key lies on each side of their edges."""
    window = 19
    starts = around(8, 16, 32, 48, 64, 128)
    plain: CaseOptions = {"window": window, "q_heads": 2, "kv_heads": 1}
    freed: CaseOptions = plain | {"frees_blocks": True, "nan_poison": True}
    for kind, rows in (("decodes", 1), ("chunks", 18)):
        lengths = fixed([(start + window - 1, rows, rows > 1) for start in starts])
        yield from_lengths(f"window-edges-{kind}", lengths, **plain), 32, 16
        yield from ((from_lengths(f"window-freed-edges-{kind}", lengths, **freed), 32, size) for size in (8, 16, 64))
    yield (
        from_lengths("window-freed-edges-few", fixed(_decodes(16 + window, 48 + window, 15 + window)), **freed),
        32,
        16,
    )
    yield from_lengths("window-fills", fixed(_decodes(*around(window))), **plain), 32, 16
    for length in (2, *around(33, 65, 129)):  # the same for the rows of a long chunk, which are tiled too
        yield (
            from_lengths(f"window-{length}-tiles", fixed([(0, 260, True)]), window=length, q_heads=1, kv_heads=1),
            32,
            16,
        )
    for length in (1024, 4096):
        long = fixed([(length + 476, 1, False), (length + 376, 3, True)])
        yield from_lengths(f"window-{length}", long, window=length, needles=True, q_heads=2, kv_heads=1), 32, 64


def mla_patterns() -> Iterator[Sized]:
    """Their head sizes are their own. With one KV head, the values are the start of the keys."""
    for head_dim, value_dim, q_heads, kv_heads in (
        (576, 512, 16, 1),
        (288, 256, 5, 1),
        (192, 128, 2, 2),
        (96, 64, 4, 2),
    ):
        options: CaseOptions = {"value_dim": value_dim, "q_heads": q_heads, "kv_heads": kv_heads}
        yield from_lengths("mla", mixed, **options | {"nan_poison": True}), head_dim, 16
        yield (
            from_lengths("mla-long", fixed([(200, 1, False), (70, 2, False)]), **options | {"scale": 1.7}),
            head_dim,
            64,
        )
    short = fixed([(30, 2, False), (40, 1, False)])
    yield from_lengths("mla-big-pool", short, value_dim=512, q_heads=2, kv_heads=1, big_pool=True), 576, 16
    yield from_lengths("mla-scales", short, value_dim=512, q_heads=2, kv_heads=1, k_scale=0.11, v_scale=0.11), 576, 16
    separate: CaseOptions = {"value_dim": 128, "q_heads": 2, "kv_heads": 2}
    for name in ("scales", "window-freed", "softcap-3", "sinks"):
        yield from_lengths(f"mla-{name}", short, **separate | _SETTINGS[name]), 192, 16
    for name in ("window-5", "softcap-3"):
        latent: CaseOptions = {"value_dim": 512, "q_heads": 2, "kv_heads": 1}
        yield from_lengths(f"mla-{name}", short, **latent | _SETTINGS[name]), 576, 16
    yield from_lengths("mla-group-128", short, value_dim=512, q_heads=128, kv_heads=1), 576, 16
