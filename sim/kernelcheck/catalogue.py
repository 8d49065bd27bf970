"""Chooses the cases for a kernel."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sim.core.errors import InputError, suggest
from sim.kernelcheck.building import BLOCK_SIZES, HEAD_SIZES, Sized
from sim.kernelcheck.case import Case
from sim.kernelcheck.drawn_patterns import drawn_patterns
from sim.kernelcheck.harder_patterns import harder_patterns, mla_patterns
from sim.kernelcheck.options import KEYWORDS, Abilities
from sim.kernelcheck.patterns import plain_patterns
from sim.kernelcheck.quick import QUICK


class Selection(NamedTuple):
    head_sizes: Sequence[int] | None = None
    block_sizes: Sequence[int] | None = None
    quick: bool = False
    ids: Sequence[str] | None = None


def choose(selection: Selection, abilities: Abilities) -> tuple[list[Case], int]:
    """The cases in the order to run them, and how many were skipped for their sizes."""
    if selection.ids:
        return [_adapted(abilities, _case_called(name, abilities)) for name in selection.ids], 0
    selection = selection._replace(block_sizes=selection.block_sizes or abilities.block_sizes)
    is_plain = not (selection.quick or abilities.is_preset or abilities.options.features)
    cases, skipped = _at_sizes(selection, is_plain)
    cases = [case for case in cases if case.needs <= abilities.tested and _fits(case, abilities)]
    if not cases:
        raise InputError(
            "--head-sizes and --block-sizes skip every case, so nothing was checked. "
            f"Cases exist for head sizes {HEAD_SIZES} and block sizes {BLOCK_SIZES}."
        )
    # A preset is slow, so the features that a user names for it go first. Otherwise the plain cases do.
    # Freed blocks go last, since their NaN would hide which slip a wrong window is.
    features_first = abilities.is_preset and abilities.options.features is not None
    fitted = [_adapted(abilities, case) for case in cases]
    fitted.sort(key=lambda case: (bool(case.needs) != features_first, case.frees_blocks, case.size))
    return fitted, sum(case.needs <= abilities.tested for case in skipped)


def _fits(case: Case, abilities: Abilities) -> bool:
    if abilities.head_tile and "wide-groups" in case.needs and case.kv_heads > 1:
        return case.q_heads // case.kv_heads % abilities.head_tile == 0
    return case.window is None or case.window >= abilities.least_window


def _adapted(abilities: Abilities, case: Case) -> Case:
    return case.last_rows() if abilities.decodes_only else case


def _nearest_size(usual: int, given: Sequence[int] | None, ours: Iterable[int]) -> int:
    return min((size for size in ours if not given or size in given), key=lambda size: abs(size - usual), default=0)


def _at_sizes(selection: Selection, is_plain: bool) -> tuple[list[Case], list[Case]]:
    """A skipped pattern runs at the nearest of our sizes that the device supports, so a limit costs little coverage."""
    patterns: list[Sized] = [*plain_patterns()]
    if not is_plain:
        patterns += [*harder_patterns(), *mla_patterns(), *drawn_patterns()]
    cases: dict[str, Case] = {}
    skipped: list[Case] = []
    for pattern, head_dim, block_size in patterns:
        usual = [case for case in pattern(head_dim, block_size) if not selection.quick or case.id in QUICK]
        head_sizes = [head_dim] if any(case.value_dim for case in usual) else HEAD_SIZES
        sizes = (
            _nearest_size(head_dim, selection.head_sizes, head_sizes),
            _nearest_size(block_size, selection.block_sizes, BLOCK_SIZES),
        )
        if sizes == (head_dim, block_size):
            cases |= {case.id: case for case in usual}
            continue
        skipped += usual
        if usual and all(sizes):
            names = {case.name for case in usual}
            cases |= {case.id: case for case in pattern(*sizes) if not selection.quick or case.name in names}
    return list(cases.values()), skipped


def _case_called(name: str, abilities: Abilities) -> Case:
    sizes = re.search(r"-d(\d{1,4})-b(\d{1,4})$", name)
    cases = _at_sizes(Selection([int(sizes[1])], [int(sizes[2])]), is_plain=False)[0] if sizes else []
    case = next((case for case in cases if case.id == name), None)
    if case is None:
        known = [case.id for case in _at_sizes(Selection(), is_plain=False)[0]]
        raise InputError(f"--case {name}: there is none of that id. {suggest(name, known)}")
    if lacking := sorted(case.needs - abilities.supported):
        how = "Name it among its arguments" if lacking[0] in KEYWORDS else "See docs/porters.md"
        raise InputError(f"--case {name}: needs {lacking[0]}, on which this kernel cannot be tested. {how}.")
    return case
