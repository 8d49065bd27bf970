"""Random lengths, arrivals, images and think times, for whatever a workload leaves open."""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from sim.core import limits
from sim.core.errors import log
from sim.scenario.schema import Workload
from sim.workload.spec import RequestSpec, image_grid, place_images
from sim_kernels.noise import make_key

IMAGE_KEYS = ("images_per_request", "image_tokens", "image_pixels", "distinct_images")
_OWN_IMAGES = 2**40  # names from here up belong to one request each


class Quantity(IntEnum):
    GAPS = 0
    INPUT = 1
    OUTPUT = 2
    IMAGE_COUNT = 3
    IMAGE_CHOICE = 4
    IMAGE_SIZE = 5
    TURNS = 6
    THINK_TIME = 7


class Draws:
    """Each quantity has a stream of its own, so changing one key leaves the others' draws alone."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload, self.seed = workload, seed

    def integers(self, stream: Quantity, span: int | tuple[int, int], count: int) -> list[int]:
        if isinstance(span, int):
            return [span] * count
        drawn = np.random.default_rng([self.seed, stream]).integers(span[0], span[1] + 1, count).tolist()
        distinct: dict[int, int] = {}
        return list(map(distinct.setdefault, drawn, drawn))  # equal numbers are one object, which saves memory

    def arrivals_ns(self, count: int) -> list[int]:
        rate, shape = self.workload.request_rate, self.workload.burstiness
        if math.isinf(rate):
            self.unused("request_rate: .inf", "burstiness")
            return [0] * count
        gaps = np.random.default_rng([self.seed, Quantity.GAPS]).gamma(shape, 1 / shape, count - 1)
        return [0, *map(int, (np.cumsum(gaps) * (1e9 / max(rate, 1e-12))).tolist())]

    def think_times_ns(self, count: int) -> list[int]:
        span = self.workload.think_time_s
        low, high = span if isinstance(span, tuple) else (span, span)
        seconds = np.random.default_rng([self.seed, Quantity.THINK_TIME]).uniform(low, high, count)
        return [round(one * 1e9) for one in seconds.tolist()]

    def images(self, request: int, count: int) -> tuple[list[tuple[int, int]], list[int]]:
        """The grids and names of a request's images."""
        names = own_image_names(request, count)
        if pool := self.workload.distinct_images:
            names = [make_key(self.seed, Quantity.IMAGE_CHOICE, name) % pool for name in names]
        span = self.workload.image_tokens
        sizes: Sequence[int | str] = self.workload.image_pixels or (
            [span] if isinstance(span, int) else range(span[0], span[1] + 1)
        )
        return [image_grid(sizes[make_key(self.seed, Quantity.IMAGE_SIZE, n) % len(sizes)]) for n in names], names

    def add_images(self, specs: list[RequestSpec]) -> None:
        if self.workload.images_per_request == 0:
            return self.unused("images_per_request: 0", *IMAGE_KEYS)
        for spec, count in zip(
            specs, self.integers(Quantity.IMAGE_COUNT, self.workload.images_per_request, len(specs))
        ):
            grids, names = self.images(spec.id, count)
            spec.images = place_images(grids, names, [min(spec.shared_prefix_len, spec.input_len)] * count)
            spec.input_len += sum(tokens for tokens, _ in grids)

    def unused(self, because: str, *keys: str) -> None:
        if changed := [k for k in keys if getattr(self.workload, k) != Workload.model_fields[k].default]:
            log.warning(f"workload: {', '.join(changed)} not modelled with {because}.")


def own_image_names(request: int, count: int) -> list[int]:
    return [_OWN_IMAGES + request * limits.IMAGES_PER_REQUEST + image for image in range(count)]
