"""One engine as SimPy processes: admission, the worker's stages and the block allocator, in a ring."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator
from itertools import accumulate, repeat
from typing import Any

from simpy import Environment, Event

from sim.cost.analytic import AnalyticCost
from sim.engine.mailbox import ADMISSION, Mailbox
from sim.engine.request import Batch, Chunk, Request
from sim.engine.scheduler import Scheduler
from sim.engine.stages import Executor
from sim.engine.step_log import StepLog

Process = Generator[Event, Any, None]


def _ignore(_: object) -> None:
    pass


class Replica:
    def __init__(
        self,
        env: Environment,
        index: int,
        scheduler: Scheduler,
        executor: Executor,
        cost: AnalyticCost,
        log: StepLog,
        stages: list[str],
        blocks: int,
    ) -> None:
        self.env, self.index = env, index
        self.scheduler, self.executor, self.cost, self.log = scheduler, executor, cost, log
        self.load = 0  # requests routed here that have not finished here
        self.incoming: deque[Request] = deque()  # wait for room, to be prefilled elsewhere
        self.on_finish: Callable[[Request], None] = _ignore
        self.on_reserve: Callable[[Request], None] = _ignore
        self.on_batch: Callable[[Batch], None] | None = None
        self._asleep = False

        # The step in flight. A run of decode steps has a duration for each.
        self._started_ns = 0
        self._durations: list[int] = []
        self._shape: tuple[int, ...] = ()
        self._stage_ns = dict.fromkeys([*stages, "allocator"], 0)

        self._inbox = {name: Mailbox(env) for name in self._stage_ns}
        self._wake = Mailbox(env, ADMISSION + index)
        self.processes = {"allocator": env.process(self._allocator(blocks))}
        for name, following in zip(stages, [*stages[1:], "allocator"]):
            self.processes[name] = env.process(self._stage(name, following))
        self.processes["admission"] = env.process(self._admission())

    def submit(self, request: Request) -> None:
        scheduler = self.scheduler
        request.queued_ns = int(self.env.now)
        behind_others = scheduler.arrived or scheduler.waiting
        scheduler.arrived.append(request)
        if self._asleep or not behind_others:
            self.notify()

    def notify(self) -> None:
        """Something changed: have the scheduler look as soon as the step in progress ends."""
        if self._asleep:
            self._asleep = False
            self._wake.put(None)
        elif len(self._durations) > 1:
            ends = list(accumulate(self._durations))
            elapsed = int(self.env.now) - self._started_ns
            steps = bisect_left(ends, elapsed) + 1
            if steps < len(ends):
                del self._durations[steps:]
                self._inbox["base"].redeliver(ends[steps - 1] - elapsed)

    def _admission(self) -> Process:
        env: Any = self.env
        scheduler, wake = self.scheduler, self._wake
        self._asleep = True
        while True:
            yield wake.get()
            self._started_ns = now = env._now
            batch = scheduler.schedule(now)
            while self.incoming and scheduler.reserve(self.incoming[0]):
                self.on_reserve(self.incoming.popleft())
            if batch is None:
                self._asleep = True
            else:
                if self.on_batch:
                    self.on_batch(batch)
                self._launch(batch)

    def _launch(self, batch: Batch) -> None:
        """Price the batch, and hand it to its first stage."""
        cost, cohort = self.cost, self.scheduler.cohort
        _, prefills, decodes, decoders, images, preempted, _ = batch
        rows = decoders * (1 + self.scheduler.policy.k)
        context, longest = cohort.context() if cohort and decoders else (0, 0)
        for _, start, count, _ in decodes:
            reach = cost.reach(start) if cost.windowed else start
            decoders, rows, context, longest = decoders + 1, rows + count, context + reach, max(longest, reach)
        prefill_tokens = last_chunks = 0
        for _, _, count, samples in prefills:
            prefill_tokens += count
            last_chunks += samples
        by_tokens, by_seqs = cost.by_tokens(rows + prefill_tokens), cost.by_seqs(decoders + last_chunks)
        fixed_ns = by_tokens.total + by_seqs.total + cost.by_rows(rows + last_chunks).total
        stage_ns = self._stage_ns
        vision_ns = prefill_ns = draft_ns = 0
        if cohort and not (prefills or decodes or preempted):
            contexts, longests = cohort.steady_run(self.scheduler.pool.available)
            if longests:
                contexts = list(map(self._skewed, contexts, longests, repeat(decoders)))
            self._durations = cost.decode_ns(fixed_ns, decoders, contexts)
            step_ns = sum(self._durations)
        else:
            context = self._skewed(context, longest, decoders) if cost.skew else context
            decode_ns, prefill_ns = cost.attention_ns(decoders, rows, context, prefills)
            if images:
                vision_ns = cost.vision_ns([image.tokens for image in images])
            step_ns = fixed_ns + decode_ns + prefill_ns
            self._durations = [vision_ns + step_ns]
            draft_ns = by_tokens.draft + by_seqs.draft + int(decode_ns * cost.draft_attention_share)
        self._shape = (decoders, rows, len(prefills), prefill_tokens, last_chunks, vision_ns, prefill_ns)
        stage_ns["base"], stage_ns["draft"] = step_ns - draft_ns, draft_ns
        if images:
            self._inbox["vision"].put(batch, vision_ns)
        else:
            self._inbox["base"].put(batch, step_ns - draft_ns)

    def _skewed(self, context: int, longest: int, decoders: int) -> int:
        return context + int(self.cost.skew * (longest * decoders - context))

    def _stage(self, name: str, following: str) -> Process:
        """A batch is delivered when its time in this stage is up. The stage then does the work and passes it on."""
        inbox, outbox, stage_ns = self._inbox[name], self._inbox[following], self._stage_ns
        work = getattr(self.executor, name)
        while True:
            batch = yield inbox.get()
            work(batch)
            outbox.put(batch, stage_ns[following])

    def _allocator(self, blocks: int) -> Process:
        """Sizes the caches at start-up. After each step it settles tokens and blocks, and frees what is done."""
        scheduler, executor, log, inbox = self.scheduler, self.executor, self.log, self._inbox["allocator"]
        pool, wake, accepted, drafted = scheduler.pool, self._wake, self._accepted, executor.drafted
        env: Any = self.env
        drafting = scheduler.cohort if scheduler.policy.k else None
        executor.allocate(pool.total)
        executor.resize(blocks)
        pool.resize(blocks)
        while True:
            batch: Batch = yield inbox.get()
            durations, self._durations = self._durations, []
            now, steps = env._now, len(durations)
            log.accepted_now = drafting.accepted(steps) if drafting else 0
            finished = scheduler.commit(batch, steps, accepted, drafted)
            log.record(batch, self._started_ns, now, durations, self._shape, scheduler)
            for request in finished:
                request.last_token_ns = now
                scheduler.vacate(request)
                if request.generated < request.spec.output_len:  # its KV has yet to cross to a decode replica
                    scheduler.in_transit.append(request)
                else:
                    pool.release(request)
                    executor.finish(request)
                self.load -= 1
                self.on_finish(request)
            wake.put(None)

    def _accepted(self, chunk: Chunk) -> int:
        if chunk.rows == 1:
            return 0
        accepted = self.executor.accepted(chunk)
        self.log.count_round(chunk.rows - 1, accepted)
        return accepted
