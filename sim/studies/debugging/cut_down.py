"""A user's scenario, made small enough to run once for each fault."""

from bisect import bisect_right
from typing import NamedTuple

from sim.assembly.numeric_run import estimate_seconds
from sim.assembly.setup import Setup
from sim.assembly.simulation import Simulation
from sim.io.documents import Document
from sim.models.loading import load_model
from sim.scenario.schema import ListedRequest
from sim.workload.listing import as_listed
from sim.workload.progress import RequestProgress
from sim.workload.sessions import kept_tokens
from sim.workload.spec import image_grid

_RUN_SECONDS = 3.0
_FEWEST_REQUESTS = 32
_MOST_REQUESTS = 192


class CutDown(NamedTuple):
    scenario: Document
    how: str  # it was cut, in words
    longest: int  # the tokens of the longest request, before the cut


def _scaled(listed: list[ListedRequest], factor: int) -> list[Document]:
    def part(tokens: int) -> int:
        return -(-tokens // factor)

    scaled = []
    latest: dict[object, tuple[ListedRequest, ListedRequest]] = {}  # by session: a turn as given, and as scaled
    for request in listed:
        given = kept = 0
        if earlier := latest.get(request.session):
            given, kept = (kept_tokens(request.history, turn.input_len, turn.output_len) for turn in earlier)
        sizes = [image_grid(size)[0] for size in request.image_tokens]
        text = request.input_len - given - sum(sizes)
        text = part(text) if request.prompt is None else text
        changes = {
            "arrival_s": (request.arrival_s - listed[0].arrival_s) / factor,
            "input_len": kept + text + sum(map(part, sizes)),
            "output_len": max(part(request.output_len), min(request.output_len, 12)),
            "shared_prefix_len": request.shared_prefix_len // factor,
            "image_tokens": list(map(part, sizes)),
            "image_offsets": [min(text, offset // factor) for offset in request.image_offsets],
            "think_time_s": request.think_time_s / factor,
            "abort_after_s": request.abort_after_s and request.abort_after_s / factor,
        }
        small = request.model_copy(update=changes)
        if request.session is not None:
            latest[request.session] = request, small
        scaled.append(small.model_dump(exclude_defaults=True))
    return scaled


def _numerics(setup: Setup) -> Document:
    """The numeric model that is most like the served one, unless the scenario chooses."""
    numerics = setup.scenario.numerics
    kept = setup.deployment.kept
    dtype = setup.deployment.kv_cache_dtype
    like_served = None if setup.deployment.kv_bytes > 1 else "int8" if dtype.startswith("int") else "fp8"
    return {
        "model": "embedded-hybrid" if kept.windows or kept.state or numerics.model == "embedded-hybrid" else "embedded",
        "temperature": numerics.temperature,
        "kv_cache_dtype": numerics.kv_cache_dtype or like_served,
    }


def _up_to_the_peak(timing: Simulation, requests: list[RequestProgress]) -> list[RequestProgress]:
    """The last requests that were sent before the pool was first at its fullest. `requests` are in the order sent."""
    series = timing.engines[0].log.series()
    _, peak_ns = max(zip(series["blocks"], series["end_ns"]), key=lambda pair: (pair[0], -pair[1]), default=(0, 0))
    wanted = 3 * max(series["running"], default=0) * len(timing.engines) // 2
    count = min(len(requests), _MOST_REQUESTS, max(_FEWEST_REQUESTS, wanted))
    end = max(count, bisect_right(requests, peak_ns, key=lambda request: request.sent_ns))
    return requests[end - count : end]


def _made_quick(chosen: list[RequestProgress], block_size: int) -> tuple[list[RequestProgress], int]:
    """The requests to keep, and the factor to divide their lengths by. Requests go only if dividing is not enough."""
    model = load_model("embedded")
    factor = 1

    def seconds() -> float:
        return estimate_seconds(model, [(r.spec.input_len // factor, r.spec.output_len // factor) for r in chosen])

    while seconds() > _RUN_SECONDS and block_size % (2 * factor) == 0:
        factor *= 2
    while seconds() > 5 * _RUN_SECONDS and len(chosen) > 2:
        chosen = chosen[len(chosen) // 4 + 1 :]
    return chosen, factor


def _scaled_engine(setup: Setup, factor: int) -> Document:
    engine = setup.scenario.engine.model_dump()
    engine |= {"num_gpu_blocks_override": setup.blocks, "max_model_len": None}
    if host_blocks := setup.settings("both").host_blocks:
        engine |= {"kv_offloading_size": None, "kv_offloading_ratio": min(1e4, host_blocks / setup.blocks)}
    for name in ("block_size", "max_num_batched_tokens", "encoder_cache_size", "long_prefill_token_threshold"):
        if engine[name]:
            engine[name] = -(-engine[name] // factor)
    engine["prealloc_dec_block_slot_num_threshold"] //= factor
    if setup.deployment.draft_method == "eagle3":
        engine["speculative_config"]["method"] = "mtp"
    return engine


def cut_down(setup: Setup) -> CutDown:
    """A numeric scenario that is quick and keeps the block counts.

    It takes the requests up to the pool's fullest moment, and divides lengths, block size and budget alike.
    """
    block_size = setup.scenario.engine.block_size
    assert block_size
    timing = Simulation(setup).run()
    requests = [request for request in timing.requests if request.completed or request.aborted] or timing.requests
    requests = sorted(requests, key=lambda request: request.sent_ns)
    chosen, factor = _made_quick(_up_to_the_peak(timing, requests), block_size)
    specs = dict(sorted((request.index, request.spec) for request in chosen))
    data = setup.scenario.model_dump(exclude={"sweep", "plan", "workload", "numerics"})
    data["mode"] = "numeric"
    data["numerics"] = _numerics(setup)
    data["engine"] = _scaled_engine(setup, factor)
    data["workload"] = {
        "requests": _scaled(as_listed(specs), factor),
        "abort_share": setup.scenario.workload.abort_share,
        "max_concurrency": timing.workload.max_concurrency,
        "hash_block_size": -(-chosen[0].spec.hash_block_size // factor) or None,
    }
    how = f"{len(specs)} of {len(timing.requests)} requests"
    if factor > 1:
        how += f", with lengths, block size and budget divided by {factor}"
    longest = max(request.spec.input_len + request.spec.output_len for request in requests)
    return CutDown(scenario=data, how=how, longest=longest)
