"""From the body of a request to what the engine is asked for."""

import zlib
from collections.abc import Sequence
from itertools import count

from sim.assembly.setup import Setup
from sim.core.errors import log
from sim.live.serve.api import MOST_CHOICES, ApiError, Chat, Completion
from sim.live.serve.text import Encode
from sim.models.weights import Model
from sim.workload.spec import RequestSpec
from sim_kernels.noise import make_key

_COMPLETION_TOKENS = 16  # the API's default
_HASHED_TOKENS = 16  # timing mode keeps one hash for each run of this many tokens, and not the prompt
_MOST_CHARACTERS_PER_TOKEN = 32


class Intake:
    def __init__(self, setup: Setup, model: Model | None, encode: Encode) -> None:
        """`model` is the numeric one."""
        self._model = model
        self._encode = encode
        self._limit = setup.settings("both").max_model_len
        self._truncates = setup.scenario.engine.truncate_outputs
        self._natural_lengths = setup.scenario.workload.output_len
        self._unseeded = count()

    def specs(self, body: Completion | Chat) -> list[RequestSpec]:
        """One for each choice."""
        for name in body.unmodelled():
            log.warning(f"Not modelled in a request: {name}.")
        if isinstance(body, Completion) and body.echo:
            raise ApiError(400, "echo is not served. Leave it out.", "echo")
        prompts = body.prompts() if isinstance(body, Completion) else [body.prompt()]
        if len(prompts) * (body.n or 1) > MOST_CHOICES:
            raise ApiError(400, f"A request may have at most {MOST_CHOICES} choices. Send fewer.", "n")
        return [self._spec(body, ids, choice) for ids in map(self._tokens, prompts) for choice in range(body.n or 1)]

    def _tokens(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if len(prompt) > _MOST_CHARACTERS_PER_TOKEN * self._limit:
            raise self._too_long("the prompt is far longer")
        ids = self._encode(prompt) if isinstance(prompt, str) else prompt
        if not ids:
            raise ApiError(400, "The prompt is empty. Send at least one token.", "prompt")
        if self._model and max(ids) >= self._model.vocab_size:
            raise ApiError(400, f"Token id {max(ids)} is outside the vocabulary of {self._model.vocab_size}.", "prompt")
        return ids

    def _spec(self, body: Completion | Chat, ids: Sequence[int], choice: int) -> RequestSpec:
        name = make_key(0, 0, next(self._unseeded)) if body.seed is None else make_key(body.seed, choice)
        spec = RequestSpec(name, 0, len(ids), 0)
        spec.output_len = self._output_len(body, spec)
        spec.priority = body.priority
        spec.temperature = body.temperature
        spec.cache_salt = zlib.crc32(body.cache_salt.encode(errors="replace")) + 1 if body.cache_salt else 0
        if self._model:
            spec.token_ids = tuple(ids)
            spec.wants_logits = top_logprobs(body) is not None
        else:
            starts = range(0, len(ids), _HASHED_TOKENS)
            spec.hash_ids = tuple(hash(tuple(ids[start : start + _HASHED_TOKENS])) for start in starts)
            spec.hash_block_size = _HASHED_TOKENS
        return spec

    def _output_len(self, body: Completion | Chat, spec: RequestSpec) -> int:
        room = self._limit - spec.input_len
        asked = asked_tokens(body)
        if room < 1 or (asked and asked > room and not self._truncates):
            raise self._too_long(f"the prompt has {spec.input_len:,} and max_tokens is {asked or 1:,}")
        if asked or body.ignore_eos:
            return min(asked or room, room)
        span = self._natural_lengths
        low, high = span if isinstance(span, tuple) else (span, span)
        return max(1, min(room, low + spec.id % (high - low + 1)))

    def _too_long(self, why: str) -> ApiError:
        message = f"This model's maximum context length is {self._limit} tokens, and {why}. Shorten one of them."
        return ApiError(400, message, "max_tokens", "context_length_exceeded")


def asked_tokens(body: Completion | Chat) -> int | None:
    """None if the answer is to end by itself."""
    if isinstance(body, Chat):
        return body.max_completion_tokens or body.max_tokens
    return body.max_tokens or _COMPLETION_TOKENS


def top_logprobs(body: Completion | Chat) -> int | None:
    if isinstance(body, Chat):
        return (body.top_logprobs or 0) if body.logprobs else None
    return body.logprobs
