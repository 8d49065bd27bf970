"""The executor of timing mode: no tensors, and acceptance drawn from given figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np

from sim.core.protocols import Ints
from sim.core.records import Batch, StepOutput
from sim.scenario.schema import Speculation
from sim.workload.spec import RequestSpec
from sim_kernels.noise import Stream, make_key, uniform

DEFAULT_ACCEPTANCE = 0.8  # of each draft, given the one before
_DRAWN_AHEAD = 1024  # rounds
_NO_OUTPUT = StepOutput({}, {})


def acceptance_by_position(config: Speculation) -> list[float]:
    """The share of rounds that accept each position. A mean length is spread as a geometric series."""
    k = config.num_speculative_tokens
    if config.acceptance is not None:
        return config.acceptance[:k]
    if config.accept_ratio_per_head is not None:
        return list(accumulate(config.accept_ratio_per_head[:k], mul))
    length = config.acceptance_length if config.accept_ratio is None else 1 / (1 - config.accept_ratio)
    ratio = DEFAULT_ACCEPTANCE
    if length is not None:
        roots = np.roots([*[1.0] * k, 1 - length])
        ratio = float(np.clip(roots[np.abs(roots.imag) < 1e-9].real.max(), 0, 1))
    return [ratio ** (position + 1) for position in range(k)]


@dataclass(slots=True)
class _Draws:
    """A request's accepted drafts, for rounds from `first` on."""

    first: int
    accepted: Ints


class TimingExecutor:
    """Draws are keyed by seed, request and round, so one executor serves every replica."""

    def __init__(
        self,
        seed: int,
        acceptance: Sequence[float],
        spec_of: Callable[[int], RequestSpec],
        replay: Sequence[Sequence[int]] | None,
    ) -> None:
        """`replay` gives each request's accepted counts by round, in place of draws."""
        self._key = make_key(seed, Stream.ACCEPTANCE)
        self._falling = -np.array(acceptance)
        self._spec_of = spec_of
        self._replay = replay
        self._last_stage = "draft" if acceptance else "base"
        self._filler = [(0,) * count for count in range(len(acceptance) + 2)]
        self._drafts = self._filler[len(acceptance)]
        self._draws: dict[int, _Draws] = {}
        self._next_round: dict[int, int] = {}

    def run(self, stage: str, batch: Batch) -> StepOutput | None:
        if stage != self._last_stage:
            return None
        tokens = {}
        for chunk in batch.prefills:
            if chunk.samples:
                tokens[chunk.request] = self._filler[1]
        for chunk in batch.decodes:
            accepted = min(self._draw(chunk.request), chunk.draft_rows) if self._drafts else 0
            tokens[chunk.request] = self._filler[1 + accepted]
        return StepOutput(tokens, dict.fromkeys(tokens, self._drafts)) if tokens else _NO_OUTPUT

    def _draw(self, request: int) -> int:
        this_round = self._next_round.get(request, 0)
        self._next_round[request] = this_round + 1
        return self.accepted(request, this_round, 1).item()

    def accepted(self, request: int, first_round: int, rounds: int) -> Ints:
        draws = self._draws.get(request)
        if draws is None or not draws.first <= first_round <= draws.first + len(draws.accepted) - rounds:
            spec = self._spec_of(request)
            count = max(rounds, min(_DRAWN_AHEAD, spec.output_len))
            if self._replay is None:
                uniforms = uniform(make_key(self._key, spec.id), np.arange(first_round, first_round + count))
                accepted = self._falling.searchsorted(-uniforms).astype(np.int64, copy=False)
            else:
                recorded = self._replay[request][first_round : first_round + count]
                accepted = np.array([*recorded, *[0] * (count - len(recorded))], np.int64)
            draws = self._draws[request] = _Draws(first_round, accepted)
        start = first_round - draws.first
        return draws.accepted[start : start + rounds]

    def resume_at(self, request: int, next_round: int) -> None:
        self._next_round[request] = next_round

    def finish(self, request: int) -> None:
        self._draws.pop(request, None)
        self._next_round.pop(request, None)

    def start(self, profile_blocks: int, blocks: int) -> None:
        """There are no caches to size."""

    def export_kv(self, request: int, blocks: Sequence[int]) -> None:
        """There is no KV to copy."""

    def import_kv(self, request: int, exported: object) -> None:
        """There is no KV to copy."""
