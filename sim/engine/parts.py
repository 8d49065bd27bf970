"""The parts of the engine that can be replaced, each in its healthy form."""

from collections.abc import Callable
from dataclasses import dataclass

from sim.engine.block_pool import BlockPool
from sim.engine.encoder_cache import EncoderCache
from sim.workload.spec import RequestSpec, Segment, content


@dataclass(frozen=True)
class EngineParts:
    pool: type[BlockPool] = BlockPool
    encoder_cache: type[EncoderCache] = EncoderCache
    prefix_content: Callable[[RequestSpec], list[Segment]] = content
