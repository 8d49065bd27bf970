"""The parts on the scheduler's side that can be replaced, each in its healthy form."""

from collections.abc import Callable
from dataclasses import dataclass

from sim.core.records import Segment
from sim.kv.content import prompt_content
from sim.kv.encoder_cache import EncoderCache
from sim.kv.pool import KvPool
from sim.workload.spec import RequestSpec


@dataclass(frozen=True)
class SchedulerParts:
    pool: type[KvPool] = KvPool
    encoder_cache: type[EncoderCache] = EncoderCache
    prefix_content: Callable[[RequestSpec], list[Segment]] = prompt_content
