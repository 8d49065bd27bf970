"""Which known faults would give a symptom under a user's scenario, found by running each."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from sim.faults.catalogue import FAULTS
from sim.models import load_model
from sim.numeric_run import estimate_seconds
from sim.results.summary import FORMAT_VERSION
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.search.tasks import Outcome, Task
from sim.search.workers import Workers
from sim.setup import Setup, resolve
from sim.simulation import Simulation
from sim.workload.build import as_listed
from sim.workload.spec import RequestSpec, place_images
from sim_dashboards import words

SYMPTOMS = ("low-acceptance", "garbled", "stall", "leak")
_RUN_SECONDS = 3.0
_MOST_REQUESTS = 192
_ACCEPTANCE_POINTS = 3.0
_K = "engine.speculative_config.num_speculative_tokens"
Change = Callable[[Setup, int], dict[str, Any]]
"""From a setup and its longest request, to settings under which one fault cannot act."""


def _whole_prompts(setup: Setup, longest: int) -> dict[str, Any]:
    return {"engine.max_num_batched_tokens": min(2**24, longest * (setup.scenario.engine.max_num_seqs or 1))}


def _no_preemption(setup: Setup, longest: int) -> dict[str, Any]:
    block_size = setup.scenario.engine.block_size or 1
    return {"engine.max_num_seqs": max(1, setup.blocks // (longest // block_size + 4))}


_CHANGES: dict[str, Change] = {
    "stale_draft_cache": lambda setup, _: {
        "engine.num_gpu_blocks_override": setup.profile_blocks,
        "engine.max_model_len": None,
    },
    "missing_qkv_offset": lambda *_: {_K: 0},
    "image_features_overwritten": lambda *_: {"engine.max_mm_prefills_per_step": 1},
    "one_token_prefill_as_decode": _whole_prompts,
    "slot_block_size_mismatch": lambda _, longest: {"engine.block_size": min(65_536, longest + 64)},
    "padding_slot_wraps": lambda *_: {"engine.cudagraph_capture_sizes": []},
    "draft_rows_mismapped": lambda *_: {_K: 1},
    "last_draft_kv_unwritten": lambda *_: {"engine.speculative_config.method": "ngram"},
    "draft_blocks_leak": lambda *_: {_K: 0},
    "image_not_in_prefix_key": lambda *_: {"engine.enable_prefix_caching": False},
    "chunk_positions_misaligned": _whole_prompts,
    "draft_slot_from_position": lambda *_: {_K: 1},
    "recompute_positions_short": _no_preemption,
    "recompute_as_decode": _no_preemption,
    "resample_reuses_noise": lambda *_: {"engine.speculative_config.verify_strategy": "target_match"},
    "encoder_cache_starves": _no_preemption,
}


def _can_act(part: str, setup: Setup, images: bool) -> bool:
    """Whether the scenario ever calls the part that a fault replaces."""
    engine, k = setup.scenario.engine, setup.deployment.draft_tokens
    mtp = setup.deployment.has_draft_layer
    return {
        "resize_caches": mtp,
        "first_draft_slots": mtp,
        "later_draft_owners": mtp and k > 1,
        "later_draft_index": mtp and k > 1 and images,
        "padding_slots": bool(engine.cudagraph_capture_sizes),
        "resample_stream": engine.speculation is not None and engine.speculation.verify_strategy == "rejection",
        **dict.fromkeys(("write_paths", "pool"), k > 0),
        **dict.fromkeys(("join_features", "prefix_content", "chunk_positions", "encoder_cache"), images),
    }.get(part, True)


def _scaled(spec: RequestSpec, factor: int, origin_ns: int) -> dict[str, Any]:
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
    )
    return as_listed(small).model_dump(exclude_defaults=True)


def cut_down(setup: Setup) -> tuple[dict[str, Any], str, int]:
    """A numeric scenario that is quick and keeps the block counts, how it was cut, and the longest request.

    It takes the requests up to the pool's fullest moment, and divides lengths, block size and budget alike.
    """
    engine, timing = setup.scenario.engine, Simulation(setup).run()
    assert engine.block_size and engine.max_num_seqs and engine.max_num_batched_tokens
    requests = [request for request in timing.requests if request.completed] or timing.requests
    series = timing.replicas[0].log.series()
    peak_ns = max(zip(series["blocks"], (-end for end in series["end_ns"])), default=(0, 0))[1]
    count = min(
        len(requests), _MOST_REQUESTS, max(32, 3 * max(series["running"], default=0) * len(timing.replicas) // 2)
    )
    end = max(count, bisect_right([request.sent_ns for request in requests], -peak_ns))
    specs, model, factor = ([request.spec for request in requests[end - count : end]], load_model("embedded"), 1)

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
    return data, how, max(request.spec.input_len + request.spec.output_len for request in requests)


def _symptoms(outcome: Outcome, healthy: dict[str, Any]) -> list[str]:
    if not (findings := words.findings(summary := outcome.get("summary", {}))):
        return []
    checks, rate = {finding["check"] for finding in findings}, "spec_decode_acceptance_rate"
    changed = summary["correctness"]["output_digest"] != healthy["correctness"]["output_digest"]
    shown = (
        (healthy[rate] or 0) - (summary[rate] or 0) >= _ACCEPTANCE_POINTS and summary[rate] is not None,
        (changed and summary["correctness"]["diverged_requests"] > 0) or "distribution" in checks,
        "progress" in checks,
        bool(checks & {"blocks_conserved", "encoder_references"}),
    )
    return [symptom for symptom, holds in zip(SYMPTOMS, shown) if holds]


def _evidence(summary: dict[str, Any], healthy: dict[str, Any]) -> list[str]:
    first, checks, rate = words.findings(summary)[0], summary["correctness"], "spec_decode_acceptance_rate"
    lines = [f"first at step {first['step']}, in the {first['stage']} stage: {first['message']}"]
    if summary[rate] is not None and healthy[rate] is not None:
        lines.append(f"acceptance is {summary[rate]:.1f}%, against {healthy[rate]:.1f}% without the fault")
    if checks["output_digest"] == healthy["correctness"]["output_digest"]:
        lines.append("the text is unchanged")
    else:
        lines.append(f"{checks['diverged_requests']} of {checks['checked_requests']} requests diverge")
    if first["check"] == "out_of_range" and (peak := summary["peak_used_blocks"]) > (size := summary["profile_blocks"]):
        lines.append(f"the profile size is {size} blocks, and {1 - size / peak:.0%} of the {peak} in use lie beyond it")
    return lines


def diagnose(scenario: Scenario, symptom: str, jobs: int | None) -> dict[str, Any]:
    setup = resolve(loading.override(scenario, {"mode": "timing", "faults": []}))
    data, how, longest = cut_down(setup)
    requests = data["workload"]["requests"]
    small, small_longest = (
        resolve(Scenario.model_validate(data)),
        max(r["input_len"] + r["output_len"] for r in requests),
    )
    images = any("image_tokens" in request for request in requests)
    names = [name for name, fault in FAULTS.items() if _can_act(fault.part, small, images)]
    with Workers(jobs) as workers:
        control, *outcomes = workers.run([Task(data, {"faults": faults}) for faults in [[], *([n] for n in names)]])
        healthy, runs = control.get("summary", {}), dict(zip(names, outcomes))
        symptoms = {name: _symptoms(outcome, healthy) for name, outcome in runs.items()}
        suspects = [name for name in names if symptom in symptoms[name]]
        # Each suspect's change is tried on every suspect, to see which of them it clears.
        pairs = [(changed, fault) for changed in suspects for fault in suspects]
        trials = [Task(data, _CHANGES[changed](small, small_longest) | {"faults": [fault]}) for changed, fault in pairs]
        cleared = {
            pair: "summary" in o and not words.findings(o["summary"]) for pair, o in zip(pairs, workers.run(trials))
        }
    candidates = [
        {
            "name": name,
            "description": FAULTS[name].description,
            "source": FAULTS[name].source,
            "symptoms": symptoms[name],
            "evidence": _evidence(runs[name]["summary"], healthy),
            "test": _CHANGES[name](setup, longest),
            "test_clears_it": cleared[name, name],
            "test_also_clears": [other for other in suspects if other != name and cleared[name, other]],
        }
        for name in suspects
    ]
    answer = f"{len(suspects)} known faults would give this symptom under this scenario."
    if not suspects:
        answer = f"Cannot tell: {control.get('reason', 'no known fault gives this symptom under this scenario.')}"
    return {
        "format_version": FORMAT_VERSION,
        "symptom": symptom,
        "answer": answer,
        "simulated": how,
        "candidates": sorted(candidates, key=lambda candidate: len(symptoms[str(candidate["name"])])),
        "triggered_without_the_symptom": {
            name: symptoms[name]
            for name in names
            if name not in suspects and words.findings(runs[name].get("summary", {}))
        },
    }
