"""What a replica's steps add up to, in memory that does not grow with their number."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sim.core.protocols import Ints
from sim.core.records import Departure, Limit, Step, images_in
from sim.workload.progress import RequestProgress

_FLUSH_STEPS = 4096
_SERIES_POINTS = 3000
SAMPLED_STEPS = 1000
_COLUMNS = (
    "start_ns",
    "end_ns",
    "steps",
    "decoders",
    "decode_rows",
    "prefill_rows",
    "last_chunks",
    "prefills",
    "image_tokens",
    "preemptions",
    "limit",
    "running",
    "queue",
    "blocks",
)

# When points of a time series are merged, the `SUMMED` columns are added, and `PEAKS` keep their maximum.
SUMMED = ("steps", "busy_ns", "output_tokens", "preemptions", "drafted", "accepted")
PEAKS = ("end_ns", "prefill_tokens", "image_tokens", "decode_tokens", "draft_tokens", "running", "queue", "blocks")


class StepLog:
    def __init__(
        self, requests: Sequence[RequestProgress], draft_tokens: int, has_images: bool, keep_every_step: bool
    ) -> None:
        self._requests = requests
        self._k = draft_tokens
        self._has_images = has_images
        self._keep_all = keep_every_step
        self.steps = self.mixed_steps = self.preemptions = self.drafted = 0
        self.peak_prefills = self.peak_decoders = self.peak_blocks = 0
        self.busy_ns = self.vision_ns = self.prefill_attention_ns = self.hidden_host_ns = 0
        self.priced_ns = self.spared_ns = 0  # only in a pipeline or among ranks, where a step's time is not its price
        self.limit_ns = [0] * len(Limit)
        self.by_tokens: Counter[int] = Counter()  # steps, by each size that sets a part of their price
        self.with_prefill: Counter[int] = Counter()  # of those, the steps that have a prefill
        self.by_rows: Counter[int] = Counter()
        self.by_seqs: Counter[int] = Counter()
        self.rounds_by_accepted = np.zeros(draft_tokens + 1, np.int64)
        self.by_batch: dict[int, list[int]] = {}  # decoders: drafted, accepted
        self.sample: list[Step] = []
        self.thinned = False
        self._series = np.zeros((len(SUMMED) + len(PEAKS), 0), np.int64)
        self._rows: list[int] = []  # not yet added up; `_COLUMNS` for each step
        self._draft_counts: list[tuple[int, int, int]] = []  # `_count_drafts` for each of those steps
        self._recorded = 0
        self._stride = 1

    def on_step(self, step: Step) -> None:
        batch = step.batch
        cost = step.cost
        usage = step.usage
        self._rows += (
            step.start_ns,
            step.end_ns,
            len(step.durations),
            cost.decoders,
            cost.decode_rows,
            cost.prefill_rows,
            cost.last_chunks,
            len(batch.prefills),
            self._image_tokens(step) if self._has_images else 0,
            len(batch.preempted),
            batch.limit,
            usage.slots,
            usage.waiting,
            usage.blocks,
        )
        self.hidden_host_ns += step.hidden_host_ns
        self.vision_ns += cost.vision_ns
        self.prefill_attention_ns += cost.prefill_attention_ns
        if step.share:
            self.priced_ns += step.share.priced_ns
            self.spared_ns += step.share.spared_ns
        elif cost.pipeline_ns:
            self.priced_ns += cost.host_ns + cost.gpu_ns
        if self._k:
            self._draft_counts.append(self._count_drafts(step))
        if self._recorded % self._stride == 0:
            self._keep(step)
        self._recorded += 1
        if self._recorded % _FLUSH_STEPS == 0:
            self.flush()

    def _image_tokens(self, step: Step) -> int:
        tokens = 0
        for chunk in step.batch.prefills:
            for image in images_in(self._requests[chunk.request].spec.images, chunk.start, chunk.rows):
                tokens += min(image.end, chunk.start + chunk.rows) - max(image.start, chunk.start)
        return tokens

    def _count_drafts(self, step: Step) -> tuple[int, int, int]:
        """Decode rounds, drafted tokens and accepted ones. A round that follows its request's end is not counted."""
        rounds = drafted = accepted = 0
        for chunk in step.batch.decodes:
            if not self._requests[chunk.request].finished:
                rounds += 1
                if verified := chunk.draft_rows - step.output.unused_draft_rows.get(chunk.request, 0):
                    kept = len(step.output.tokens[chunk.request]) - 1
                    self.rounds_by_accepted[kept] += 1
                    drafted += verified
                    accepted += kept
        if step.cohort:
            together = step.cohort.emitting * len(step.durations)
            rounds += together
            drafted += together * self._k
            accepted += step.cohort.accepted
            self.count_rounds(step.cohort.departures)
        return rounds, drafted, accepted

    def count_rounds(self, departures: Sequence[Departure]) -> None:
        for departure in departures:
            self.rounds_by_accepted += np.bincount(departure.accepted, minlength=self._k + 1)

    def _keep(self, step: Step) -> None:
        self.sample.append(step)
        if len(self.sample) > SAMPLED_STEPS and not self._keep_all:
            self.sample = self.sample[::2]
            self._stride *= 2

    def flush(self) -> None:
        if not self._rows:
            return
        table = np.frombuffer(array("q", self._rows), np.int64).reshape(-1, len(_COLUMNS))
        column = dict(zip(_COLUMNS, table.T))
        if self._k:
            column.update(zip(("rounds", "drafted", "accepted"), np.array(self._draft_counts).T))
        self._rows = []
        self._draft_counts = []
        self.add(column)

    def add(self, column: dict[str, Ints]) -> None:
        """Add some steps. `column` has `_COLUMNS` and, with speculation, "rounds", "drafted" and "accepted"."""
        if not self._k:
            column["rounds"] = column["decoders"] * column["steps"]
            column["drafted"] = column["accepted"] = np.zeros_like(column["steps"])
        column["busy_ns"] = column["end_ns"] - column["start_ns"]
        column["output_tokens"] = column["rounds"] + column["accepted"] + column["last_chunks"]
        column["prefill_tokens"] = column["prefill_rows"] - column["image_tokens"]
        column["decode_tokens"] = column["decoders"]
        column["draft_tokens"] = column["decode_rows"] - column["decoders"]
        self._add_up(column)
        self._series = np.hstack([self._series, np.array([column[name] for name in SUMMED + PEAKS])])
        if self.thinned or self._series.shape[1] > _SERIES_POINTS:
            self._thin()

    def _add_up(self, column: dict[str, Ints]) -> None:
        steps = column["steps"]
        decoders = column["decoders"]
        self.steps += int(steps.sum())
        self.mixed_steps += int(steps[(column["prefill_rows"] > 0) & (decoders > 0)].sum())
        self.preemptions += int(column["preemptions"].sum())
        self.drafted += int(column["drafted"].sum())
        self.peak_prefills = max(self.peak_prefills, int(column["prefills"].max()))
        self.peak_decoders = max(self.peak_decoders, int(decoders.max()))
        self.peak_blocks = max(self.peak_blocks, int(column["blocks"].max()))
        self.busy_ns += int(column["busy_ns"].sum())
        for limit, ns in _totals(column["limit"], column["busy_ns"]).items():
            self.limit_ns[limit] += ns
        tokens = column["decode_rows"] + column["prefill_rows"]
        self.by_tokens.update(_totals(tokens, steps))
        self.with_prefill.update(_totals(tokens, steps * (column["prefill_rows"] > 0)))
        self.by_rows.update(_totals(column["decode_rows"] + column["last_chunks"], steps))
        self.by_seqs.update(_totals(decoders + column["last_chunks"], steps))
        speculative = column["drafted"] > 0
        for place, name in enumerate(("drafted", "accepted")):
            for size, total in _totals(decoders[speculative], column[name][speculative]).items():
                self.by_batch.setdefault(size, [0, 0])[place] += total

    def _thin(self) -> None:
        """Merge the points in each bucket of time. Widths are powers of two, so old buckets nest in new ones."""
        ends = self._series[len(SUMMED)]
        buckets = ends >> (int(ends[-1]) // _SERIES_POINTS).bit_length()
        firsts = np.flatnonzero(np.diff(buckets, prepend=-1))
        summed = np.add.reduceat(self._series[: len(SUMMED)], firsts, 1)
        peaks = np.maximum.reduceat(self._series[len(SUMMED) :], firsts, 1)
        self._series = np.vstack([summed, peaks])
        self.thinned = True

    def count_as_held_back(self, limit: Limit, ns: int) -> None:
        """Charge to a limit the time in which requests waited outside the scheduler, where no batch reports it."""
        ns = min(ns, self.limit_ns[Limit.NONE])
        self.limit_ns[Limit.NONE] -= ns
        self.limit_ns[limit] += ns

    def series(self) -> dict[str, list[int]]:
        return dict(zip(SUMMED + PEAKS, self._series.tolist()))


def _totals(keys: Ints, values: Ints) -> dict[int, int]:
    """The sum of the values for each key. Sums of 0 are left out."""
    totals = np.zeros(keys.max(initial=0) + 1, np.int64)
    np.add.at(totals, keys, values)
    present = np.flatnonzero(totals)
    return dict(zip(present.tolist(), totals[present].tolist()))
