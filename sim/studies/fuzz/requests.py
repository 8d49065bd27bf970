"""The requests of one case. Lengths sit on the edges of blocks and chunks, where schedulers go wrong."""

import random
from enum import Enum
from typing import Any, NamedTuple

from sim.io.documents import Document
from sim.studies.fuzz.space import Space


class Shape(Enum):
    GROWING = "decoders that outgrow the pool together"
    OVERTAKING = "long prompts in chunks, and short urgent ones that come a little later"
    SQUEEZE = "short decoders, and then urgent long prompts that each fit the pool, but not together"
    GALLERY = "long prompts that advance together, and reach large images in the same step"
    CROWD = "many tiny requests"
    MIXED = "any lengths, at any time"


_COUNTS = {Shape.CROWD: (8, 18), Shape.OVERTAKING: (2, 3), Shape.SQUEEZE: (3, 6), Shape.GALLERY: (2, 4)}


class Edges(NamedTuple):
    block: int
    chunk: int
    drafts: int
    longest: int  # prompt and output


class _Pictures(NamedTuple):
    share: float  # of the requests
    counts: list[int]  # in a request
    sizes: list[int]
    spread: bool = False  # all different, and anywhere in the prompt


class RequestDraws:
    def __init__(self, rng: random.Random, space: Space, shape: Shape, edges: Edges) -> None:
        self._rng = rng
        self._space = space
        self._shape = shape
        self._edges = edges
        self._sharing = rng.choice(["none", "prefix", "prefix", "pieces"])
        if "workload.shared_prefix_len" in space.fixed:
            self._sharing = "prefix"
        self._prefix = rng.choice([self._length(edges.longest), edges.longest])
        self._pictures = self._draw_pictures()
        self._early = rng.choice([1, 1, 2])  # decoders, in a squeeze
        self._last_step = 2 if shape is Shape.GALLERY else rng.choice([0, 4, 4, 12, 30])  # of arrivals
        self._later_is_urgent = rng.random() < 0.35  # so that a victim is ahead of the request that preempts it

    def _draw_pictures(self) -> _Pictures:
        rng = self._rng
        _, chunk, _, longest = self._edges
        share = rng.choice([0, 0, 0, 0.6, 1, 1]) if self._space.takes_images else 0
        if self._shape is Shape.GALLERY:  # two are more than a step may encode
            return _Pictures(1, [1, 1, 2], [chunk + rng.randint(1, chunk) for _ in range(2)])
        if self._shape is Shape.OVERTAKING:  # so that the chunk which is taken back has one to encode
            return _Pictures(share, [6], [1, 2], spread=True)
        if rng.random() < 0.25:  # so that a chunk holds several
            return _Pictures(share, [2, 3, 4], [self._length(max(1, min(longest, chunk) // 4)) for _ in range(2)])
        return _Pictures(share, [1, 1, 2, 3], [self._length(min(longest // 2, 3 * chunk // 2)) for _ in range(2)])

    def workload(self) -> Document:
        rng = self._rng
        low, high = _COUNTS.get(self._shape, (2, 6))
        count = self._given("num_prompts", rng.randint(low, high))
        requests: list[Document] = []
        for place in range(min(count, self._space.fixed.get("workload.limit") or count)):
            twin = requests and self._shape is not Shape.OVERTAKING and self._sharing != "none" and rng.random() < 0.25
            request = self._twin_of(rng.choice(requests)) if twin else self._request(place)
            requests.append(request | self._arrival(place))
        workload: Document = {"requests": sorted(requests, key=lambda request: request["arrival_s"])}
        if self._sharing == "pieces":
            workload["hash_block_size"] = self._edges.block * rng.choice([1, 1, 2])
        return workload

    def _twin_of(self, request: Document) -> Document:
        """The same prompt, or one that differs only in its last image."""
        *others, last = request.get("image_ids") or [None]
        if last is None or "workload.distinct_images" in self._space.fixed or self._rng.random() < 0.4:
            return dict(request)
        return request | {"image_ids": [*others, last + 1]}

    def _given(self, name: str, otherwise: Any) -> Any:
        """A value of the user's key, which may be a range."""
        value = self._space.fixed.get(f"workload.{name}", otherwise)
        return self._rng.randint(*value) if isinstance(value, tuple) else value

    def _length(self, most: int) -> int:
        """From 1 to `most`, and usually on an edge or beside one."""
        rng = self._rng
        block, chunk, drafts, _ = self._edges
        unit = rng.choice([block, block, chunk, 1])
        length = unit * rng.randint(1, max(1, most // unit)) + rng.choice([0, 0, 0, 1, 1, -1, -drafts, -drafts - 1])
        return max(1, min(most, length))

    def _lengths(self, place: int) -> tuple[int, int]:
        rng = self._rng
        block, _, drafts, longest = self._edges
        if self._shape is Shape.OVERTAKING and place == 0:
            return longest - 4 - rng.choice([0, rng.randrange(block)]), rng.randint(1, 4)
        if self._shape is Shape.OVERTAKING:  # it needs a second block within a step or two
            return max(1, block - drafts - rng.choice([0, 0, 1])), rng.choice([3, 3, 4, 8]) + drafts
        if self._shape is Shape.SQUEEZE and place < self._early:
            return self._length(longest // 3), min(longest // 2, rng.randint(6, 12) * (1 + drafts))
        if self._shape is Shape.SQUEEZE:
            return max(longest // 2, self._length(longest - 2)), 2
        if self._shape is Shape.GALLERY:
            return max(2 * longest // 3, self._length(longest - 3)), rng.randint(1, 3)
        if self._shape is Shape.CROWD:
            return self._length(min(3 * block, longest // 2)), rng.randint(1, 4 + 2 * drafts)
        if self._shape is Shape.GROWING:
            prompt = self._length(longest // 2)
            return prompt, min(longest - prompt, rng.randint(block, 3 * block + 4 * drafts), 32)
        prompt = self._length(longest - 1)
        return prompt, rng.choice([1, 2, self._length(20), self._length(20), min(longest - prompt, 24)])

    def _request(self, place: int) -> Document:
        rng = self._rng
        longest = self._edges.longest
        prompt, output = self._lengths(place)
        prompt = max(1, min(prompt, longest - 1))
        sizes = self._images(prompt)
        text = self._given("input_len", max(1, prompt - sum(sizes)))
        request: Document = {"input_len": text + sum(sizes)}
        request["output_len"] = self._given("output_len", max(1, min(output, longest - request["input_len"])))
        if self._sharing == "prefix":
            prefix = rng.choice([self._prefix, self._prefix, self._length(longest)])
            request["shared_prefix_len"] = self._given("shared_prefix_len", prefix)
        elif self._sharing == "pieces":  # equal blocks after unequal ones, and at other places
            request["hash_ids"] = [rng.randint(0, 1) for _ in range(rng.randint(1, 5))]
        if sizes:
            spread = self._pictures.spread
            edges = [] if spread else [0, self._prefix, text]
            offsets = (rng.choice([*edges, self._length(text)]) for _ in sizes)
            request["image_tokens"] = sizes
            request["image_offsets"] = sorted(min(text, offset) for offset in offsets)
            distinct = self._given("distinct_images", None) or (99 if spread else rng.choice([2, 3, 9]))
            request["image_ids"] = [rng.randrange(distinct) for _ in sizes]
        return request

    def _images(self, prompt: int) -> list[int]:
        rng = self._rng
        pictures = self._pictures
        count = self._given("images_per_request", rng.choice(pictures.counts) * (rng.random() < pictures.share))
        sizes = [self._given("image_tokens", rng.choice(pictures.sizes)) for _ in range(count)]
        if "workload.images_per_request" not in self._space.fixed:
            while sum(sizes) >= max(prompt, self._edges.longest // 2):
                sizes.pop()
        return sizes

    def _arrival(self, place: int) -> Document:
        rng = self._rng
        step = rng.randint(0, self._last_step) if place else 0
        priority = rng.randint(0, 2)
        if self._shape is Shape.OVERTAKING:
            step = rng.choice([1, 1, 2]) if place else 0
            priority = rng.randint(0, 1) if place else 2
        elif self._shape is Shape.SQUEEZE:
            step = 0 if place < self._early else rng.choice([1, 2, 2, 3])
            priority = 2 if place < self._early else rng.randint(0, 1)
        elif self._later_is_urgent:
            step = min(place, 4)
            priority = 4 - step
        arrival_s = max(0, step - 0.5) * self._space.step_s
        if rate := self._space.fixed.get("workload.request_rate"):
            arrival_s = place / rate
        return {"arrival_s": float(f"{arrival_s:.3g}"), "priority": priority}
