"""Stories of a wanted length in the server's own tokens."""

import random

from sim.live.probe.records import Request, Subject
from sim.live.probe.server import Server
from sim.models import corpus

_EARLY_SUBJECTS = 4
_EARLY_LENGTHS = 12, 56
# Prompts end on a block's edge or beside one, and outputs end at different times.
_LENGTHS = ((1, 40), (17, 12), (33, 28), (47, 20), (64, 48), (65, 8), (97, 64), (129, 32), (200, 16), (257, 24))
_LONG_LENGTHS = ((513, 20), (1025, 24), (2049, 28))
_LONGEST = 4096  # past it, no subject reaches max_model_len
_SAMPLE_CHARACTERS = 400


class Prompts:
    """It assumes one token per character until `measure` has asked the server."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._characters_per_token = 1.0
        self._added_tokens = 0  # that the server puts around any prompt

    async def measure(self, server: Server) -> None:
        """Finds the characters per token. Its prompts stay short, since a fuller cache may change acceptance."""
        short = 1
        long = min(_SAMPLE_CHARACTERS, server.max_model_len // 2, 15)
        counts = [await self._count(server, characters) for characters in (short, long)]
        if 0 < counts[1] - counts[0] < 0.6 * (long - short):  # its tokens are words or their parts
            long = min(_SAMPLE_CHARACTERS, 2 * server.max_model_len)
            counts[1] = await self._count(server, long)
        if counts[1] > counts[0] > 0:
            self._characters_per_token = (long - short) / (counts[1] - counts[0])
            self._added_tokens = counts[0] - 1

    async def _count(self, server: Server, characters: int) -> int:
        (answer,) = await server.send([[Request(self._story(characters), characters, 1)]])
        return answer.prompt_tokens if answer else 0

    def _story(self, characters: int) -> str:
        skipped = self._rng.randrange(40)  # so that prompts seldom begin alike
        story = bytes(corpus.text_tokens(self._rng.getrandbits(60), characters + 80)).decode()
        return story[story.index(" ", skipped) + 1 :][:characters]

    def text(self, tokens: int) -> str:
        """Where a token is a word, it stays a little short, and ends with a whole word."""
        tokens = max(1, tokens - self._added_tokens)
        if self._characters_per_token < 1.5:
            return self._story(max(1, int(tokens * self._characters_per_token)))
        story = self._story(max(1, int(0.85 * tokens * self._characters_per_token)))
        return story.rpartition(" ")[0] or story[:1]

    def filler(self, input_len: int, output_len: int) -> Request:
        return Request(self.text(input_len), input_len, output_len)

    def subjects(self, max_model_len: int) -> tuple[list[Subject], list[Subject]]:
        """Short ones, which are asked first, and the others."""
        lengths = [pair for pair in (*_LENGTHS, *_LONG_LENGTHS) if pair[0] + 8 <= max_model_len]
        if max_model_len <= _LONGEST:
            lengths += [(max_model_len - output, output) for output in (6, 16, 40) if max_model_len > 1.5 * output]

        def subject(input_len: int, output_len: int) -> Subject:
            input_len = min(input_len, max_model_len - 2)
            room = max_model_len - max(input_len, self._added_tokens + 1) - (self._characters_per_token > 1.5)
            return Subject(self.text(input_len), input_len, max(1, min(output_len, room)))

        return [subject(*_EARLY_LENGTHS) for _ in range(_EARLY_SUBJECTS)], [subject(*pair) for pair in lengths]

    async def fit(self, server: Server, subject: Subject) -> None:
        """Brings a prompt to its exact length, by words that are one token each."""
        if self._characters_per_token >= 1.5:
            (answer,) = await server.send([[Request(subject.prompt, subject.input_len, 1)]])
            subject.prompt += " a" * (subject.input_len - answer.prompt_tokens if answer else 0)
