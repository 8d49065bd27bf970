"""A user's scenario, made small enough to run once for each fault."""

from bisect import bisect_right
from typing import NamedTuple

from sim.assembly.numeric_run import estimate_seconds
from sim.assembly.setup import Setup
from sim.assembly.simulation import Simulation
from sim.io.documents import Document
from sim.models.loading import load_model
from sim.workload.build import as_listed
from sim.workload.spec import RequestSpec, place_images

_RUN_SECONDS = 3.0
_MOST_REQUESTS = 192


class CutDown(NamedTuple):
    scenario: Document
    how: str  # it was cut, in words
    longest: int  # the tokens of the longest request, before the cut


def _scaled(spec: RequestSpec, factor: int, origin_ns: int) -> Document:
    def part(tokens: int) -> int:
        return -(-tokens // factor)

    listed = as_listed(spec)
    grids = [(part(image.tokens), max(1, round(part(image.tokens) ** 0.5 + 0.49))) for image in spec.images]
    text = len(spec.token_ids) or part(spec.text_len)
    images = place_images(grids, listed.image_ids, [min(text, offset // factor) for offset in listed.image_offsets])
    small = RequestSpec(
        spec.id,
        (spec.arrival_ns - origin_ns) // factor,
        text + sum(image.tokens for image in images),
        max(part(spec.output_len), min(spec.output_len, 12)),
        spec.shared_prefix_len // factor,
        spec.hash_ids,
        images=images,
        prompt=spec.prompt,
        priority=spec.priority,
    )
    return as_listed(small).model_dump(exclude_defaults=True)


def cut_down(setup: Setup) -> CutDown:
    """A numeric scenario that is quick and keeps the block counts.

    It takes the requests up to the pool's fullest moment, and divides lengths, block size and budget alike.
    """
    engine, timing = setup.scenario.engine, Simulation(setup).run()
    assert engine.block_size and engine.max_num_seqs and engine.max_num_batched_tokens
    requests = [request for request in timing.requests if request.completed] or timing.requests
    series = timing.engines[0].log.series()
    peak_ns = max(zip(series["blocks"], (-end for end in series["end_ns"])), default=(0, 0))[1]
    count = min(
        len(requests), _MOST_REQUESTS, max(32, 3 * max(series["running"], default=0) * len(timing.engines) // 2)
    )
    end = max(count, bisect_right([request.sent_ns for request in requests], -peak_ns))
    specs, model, factor = [request.spec for request in requests[end - count : end]], load_model("embedded"), 1

    def seconds() -> float:
        return estimate_seconds(model, [(s.input_len // factor, s.output_len // factor) for s in specs])

    while seconds() > _RUN_SECONDS and engine.block_size % (2 * factor) == 0:
        factor *= 2
    while seconds() > 5 * _RUN_SECONDS and len(specs) > 2:
        specs = specs[len(specs) // 4 + 1 :]
    data = setup.scenario.model_dump(exclude={"sweep", "plan", "workload", "numerics"})
    data["mode"] = "numeric"
    data["numerics"] = {"temperature": setup.scenario.numerics.temperature}
    data["engine"] |= {"num_gpu_blocks_override": setup.blocks, "max_model_len": None}
    for name in ("block_size", "max_num_batched_tokens", "encoder_cache_size", "long_prefill_token_threshold"):
        data["engine"][name] = data["engine"][name] and -(-data["engine"][name] // factor)
    data["engine"]["prealloc_dec_block_slot_num_threshold"] //= factor
    if setup.deployment.draft_method == "eagle3":
        data["engine"]["speculative_config"]["method"] = "mtp"
    data["workload"] = {
        "requests": [_scaled(spec, factor, specs[0].arrival_ns) for spec in specs],
        "max_concurrency": timing.workload.max_concurrency,
        "hash_block_size": -(-specs[0].hash_block_size // factor) or None,
    }
    how = f"{len(specs)} of {len(timing.requests)} requests"
    how += f", with lengths, block size and budget divided by {factor}" * (factor > 1)
    longest = max(request.spec.input_len + request.spec.output_len for request in requests)
    return CutDown(scenario=data, how=how, longest=longest)
