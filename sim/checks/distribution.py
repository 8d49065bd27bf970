"""A test that emitted tokens follow the base model's distribution.

Each bet tilts the expected distribution along one feature, and multiplies up the likelihood ratios of the tokens
that came. If sampling is right, every product has mean 1. So by Markov's inequality their average reaches
1 / FALSE_ALARM_RATE with at most that probability, at any number of tokens.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from sim.checks import sampling
from sim.core.evidence import ForwardId, Round
from sim.scenario.schema import Speculation
from sim_kernels.arrays import Floats, Ints

FALSE_ALARM_RATE = 1e-6
Doubles = NDArray[np.float64]
FEATURES = ("the base's own odds", "the draft's odds", "the noise that chose the rejected draft")
_TILTS = np.array([-1.5, -0.5, -0.15, -0.05, 0.05, 0.15, 0.5, 1.5])
_CANDIDATES = 32  # the likeliest tokens; the rest count as one outcome
# The shift under top-p verification is estimated for so many rows, from so many draws among the likeliest tokens.
_SHIFT_ROWS = 48
_SHIFT_DRAWS = 2048
_SHIFT_CANDIDATES = 12
_SHIFT_NOISE = sampling.reference_noise(0, 0, np.arange(_SHIFT_DRAWS), _SHIFT_CANDIDATES)


class Evidence(NamedTuple):
    tokens: int
    log_ratios: Doubles  # [features, tilts]
    last: ForwardId
    shifts: list[float]  # under top-p verification: total variation at some verified positions


class Outcome(TypedDict):
    tokens: int
    false_alarm_rate: float
    log10_evidence: float
    differs: bool
    leans_on: str
    top_p_shift: float | None


def _log_ratios(probabilities: Doubles, feature: Doubles, tokens: Ints) -> Doubles:
    """For each tilt: the log likelihood ratio of `tokens` under p * exp(tilt * feature), against p."""
    if not len(tokens):
        return np.zeros(len(_TILTS))
    rows = np.arange(len(tokens))[:, None]
    top = np.argpartition(probabilities, -min(_CANDIDATES, probabilities.shape[1]))[:, -_CANDIDATES:]
    probabilities = probabilities[rows, top]
    feature = feature[rows, top]
    tilted = np.exp(_TILTS.astype(np.float32)[:, None, None] * feature.astype(np.float32))
    expected = np.vecdot(tilted, probabilities) + np.maximum(0, 1 - probabilities.sum(-1))
    return np.asarray(_TILTS * feature[top == tokens[:, None]].sum() - np.log(expected).sum(-1))


def weigh(
    rounds: list[Round], tokens: Ints, logits: Floats, noise: Floats, temperature: float, config: Speculation
) -> Evidence:
    """`logits` and `noise` have a row for each of the emitted `tokens`."""
    first = rounds[0].position
    probabilities = sampling.probabilities(logits, temperature)
    verified: list[int] = []
    proposed: list[int] = []
    draft_logits: list[Floats] = []
    rejected = []
    for entry in rounds:
        if count := min(entry.accepted + 1, len(entry.drafts)):
            proposed += entry.drafts[:count]
            draft_logits += entry.draft_logits[:count]
            verified += range(entry.position - first, entry.position - first + count)
            if entry.accepted < count and config.verify_strategy == "rejection":
                rejected.append(len(verified) - 1)
    if draft_logits:
        draft = sampling.probabilities(np.array(draft_logits), temperature)
    else:  # an n-gram draft is certain
        draft = np.equal.outer(proposed, np.arange(probabilities.shape[1])).astype(np.float64)
    redrawn = [verified[n] for n in rejected]
    residual = np.maximum(probabilities[redrawn] - draft[rejected], 1e-300)
    log_ratios = [
        _log_ratios(probabilities, np.log(np.maximum(probabilities, 1e-5)), tokens),
        _log_ratios(probabilities[verified], draft, tokens[verified]),
        _log_ratios(residual / residual.sum(1, keepdims=True), noise[redrawn].astype(np.float64), tokens[redrawn]),
    ]
    shifts = []
    if config.verify_strategy == "top_p":
        shifts = [_top_p_shift(p, q, config) for p, q in zip(probabilities[verified][:_SHIFT_ROWS], draft)]
    return Evidence(len(tokens), np.array(log_ratios), rounds[-1].forward, shifts)


def _top_p_shift(base: Doubles, draft: Doubles, config: Speculation) -> float:
    """Total variation between the base's probabilities and what top-p verification emits, by simulated draws."""
    top = np.argsort(-base - draft)[:_SHIFT_CANDIDATES]
    top = top[np.argsort(-base[top])]
    base = base[top]
    draft = draft[top]
    noise = _SHIFT_NOISE[:, : len(top)]
    allowed = (base.cumsum() - base < config.top_p) & (np.arange(len(top)) < config.max_candidate_len)
    own, proposed = ((np.log(np.maximum(probabilities, 1e-300)) + noise).argmax(1) for probabilities in (base, draft))
    emitted = np.where(allowed[proposed], proposed, own)
    difference = np.bincount(own, minlength=len(top)) - np.bincount(emitted, minlength=len(top))
    return float(np.abs(difference).sum() / 2 / _SHIFT_DRAWS)


def conclude(evidence: Sequence[Evidence]) -> Outcome:
    total = np.sum([item.log_ratios for item in evidence], 0)
    log_mean = float(np.logaddexp.reduce(total.ravel())) - math.log(total.size)
    shifts = [shift for item in evidence for shift in item.shifts]
    return {
        "tokens": sum(item.tokens for item in evidence),
        "false_alarm_rate": FALSE_ALARM_RATE,
        "log10_evidence": round(log_mean / math.log(10), 2),
        "differs": log_mean >= -math.log(FALSE_ALARM_RATE),
        "leans_on": FEATURES[int(total.max(1).argmax())],
        "top_p_shift": round(sum(shifts) / len(shifts), 5) if shifts else None,
    }
