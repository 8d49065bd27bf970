"""Which images have their features on the device."""

from collections import OrderedDict
from collections.abc import Iterable

from sim.engine.request import Request
from sim.workload.spec import Image


class EncoderCache:
    """Least recently used first. A request refers to an image until its prefill has passed it."""

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity = capacity_tokens
        self.sizes: OrderedDict[int, int] = OrderedDict()  # of encoded images, by digest
        self.holds: dict[Request, list[Image]] = {}
        self._stored = 0

    def held(self) -> dict[int, int]:
        return {image.digest: image.tokens for images in self.holds.values() for image in images}

    def first_without_room(self, images: list[Image]) -> Image | None:
        held = self.held()
        for image in images:
            held[image.digest] = image.tokens
            if sum(held.values()) > self.capacity:
                return image
        return None

    def hold(self, request: Request, images: list[Image]) -> None:
        held = self.holds.setdefault(request, [])
        held += [image for image in images if image not in held]

    def refuse(self, request: Request) -> None:
        """The request took its references and then found no KV blocks."""
        self.drop(request)

    def drop(self, request: Request) -> None:
        self.holds.pop(request, None)

    def passed(self, request: Request) -> None:
        if left := [image for image in self.holds.pop(request, ()) if image.end > request.computed]:
            self.holds[request] = left

    def admit(self, images: Iterable[Image]) -> tuple[Image, ...]:
        """Record that a step reads these images, and return those that it must encode first."""
        missing = []
        for image in images:
            if (digest := image.digest) not in self.sizes:
                missing.append(image)
                self.sizes[digest] = image.tokens
                self._stored += image.tokens
            self.sizes.move_to_end(digest)
        held = self.held()
        for digest in [digest for digest in self.sizes if digest not in held]:
            if self._stored <= self.capacity:
                break
            self._stored -= self.sizes.pop(digest)
        return tuple(missing)
