"""The conditions that break engines, each as a few trials."""

import random
import sys
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

from sim.live.probe.prompts import Prompts
from sim.live.probe.records import Request, Subject, Trial
from sim.live.probe.server import COMPLETIONS, Server

AGAIN = "alone again"
AS_PROMPT = "with its own answer in the prompt"
BATCH = "at rising batch"
BESIDE_PREFILLS = "beside prefills"
EDGES = "across chunk and block edges"
CACHE_HIT = "on a cache hit"
ABORT = "after an abort"
PRESSURE = "under memory pressure"
AFTERWARDS = "after all that load"

_SHORT = 300  # tokens of a prompt
_FILLER_TOKENS = 2048
_MOST_POOL_SHARE = 0.2  # of the token budget, for one trial that fills the pool


class Condition(NamedTuple):
    name: str
    trials: list[Trial]
    not_covered: str = ""  # why it has no trials


class Conditions:
    def __init__(
        self, server: Server, prompts: Prompts, early: Sequence[Subject], others: Sequence[Subject], seed: int
    ) -> None:
        """Delays come from the subjects' answers, so they are 0 until those have been taken."""
        self._server = server
        self._prompts = prompts
        self._rng = random.Random(seed)
        self._most = server.budget.max_concurrency
        self._early = early
        self._subjects = [*early, *others]
        self._short = [subject for subject in self._subjects if subject.input_len <= _SHORT]
        self._longest = sorted(self._subjects, key=lambda subject: -subject.input_len)[:3]
        self._shortest = min(self._subjects, key=lambda subject: subject.input_len)
        self._step_s = median(subject.alone.tpot_s for subject in self._subjects)
        self._first_token_s = median(subject.alone.ttft_s for subject in early)

    def all(self) -> list[Condition]:
        alone = [
            Condition(AGAIN, [[[Request.of(subject)]] for subject in self._short[-2:]]),
            Condition(
                AS_PROMPT, list(self._as_prompt()), "the server has only the chat route, or no log-probabilities"
            ),
        ]
        together = [
            Condition(BATCH, list(self._rising_batch())),
            Condition(BESIDE_PREFILLS, list(self._beside_prefills())),
            Condition(EDGES, list(self._edges())),
            Condition(CACHE_HIT, list(self._cache_hits())),
            Condition(ABORT, list(self._aborts())),
            self._pressure(),
            Condition(AFTERWARDS, [[self._batch(self._early, min(self._most, 8))]]),
        ]
        if self._most == 1:
            together = [
                c if c.name in (CACHE_HIT, AFTERWARDS) else Condition(c.name, [], "--max-concurrency is 1")
                for c in together
            ]
        return alone + together

    def _as_prompt(self) -> Iterator[Trial]:
        """What was decoded is now prefilled. A word starts at the cut, so that its tokens are the same again."""
        if self._server.route != COMPLETIONS:
            return
        for subject in self._subjects:
            tokens = [token.text for token in subject.alone.tokens]
            cuts = [n for n in range(2, len(tokens) - 1) if tokens[n].startswith(" ") and tokens[n - 1].strip()]
            cut = cuts[2 * len(cuts) // 3] if cuts else 0
            said = "".join(tokens[:cut])
            if cut and said.isascii() and subject.alone.text.startswith(said):
                output_len = min(12, subject.output_len - cut)
                yield [[Request(subject.prompt + said, subject.input_len + cut, output_len, subject, skipped=cut)]]

    def _batch(self, subjects: Sequence[Subject], size: int) -> list[Request]:
        return [Request.of(subject) for subject in islice(cycle(subjects), size)]

    def _some(self, count: int) -> list[Subject]:
        return self._rng.sample(self._short, min(count, len(self._short), self._most))

    def _rising_batch(self) -> Iterator[Trial]:
        """Up to a batch that overfills the KV cache, as more would only queue."""
        each = self._early[0].input_len + self._early[0].output_len
        most = min(self._most, max(4, 2 * (self._server.pool_tokens or sys.maxsize) // each))
        for size in sorted({min(most, 2**power) for power in range(1, most.bit_length() + 1)}):
            yield [self._batch(self._early, size)]
            yield [self._batch(self._some(size), size)]

    def _staggered(self, subjects: Sequence[Subject], most_steps: float) -> list[Request]:
        return [Request.of(subject, self._rng.uniform(0, most_steps) * self._step_s) for subject in subjects]

    def _beside_prefills(self) -> Iterator[Trial]:
        """Requests also end at different times, so that the worker's rows move."""
        for count, steps in ((3, 6), (5, 10), (7, 16), (12, 30), (6, 4), (12, 12)):
            one_token = Request.of(self._shortest, 5 * self._step_s)
            yield [[Request.of(self._rng.choice(self._early)), *self._staggered(self._some(count), steps), one_token]]

    def _edges(self) -> Iterator[Trial]:
        """Prompts that share a step's budget are cut at other places than alone."""
        for copies in (1, 3):
            long = [Request.of(subject, 2 * self._step_s) for subject in self._longest * copies]
            yield [[*map(Request.of, self._some(2)), *long]]

    def _cache_hits(self) -> Iterator[Trial]:
        by_length = sorted(self._short, key=lambda subject: subject.input_len)
        for subjects in (by_length[-1::-2][:4], by_length[-2::-2][:4]):
            first = [Request.of(subject, cache=n) for n, subject in enumerate(subjects)]
            again = [request._replace(delay_s=(3 + 3 * n) * self._step_s) for n, request in enumerate(first)]
            yield [first, [Request.of(self._early[0]), *again]]

    def _aborts(self) -> Iterator[Trial]:
        """A long request is left in its prefill, and then in its output. Others come in time to get its blocks."""
        long = self._longest[0]
        prefill_s = max(0.0, long.alone.ttft_s - self._first_token_s)
        for leave_after_s in (
            self._first_token_s,
            self._first_token_s + prefill_s / 4,
            long.alone.ttft_s + self._step_s,
        ):
            leaving = self._prompts.filler(long.input_len, long.output_len)._replace(leave_after_s=leave_after_s)
            in_time_s = leave_after_s - self._first_token_s + 2 * self._step_s
            others = [Request.of(subject, in_time_s + n * self._step_s) for n, subject in enumerate(self._early)]
            yield [[leaving, *others]]

    def _pressure(self) -> Condition:
        pool = self._server.pool_tokens
        if pool is None:
            return Condition(PRESSURE, [], "the server's metrics do not give the size of its KV cache")
        if 1.5 * pool > _MOST_POOL_SHARE * self._server.budget.max_tokens:
            needed = round(1.5 * pool / _MOST_POOL_SHARE)
            return Condition(PRESSURE, [], f"filling its KV cache of {pool:,} tokens needs --max-tokens {needed}")
        trials = [*self._outgrowing(pool), self._crowding(pool), *self._overtaking(), self._evicting(pool)]
        return Condition(PRESSURE, trials)

    def _outgrowing(self, pool: int) -> Iterator[Trial]:
        """Decoders that fit when they begin, and not when they end."""
        for share in (0.25, 0.5):
            fitting = [s for s in self._subjects if s.input_len + s.output_len <= share * pool] or [self._shortest]
            longest = sorted(fitting, key=lambda subject: -subject.input_len - 3 * subject.output_len)[:3]
            each = sum(subject.input_len + subject.output_len for subject in longest) / len(longest)
            yield [self._batch(longest, min(self._most, 2 + round(1.3 * pool / each)))]

    def _crowding(self, pool: int) -> Trial:
        """Many small decoders with a queue behind them, so that a preempted one loses its cached blocks too."""
        small = [subject for subject in self._short if subject.input_len > (self._server.block_size or 16)]
        growing = sorted(small or self._short, key=lambda subject: -subject.output_len)[:2]
        each = sum(subject.input_len + subject.output_len for subject in growing) / len(growing)
        return [self._batch(growing, min(self._most, 2 + round(2.5 * pool / each)))]

    def _overtaking(self) -> Iterator[Trial]:
        """An urgent request that soon needs another block comes while a long prompt is being computed."""
        block = self._server.block_size or 16
        if "priority" in self._server.options and block + 8 <= self._server.max_model_len:
            for steps in (0.3, 0.8, 1.5):
                urgent = self._prompts.filler(block, 6)._replace(delay_s=steps * self._step_s)
                yield [[Request.of(self._longest[0], priority=1), urgent]]

    def _evicting(self, pool: int) -> Trial:
        """Prompts are cached, pushed out by others, and sent again."""
        subjects = [s for s in self._short if s.input_len > 2 * (self._server.block_size or 16)][-4:] or self._early[:1]
        cached = [Request.of(subject, cache=n) for n, subject in enumerate(subjects)]
        length = min(_FILLER_TOKENS, self._server.max_model_len - 2, pool // 2)
        return [cached, [self._prompts.filler(length, 1) for _ in range(1 + pool // length)], cached]
