"""The executor of timing mode: no tensors, and acceptance drawn from given figures."""

from collections.abc import Sequence

import numpy as np

from sim.engine.cohort import Ints
from sim.engine.request import Batch, Chunk, Request
from sim.scenario.schema import Speculation
from sim_kernels.noise import Stream, make_key, uniform

DEFAULT_ACCEPTANCE = 0.8  # of each draft, given the one before


def acceptance_by_position(config: Speculation) -> list[float]:
    """The share of rounds that accept each position. A mean length is spread as a geometric series."""
    k = config.num_speculative_tokens
    if config.acceptance is not None:
        return config.acceptance[:k]
    length = config.acceptance_length if config.accept_ratio is None else 1 / (1 - config.accept_ratio)
    ratio = DEFAULT_ACCEPTANCE
    if length is not None:
        roots = np.roots([*[1.0] * k, 1 - length])
        ratio = float(np.clip(roots[np.abs(roots.imag) < 1e-9].real.max(), 0, 1))
    return [ratio ** (position + 1) for position in range(k)]


class TimingExecutor:
    def __init__(self, seed: int, acceptance: Sequence[float], replay: Sequence[Sequence[int]] | None) -> None:
        """`replay` gives each request's accepted counts by round, in place of draws."""
        self._key, self._replay = make_key(seed, Stream.ACCEPTANCE), replay
        self._k, self._falling = len(acceptance), -np.array(acceptance)
        self._draws: dict[int, Ints] = {}

    def forecast(self, request: Request) -> Ints:
        if (draws := self._draws.get(request.index)) is None:
            rounds = request.spec.output_len
            if self._replay is None:
                luck = uniform(make_key(self._key, request.spec.id), np.arange(rounds))
                draws = self._falling.searchsorted(-luck).astype(np.int64, copy=False)
            else:
                draws = np.array([*self._replay[request.index], *[0] * rounds], np.int64)
            self._draws[request.index] = draws
        return draws[request.rounds :]

    def accepted(self, chunk: Chunk) -> int:
        return min(int(self.forecast(chunk.request)[0]), chunk.rows - 1)

    def drafted(self, request: Request) -> int:
        return self._k

    def finish(self, request: Request) -> None:
        self._draws.pop(request.index, None)

    def allocate(self, blocks: int) -> None:
        """There are no caches."""

    def base(self, batch: Batch) -> None:
        """A stage only takes its time."""

    resize = allocate
    vision = verify = draft = base
