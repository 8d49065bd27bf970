"""One engine's passes from its first request to its last, with no object for a request or a step.

Prompts are computed in order of arrival, so only the latest admitted one can be unfinished. Every decoder gets a
token in every step, so the step that ends a request is known from its first token.
"""

import heapq
import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from math import floor
from typing import NamedTuple

import numpy as np

from sim.core.protocols import Ints
from sim.core.records import Limit
from sim.cost.steps import StepPricer
from sim.scheduling.rules import Rules

_COLUMNS = ("scheduled_ns", "host_free_ns", "decoders", "context", "limit", "prefilled", "end_step", "end_ns")
"""What is kept of a pass: one step, or a run of equal steps. `prefilled` and `end_step` are running totals."""

_NEVER = sys.maxsize
_STEPS_AT_A_TIME = 16_384
_NO_LIMIT, _BUDGET, _SLOTS, _PREFILL_LIMIT = map(int, (Limit.NONE, Limit.BUDGET, Limit.SLOTS, Limit.PREFILL_LIMIT))


class PoolMatters(Exception):
    """The KV pool may hold a request back."""


class Traffic(NamedTuple):
    """One engine's requests, in order of arrival."""

    sent_ns: list[int]  # in a closed loop, a request may be sent later than this
    input_len: list[int]
    output_len: list[int]
    clients: int | None
    frontend_ns: int


def columns(passes: "array[int]") -> dict[str, Ints]:
    return dict(zip(_COLUMNS, np.frombuffer(passes, np.int64).reshape(-1, len(_COLUMNS)).T))


class Loop:
    def __init__(self, traffic: Traffic, rules: Rules, pricer: StepPricer) -> None:
        self.traffic = traffic
        self.rules = rules
        self.pricer = pricer
        self.passes = array("q")  # `_COLUMNS` for each
        self.queued_ns = [sent_ns + traffic.frontend_ns for sent_ns in traffic.sent_ns[: traffic.clients]]
        self.ended = 0
        self.prefill_attention_ns = 0
        self.hidden_host_ns = 0

    def run(self) -> Iterator[tuple[Ints, Ints]]:
        """Yields arrays of each step's duration and number of decoders. It keeps its state in locals, for speed."""
        _, input_len, output_len, clients, _ = self.traffic
        settings = self.rules.settings
        intake = self.rules.intake
        fixed_ns = self.pricer.without_attention
        assert self.pricer.slopes
        steady_slope, mixed_slope, pair_ns, read_ns = self.pricer.slopes
        whole_budget = settings.max_num_batched_tokens
        pool_tokens = settings.num_blocks * settings.block_size
        runs_ahead = settings.runs_ahead
        queued_ns = self.queued_ns
        next_arrival_ns = queued_ns[0]

        now = 0  # when the next pass is scheduled
        end_ns = host_free_ns = 0  # when the latest step leaves the GPU and the CPU
        step = prefilled = 0  # steps, and prompt tokens, so far
        arrived = taken_in = admitted = 0  # requests that have reached the engine, its waiting queue, and a batch
        start = left = 0  # of the latest admitted prompt: the tokens that are scheduled, and the rest
        free_slots = settings.max_num_seqs
        ending_slots = 0  # that the latest step frees when it ends
        decoders = context = 0  # the decoders of the next step, and the sum of their context lengths
        endings = [(_NEVER, 0)]  # a heap: the step after a decoder's last, and its context by then
        durations: list[int] = []  # since the last yield, as `passes` is
        passes: list[int] = []

        while True:
            if next_arrival_ns <= now:
                arrived = bisect_right(queued_ns, now, arrived)
                next_arrival_ns = queued_ns[arrived] if arrived < len(queued_ns) else _NEVER
            if taken_in < arrived:
                taken_in = min(arrived, taken_in + intake(free_slots, taken_in - admitted))

            # Decoders take a token each, and prompts take the rest of the budget.
            budget = whole_budget - decoders
            limit = _NO_LIMIT
            last_chunks = new_context = 0
            attention_ns = 0.0
            while left or admitted < taken_in:
                if not left:
                    if not (free_slots and budget):
                        limit = _BUDGET if free_slots else _SLOTS
                        break
                    start = 0
                    left = input_len[admitted]
                    admitted += 1
                    free_slots -= 1
                rows = left if left < budget else budget
                attention_ns += (start + (rows + 1) // 2) * (rows * pair_ns + read_ns)
                budget -= rows
                start += rows
                left -= rows
                if left:
                    limit = _SLOTS if admitted < taken_in and not free_slots else _BUDGET
                    break
                tokens = output_len[admitted - 1]
                heapq.heappush(endings, (step + tokens, start + tokens - 1))
                last_chunks += 1
                new_context += start
            if taken_in < arrived and not limit:
                limit = _PREFILL_LIMIT if free_slots else _SLOTS

            # Without a prefill, the step repeats until a request ends, a slot is freed, or one arrives to no queue.
            tokens = whole_budget - budget
            if tokens > decoders:
                host_ns, gpu_ns, _ = fixed_ns(tokens, decoders + last_chunks, decoders + last_chunks, True)
                gpu_ns += floor(attention_ns)
                self.prefill_attention_ns += floor(attention_ns)
                prefilled += tokens - decoders
                slope = mixed_slope
                contexts: range | tuple[int] = (context,)
                until_ns = _NEVER
            elif decoders:
                host_ns, gpu_ns, _ = fixed_ns(decoders, decoders, decoders, False)
                slope = steady_slope
                steps = 1 if ending_slots else min(endings[0][0] - step, _STEPS_AT_A_TIME)
                contexts = range(context, context + steps * decoders, decoders)
                until_ns = _NEVER if limit else next_arrival_ns
                if contexts[-1] > pool_tokens:
                    raise PoolMatters
            elif now < end_ns:
                now = end_ns
                free_slots += ending_slots
                ending_slots = 0
                continue
            elif next_arrival_ns < _NEVER:
                now = next_arrival_ns
                continue
            else:
                break

            first_step = len(durations)
            passes += now, host_free_ns, decoders, context, limit, prefilled
            if runs_ahead:  # the next step is scheduled when the one before this ends
                for keys in contexts:
                    host_free_ns = max(host_free_ns, now) + host_ns
                    now = max(now, end_ns)
                    gpu_waits_ns = max(0, host_free_ns - now)
                    end_ns = now + gpu_waits_ns + gpu_ns + floor(slope * keys)
                    durations.append(end_ns - now)
                    self.hidden_host_ns += host_ns - gpu_waits_ns
                    if now >= until_ns:
                        break
            else:
                gpu_ns += host_ns
                for keys in contexts:
                    duration = gpu_ns + floor(slope * keys)
                    durations.append(duration)
                    now += duration
                    if now >= until_ns:
                        break
                end_ns = now
            step += len(durations) - first_step
            passes += step, end_ns

            context = keys + decoders + new_context
            decoders += last_chunks
            free_slots += ending_slots
            ending_slots = 0
            while endings[0][0] == step:
                context -= heapq.heappop(endings)[1]
                decoders -= 1
                ending_slots += 1
            if ending_slots:
                self.ended += ending_slots
                if clients:
                    self._send_more(ending_slots, end_ns)
                    next_arrival_ns = queued_ns[arrived] if arrived < len(queued_ns) else _NEVER
                if not runs_ahead:
                    free_slots += ending_slots
                    ending_slots = 0
            if len(durations) >= _STEPS_AT_A_TIME:
                yield self._store(passes, durations)
        if passes:
            yield self._store(passes, durations)

    def _store(self, passes: list[int], durations: list[int]) -> tuple[Ints, Ints]:
        """Move the passes to `self.passes`, and empty both lists. Returns what `run` yields."""
        self.passes.fromlist(passes)
        column = columns(self.passes[-len(passes) :])
        steps = np.diff(column["end_step"], prepend=column["end_step"][-1] - len(durations))
        by_step = np.array(durations), column["decoders"].repeat(steps)
        passes.clear()
        durations.clear()
        return by_step

    def _send_more(self, clients: int, free_ns: int) -> None:
        """In a closed loop, each client that has its answer sends the next request."""
        sent = len(self.queued_ns)
        for sent_ns in self.traffic.sent_ns[sent : sent + clients]:
            self.queued_ns.append(max(sent_ns, free_ns) + self.traffic.frontend_ns)
