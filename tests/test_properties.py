import random

import pytest
from conftest import mtp
from hypothesis import given, settings
from hypothesis import strategies as st
from random_scenarios import findings, random_setting, random_workload

import sim
from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.results.result import Result
from sim.scenario.loading import from_mapping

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
@given(seeds)
def test_skipping_steps_equals_taking_them(seed):
    rng = random.Random(seed)
    stepped, skipped = both_ways(random_setting(rng, random_workload(rng, size=4)) | {"mode": "timing"})
    assert stepped.summary["rejected"] == 0 and stepped.passed
    assert skipped.requests == stepped.requests
    assert skipped.summary == stepped.summary


def test_skipping_takes_few_events_and_holds_with_operator_tables(data):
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
    assert next(skipped.simulation.env._eid) < next(stepped.simulation.env._eid) / 5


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
