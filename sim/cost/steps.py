"""The cost model as the engine sees it: from a batch to the time of each stage."""

import functools
from itertools import accumulate, pairwise

from msgspec.structs import replace

from sim.core.protocols import SteadySteps
from sim.core.records import Batch, Chunk, StepCost
from sim.cost.analytic import AnalyticCost
from sim.cost.terms import Times


class StepPricer:
    def __init__(self, cost: AnalyticCost) -> None:
        self._cost = cost
        self._full_rows = 1 + cost.deployment.draft_tokens
        self._step_host_ns = round(cost.coefficients.step_us * 1e3)
        self.without_attention = functools.lru_cache(8192)(self._without_attention)
        self.slopes = cost.slopes()

    def price(self, batch: Batch) -> StepCost:
        cost = self._cost
        decoders, decode_rows, context = self._decoders(batch)
        prefill_rows = last_chunks = 0
        for chunk in batch.prefills:
            prefill_rows += chunk.rows
            last_chunks += chunk.samples

        tokens = decode_rows + prefill_rows
        sampling_seqs = decoders + last_chunks
        host_ns, base_ns, draft_ns = self.without_attention(
            tokens, decode_rows + last_chunks, sampling_seqs, prefill_rows > 0
        )
        decode_attention_ns, prefill_attention_ns = cost.attention_ns(decoders, decode_rows, context, batch.prefills)
        base_ns += decode_attention_ns + prefill_attention_ns
        if cost.draft_attention_share:
            draft_attention_ns = int(decode_attention_ns * cost.draft_attention_share)
            base_ns -= draft_attention_ns
            draft_ns += draft_attention_ns
        vision_ns = 1 + int(self._vision(batch).sum()) if batch.images else 0
        return StepCost(
            host_ns,
            vision_ns,
            base_ns,
            draft_ns,
            prefill_attention_ns,
            decoders,
            decode_rows,
            prefill_rows,
            last_chunks,
        )

    def _decoders(self, batch: Batch) -> tuple[int, int, int]:
        """Their number, their rows, and the keys that they read."""
        cost = self._cost
        decoders = context = longest = 0
        if cohort := batch.cohort:
            decoders = cohort.decoders
            context = cohort.context
            longest = cohort.longest
        rows = decoders * self._full_rows
        for chunk in batch.decodes:
            reach = cost.reach(chunk.start) if cost.windowed else chunk.start
            decoders += 1
            rows += chunk.rows
            context += reach
            longest = max(longest, reach)
        if cost.skew:
            context = self._skewed(context, longest, decoders)
        return decoders, rows, context

    def _vision(self, batch: Batch) -> Times:
        return self._cost.vision([image.tokens for image in batch.images])

    def times(self, batch: Batch) -> Times:
        """The whole of a step's price, by coefficient."""
        cost = self._cost
        decoders, decode_rows, context = self._decoders(batch)
        tokens = decode_rows + sum(chunk.rows for chunk in batch.prefills)
        last_chunks = sum(chunk.samples for chunk in batch.prefills)
        seqs = decoders + last_chunks
        total = cost.step_overhead() + cost.sequence_overhead(seqs) + cost.first_draft(tokens) + cost.other_drafts(seqs)
        total += cost.launch if cost.launch_wait_ns(tokens, bool(batch.prefills)) else cost.forward(tokens)
        total += cost.attention.step(decoders, decode_rows, context, batch.prefills)
        if seqs:
            total += cost.head(decode_rows + last_chunks, cost.model.vocab)
        return total + self._vision(batch) if batch.images else total

    def _without_attention(
        self, tokens: int, sampled_rows: int, sampling_seqs: int, has_prefill: bool
    ) -> tuple[int, int, int]:
        """The time of the host, the base and the draft."""
        by_tokens = self._cost.by_tokens(tokens)
        by_rows = self._cost.by_rows(sampled_rows)
        by_seqs = self._cost.by_seqs(sampling_seqs)
        host_ns = self._step_host_ns + round(sampling_seqs * self._cost.coefficients.sequence_us * 1e3)
        draft_ns = by_tokens.draft + by_seqs.draft
        total_ns = by_tokens.total + by_rows.total + by_seqs.total + self._cost.launch_wait_ns(tokens, has_prefill)
        return host_ns, total_ns - host_ns - draft_ns, draft_ns

    def price_repeats(self, batch: Batch, steps: SteadySteps) -> tuple[list[int], list[int]]:
        assert batch.cohort
        cost = self._cost
        decoders = batch.cohort.decoders
        rows = decoders * self._full_rows
        contexts = steps.contexts
        if cost.skew:
            contexts = [self._skewed(context, longest, decoders) for context, longest in zip(contexts, steps.longests)]
        if not batch.prefills:
            return cost.decode_ns(sum(self.without_attention(rows, rows, decoders, False)), decoders, contexts), []
        (chunk,) = batch.prefills
        fixed_ns = sum(self.without_attention(rows + chunk.rows, rows, decoders, True))
        totals = []
        prefill_parts = []
        for context in contexts:
            chunk = Chunk(chunk.request, chunk.slot, chunk.start + chunk.rows, chunk.rows, (), False)
            decode_ns, prefill_ns = cost.attention_ns(decoders, rows, context, (chunk,))
            totals.append(fixed_ns + decode_ns + prefill_ns)
            prefill_parts.append(prefill_ns)
        return totals, prefill_parts

    def _skewed(self, context: int, longest: int, decoders: int) -> int:
        return context + int(self._cost.skew * (longest * decoders - context))


class PipelinePricer(StepPricer):
    """Divides the layers' time among the stages, by their number of layers. The head is on the last."""

    def __init__(self, cost: AnalyticCost) -> None:
        super().__init__(cost)
        *self._layers_through, self._layers = accumulate(cost.deployment.layers_by_stage)

    def price(self, batch: Batch) -> StepCost:
        whole = super().price(batch)
        layers_ns = whole.base_ns - self._cost.by_rows(whole.decode_rows + whole.last_chunks).total
        ends = [layers_ns * layers // self._layers for layers in self._layers_through]
        pipeline_ns = tuple(end - start for start, end in pairwise([0, *ends]))
        return replace(whole, pipeline_ns=pipeline_ns, base_ns=whole.base_ns - ends[-1])
