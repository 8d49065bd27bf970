"""Which images have their features on the device."""

from collections import OrderedDict
from collections.abc import Iterable

from sim.core.records import Image


class EncoderCache:
    """Least recently used first. A request refers to an image until its prefill has passed it."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = capacity_tokens
        self._sizes: OrderedDict[int, int] = OrderedDict()  # of encoded images, by digest
        self._stored = 0
        self.holds: dict[int, list[Image]] = {}  # by request

    def make_room_for(self, images: Iterable[Image]) -> None:
        """Grow, if one of these images could never fit."""
        self._capacity = max(self._capacity, *(image.tokens for image in images))

    def first_without_room(self, images: list[Image]) -> Image | None:
        held = self._held()
        for image in images:
            held[image.digest] = image.tokens
            if sum(held.values()) > self._capacity:
                return image
        return None

    def hold(self, request: int, images: list[Image]) -> None:
        held = self.holds.setdefault(request, [])
        held += [image for image in images if image not in held]

    def refuse(self, request: int) -> None:
        """The request took its references and then found no KV blocks."""
        self.drop(request)

    def drop(self, request: int) -> None:
        self.holds.pop(request, None)

    def passed(self, request: int, computed: int) -> None:
        if left := [image for image in self.holds.pop(request, ()) if image.end > computed]:
            self.holds[request] = left

    def admit(self, images: Iterable[Image]) -> tuple[tuple[Image, ...], tuple[int, ...]]:
        """Record that a step reads these images. Returns those to encode first, and the digests evicted for them."""
        missing = []
        for image in images:
            if (digest := image.digest) not in self._sizes:
                missing.append(image)
                self._sizes[digest] = image.tokens
                self._stored += image.tokens
            self._sizes.move_to_end(digest)
        held = self._held()
        evicted = []
        for digest in [digest for digest in self._sizes if digest not in held]:
            if self._stored <= self._capacity:
                break
            self._stored -= self._sizes.pop(digest)
            evicted.append(digest)
        return tuple(missing), tuple(evicted)

    def _held(self) -> dict[int, int]:
        return {image.digest: image.tokens for images in self.holds.values() for image in images}
