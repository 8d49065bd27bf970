"""Cases drawn at random from fixed seeds, for the combinations that nobody thought to list."""

import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

from sim.kernelcheck.building import CaseOptions, Sized, around, fixed, from_lengths

T = TypeVar("T")

_CASES = 100
_HEADS = ((1, 1), (2, 2), (3, 3), (2, 1), (3, 1), (4, 2), (6, 2), (7, 1), (8, 2), (12, 1))
_SCORES: tuple[CaseOptions, ...] = ({}, {}, {"spread": 0.3}, {"spread": 8}, {"scale": 0.37}, {"scale": 2.5})
_SHIFTED_SCORES: tuple[CaseOptions, ...] = ({"offset": -10}, {"offset": 10}, {"offset": -100})


class _Draw:
    """Only `random()` gives the same numbers in every version of Python."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def chance(self, share: float) -> bool:
        return self._random() < share

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[int(self._random() * len(choices))]

    def length(self, most: int) -> int:
        near_edges = [length for length in around(8, 16, 32, 64, 96, 128, 256) if length <= most]
        return self.one_of(near_edges if near_edges and self.chance(0.5) else range(1, most + 1))


def drawn_patterns() -> Iterator[Sized]:
    for seed in range(_CASES):
        draw = _Draw(seed)
        options = _features(draw)
        is_quantised = "k_scale" in options  # its cache would round a shift of the scores
        options |= draw.one_of(_SCORES if is_quantised else _SCORES + _SHIFTED_SCORES)
        options["q_heads"], options["kv_heads"] = draw.one_of(_HEADS)
        options["nan_poison"] = draw.chance(0.6)
        pattern = from_lengths(f"drawn-{seed}", fixed(_lengths(draw)), ahead=draw.one_of((0, 0, 1)), **options)
        yield pattern, draw.one_of((32, 64, 80, 128, 192, 256)), draw.one_of((1, 4, 8, 16, 16, 24, 32, 64, 128))


def _lengths(draw: _Draw) -> list[tuple[int, int, bool]]:
    most_rows = draw.one_of((1, 1, 4, 20, 70))
    lengths = []
    for _ in range(draw.one_of((1, 2, 3, 4))):
        rows = draw.length(most_rows) if draw.chance(0.7) else 1
        is_prefill = rows > 4
        lengths.append((0 if is_prefill and draw.chance(0.3) else draw.length(300), rows, is_prefill))
    return lengths


def _features(draw: _Draw) -> CaseOptions:
    """Few at a time, since a kernel gets only the cases for which it has them all."""
    options: CaseOptions = {}
    if draw.chance(0.45):
        options |= {"window": draw.length(130), "frees_blocks": draw.chance(0.6)}
    if draw.chance(0.25):
        options["softcap"] = draw.one_of((0.9, 5.5, 20.0, 50.0))
    if draw.chance(0.25):
        options["sinks"] = draw.one_of((-1.0, 2.0, 6.0))
    if draw.chance(0.25):
        options |= {"k_scale": draw.one_of((0.3, 1.0, 2.2)), "v_scale": draw.one_of((0.15, 1.6))}
    elif draw.chance(0.15):
        options["strided"] = "gaps" if draw.chance(0.5) else "permuted"
    if draw.chance(0.1):
        options |= {"empty_seqs": draw.one_of((0, 1, 4)), "padded_rows": draw.one_of((1, 3, 16))}
    return options
