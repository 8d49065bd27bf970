"""Replays each decision of rejection sampling. A wrong rule can shift the distribution too little for its test."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sim.checks.sampling import acceptance_draws, probabilities
from sim.core.evidence import Round
from sim_kernels.arrays import Floats


class Sampling(NamedTuple):
    seed: int
    request_id: int
    temperature: float
    logit_tolerance: float


def wrong_decisions(rounds: list[Round], logits: Floats, sampling: Sampling) -> Iterator[tuple[Round, str]]:
    """`logits` are the reference's, with a row for each emitted token. Drafts after a rejection are not judged."""
    judged = [(entry, n) for entry in rounds for n in range(min(entry.accepted + 1, len(entry.drafts)))]
    if not judged:
        return
    positions = np.array([entry.position + n for entry, n in judged])
    drafts = np.arange(len(judged)), [entry.drafts[n] for entry, n in judged]
    ratios = probabilities(logits[positions - rounds[0].position], sampling.temperature)[drafts]
    if judged[0][0].draft_logits:  # else they are n-gram drafts, which are certain
        ratios /= probabilities(np.array([entry.draft_logits[n] for entry, n in judged]), sampling.temperature)[drafts]
    draws = acceptance_draws(sampling.seed, sampling.request_id, positions)
    accepted = np.array([n < entry.accepted for entry, n in judged])
    near_tie = np.abs(np.log(draws / ratios)) <= 2 * sampling.logit_tolerance / sampling.temperature
    for row in np.flatnonzero((accepted != (draws < ratios)) & ~near_tie):
        message = (
            f"the draft at position {positions[row]} was {'accepted' if accepted[row] else 'rejected'} with a draw of "
            f"{draws[row]:.3f}, and rejection sampling accepts below p_base / p_draft = {ratios[row]:.3g}"
        )
        yield judged[row][0], message
