"""What the steps in which errors began have in common, and clean steps lack."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING, TypedDict

from sim.core.evidence import Forward
from sim.core.records import images_in
from sim.workload.spec import RequestSpec

if TYPE_CHECKING:
    from sim.checks.checker import Checker

StepId = tuple[int, int]
_MIXED = "mixed (prefill and decode rows)"
_BY_VALUE = ("logits", "draft_logits", "tokens")  # checks that report only a request's first wrong step
_BLOCK_ID = "a block id of {} and above"


class Pattern(TypedDict):
    failing_steps: int
    clean_steps: int
    traits: list[str]
    clean_steps_alike: int
    rival_traits: list[str]


def _traits(
    forwards: list[Forward], specs: Sequence[RequestSpec], seen: Counter[int], preempted: set[int], k: int
) -> set[str]:
    """What is true of one step. `seen` is how far each request had got before it."""
    base = forwards[0]
    prefills = [p for p in base.pieces if p.prefill]
    decodes = [p for p in base.pieces if not p.prefill]
    image_prefills = [p for p in prefills if images_in(specs[p.request].images, p.start, p.rows)]
    with_image = [p for p in base.pieces if specs[p.request].images]
    drafted = [p for forward in forwards if forward.depth == 1 for p in forward.pieces if not p.prefill]
    traits = {
        _MIXED: prefills and decodes,
        "prefill rows": prefills,
        "decode rows": decodes,
        "several requests": len(base.pieces) > 1,
        "several prefills": len(prefills) > 1,
        "several prefills with image tokens": len(image_prefills) > 1,
        "a request with an image": with_image,
        "a later chunk of a request with an image": any(p.prefill and p.start for p in with_image),
        "a one-token prefill chunk": any(p.rows == 1 for p in prefills),
        "a chunk that starts mid-prompt": any(p.start for p in prefills),
        "a prefix-cache hit": any(p.start > seen[p.request] for p in prefills),
        "recompute after preemption": any(p.start + p.rows > specs[p.request].input_len for p in prefills),
        "a request that was preempted earlier": any(p.request in preempted for p in base.pieces),
        "a decoder with drafts": any(p.rows > 1 for p in decodes),
        "a decoder with every draft accepted": any(p.rows == k + 1 for p in drafted),
        "a request whose row in the worker has just moved": base.prelude.moved_rows,
        "a prefill padded to a decode's size": base.prelude.padded,
        "padding rows": len(base.slots) > len(base.meant_slots),
    }
    return {name for name, holds in traits.items() if holds}


def _traits_by_step(
    by_step: dict[StepId, list[Forward]], specs: Sequence[RequestSpec], k: int
) -> dict[StepId, set[str]]:
    seen: Counter[int] = Counter()
    preempted: set[int] = set()
    traits = {}
    for step, forwards in by_step.items():
        preempted |= {p.request for p in forwards[0].pieces if p.prefill and p.start < seen[p.request]}
        traits[step] = _traits(forwards, specs, seen, preempted, k)
        for forward in forwards:
            for piece in forward.pieces:
                seen[piece.request] = piece.start + piece.rows
    return traits


def _sizes(forwards: list[Forward], block_size: int) -> dict[str, int]:
    """How large one step is, by each measure that a bug may have a threshold in."""
    base = forwards[0].pieces
    pieces = [piece for forward in forwards for piece in forward.pieces]
    return {
        "{} or more requests": len(base),
        "{} or more decoders": sum(not piece.prefill for piece in base),
        "{} or more rows": sum(piece.rows for piece in base),
        "a context of {} tokens or more, in any of its requests": max(piece.start + piece.rows for piece in base),
        _BLOCK_ID: max(max(p.table[: -(-(p.start + p.rows) // block_size)], default=0) for p in pieces),
    }


def _wrong_steps(checker: "Checker") -> dict[int, dict[StepId, int]]:
    """For each request, the steps in which it was wrong no later than in the first finding's kernel.

    A step maps to 0 if that same kernel was the first wrong one, and to less if its inputs were wrong already.
    """
    first = checker.findings[0]
    stage = "draft" if first.stage == "draft" else "base"
    victim = checker.verdicts.get(-1 if first.request is None else first.request)
    if first.check not in _BY_VALUE or not victim:
        return {}
    kernel = victim.wrong_kernels.get((first.replica, first.step, stage), -1)
    return {
        request: {
            place[:2]: n - kernel for place, n in verdict.wrong_kernels.items() if place[2] == stage and n <= kernel
        }
        for request, verdict in checker.verdicts.items()
    }


def _recovers(hits: dict[int, dict[StepId, int]], by_step: dict[StepId, list[Forward]]) -> bool:
    """Whether some request is right in a step after a wrong one, with no recompute between them."""
    wrong_up_to: dict[int, int] = {}
    for step, forwards in by_step.items():
        for piece in forwards[0].pieces:
            if step in hits.get(piece.request, ()):
                wrong_up_to[piece.request] = piece.start + 1
            elif piece.request in wrong_up_to and wrong_up_to.pop(piece.request) <= piece.start and not piece.prefill:
                return True
    return False


def _failing_and_clean(checker: "Checker", by_step: dict[StepId, list[Forward]]) -> tuple[set[StepId], set[StepId]]:
    """Steps in which the first finding's kind of error began, and steps in which it could have and did not.

    A request that has already failed may hide a new error, so a step in which one is wrong is never clean. The step is
    failing if the same kernel went wrong on right inputs. But the cache and a recurrent state may stay wrong.
    """
    first = checker.findings[0]
    findings = checker.findings + checker.violations + [f for v in checker.verdicts.values() for f in v.findings]
    failing = {(f.replica, f.step) for f in findings if (f.check, f.kernel) == (first.check, first.kernel)}
    hits = _wrong_steps(checker)
    if first.kernel not in ("attention", "recurrent_state") or _recovers(hits, by_step):
        failing.update(step for steps in hits.values() for step, offset in steps.items() if offset == 0)
    unclean = {(f.replica, f.step) for f in findings}.union(*hits.values())
    failing &= by_step.keys()
    # Prefills and decodes take different paths, so a step is clean only if it has rows of a kind that was hit.
    kinds = {p.prefill for step in failing for p in by_step[step][0].pieces if hits.get(p.request, {}).get(step) == 0}
    clean = {
        step
        for step, forwards in by_step.items()
        if step not in unclean and any(not kinds or piece.prefill in kinds for piece in forwards[0].pieces)
    }
    return failing, clean


def find_pattern(checker: "Checker", specs: Sequence[RequestSpec], block_size: int, k: int) -> Pattern:
    first = checker.findings[0]
    by_step: dict[StepId, list[Forward]] = {}
    for forward in checker.forwards:
        by_step.setdefault((forward.replica, forward.step), []).append(forward)
    failing, clean = _failing_and_clean(checker, by_step)
    result: Pattern = {
        "failing_steps": len(failing),
        "clean_steps": len(clean),
        "traits": [],
        "clean_steps_alike": 0,
        "rival_traits": [],  # these tell failing steps from clean ones just as well
    }
    if not failing or first.check == "distribution":
        return result
    traits = _traits_by_step(by_step, specs, k)
    shared = sorted(set.intersection(*(traits[step] for step in failing)))
    if _MIXED in shared:  # it implies the other two
        shared = [name for name in shared if name not in ("prefill rows", "decode rows")]
    sizes = {step: _sizes(by_step[step], block_size) for step in failing | clean}
    bounds = {name: min(sizes[step][name] for step in failing) for name in sizes[min(failing)]}
    outside = [block for forward in checker.forwards for _, block in forward.stray_reads if block >= 0]
    bounds[_BLOCK_ID] = min([*outside, bounds[_BLOCK_ID]])

    def clean_steps_with(size: int) -> dict[tuple[str, ...], int]:
        """For each combination of `size` shared traits."""
        return {names: sum(traits[step].issuperset(names) for step in clean) for names in combinations(shared, size)}

    thresholds: dict[tuple[str, ...], int] = {
        (name.format(bound),): sum(sizes[step][name] >= bound for step in clean) for name, bound in bounds.items()
    }
    # Of those that fewest clean steps share, the plainest comes first: a bound can be fitted to any few steps.
    counts = clean_steps_with(1) | thresholds | clean_steps_with(2)
    if (fewest := min(counts.values())) == len(clean):
        return result
    best = [names for names, alike in counts.items() if alike == fewest]
    by_block = (_BLOCK_ID.format(bounds[_BLOCK_ID]),)
    chosen = by_block if first.check == "out_of_range" and by_block in best else best[0]
    rivals = [names[0] for names in best if len(names) == 1 and names != chosen]
    return result | {"traits": list(chosen), "clean_steps_alike": fewest, "rival_traits": rivals}
