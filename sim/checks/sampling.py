"""The reference's own temperature, noise and probabilities. They state the rules again, and share no code."""

import numpy as np
from numpy.typing import NDArray

from sim.scenario.schema import Scenario
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Floats, Ints

_SAMPLING_STREAM = 1
_ACCEPTANCE_STREAM = 2
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
Words = NDArray[np.uint64]


def reference_temperature(scenario: Scenario, spec: RequestSpec) -> float:
    speculation = scenario.engine.speculation
    if speculation is not None and speculation.verify_strategy == "greedy":
        return 0.0
    return spec.temperature if spec.temperature is not None else scenario.numerics.temperature


def _split_mix(words: Words) -> Words:
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(multiplier)
    return words ^ (words >> np.uint64(31))


def _uniforms(seed: int, stream: int, request_id: int, counters: Ints) -> NDArray[np.float64]:
    """SplitMix64, keyed by seed, stream and request."""
    key = np.zeros(1, np.uint64)
    for part in (seed, stream, request_id):
        key = _split_mix(key + np.uint64(part % 2**64) + _GAMMA)
    top_bits = _split_mix(key + counters.astype(np.uint64) * _GAMMA) >> np.uint64(11)
    return np.asarray(np.maximum(top_bits.view(np.int64), 0.5) / 2**53)


def reference_noise(seed: int, request_id: int, positions: Ints, vocab: int) -> Floats:
    """Gumbel noise [positions, vocab], drawn at position * vocab + token."""
    uniforms = _uniforms(seed, _SAMPLING_STREAM, request_id, np.add.outer(positions * vocab, np.arange(vocab)))
    return np.asarray(-np.log(-np.log(uniforms)), np.float32)


def acceptance_draws(seed: int, request_id: int, positions: Ints) -> NDArray[np.float64]:
    """Rejection sampling accepts the draft at a position if its draw is below p_base / p_draft."""
    return _uniforms(seed, _ACCEPTANCE_STREAM, request_id, positions)


def probabilities(logits: Floats, temperature: float) -> NDArray[np.float64]:
    weights = np.exp((logits - logits.max(1, keepdims=True)).astype(np.float64) / temperature)
    return np.asarray(weights / weights.sum(1, keepdims=True))
