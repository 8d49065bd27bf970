"""Turns logits into tokens. Noise is keyed by seed, request and position, so text does not depend on the schedule."""

from collections.abc import Sequence

import numpy as np

from sim.executors.row import Row
from sim.scenario.schema import Scenario, Speculation
from sim_kernels import sampling
from sim_kernels.arrays import Floats
from sim_kernels.noise import Stream, gumbel, make_key, uniform

_NOISE_VALUES = 2**13  # drawn at once, as a draw for one position is mostly overhead
_NO_NOISE = np.zeros((0, 0), np.float32)


def temperature_of(scenario: Scenario, own: float | None) -> float:
    """Of a request. Greedy verification makes all sampling greedy."""
    draft = scenario.engine.speculation
    if draft and draft.verify_strategy == "greedy":
        return 0.0
    return scenario.numerics.temperature if own is None else own


def noise_key(seed: int, stream: Stream, row: Row) -> int:
    return make_key(seed, stream, row.spec.id)


class Sampler:
    def __init__(self, scenario: Scenario, resample_stream: Stream) -> None:
        self._seed = scenario.seed
        self._resample_stream = resample_stream
        self._noise: dict[int, tuple[int, Floats]] = {}  # by request: a position, and the noise from there on
        self._config = scenario.engine.speculation or Speculation()

    def sample(self, logits: Floats, spans: Sequence[tuple[Row, int, int]], temperatures: Floats) -> list[int]:
        """A token for each row of logits. A span has a request, its first position and its number of rows."""
        if not spans:
            return []
        if not temperatures.any():
            return list(logits.argmax(1).tolist())
        noise = np.concatenate([self._noise_at(*span, logits.shape[1]) for span in spans])
        return list(sampling.sample(logits, noise, temperatures).tolist())

    def _noise_at(self, row: Row, start: int, rows: int, vocab: int) -> Floats:
        """Base and draft share it."""
        first, noise = self._noise.get(row.index, (0, _NO_NOISE))
        if not first <= start <= first + len(noise) - rows:
            first = min(start, row.known)
            end = max(start + rows, min(first + _NOISE_VALUES // vocab, len(row.tokens)))
            noise = gumbel(noise_key(self._seed, Stream.SAMPLE, row), np.arange(first, end), vocab)
            self._noise[row.index] = first, noise
        return noise[start - first : start - first + rows]

    def forget(self, request: int) -> None:
        self._noise.pop(request, None)

    def verify(self, row: Row, drafts: list[int], logits: Floats, samples: list[int]) -> list[int]:
        """The tokens to emit, given the base's logits and samples for the last token and each draft."""
        config, known, k = self._config, row.known, len(drafts)
        if not k or not row.temperature or config.verify_strategy == "target_match":
            return sampling.verify_match(drafts, samples)
        base = sampling.probabilities(logits[:k], row.temperature)
        if config.verify_strategy == "top_p":
            return sampling.verify_top_p(drafts, samples, base, config.top_p, config.max_candidate_len)
        positions = np.arange(known, known + k)
        draft = draft_probabilities(drafts, row.draft_logits, logits.shape[1], row.temperature)
        uniforms = uniform(noise_key(self._seed, Stream.ACCEPT, row), positions)
        noise = gumbel(noise_key(self._seed, self._resample_stream, row), positions, logits.shape[1])
        return sampling.verify_rejection(drafts, samples, base, draft, uniforms, noise)


def draft_probabilities(
    drafts: list[int], logits: list[Floats], vocab: int, temperature: float
) -> sampling.Probabilities:
    """[k, vocab]. An n-gram draft has no logits, and is certain."""
    if logits:
        return sampling.probabilities(np.array(logits[: len(drafts)]), temperature)
    return np.asarray(np.arange(vocab) == np.array(drafts)[:, None], np.float64)
