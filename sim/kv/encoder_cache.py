"""Which images have their features on the device."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from sim.core.records import Image


class EncoderCache:
    """A request refers to an image until its prefill has passed it. Idle images are evicted oldest first."""

    def __init__(self, capacity_tokens: int, step_tokens: int) -> None:
        """`step_tokens` is the most that one step may encode, for an engine that asks with `try_hold`."""
        self._capacity = capacity_tokens
        self._step_tokens = step_tokens
        self._held_tokens = 0
        self._idle_tokens = 0
        self._refs: Counter[int] = Counter()  # by digest
        self._idle: OrderedDict[int, int] = OrderedDict()  # tokens, by digest
        self.holds: dict[int, list[Image]] = {}  # by request

        # For the next batch.
        self._to_encode: dict[int, Image] = {}
        self._evicted: list[int] = []

    def make_room_for(self, images: Iterable[Image]) -> None:
        """Grow, if one of these images could never fit."""
        largest = max(image.tokens for image in images)
        self._capacity = max(self._capacity, largest)
        self._step_tokens = max(self._step_tokens, largest)

    def hold(self, request: int, image: Image) -> None:
        """Take a reference, even past the capacity. The next batch encodes the image if need be."""
        held = self.holds.setdefault(request, [])
        if image in held:
            return
        held.append(image)
        digest = image.digest
        self._refs[digest] += 1
        if self._refs[digest] > 1:
            return
        self._held_tokens += image.tokens
        if digest in self._idle:
            self._idle_tokens -= self._idle.pop(digest)
        else:
            self._to_encode[digest] = image

    def try_hold(self, request: int, image: Image) -> bool:
        """Like `hold`, but returns False if the cache or the step has no room for a new image."""
        digest = image.digest
        if digest not in self._refs and digest not in self._idle:
            step_tokens = image.tokens + sum(other.tokens for other in self._to_encode.values())
            if step_tokens > self._step_tokens or self._held_tokens + image.tokens > self._capacity:
                return False
        self.hold(request, image)
        self._evict()
        return True

    def refuse(self, request: int) -> None:
        """Give back the references of a request that took them and then was not admitted."""
        self.drop(request)

    def drop(self, request: int) -> None:
        for image in self.holds.pop(request, ()):
            self._release(image)

    def passed(self, request: int, position: int) -> None:
        """Release the images that end at or before `position`, which the request's prefill has reached."""
        for image in self.holds.pop(request, ()):
            if image.end > position:
                self.holds.setdefault(request, []).append(image)
            else:
                self._release(image)

    def take_changes(self) -> tuple[tuple[Image, ...], tuple[int, ...]]:
        """The images that the next batch must encode, and the digests that it may drop first."""
        self._evict()
        changes = tuple(self._to_encode.values()), tuple(self._evicted)
        self._to_encode = {}
        self._evicted = []
        return changes

    def _release(self, image: Image) -> None:
        digest = image.digest
        self._refs[digest] -= 1
        if self._refs[digest]:
            return
        del self._refs[digest]
        self._held_tokens -= image.tokens
        if self._to_encode.pop(digest, None) is None:
            self._idle[digest] = image.tokens
            self._idle_tokens += image.tokens

    def _evict(self) -> None:
        while self._idle and self._held_tokens + self._idle_tokens > self._capacity:
            digest, tokens = self._idle.popitem(last=False)
            self._idle_tokens -= tokens
            self._evicted.append(digest)
