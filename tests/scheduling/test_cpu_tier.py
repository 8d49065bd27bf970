import random
from collections import OrderedDict

import pytest
from conftest import mtp
from hypothesis import given, settings
from hypothesis import strategies as st

import sim
from sim.core.records import Request
from sim.faults.catalogue import FAULTS
from sim.kv.host_cache import HostCache
from sim.kv.radix_tree import Prefix

KV_BYTES = 32 * 2 * 8 * 128 * 2  # of a token in Llama-3.1-8B


def two_turns_apart(**engine):
    """Another request empties the pool between the turns. It holds 600 blocks of 16."""
    requests = [
        {"input_len": 8000, "output_len": 1, "session": 0},
        {"input_len": 9598, "output_len": 1, "arrival_s": 5},
        {"input_len": 8101, "output_len": 1, "session": 0, "arrival_s": 10},
    ]
    engine = {"scheduler": "vllm", "num_gpu_blocks_override": 601, **engine}
    return {"mode": "timing", "engine": engine, "workload": {"requests": requests}}


@pytest.mark.parametrize("scheduler", ["vllm", "fastdeploy", "sglang", "trtllm"])
@pytest.mark.parametrize(("gb_s", "tp"), [(None, 1), (10, 1), (10, 2)])
def test_a_load_takes_the_time_that_the_link_gives(scheduler, gb_s, tp):
    scenario = two_turns_apart(scheduler=scheduler, block_size=16, tensor_parallel_size=tp, enable_chunked_prefill=True)
    cold, on_gpu, loaded = (
        sim.run(scenario, changes).requests[2]
        for changes in (
            {},
            {"engine.num_gpu_blocks_override": 2000},
            {"engine.kv_offloading_size": 8, "cluster.host_link_gb_s": gb_s},
        )
    )
    tokens = loaded["cpu_cached_tokens"]
    load_ms = tokens * KV_BYTES / tp / (gb_s or 50) / 1e6
    assert loaded["cached_tokens"] == on_gpu["cached_tokens"] == 8000 == tokens + cold["cached_tokens"]
    assert loaded["kv_load_ms"] == pytest.approx(load_ms) and tokens > 7900
    assert loaded["ttft_ms"] == pytest.approx(on_gpu["ttft_ms"] + load_ms) and loaded["ttft_ms"] < cold["ttft_ms"]


def test_the_tier_holds_what_its_size_says():
    """The least recently used blocks are the ends of prompts."""
    scenario = two_turns_apart(kv_offloading_size=100 * 16 * KV_BYTES / 2**30)
    assert sim.run(scenario).requests[2]["cpu_cached_tokens"] == 1600
    assert sim.run(two_turns_apart(kv_offloading_ratio=0.5)).requests[2]["cpu_cached_tokens"] == 300 * 16


def test_decoders_go_on_beside_a_load_and_loads_queue():
    scenario = two_turns_apart(kv_offloading_size=8, num_gpu_blocks_override=1200) | {"cluster": {"host_link_gb_s": 1}}
    first, _, second = scenario["workload"]["requests"]
    filler = {"input_len": 19000, "output_len": 1, "arrival_s": 5}
    decoder = {"input_len": 10, "output_len": 200, "arrival_s": 9.9}
    scenario["workload"]["requests"] = [first, first | {"session": 1}, filler, decoder, second, second | {"session": 1}]
    *_, decoding, one, other = sim.run(scenario).requests
    assert other["kv_load_ms"] == pytest.approx(
        (one["cpu_cached_tokens"] + other["cpu_cached_tokens"]) * KV_BYTES / 1e6
    )
    alone = sim.run(scenario, {"workload.requests": [decoder]}).requests[0]
    assert one["kv_load_ms"] > 900 and decoding["e2el_ms"] < alone["e2el_ms"] + 20


@pytest.mark.parametrize("model", ["embedded", "embedded-hybrid"])
def test_the_text_is_the_same_with_the_tier_without_it_and_with_no_cache(model):
    scenario = {
        "numerics": {"model": model},
        "engine": {"scheduler": "vllm", "num_gpu_blocks_override": 40, "speculative_config": mtp(2)},
        "workload": {"num_prompts": 8, "turns": 3, "think_time_s": 1, "input_len": 100, "output_len": 20},
    }
    changes = ({"engine.kv_offloading_size": 1}, {}, {"engine.enable_prefix_caching": False})
    tier, small, none = (sim.run(scenario, change).summary for change in changes)
    assert all(summary["correctness"]["passed"] for summary in (tier, small, none))
    assert len({summary["correctness"]["output_digest"] for summary in (tier, small, none)}) == 1
    assert tier["prefix_cache_hit_rate"] > small["prefix_cache_hit_rate"] + 0.3
    assert tier["cpu_cache_hit_rate"] > 0.3 and small["cpu_cache_hit_rate"] == none["prefix_cache_hit_rate"] == 0
    assert tier["mean_ttft_ms"] < small["mean_ttft_ms"]


def test_an_abort_during_a_load_gives_back_its_blocks():
    scenario = two_turns_apart(kv_offloading_size=8) | {"cluster": {"host_link_gb_s": 1}}
    scenario["workload"]["requests"][2]["abort_after_s"] = 0.1
    scenario["workload"]["requests"].append({"input_len": 9000, "output_len": 1, "arrival_s": 10.2})
    result = sim.run(scenario)
    assert result.passed and result.requests[2]["status"] == "aborted" and 50 < result.requests[2]["kv_load_ms"] < 100
    assert result.requests[3]["queue_ms"] == 0


def test_the_checks_follow_the_copies(monkeypatch):
    store = HostCache.store
    monkeypatch.setattr(
        HostCache, "store", lambda self, prefix, start, end, ids: store(self, prefix, start, end, ids[::-1])
    )
    result = sim.run(FAULTS["block_reused_before_store"].scenario, {"faults": []})
    findings = result.summary["correctness"]["findings"]
    assert findings[0]["stage"] == "scheduler" and "logits" in {finding["check"] for finding in findings}


def test_a_tier_that_cannot_act_is_reported():
    def notes(changes):
        return " ".join(sim.run(two_turns_apart(kv_offloading_size=8), changes).summary["notes"])

    assert "kv_offloading_size" in notes({"engine.enable_prefix_caching": False})
    assert "could not carry" in notes({"cluster.host_link_gb_s": 0.01, "workload.limit": 2})
    assert "could not carry" not in notes({})
    summary = sim.run({"engine": {"kv_offloading_size": 8}, "workload": {"num_prompts": 1}}).summary
    assert "engine.kv_offloading_size" in summary["correctness"]["not_covered"]


@settings(max_examples=60)
@given(st.integers(0, 10**9), st.integers(1, 20))
def test_the_tree_is_a_plain_lru_of_blocks(seed, capacity):
    rng = random.Random(seed)
    contents = [((0, rng.randint(1, 6)), (rng.randint(1, 3), 12)) for _ in range(5)]
    prefixes = [Prefix(Request(n, 0, 12, 1, content=content), 1, 0) for n, content in enumerate(contents)]
    cache, plain = HostCache(capacity, numbered=True), OrderedDict()
    for _ in range(40):
        prefix = rng.choice(prefixes)
        start, end = sorted(rng.sample(range(13), 2))
        cache.store(prefix, start, end, tuple(range(start, end)))
        for block in reversed(range(start, end)):
            plain[block, prefix.key(block)] = None
            plain.move_to_end((block, prefix.key(block)))
        while len(plain) > capacity:
            plain.popitem(last=False)
        for other in prefixes:
            missing = [block for block in range(start, 12) if (block, other.key(block)) not in plain]
            assert cache.reach(other, start, 12) == min(missing, default=12)
    assert max(host for copy in cache.copies for host in copy.host_blocks) < capacity
