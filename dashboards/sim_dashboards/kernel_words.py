"""A kernel check in words and rows."""

from collections.abc import Sequence

from sim_dashboards.words import Rows, Summary, first_few, spans

_LISTED_CASES = 4
_FEATURES = {
    "mla": "values that are narrower than the keys",
    "strided": "tensors that are not contiguous",
    "big-pool": "a cache so large that its offsets pass 2^31",
    "padding": "padded rows, and sequences without rows",
    "wide-groups": "more than 16 query heads for a KV head",
}


def _scope(report: Summary) -> str:
    return f"{report['cases']} {'quick ' * report['quick']}cases of {report['op']} in {report['dtype']}"


def _skipped(report: Summary) -> str:
    words = f"{report['skipped']} skipped for their sizes"
    return words + ", whose patterns ran at the nearest allowed" * bool(report["skipped"])


def passed(report: Summary) -> str:
    return f"PASSED: {_scope(report)}; {_skipped(report)}"


def failed(report: Summary, place: int) -> str:
    causes = report["causes"]
    which = f", cause {place + 1} of {len(causes)}" if len(causes) > 1 else ""
    return f"FAILED [{causes[place]['kind']}]{which}: {causes[place]['message']}"


def coverage(report: Summary) -> list[str]:
    if report["causes"]:
        failures = sum(len(cause["cases"]) for cause in report["causes"])
        line = f"Of {_scope(report)}, {report['cases_passed']} passed and {failures} failed; {_skipped(report)}."
        not_run = report["cases"] - report["cases_passed"] - failures
        if not_run > 0:
            line += f" The other {not_run} were not run. To run them, add --keep-going."
        return [line]
    covered = [f"Covered: {', '.join(report['covered'])}."] if report["covered"] else []
    margin = f"The largest error is {report['tolerance_used']:.1%} of what rounding can explain."
    margin += f" It is in {report['closest_case']}." if report["closest_case"] else ""
    return [margin, f"Block ids were tried up to {report['largest_pool'] - 1:,}.", *covered]


def not_asked(report: Summary) -> list[str]:
    lines = [f"{name}: {_FEATURES[name]}" for name in report["not_asked"] if name in _FEATURES]
    if keywords := [name for name in report["not_asked"] if name not in _FEATURES]:
        lines.append(f"keywords: those of {', '.join(keywords)} that the kernel takes")
    return lines


def gaps(report: Summary) -> list[str]:
    lines = []
    if names := ", ".join(report["untested_keywords"]):
        lines.append(f"Not tested, although the kernel takes them: {names}. Add --features keywords.")
    if names := ", ".join(report["not_covered"]):
        line = f"Not covered, as this kernel cannot be tested on them: {names}."
        has_keywords = not _FEATURES.keys() >= set(report["not_covered"])
        lines.append(line + " A keyword needs an argument of exactly that name." * has_keywords)
    return lines


def from_scheduler(report: Summary) -> str:
    built = [case for case in report["cases_run"] if case["scheduled"]]
    if not built:
        why = " --quick has none." if report["quick"] else ""
        return f"None of the cases that ran is a step that a scheduler built.{why}"
    mixed = sum(bool(case["prefills"] and case["decodes"]) for case in built)
    failed = sum(bool(case["cause"]) for case in built)
    return (
        f"{len(built)} of the cases are steps that a scheduler built, by vLLM's or FastDeploy's rules. Of those, "
        f"{failed or 'none'} failed. {mixed} of the {len(built)} mix prefills with decodes. Their contexts reach "
        f"{max(case['longest'] for case in built):,}, and k in their ids is the number of drafts. The other cases are "
        "designed to reach boundaries, long contexts and features."
    )


def kernel(report: Summary) -> str:
    return f"Kernel: {report['source']}, on {report['device']}"


def cases(cause: Summary) -> str:
    ids = cause["cases"]
    return f"{'Cases' if len(ids) > 1 else 'Case'} {first_few(ids, _LISTED_CASES)}."


def clues(cause: Summary) -> list[str]:
    lines = []
    if cause["slips"]:
        line = f"The output is what it would be if {', or if '.join(cause['slips'])}."
        if len(cause["cases"]) > max(1, cause["cases_with_slips"]):
            line += (
                f" That fits {cause['cases_with_slips'] or 'none'} of the {len(cause['cases'])} cases before shrinking."
            )
            if 2 * cause["cases_with_slips"] < len(cause["cases"]):
                line += " So it may only resemble the real mistake."
        lines.append(line)
    if shared := "; ".join(cause["shared"]):
        count = len(cause["cases"])
        evidence = "That rests on one case. --keep-going finds more."
        if count > 1:
            evidence = f"Of the cases that have all of that, {count} failed and {cause['passing_alike']} passed."
        lines.append(f"Every failing batch has {shared}. {evidence}")
    return lines


def smallest(cause: Summary) -> list[str]:
    more = "".join(f", {words}" for words in settings(cause))
    lines = [
        f"Shrunk from {cause['case']}, it has query heads {cause['q_heads']}, KV heads {cause['kv_heads']}, head size "
        f"{cause['head_dim']}, block size {cause['block_size']}, blocks {cause['blocks']}{more}. "
        f"Unused slots hold {cause['unused_slots_hold']}."
    ]
    if cause["wrong_rows"]:
        lines.append(
            f"{cause['wrong_values']:,} of its {cause['values']:,} output values are wrong, in head "
            f"{spans(cause['wrong_heads'])} and dim {_few_spans(cause['wrong_dims'])}."
            + f" The largest error is {cause['largest_error']:.3g}."
            * (cause["kind"] == "mismatch")
        )
    if cause["keys"]:
        lines.append(_keys_seen(cause["keys"]))
    if wider := cause["wider"]:
        sizes = ", ".join(f"{key} {wider[key]}" for key in ("cached", "rows", "window") if wider[key] is not None)
        lines.append(
            f"More keys are wrong in a larger batch ({sizes}), so look at where a loop or a tile starts and ends. "
            + _keys_seen(wider)
        )
    return lines


def settings(case: Summary) -> list[str]:
    named = case["settings"].items()
    return ["freed blocks behind the window" if name == "frees_blocks" else f"{name} {value}" for name, value in named]


def _keys_seen(keys: Summary) -> str:
    wrong = []
    if keys["missed"]:
        wrong.append(f"misses {_few_spans(keys['missed'])}")
    if keys["extra"]:
        wrong.append(f"also sees {_few_spans(keys['extra'])}")
    if keys["reads_elsewhere"]:
        wrong.append("reads blocks or a KV head that are not its own")
    wanted = spans(range(keys["first"], keys["last"] + 1))
    found = " and ".join(wrong) or "sees exactly those when all scores are equal, so look at their weights or values"
    return f"Row {keys['row']}, head {keys['head']} should see the keys at positions {wanted}. It {found}."


def sequences(cause: Summary) -> Rows:
    rows, first = [], 0
    for seq in cause["sequences"]:
        wrong = [row - first for row in cause["wrong_rows"] if 0 <= row - first < seq["rows"]]
        which = f"row {_few_spans(wrong)}" if wrong else "none" if cause["wrong_rows"] else "-"
        rows.append([seq["kind"], seq["slot"], seq["cached"], seq["rows"], which, spans(seq["blocks"])])
        first += seq["rows"]
    return ["Kind", "Slot", "Cached", "Rows", "Wrong rows", "Blocks"], rows


def _few_spans(numbers: Sequence[int]) -> str:
    words = spans(numbers)
    return words if len(words) < 40 else f"{len(numbers)} from {numbers[0]} to {numbers[-1]}"
