"""Workloads made from a scenario's own requests, whatever their source."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sim.workload.build import Requests
from sim.workload.spec import RequestSpec, Turn


@dataclass(frozen=True)
class Replay:
    """The requests in their order, again and again. No pass finds the prompts of an earlier one in a cache."""

    count: int
    rate: float | None = None  # Poisson arrivals; infinity sends all at once, and None keeps their own times
    clients: int | None = None
    replicas: int = 1  # the requests are dealt to this many, and one replica that stands for all gets every share
    prefill_only: bool = False
    thinking: bool = True  # between a session's turns

    def __call__(self, workload: Requests) -> Requests:
        given = workload.specs
        specs: list[RequestSpec] = []
        copies: list[int] = []
        for index, arrival_ns in enumerate(self._arrivals_ns(given)):
            repeat, place = divmod(index, len(given))
            if turn := given[place].turn:
                turn = _repeated(turn, repeat, specs, index - place)
                turn.think_ns *= self.thinking
            previous = turn.previous if turn else None
            copies.append(repeat * self.replicas + index % self.replicas if previous is None else copies[previous])
            spec = _with_own_content(given[place], copies[-1])
            output_len = min(1, spec.output_len) if self.prefill_only else spec.output_len
            specs.append(replace(spec, id=index, arrival_ns=arrival_ns, output_len=output_len, turn=turn))
        return Requests(specs, self.clients)

    def _arrivals_ns(self, given: list[RequestSpec]) -> list[int]:
        if self.rate is None:
            span_ns = given[-1].arrival_ns - given[0].arrival_ns
            period_ns = span_ns + span_ns // max(1, len(given) - 1)
            places = (divmod(index, len(given)) for index in range(self.count))
            return [repeat * period_ns + given[place].arrival_ns for repeat, place in places]
        if math.isinf(self.rate):
            return [0] * self.count
        gaps_ns = np.random.default_rng(0).exponential(1e9 / self.rate, self.count)
        return [int(ns) for ns in np.cumsum(gaps_ns) - gaps_ns[0]]


@dataclass(frozen=True)
class Alone:
    """One request at a time. Those that are not in `whole` only fill the prefix cache."""

    whole: frozenset[int]

    def __call__(self, workload: Requests) -> Requests:
        specs = []
        for index, spec in enumerate(workload.specs):
            output_len = spec.output_len if index in self.whole or spec.turn else min(1, spec.output_len)
            specs.append(replace(spec, arrival_ns=0, output_len=output_len))
        return Requests(specs, 1)


def _repeated(turn: Turn, repeat: int, specs: list[RequestSpec], first: int) -> Turn:
    """In the pass that begins at `first` of `specs`."""
    previous = None if turn.previous is None else first + turn.previous
    earlier = specs[previous] if turn.earlier and previous is not None else None
    return replace(turn, session=f"{repeat} {turn.session}", previous=previous, earlier=earlier)


def _with_own_content(spec: RequestSpec, copy: int) -> RequestSpec:
    """Requests of one copy share with each other as the originals do. A `shared_prefix_len` is common to all."""
    if not copy or not spec.may_share:
        return spec

    def renamed(name: int) -> int:
        return hash((name, copy)) % 2**60

    return replace(
        spec,
        hash_ids=tuple(map(renamed, spec.hash_ids)),
        images=tuple(image._replace(name=renamed(image.name)) for image in spec.images),
        prompt=None,
        token_ids=(),
    )
