"""The text that a workload's content ids stand for."""

import functools
from collections.abc import Callable, Sequence

from sim.models import corpus
from sim.models.weights import Model
from sim.workload.spec import ContentKind, content_parts
from sim_kernels.noise import Stream, make_key

_SPARE_TOKENS = 32  # so that the tokens kept never depend on where the story was cut


class Prompts:
    def __init__(self, model: Model, seed: int, answer_of: Callable[[int], Sequence[int]]) -> None:
        self._answer_of = answer_of
        self._model = model
        self._seed = seed
        self.text = functools.lru_cache(4096)(self._write)

    def _write(self, name: int, length: int) -> tuple[int, ...]:
        kind, number = content_parts(name)
        if kind == ContentKind.OUTPUT:
            return tuple(self._answer_of(number)[:length])
        if kind == ContentKind.TOKEN:
            return (number,)
        key = make_key(self._seed, Stream.CONTENT, name % 2**64, name >> 64)
        characters = length + _SPARE_TOKENS
        while True:
            tokens = self._model.encode(bytes(corpus.text_tokens(key, characters)).decode())
            if len(tokens) >= length + _SPARE_TOKENS:
                return tuple(tokens[:length])
            characters *= 2
