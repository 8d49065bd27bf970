"""The text that a request would have had, from its first wrong token on."""

import numpy as np

from sim.checks.reference import DenseReference
from sim.checks.sampling import reference_noise, reference_temperature
from sim.models.weights import Model
from sim.scenario.schema import Scenario
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Ints

_CONTINUED_TOKENS = 48
_LEAST_FORWARDS = 16
_WORK_BUDGET = 1.2e9  # tokens x layers x width squared, for a whole run: about a second
_OVERHEAD_TOKENS = 100  # a forward's fixed cost, counted in tokens


class Continuations:
    """The reference has no cache, so each token takes a whole forward. It stops when its budget is spent."""

    def __init__(self, scenario: Scenario, model: Model) -> None:
        self._scenario = scenario
        self._model = model
        self._forwards = 0
        self._tokens_left = _WORK_BUDGET / (len(model.layers) * model.embedding.shape[1] ** 2)

    def after(self, spec: RequestSpec, right: Ints) -> list[int]:
        """`right` is the prompt and the start of the right output."""
        tokens = right.tolist()
        temperature = reference_temperature(self._scenario, spec)
        while len(tokens) < min(spec.total_len, len(right) + _CONTINUED_TOKENS):
            if self._tokens_left <= 0 and self._forwards >= _LEAST_FORWARDS:
                break
            self._forwards += 1
            self._tokens_left -= len(tokens) + _OVERHEAD_TOKENS
            reference = DenseReference(self._model, spec, np.array([*tokens, 0]), 0, tapped=False)
            noise = reference_noise(self._scenario.seed, spec.id, np.array([len(tokens)]), self._model.vocab_size)
            tokens.append(int((reference.logits(reference.base().hidden[-1]) + temperature * noise).argmax()))
        return list(tokens[len(right) :])
