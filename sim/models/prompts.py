"""The tokens that a request's content ids stand for."""

import functools

from sim.models import corpus
from sim.models.weights import Model
from sim.workload.spec import RequestSpec, text_segments
from sim_kernels.noise import Stream, make_key


class Prompts:
    def __init__(self, model: Model, seed: int) -> None:
        self._model, self._seed = model, seed
        self._segment = functools.lru_cache(4096)(self._write)

    def _write(self, name: int, length: int) -> list[int]:
        key = make_key(self._seed, Stream.CONTENT, name % 2**64, name >> 64)
        characters = length + 32  # so that the tokens kept never depend on where the story was cut
        while len(tokens := self._model.encode(bytes(corpus.text_tokens(key, characters)).decode())) < length + 32:
            characters *= 2
        return list(tokens[:length])

    def tokens(self, spec: RequestSpec) -> list[int]:
        """The prompt, with a placeholder for each image cell."""
        tokens = list(spec.token_ids) or [t for segment in text_segments(spec) for t in self._segment(*segment)]
        for image in spec.images:
            tokens[image.start : image.start] = [corpus.IMAGE_TOKEN] * image.tokens
        return tokens
