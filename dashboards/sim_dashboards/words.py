"""Labels and figures as text. The pages and the command line say the same things, from here and `*_words.py`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Stored = dict[str, Any]
"""A file of a result folder, or a part of one. Any release may have written it, so its keys are not fixed."""
Summary = Mapping[str, Any]
"""The same, read only, so that the command line can pass its typed records too."""
Rows = tuple[list[str], list[list[Any]]]

LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "e2el_ms": "End-to-end"}
LABELS = {
    "output_throughput": "Output throughput (tokens/s)",
    "throughput_per_card": "Throughput per GPU (tokens/s)",
    "speed_per_user": "Speed per user (tokens/s)",
    "request_goodput": "Goodput (requests/s)",
    "slo_attainment": "SLO met (share)",
    "mean_ttft_ms": "Mean TTFT (ms)",
    "p99_ttft_ms": "p99 TTFT (ms)",
    "mean_tpot_ms": "Mean TPOT (ms)",
    "p99_tpot_ms": "p99 TPOT (ms)",
    "p99_itl_ms": "p99 ITL (ms)",
    "mean_e2el_ms": "Mean end-to-end (ms)",
    "p99_e2el_ms": "p99 end-to-end (ms)",
    "spec_decode_acceptance_rate": "Acceptance (%)",
    "preemptions": "Preemptions",
    "mixed_steps": "Mixed steps",
    "peak_prefills_per_step": "Most prefills in a step",
}


def figure(value: object) -> str:
    """A value as text. One just below 1 or 100 gets more digits, so that it is never rounded up to the whole."""
    if value is None:
        return "-"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) or abs(value) >= 1000 or value == 0:
        return f"{value:,.0f}"
    texts = (f"{value:.{digits}g}" for digits in range(4 if abs(value) >= 1 else 3, 18))
    return next(text for text in texts if text not in ("1", "100") or value > float(text) - 1e-9)


def percent(share: float, target: float = 1) -> str:
    """It is never rounded to 0%, to 100% or to the target that it is compared with."""
    texts = (f"{share:.{digits}%}" for digits in range(1, 10))
    return next((text for text in texts if float(text[:-1]) not in (0, 100, round(100 * target, 9))), f"{share:.1%}")


def label_without_ms(key: str) -> str:
    return LABELS[key].removesuffix(" (ms)")


def value_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def settings(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={value_text(value)}" for key, value in values.items()) or "as given"


def first_few(items: Sequence[str], most: int) -> str:
    """As in "a, b and 3 more"."""
    listed = ", ".join(items[:most])
    return listed if len(items) <= most else f"{listed} and {len(items) - most} more"


def spans(numbers: Sequence[int]) -> str:
    """3, 4, 5, 9 as "3-5, 9"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(f"{a}-{b}" if b > a else str(a) for a, b in runs[:6]) + ", ..." * (len(runs) > 6)
