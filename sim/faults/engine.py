"""Wrong parts for the scheduler's side."""

from dataclasses import replace

from sim.engine.block_pool import BlockPool
from sim.engine.encoder_cache import EncoderCache
from sim.engine.request import Request
from sim.workload.spec import RequestSpec, Segment, content


class PoolThatForgetsDraftSlots(BlockPool):
    def release(self, request: Request) -> None:
        if request.drafts:  # frees by the tokens that were kept, not by the slots that were reserved
            request.blocks = max(request.public, -(-request.computed // self.block_size))
            request.table = request.table[: request.blocks]
        super().release(request)


class EncoderCacheThatKeepsReferences(EncoderCache):
    def refuse(self, request: Request) -> None:
        pass


def content_without_digests(spec: RequestSpec) -> list[Segment]:
    return content(replace(spec, images=tuple(image._replace(name=0) for image in spec.images)))
