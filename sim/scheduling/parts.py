"""The parts on the scheduler's side that can be replaced, each in its healthy form."""

from collections.abc import Callable
from dataclasses import dataclass

from sim.core.records import Segment
from sim.kv.content import prompt_content
from sim.kv.encoder_cache import EncoderCache
from sim.kv.pool import Allocation, KvPool, unschedule
from sim.workload.spec import RequestSpec


@dataclass(frozen=True)
class SchedulerParts:
    pool: type[KvPool] = KvPool
    encoder_cache: type[EncoderCache] = EncoderCache
    unschedule: Callable[[Allocation, int], None] = unschedule
    prefix_content: Callable[[RequestSpec], list[Segment]] = prompt_content
