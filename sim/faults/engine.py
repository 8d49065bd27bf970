"""Wrong parts for the scheduler's side."""

from dataclasses import replace

from sim.core.records import Image, Segment
from sim.kv.content import prompt_content
from sim.kv.encoder_cache import EncoderCache
from sim.kv.pool import Allocation, KvPool
from sim.workload.spec import RequestSpec


class PoolThatForgetsDraftSlots(KvPool):
    def release(self, allocation: Allocation, computed: int) -> None:
        """With speculation it frees by the tokens that were kept, not by the slots that were reserved."""
        if self.config.num_speculative_tokens and computed:
            allocation.num_blocks = max(allocation.num_shared_blocks, -(-computed // self.block_size))
            allocation.table = allocation.table[: allocation.num_blocks]
        super().release(allocation, computed)


class EncoderCacheThatKeepsReferences(EncoderCache):
    def __init__(self, capacity_tokens: int, step_tokens: int) -> None:
        super().__init__(capacity_tokens, step_tokens)
        self._never_encoded: set[int] = set()

    def refuse(self, request: int) -> None:
        """Its images keep their room, although no step encodes them."""
        for image in self.holds.get(request, ()):
            if self._refs[image.digest] == 1 and image.digest in self._to_encode:
                del self._to_encode[image.digest]
                self._never_encoded.add(image.digest)

    def hold(self, request: int, image: Image) -> None:
        super().hold(request, image)
        if image.digest in self._never_encoded:
            self._never_encoded.remove(image.digest)
            self._to_encode[image.digest] = image


def keep_unscheduled_blocks_cached(allocation: Allocation, start: int) -> None:
    pass


def content_without_digests(spec: RequestSpec) -> list[Segment]:
    return prompt_content(replace(spec, images=tuple(image._replace(name=0) for image in spec.images)))
