"""What the user asks of `check-kernel`, and what the kernel turns out to be able to do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

FEATURES = ("keywords", "mla", "strided", "big-pool", "padding", "wide-groups")
KEYWORDS: Mapping[str, float | None] = {"window": None, "softcap": None, "sinks": None, "k_scale": 1.0, "v_scale": 1.0}
"""Each with the value at which it does nothing."""


class Options(NamedTuple):
    target: str
    op: str = "attention"
    rope: str = "halves"
    dtype: str = ""  # these two are empty until the kernel is loaded, unless the user chose
    device: str = ""
    convention: str = "paddle"
    tensors: str = "numpy"
    features: tuple[str, ...] | None = None  # None: a preset's own, or else none
    arguments: Mapping[str, Any] = {}  # the kernel's own options
    checkout: str | None = None


class Abilities(NamedTuple):
    options: Options  # with nothing left open
    source: str  # the file that holds the kernel
    supported: frozenset[str]  # the features and keywords that it can be tested on
    tested: frozenset[str]  # those of them that were asked for
    bound: Mapping[str, Any]  # keywords that it gets unless a case sets them
    is_preset: bool = False
    plans_then_runs: bool = False
    decodes_only: bool = False
    head_tile: int | None = None
    least_window: int = 1
    block_sizes: tuple[int, ...] | None = None
