"""Sampling, the verification of drafts, and n-gram drafts."""

from collections.abc import Iterable
from operator import eq

import numpy as np
from numpy.typing import NDArray

from sim_kernels.arrays import Floats, Ints

Probabilities = NDArray[np.float64]


def sample(logits: Floats, noise: Floats, temperatures: Floats) -> Ints:
    """A token for each row of logits [rows, vocab], by Gumbel noise of the same shape and a temperature a row."""
    tokens: Ints = (logits + temperatures[:, None] * noise).argmax(-1)
    return tokens


def probabilities(logits: Floats, temperature: float) -> Probabilities:
    scaled = (logits - logits.max(-1, keepdims=True)).astype(np.float64) / max(temperature, 1e-9)
    weights = np.exp(scaled)
    result: Probabilities = weights / weights.sum(-1, keepdims=True)
    return result


def _leading(accepts: Iterable[bool]) -> int:
    return [*accepts, False].index(False)


def verify_match(drafts: list[int], samples: list[int]) -> list[int]:
    """The tokens to emit: drafts [k] while they equal the base's own samples [k + 1], and one more."""
    return samples[: _leading(map(eq, drafts, samples)) + 1]


def verify_top_p(
    drafts: list[int], samples: list[int], base: Probabilities, top_p: float, candidates: int
) -> list[int]:
    """Accept drafts [k] that lie in the top-p set of base [k, vocab]. This shifts the distribution."""
    likelier = base > base[np.arange(len(drafts)), drafts, None]
    accepted = _leading(((base * likelier).sum(-1) < top_p) & (likelier.sum(-1) < candidates))
    return [*drafts[:accepted], samples[accepted]]


def verify_rejection(
    drafts: list[int],
    samples: list[int],
    base: Probabilities,
    draft: Probabilities,
    uniforms: Probabilities,
    noise: Floats,
) -> list[int]:
    """Accept each draft with probability base / draft, by `uniforms` [k].

    The first rejected one is drawn again from what the draft left of the base, by Gumbel `noise` [k, vocab].
    """
    rows = np.arange(len(drafts))
    accepted = _leading(uniforms * draft[rows, drafts] < base[rows, drafts])
    token = samples[accepted]
    if accepted < len(drafts):
        token = (np.log(np.maximum(base[accepted] - draft[accepted], 1e-300)) + noise[accepted]).argmax()
    return [*drafts[:accepted], int(token)]


def ngram_drafts(tokens: Ints, longest: int, k: int) -> Ints:
    """Up to k tokens that followed the earliest match of the longest suffix of `tokens` that occurs before."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    for back in range(1, min(longest, len(tokens))):
        longer = ends[(ends >= back) & (tokens[np.maximum(ends - back, 0)] == tokens[-1 - back])]
        if not len(longer):
            break
        ends = longer
    return tokens[ends[0] + 1 : ends[0] + 1 + k] if len(ends) else tokens[:0]
