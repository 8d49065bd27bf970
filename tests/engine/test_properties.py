import random
from collections import Counter

import pytest
from conftest import mtp
from hypothesis import given, settings
from hypothesis import strategies as st
from random_scenarios import (
    findings,
    random_setting,
    random_workload,
    with_aborts,
    with_cpu_tier,
    with_every_feature,
    with_sessions,
)

import sim
from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.core.records import Usage
from sim.results.record import build_record
from sim.results.result import Result
from sim.scenario.loading import from_mapping
from sim.scheduling import cohort
from sim.scheduling.builtin import BuiltinScheduler
from sim.scheduling.fast_forward import FastForwardScheduler
from sim.wholerun import loop

PLAIN_MODELS = ["Qwen2.5-VL-7B-Instruct", "ERNIE-4.5-0.3B", "Qwen3-30B-A3B"]
seeds = st.integers(0, 10**9)


@settings(max_examples=25)
@given(seeds)
def test_text_does_not_depend_on_the_schedule(seed):
    rng = random.Random(seed)
    workload = random_workload(rng)
    first, *others = (sim.run(random_setting(rng, workload)).summary["correctness"] for _ in range(3))
    for other in others:
        assert first["passed"] and other["passed"]
        assert other["output_digest"] == first["output_digest"] or other["near_ties"]


@pytest.mark.parametrize("seed", range(0, 500, 12))
def test_healthy_scenarios_raise_no_finding(seed):
    assert findings(seed) == []


def both_ways(scenario):
    return [Result(Simulation(resolve(from_mapping(scenario)), stepwise=stepwise).run()) for stepwise in (True, False)]


@settings(max_examples=250)
@given(seeds, st.sampled_from([7, 30, cohort.LEDGER_STEPS]), st.sampled_from(["h100", "rtxpro6000"]))
def test_skipping_steps_equals_taking_them(seed, ledger_steps, card):
    rng = random.Random(seed)
    scenario = random_setting(rng, random_workload(rng, size=4)) | {"mode": "timing", "hardware": card}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cohort, "LEDGER_STEPS", ledger_steps)
        stepped, skipped = both_ways(scenario)
    assert stepped.summary["rejected"] == 0 and stepped.passed
    assert skipped.requests == stepped.requests
    assert skipped.summary == stepped.summary


def plain_scenario(rng):
    """One that can be fast-forwarded whole, unless its pool is too small."""
    workload = random_workload(rng, size=4)
    workload["requests"] = [
        {name: request[name] for name in ("input_len", "output_len", "arrival_s")} for request in workload["requests"]
    ]
    scenario = random_setting(rng, workload) | {"mode": "timing", "model": rng.choice(PLAIN_MODELS)}
    scenario["cluster"] = {"replicas": 1 if workload["max_concurrency"] else rng.choice([1, 3])}
    scenario["engine"] |= {"speculative_config": None, "scheduling_policy": "fcfs", "scheduler_recv_interval": 1}
    scenario["engine"] |= {"max_prefills_per_step": None, "long_prefill_token_threshold": 0}
    scenario["engine"] |= {"scheduler": rng.choice(["vllm", "fastdeploy"]), "enforce_eager": rng.random() < 0.2}
    scenario["engine"]["num_gpu_blocks_override"] = 4 * (scenario["engine"]["num_gpu_blocks_override"] or 10**4)
    return scenario


@pytest.mark.parametrize("first_seed", [0, 100])
def test_a_whole_run_equals_taking_every_step(first_seed, monkeypatch):
    monkeypatch.setattr(loop, "_STEPS_AT_A_TIME", 9)
    whole_runs = 0
    for seed in range(first_seed, first_seed + 100):
        stepped, skipped = both_ways(plain_scenario(random.Random(seed)))
        assert (skipped.requests, skipped.summary) == (stepped.requests, stepped.summary), seed
        if not skipped.simulation.whole_run:
            continue
        whole_runs += 1
        every, kept = build_record(stepped.simulation), build_record(skipped.simulation)
        for own, right in zip(kept["series"], every["series"]):
            points = set(zip(*(right[name] for name in ("end_ns", "running", "queue", "blocks"))))
            assert points >= set(zip(*(own[name] for name in ("end_ns", "running", "queue", "blocks")))), seed
        by_number = {(step["replica"], step["step"]): step for step in every["steps"]}
        for step in kept["steps"]:
            if right := by_number.get((step["replica"], step["step"])):
                assert all(step[name] == right[name] for name in ("start_ns", "critical_path", "limit")), seed
                assert step["pieces"] == [piece for piece in right["pieces"] if piece[1]], seed
    assert 60 < whole_runs < 100


@settings(max_examples=120)
@given(seeds, st.booleans())
def test_skipping_equals_stepping_with_sessions_aborts_and_a_cpu_tier(seed, layouts):
    stepped, skipped = both_ways(with_every_feature(random.Random(seed), 4, layouts) | {"mode": "timing"})
    assert stepped.summary["rejected"] == 0 and stepped.passed
    assert skipped.requests == stepped.requests
    assert skipped.summary == stepped.summary


@settings(max_examples=20)
@given(seeds, st.sampled_from([None, None, "fp8", "int8"]))
def test_the_hybrid_model_gives_one_text_under_any_schedule(seed, kv_cache_dtype):
    rng = random.Random(seed)
    workload = with_sessions(rng, random_workload(rng))
    numerics = {"numerics": {"model": "embedded-hybrid", "kv_cache_dtype": kv_cache_dtype}}
    alone = {"model": "Qwen2.5-VL-7B-Instruct", "engine": {"max_num_seqs": 1, "enable_prefix_caching": False}}
    first = sim.run(alone | numerics | {"workload": workload}).summary["correctness"]
    for _ in range(2):
        other = sim.run(with_cpu_tier(rng, random_setting(rng, workload)) | numerics).summary["correctness"]
        assert first["passed"] and other["passed"]
        assert other["output_digest"] == first["output_digest"] or other["near_ties"]


@settings(max_examples=30)
@given(seeds, st.sampled_from(["embedded", "embedded-hybrid"]))
def test_aborts_leak_nothing_and_change_no_other_text(seed, model):
    rng = random.Random(seed)
    scenario = with_cpu_tier(rng, random_setting(rng, with_sessions(rng, random_workload(rng))))
    scenario["numerics"] = {"model": model}
    whole, cut = sim.run(scenario), sim.run(with_aborts(rng, scenario))
    statuses = Counter(row["status"] for row in cut.requests)
    assert cut.passed and statuses["completed"] + statuses["aborted"] == len(whole.requests)
    assert (cut.summary["completed"], cut.summary["aborted"]) == (statuses["completed"], statuses["aborted"])
    for engine in cut.simulation.engines:
        assert engine.replica.parts.scheduler.usage() == Usage(slots=0, waiting=0, blocks=0)
        assert engine.replica.parts.executor._rows == {}
    for row, output, right in zip(cut.requests, cut.outputs, whole.outputs):
        tokens = output["token_ids"]
        expected = right["token_ids"][: None if row["status"] == "completed" else len(tokens)]
        assert tokens == expected or whole.summary["correctness"]["near_ties"]


def test_skipping_takes_few_passes_and_holds_with_operator_tables(data, monkeypatch):
    passes, schedule = Counter(), BuiltinScheduler.schedule

    def counted(self):
        passes[type(self)] += 1
        return schedule(self)

    monkeypatch.setattr(BuiltinScheduler, "schedule", counted)
    stepped, skipped = both_ways(
        {
            "mode": "timing",
            "hardware": "rtxpro6000",
            "profile": str(data / "measured/op_profiles/rtxpro6000_llama8b_tp1"),
            "engine": {"scheduler": "vllm", "num_gpu_blocks_override": 900, "speculative_config": mtp(2)},
            "workload": {"num_prompts": 30, "request_rate": 4, "input_len": [50, 3000], "output_len": [500, 3000]},
        }
    )
    assert skipped.summary == stepped.summary and stepped.summary["preemptions"]
    assert 0 < passes[FastForwardScheduler] < passes[BuiltinScheduler] / 5


@settings(max_examples=15)
@given(seeds)
def test_timing_mode_replays_a_numeric_timeline(seed):
    rng = random.Random(seed)
    scenario = random_setting(rng, random_workload(rng))
    scenario["engine"]["speculative_config"]["method"] = "mtp"
    numeric = sim.run(scenario)
    timing = sim.run(scenario, {"mode": "timing"}, accepted=numeric.accepted)
    assert timing.requests == numeric.requests
    for key in ("steps", "mean_itl_ms", "p99_itl_ms", "spec_decode_acceptance_rate", "time_shares"):
        assert timing.summary[key] == numeric.summary[key]


@settings(max_examples=60)
@given(seeds, st.sampled_from(["timing", "timing", "numeric"]))
def test_requests_that_come_long_after_change_no_earlier_row(seed, mode):
    """The late ones share prefixes with the early ones, and bring a larger image."""
    rng = random.Random(seed)
    early, late = random_workload(rng), random_workload(rng)["requests"]
    late.append({"input_len": 700, "output_len": 2, "image_tokens": [600]})
    both = early | {"requests": early["requests"] + [request | {"arrival_s": 1000} for request in late]}
    scenario = random_setting(rng, early) | {"mode": mode}
    scenario["engine"]["encoder_cache_size"] = rng.choice([8, 32, None])
    alone, followed = sim.run(scenario), sim.run(scenario | {"workload": both})
    count = len(early["requests"])
    assert len(followed.requests) > count and followed.passed
    assert followed.requests[:count] == alone.requests
    assert followed.outputs[:count] == alone.outputs
