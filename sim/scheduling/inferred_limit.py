"""What kept work out of a step, for a scheduler that does not say."""

from sim.core.records import Batch, Limit
from sim.core.settings import SchedulerConfig


def inferred_limit(batch: Batch, config: SchedulerConfig, running: int, waiting: int, otherwise: Limit) -> Limit:
    """`otherwise` is the answer if requests wait although slots and budget are left."""
    rows = sum(chunk.rows for chunk in batch.prefills + batch.decodes)
    if batch.preempted:
        return Limit.KV
    if waiting and running >= config.max_num_seqs:
        return Limit.SLOTS
    unserved = waiting or any(not chunk.samples for chunk in batch.prefills)
    if unserved and rows >= config.max_num_batched_tokens:
        return Limit.BUDGET
    return otherwise if waiting else Limit.NONE
