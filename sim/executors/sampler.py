"""Turns logits into tokens. Noise is keyed by seed, request and position, so text does not depend on the schedule."""

from collections.abc import Sequence

import numpy as np

from sim.executors.evidence import Transcript
from sim.scenario.schema import Scenario, Speculation
from sim_kernels import sampling
from sim_kernels.arrays import Floats, Ints
from sim_kernels.noise import Stream, gumbel, make_key, uniform


def temperature_of(scenario: Scenario) -> float:
    """Greedy verification makes all sampling greedy."""
    draft = scenario.engine.speculation
    return 0.0 if draft and draft.verify_strategy == "greedy" else scenario.numerics.temperature


def noise_key(seed: int, stream: Stream, transcript: Transcript) -> int:
    return make_key(seed, stream, transcript.spec.id)


class Sampler:
    def __init__(self, scenario: Scenario, resample_stream: Stream) -> None:
        self._seed, self._temperature, self._resample_stream = (
            scenario.seed,
            temperature_of(scenario),
            resample_stream,
        )
        self._config = scenario.engine.speculation or Speculation()

    def sample(self, logits: Floats, transcripts: Sequence[Transcript], rows: Ints, positions: Ints) -> Ints:
        """The token at each of `positions`, of which each transcript has `rows`. Base and draft share noise."""
        keys = np.array([noise_key(self._seed, Stream.SAMPLE, t) for t in transcripts], np.uint64).repeat(rows)
        noise = gumbel(keys, positions, logits.shape[1]) if self._temperature else np.zeros_like(logits)
        return sampling.sample(logits, noise, self._temperature)

    def verify(self, transcript: Transcript, logits: Floats, samples: Ints) -> list[int]:
        """The tokens to emit, given the base's logits and samples for the last token and each draft."""
        config, known, k = self._config, transcript.known, len(samples) - 1
        drafts = transcript.tokens[known : known + k]
        if not k or not self._temperature or config.verify_strategy == "target_match":
            return sampling.verify_match(drafts, samples)
        base = sampling.probabilities(logits[:k], self._temperature)
        if config.verify_strategy == "top_p":
            return sampling.verify_top_p(drafts, samples, base, config.top_p, config.max_candidate_len)
        positions = np.arange(known, known + k)
        draft = draft_probabilities(drafts, transcript.draft_logits, logits.shape[1], self._temperature)
        luck = uniform(noise_key(self._seed, Stream.ACCEPT, transcript), positions)
        noise = gumbel(noise_key(self._seed, self._resample_stream, transcript), positions, logits.shape[1])
        return sampling.verify_rejection(drafts, samples, base, draft, luck, noise)


def draft_probabilities(drafts: Ints, logits: list[Floats], vocab: int, temperature: float) -> sampling.Probabilities:
    """[k, vocab]. An n-gram draft has no logits, and is certain."""
    if logits:
        return sampling.probabilities(np.array(logits[: len(drafts)]), temperature)
    return np.asarray(np.arange(vocab) == drafts[:, None], np.float64)
