"""The cost model as the engine sees it: from a batch to the time of each stage."""

from sim.core.protocols import SteadySteps
from sim.core.records import Batch, StepCost
from sim.cost.analytic import AnalyticCost


class StepPricer:
    def __init__(self, cost: AnalyticCost) -> None:
        self._cost = cost
        self._full_rows = 1 + cost.deployment.draft_tokens
        self._step_host_ns = round(cost.coefficients.step_us * 1e3)

    def price(self, batch: Batch) -> StepCost:
        cost = self._cost
        decoders, context, longest = batch.cohort or (0, 0, 0)
        decode_rows = decoders * self._full_rows
        for chunk in batch.decodes:
            reach = cost.reach(chunk.start) if cost.windowed else chunk.start
            decoders += 1
            decode_rows += chunk.rows
            context += reach
            longest = max(longest, reach)
        if cost.skew:
            context = self._skewed(context, longest, decoders)
        prefill_rows = last_chunks = 0
        for chunk in batch.prefills:
            prefill_rows += chunk.rows
            last_chunks += chunk.samples

        by_tokens = cost.by_tokens(decode_rows + prefill_rows)
        by_rows = cost.by_rows(decode_rows + last_chunks)
        by_seqs = cost.by_seqs(decoders + last_chunks)
        decode_attention_ns, prefill_attention_ns = cost.attention_ns(decoders, decode_rows, context, batch.prefills)
        total_ns = by_tokens.total + by_rows.total + by_seqs.total + decode_attention_ns + prefill_attention_ns
        host_ns = self._step_host_ns + by_seqs.overhead
        draft_ns = by_tokens.draft + by_seqs.draft + int(decode_attention_ns * cost.draft_attention_share)
        base_ns = total_ns - host_ns - draft_ns
        vision_ns = cost.vision_ns([image.tokens for image in batch.images]) if batch.images else 0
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

    def price_repeats(self, batch: Batch, steps: SteadySteps) -> list[int]:
        assert batch.cohort
        cost = self._cost
        decoders = batch.cohort.decoders
        rows = decoders * self._full_rows
        contexts = steps.contexts
        if cost.skew:
            contexts = [self._skewed(context, longest, decoders) for context, longest in zip(*steps)]
        fixed_ns = cost.by_tokens(rows).total + cost.by_rows(rows).total + cost.by_seqs(decoders).total
        return cost.decode_ns(fixed_ns, decoders, contexts)

    def _skewed(self, context: int, longest: int, decoders: int) -> int:
        return context + int(self._cost.skew * (longest * decoders - context))
