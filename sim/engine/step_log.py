"""What a replica's steps add up to, in memory that does not grow with their number."""

from collections import Counter
from typing import Any

import numpy as np

from sim.engine.cohort import Ints
from sim.engine.gaps import Gaps
from sim.engine.request import Batch, Limit
from sim.engine.scheduler import Scheduler

_FLUSH_STEPS = 16_384
_COLUMNS = 18
_SERIES_POINTS = 3000
_SAMPLED_STEPS = 1000

# When points of a series merge, these add up and those keep their peak.
SUMMED = ("steps", "busy_ns", "output_tokens", "preemptions", "drafted", "accepted")
PEAKS = ("end_ns", "prefill_tokens", "image_tokens", "decode_tokens", "draft_tokens", "running", "queue", "blocks")


class StepLog:
    def __init__(self, draft_tokens: int, gaps: Gaps, keep_every_step: bool) -> None:
        self.gaps, self._keep_all = gaps, keep_every_step
        self.steps = self.mixed_steps = self.peak_prefills = self.peak_decoders = self.preemptions = 0
        self.peak_blocks = self.busy_ns = self.vision_ns = self.prefill_attention_ns = 0
        self.limit_ns = [0] * len(Limit)
        self.by_tokens: Counter[int] = Counter()  # steps, by each size that sets a part of their price
        self.by_rows: Counter[int] = Counter()
        self.by_seqs: Counter[int] = Counter()
        self.rounds_by_accepted = np.zeros(draft_tokens + 1, np.int64)
        self.drafted = 0
        self.accepted_now = 0  # in the step being recorded
        self.by_batch: dict[int, list[int]] = {}  # decoders: drafted, accepted
        self.sample: list[tuple[Batch, int, int, int]] = []  # with its start, end and number of steps
        self.thinned = False
        self._series = np.zeros((len(SUMMED) + len(PEAKS), 0), np.int64)
        self._rows: list[int] = []
        self._durations: list[int] = []
        self._recorded = 0
        self._stride = 1
        self._gaps_ns: list[int] = []

    def count_round(self, drafted: int, accepted: int) -> None:
        self.rounds_by_accepted[accepted] += 1
        self.drafted += drafted
        self.accepted_now += accepted

    def count_rounds(self, accepted: Ints) -> None:
        """Rounds with a full draft each."""
        self.rounds_by_accepted += np.bincount(accepted, minlength=len(self.rounds_by_accepted))
        self.drafted += len(accepted) * (len(self.rounds_by_accepted) - 1)

    def record(
        self,
        batch: Batch,
        start_ns: int,
        end_ns: int,
        durations: list[int],
        shape: tuple[int, ...],
        scheduler: Scheduler,
    ) -> None:
        """A step, or a run of them, just committed. Stamps the requests that emitted."""
        _, prefills, decodes, together, _, preempted, limit = batch
        steps, image_tokens = len(durations), 0
        self._durations += durations
        for request, start, rows, samples in prefills + decodes:
            if request.spec.images:
                image_tokens += sum(
                    min(i.end, start + rows) - max(i.start, start) for i in request.images_in(start, rows)
                )
            if samples:
                if request.generated == 1:
                    request.first_token_ns = end_ns
                else:
                    self._gaps_ns.append(end_ns - request.last_token_ns)
                request.last_token_ns = end_ns
        pool = scheduler.pool
        self._rows += shape
        self._rows += (
            together,
            start_ns,
            end_ns,
            steps,
            image_tokens,
            self.accepted_now,
            len(preempted),
            limit,
            scheduler.policy.slots - len(scheduler.free_slots),
            len(scheduler.arrived) + len(scheduler.waiting),
            pool.total - pool.available,
        )
        if self._recorded % self._stride == 0:
            self.sample.append((batch, start_ns, end_ns, steps))
            if len(self.sample) > _SAMPLED_STEPS and not self._keep_all:
                self.sample, self._stride = self.sample[::2], 2 * self._stride
        self._recorded += 1
        if len(self._durations) >= _FLUSH_STEPS:
            self.flush()

    def flush(self) -> None:
        if not self._rows:
            return
        columns = _array(self._rows).reshape(-1, _COLUMNS).T
        decoders, rows, prefills, prefill_tokens, last_chunks, vision_ns, prefill_ns = columns[:7]
        together, start, end, steps, image_tokens, accepted, preempted, limit, running, queue, blocks = columns[7:]
        counts = np.append(np.ones(len(self._gaps_ns), np.int64), together.repeat(steps))
        self.gaps.add(_array(self._gaps_ns + self._durations), counts)
        self._rows, self._durations, self._gaps_ns = [], [], []
        busy, drafted = end - start, (rows - decoders) * steps
        self.steps += int(steps.sum())
        self.mixed_steps += int(((prefills > 0) & (decoders > 0)).sum())
        self.peak_prefills = max(self.peak_prefills, int(prefills.max()))
        self.peak_decoders = max(self.peak_decoders, int(decoders.max()))
        self.peak_blocks = max(self.peak_blocks, int(blocks.max()))
        self.preemptions += int(preempted.sum())
        self.busy_ns += int(busy.sum())
        self.vision_ns += int(vision_ns.sum())
        self.prefill_attention_ns += int(prefill_ns.sum())
        for reason, ns in _totals(limit, busy).items():
            self.limit_ns[reason] += ns
        self.by_tokens.update(_totals(rows + prefill_tokens, steps))
        self.by_rows.update(_totals(rows + last_chunks, steps))
        self.by_seqs.update(_totals(decoders + last_chunks, steps))
        for column, values in enumerate((drafted, accepted)):
            for size, total in _totals(decoders[drafted > 0], values[drafted > 0]).items():
                self.by_batch.setdefault(size, [0, 0])[column] += total
        summed = [steps, busy, decoders * steps + last_chunks + accepted, preempted, drafted, accepted]
        peaks = [end, prefill_tokens - image_tokens, image_tokens, decoders, rows - decoders, running, queue, blocks]
        self._series = np.hstack([self._series, np.array(summed + peaks)])
        if self.thinned or self._series.shape[1] > _SERIES_POINTS:
            self._thin()

    def _thin(self) -> None:
        """Merge the points in each bucket of time. Widths are powers of two, so old buckets nest in new ones."""
        ends = self._series[len(SUMMED)]
        buckets = ends >> (int(ends[-1]) // _SERIES_POINTS).bit_length()
        firsts = np.flatnonzero(np.diff(buckets, prepend=-1))
        summed, peaks = self._series[: len(SUMMED)], self._series[len(SUMMED) :]
        self._series = np.vstack([np.add.reduceat(summed, firsts, 1), np.maximum.reduceat(peaks, firsts, 1)])
        self.thinned = True

    def series(self) -> dict[str, Any]:
        return dict(zip(SUMMED + PEAKS, self._series.tolist()))


def _array(values: list[int]) -> Ints:
    return np.fromiter(values, np.int64, len(values))


def _totals(keys: Ints, values: Ints) -> dict[int, int]:
    totals = np.zeros(keys.max(initial=0) + 1, np.int64)
    np.add.at(totals, keys, values)
    present = np.flatnonzero(totals)
    return dict(zip(present.tolist(), totals[present].tolist()))
