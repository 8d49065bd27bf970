"""A scenario's requests: from a trace, prompts or a list, with draws for whatever those lack."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sim.core import limits
from sim.core.errors import InputError, log
from sim.scenario.schema import ListedRequest, Workload
from sim.workload.spec import RequestSpec, image_grid, place_images
from sim.workload.traces import Trace, read_prompts, read_trace
from sim_kernels.noise import make_key

Tokenise = Callable[[str], Sequence[int]]
_GAPS, _INPUT, _OUTPUT, _IMAGE_COUNT, _IMAGE_CHOICE, _IMAGE_SIZE = range(6)
_OWN_IMAGES = 2**40  # names from here up belong to one request each


@dataclass
class Requests:
    specs: list[RequestSpec]  # in order of arrival
    max_concurrency: int | None


def build(workload: Workload, seed: int, tokenise: Tokenise) -> Requests:
    draws = _Draws(workload, seed)
    concurrency = workload.max_concurrency
    if workload.requests:
        specs = _listed(workload, tokenise)
        draws.unused("workload.requests", *_DRAWN_KEYS, *_IMAGE_KEYS)
    elif workload.trace:
        trace = read_trace(Path(workload.trace), workload)
        specs = _traced(trace, workload, draws)
        concurrency = concurrency or trace.max_concurrency
    else:
        specs = _drawn(workload, draws, tokenise)
    if specs[-1].arrival_ns * workload.time_scale > limits.SECONDS * 10**9:
        raise InputError(
            f"{workload.trace or 'workload'}: arrivals span more than the limit of ten years. "
            "Check time_unit, time_scale and request_rate."
        )
    if workload.time_scale != 1:
        for spec in specs:
            spec.arrival_ns = round(spec.arrival_ns * workload.time_scale)
    return Requests(specs, concurrency)


_IMAGE_KEYS = ("images_per_request", "image_tokens", "image_pixels", "distinct_images")
_DRAWN_KEYS = ("num_prompts", "input_len", "output_len", "request_rate", "burstiness", "shared_prefix_len")


class _Draws:
    """Each quantity has a stream of its own, so changing one key leaves the others' draws alone."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload, self.seed = workload, seed

    def integers(self, stream: int, span: int | tuple[int, int], count: int) -> list[int]:
        if isinstance(span, int):
            return [span] * count
        return list(np.random.default_rng([self.seed, stream]).integers(span[0], span[1] + 1, count).tolist())

    def arrivals_ns(self, count: int) -> list[int]:
        rate, shape = self.workload.request_rate, self.workload.burstiness
        if math.isinf(rate):
            self.unused("request_rate: .inf", "burstiness")
            return [0] * count
        gaps = np.random.default_rng([self.seed, _GAPS]).gamma(shape, 1 / shape, count - 1)
        return [0, *map(int, (np.cumsum(gaps) * (1e9 / max(rate, 1e-12))).tolist())]

    def images(self, request: int, count: int) -> tuple[list[tuple[int, int]], list[int]]:
        """The grids and names of a request's images."""
        names = _own_names(request, count)
        if pool := self.workload.distinct_images:
            names = [make_key(self.seed, _IMAGE_CHOICE, name) % pool for name in names]
        span = self.workload.image_tokens
        sizes: Sequence[int | str] = self.workload.image_pixels or (
            [span] if isinstance(span, int) else range(span[0], span[1] + 1)
        )
        return [image_grid(sizes[make_key(self.seed, _IMAGE_SIZE, n) % len(sizes)]) for n in names], names

    def add_images(self, specs: list[RequestSpec]) -> None:
        if self.workload.images_per_request == 0:
            return self.unused("images_per_request: 0", *_IMAGE_KEYS)
        for spec, count in zip(specs, self.integers(_IMAGE_COUNT, self.workload.images_per_request, len(specs))):
            grids, names = self.images(spec.id, count)
            spec.images = place_images(grids, names, [min(spec.shared_prefix_len, spec.input_len)] * count)
            spec.input_len += sum(tokens for tokens, _ in grids)

    def unused(self, because: str, *keys: str) -> None:
        if changed := [k for k in keys if getattr(self.workload, k) != Workload.model_fields[k].default]:
            log.warning(f"workload: {', '.join(changed)} not modelled with {because}.")


def _own_names(request: int, count: int) -> list[int]:
    return [_OWN_IMAGES + request * limits.IMAGES_PER_REQUEST + image for image in range(count)]


def _drawn(workload: Workload, draws: _Draws, tokenise: Tokenise) -> list[RequestSpec]:
    prompts = read_prompts(Path(workload.prompts), workload.limit) if workload.prompts else []
    count = len(prompts) or min(workload.num_prompts, workload.limit or limits.REQUESTS)
    columns = (
        draws.arrivals_ns(count),
        draws.integers(_INPUT, workload.input_len, count),
        draws.integers(_OUTPUT, workload.output_len, count),
    )
    prefix = 0 if prompts else workload.shared_prefix_len
    specs = [RequestSpec(index, *row, prefix) for index, row in enumerate(zip(*columns))]
    for spec, prompt in zip(specs, prompts):
        _set_prompt(spec, prompt, tokenise)
    if prompts:
        draws.unused("workload.prompts", "num_prompts", "input_len", "shared_prefix_len")
    draws.unused("no trace", "hash_block_size", "columns", "time_unit", "date_order")
    draws.add_images(specs)
    return specs


def _set_prompt(spec: RequestSpec, prompt: str, tokenise: Tokenise) -> None:
    spec.prompt, spec.token_ids = prompt, tuple(tokenise(prompt))
    spec.input_len = len(spec.token_ids)


def _traced(trace: Trace, workload: Workload, draws: _Draws) -> list[RequestSpec]:
    draws.unused("a trace", "num_prompts", "input_len", "output_len")
    if trace.arrival_ns is not None:
        draws.unused("a trace that has times (use time_scale)", "request_rate", "burstiness")
    arrivals = trace.arrival_ns or draws.arrivals_ns(len(trace.lines))
    prefix = 0 if trace.hash_ids else workload.shared_prefix_len
    rows = zip(arrivals, trace.input_len, trace.output_len)
    specs = [RequestSpec(index, *row, prefix) for index, row in enumerate(rows)]
    for spec, priority in zip(specs, trace.priority or ()):
        spec.priority = priority
    for spec, cached in zip(specs, trace.cached_tokens or ()):
        spec.shared_prefix_len = max(spec.shared_prefix_len, cached)
    if trace.hash_ids:
        draws.unused("a trace that has hash_ids", "shared_prefix_len")
        _set_hash_ids(specs, trace.hash_ids, workload, str(workload.trace))
    if trace.image_tokens is None and trace.num_images is None:
        draws.add_images(specs)
        return specs
    draws.unused("a trace that has images", *(_IMAGE_KEYS if trace.image_tokens else _IMAGE_KEYS[:1]))
    for index, spec in enumerate(specs):
        where = f"{workload.trace}, line {trace.lines[index]}"
        if trace.image_tokens:
            _set_images(spec, trace.image_tokens[index], (trace.image_ids or [[]] * (index + 1))[index], [], where)
        elif trace.num_images and (count := trace.num_images[index]):
            # The log gives only a count, so drawn sizes shrink to fit the prompt that included them.
            grids, names = draws.images(index, min(count, limits.IMAGES_PER_REQUEST + 1))
            room = max(1, spec.input_len // count)
            _set_images(spec, [min(tokens, room) for tokens, _ in grids], names, [], where)
    return specs


def _set_images(
    spec: RequestSpec, sizes: Sequence[int | str], names: list[int], offsets: list[int], where: str
) -> None:
    if len(sizes) > limits.IMAGES_PER_REQUEST:
        raise InputError(f"{where}: over the limit of {limits.IMAGES_PER_REQUEST} images. Check the column.")
    grids = [image_grid(size) for size in sizes]
    image_tokens = sum(tokens for tokens, _ in grids)
    if spec.prompt is not None:
        spec.input_len += image_tokens
    if (text := spec.input_len - image_tokens) < 0:
        raise InputError(
            f"{where}: the images take {image_tokens} tokens and the input has {spec.input_len}. "
            "Include the images in the input length."
        )
    if any(given and len(given) != len(sizes) for given in (names, offsets)):
        raise InputError(f"{where}: give one of image_ids and of image_offsets for each image, or none.")
    if offsets != sorted(offsets) or max(offsets, default=0) > text:
        raise InputError(f"{where}: image_offsets should rise, and lie within the {text} tokens of text.")
    offsets = offsets or [min(spec.shared_prefix_len, text)] * len(sizes)
    spec.images = place_images(grids, names or _own_names(spec.id, len(sizes)), offsets)


def _set_hash_ids(specs: list[RequestSpec], ids: list[list[int]], workload: Workload, source: str) -> None:
    pairs = {(spec.input_len, len(names)) for spec, names in zip(specs, ids) if names}
    if not pairs:
        return
    size = workload.hash_block_size
    if size is None:
        powers = [2**n for n in range(25)]
        fits = [b for b in powers if all(count == -(-length // b) for length, count in pairs)]
        fits = fits or [b for b in powers if all(0 <= count - length // b <= 1 for length, count in pairs)]
        if not fits or (len(fits) > 1 and any(count > 1 for _, count in pairs)):
            raise InputError(f"{source}: cannot tell how many tokens a hash id is. Set workload.hash_block_size.")
        size = fits[0]
    for spec, names in zip(specs, ids):
        spec.hash_ids, spec.hash_block_size = tuple(names), size


def _listed(workload: Workload, tokenise: Tokenise) -> list[RequestSpec]:
    entries = sorted(enumerate(workload.requests), key=lambda entry: entry[1].arrival_s)[: workload.limit]
    specs = []
    for index, request in entries:
        name = index if request.id is None else request.id
        arrival_ns = round(request.arrival_s * 1e9)
        spec = RequestSpec(name, arrival_ns, request.input_len, request.output_len, request.shared_prefix_len)
        spec.priority = request.priority
        if request.prompt is not None:
            _set_prompt(spec, request.prompt, tokenise)
        where = f"workload.requests.{index}"
        _set_images(spec, request.image_tokens, request.image_ids, request.image_offsets, where)
        specs.append(spec)
    _set_hash_ids(specs, [request.hash_ids for _, request in entries], workload, "workload.requests")
    return specs


def as_listed(spec: RequestSpec) -> ListedRequest:
    """The entry of `workload.requests` that gives this request again."""
    before = np.cumsum([0, *(image.tokens for image in spec.images)]).tolist()
    return ListedRequest(
        id=spec.id,
        arrival_s=spec.arrival_ns / 1e9,
        input_len=spec.input_len,
        output_len=spec.output_len,
        shared_prefix_len=spec.shared_prefix_len,
        hash_ids=list(spec.hash_ids),
        image_tokens=[
            image.tokens
            if image_grid(image.tokens)[1] == image.columns
            else f"{28 * image.columns}x{28 * image.tokens // image.columns}"
            for image in spec.images
        ],
        image_ids=[image.name for image in spec.images],
        image_offsets=[image.start - tokens for image, tokens in zip(spec.images, before)],
        prompt=spec.prompt,
        priority=spec.priority,
    )
