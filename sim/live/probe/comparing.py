"""How far an answer lies from the one taken alone, and how far is too far."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from scipy.special import bdtrc

from sim.live.probe.conditions import AGAIN, BATCH, BESIDE_PREFILLS
from sim.live.probe.records import Answer, Request, Token

_NEGLIGIBLE_LOGPROB = -20
_FLOAT32_NOISE = 1e-3
_FLOAT32_THRESHOLD = 0.02
_LEAST_THRESHOLD = 0.75  # a 16-bit logit of 20 moves in steps of 0.125
_MOST_NOISE = 0.4  # a typical answer that differs by more than this is not rounding
_NOISE_FACTOR = 6
_LEAST_PARTING_RATE = 0.03  # of a token, without log-probabilities
_MOST_PARTING_RATE = 0.08
_FALSE_ALARM_RATE = 1e-5
_SHOWN_CHARACTERS = 60


class Difference(NamedTuple):
    """Answers are compared up to the first token that differs, since after it they answer different texts."""

    request: Request
    logprob: float  # the largest difference
    position: int  # of that, or of the first token that differs
    tokens: int  # compared
    parted: bool
    alone: str  # each text around where they part
    text: str


def compare(request: Request, answer: Answer) -> Difference | None:
    """None if the two cannot be compared."""
    assert request.subject
    alone = request.subject.alone
    if alone.prompt_tokens + request.skipped != answer.prompt_tokens and answer.prompt_tokens:
        return None  # its own answer was tokenised differently as a prompt
    expected = alone.text[len(request.prompt) - len(request.subject.prompt) :]
    same = _common_prefix_len(expected, answer.text)
    is_cut_short = answer.output_tokens < min(request.output_len, alone.output_tokens - request.skipped)
    parted = same < min(len(expected), len(answer.text)) or is_cut_short
    shown = slice(max(0, same - _SHOWN_CHARACTERS // 3), same + _SHOWN_CHARACTERS)
    gaps = []
    for own, other in zip(alone.tokens[request.skipped :], answer.tokens):
        gaps.append(_gap(own, other))
        if own.text != other.text:
            break
    else:
        if is_cut_short:
            gaps += map(_gap_to_the_end, alone.tokens[request.skipped + len(gaps) :][:1])
    if gaps:
        position = gaps.index(max(gaps))
        return Difference(
            request, gaps[position], request.skipped + position, len(gaps), parted, expected[shown], answer.text[shown]
        )
    tokens = round(same * alone.output_tokens / max(1, len(alone.text))) + parted
    return Difference(request, 0.0, tokens - parted, tokens, parted, expected[shown], answer.text[shown])


def _common_prefix_len(one: str, other: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def _gap(own: Token, other: Token) -> float:
    """The least by which some log-probability must have moved."""
    gaps = [0.0]
    for one, two in ((own, other), (other, own)):
        logprobs = {two.text: two.logprob} | two.top
        unlisted = min(two.top.values(), default=two.logprob)  # the most that any other token has
        for text, logprob in ({one.text: one.logprob} | one.top).items():
            if logprob > _NEGLIGIBLE_LOGPROB:
                gaps.append(logprob - logprobs.get(text, unlisted))
        if one.text != two.text:  # both are greedy, so the two tokens must have changed places
            gaps.append((two.logprob - logprobs.get(one.text, unlisted)) / 2)
    return max(gaps)


def _gap_to_the_end(token: Token) -> float:
    """The least by which an end token must have gained, to win in its place."""
    others = [logprob for text, logprob in token.top.items() if text != token.text]
    left_over = math.log(max(1 - math.exp(min(0, token.logprob)), math.exp(_NEGLIGIBLE_LOGPROB)))
    return max(0, token.logprob - max(others, default=left_over)) / 2


class Noise(NamedTuple):
    """What the server's rounding does to a typical answer."""

    logprob: float | None  # None without log-probabilities
    threshold: float | None
    parting_rate: float  # of a token

    @classmethod
    def of(cls, by_condition: Mapping[str, Sequence[Difference]], has_logprobs: bool) -> "Noise":
        by_condition = {name: found for name, found in by_condition.items() if found}
        rates = [sum(d.parted for d in found) / max(1, sum(d.tokens for d in found)) for found in by_condition.values()]
        rate = median(rates or [0.0])
        if not has_logprobs:
            return cls(None, None, rate)
        typical = {name: median(d.logprob for d in found) for name, found in by_condition.items()}
        by_batch = max(typical.get(name, 0) for name in (AGAIN, BATCH, BESIDE_PREFILLS))
        # No difference at all does not show float32: kernels that ignore the batch may round in 16 bits elsewhere.
        if 0 < by_batch < _FLOAT32_NOISE and BATCH in typical:
            return cls(by_batch, _FLOAT32_THRESHOLD, rate)
        level = max((value for value in typical.values() if value < 2 * _MOST_NOISE), default=0.0)
        level = min(level, _MOST_NOISE)
        return cls(level, max(_LEAST_THRESHOLD, _NOISE_FACTOR * level), rate)

    def beyond(self, differences: Sequence[Difference]) -> list[Difference]:
        """Those that noise does not explain, the worst first. Text alone is judged by how early all of them part."""
        if self.threshold is not None:
            return sorted((d for d in differences if d.logprob > self.threshold), key=lambda d: -d.logprob)
        parted = sorted((d for d in differences if d.parted), key=lambda d: d.tokens)
        rate = min(_MOST_PARTING_RATE, max(_LEAST_PARTING_RATE, 2 * self.parting_rate))
        chance = bdtrc(len(parted) - 1, sum(d.tokens for d in differences), rate) if parted else 1
        return parted if chance < _FALSE_ALARM_RATE else []

    def is_decisive(self, wrong: Sequence[Difference]) -> bool:
        """Rounding has rare large effects, as when it picks another expert. So one prompt alone must be far out."""
        if self.threshold is None or self.threshold == _FLOAT32_THRESHOLD:
            return bool(wrong)
        return len({d.request.subject for d in wrong}) > 1 or any(d.logprob > 2 * self.threshold for d in wrong)

    def shows_in(self, differences: Sequence[Difference]) -> Difference | None:
        """The worst of a few answers, if it is as bad as those of a finding."""
        if self.threshold is None:
            early = [d for d in differences if d.parted and d.tokens < 0.5 / _LEAST_PARTING_RATE]
            return min(early, key=lambda d: d.tokens, default=None)
        return next(iter(self.beyond(differences)), None)
