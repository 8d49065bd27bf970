"""Mistakes that could pass if the checks trusted the engine."""

import pytest
from conftest import listed, mtp

import sim
from sim.core.settings import EngineSettings
from sim.executors import row
from sim.executors.numeric import NumericExecutor
from sim.scheduling.builtin import BuiltinScheduler

SCENARIO = {"engine": {"speculative_config": mtp(1)}, "workload": listed(*[(60, 40)] * 4)}
PROMPT_TOKENS = row.prompt_tokens


def half_overwritten(spec, prompts):
    tokens = PROMPT_TOKENS(spec, prompts)
    return tokens[: len(tokens) // 2] * 2


def loop(self):
    while True:
        pass


MISTAKES = {
    "finish is never called": (NumericExecutor, "finish", lambda *_: None, "coverage"),
    "requests end at half their length": (EngineSettings, "tokens_to_generate", lambda _, n: n // 2, "output_length"),
    "half of each prompt is overwritten": (row, "prompt_tokens", half_overwritten, "logits"),
    "the temperature is ignored": (sim.executors.sampler, "temperature_of", lambda scenario: 1.0, "tokens"),
    "requests share one noise key": (sim.executors.sampler, "noise_key", lambda seed, stream, row: 5, "tokens"),
    "the scheduler loops in a pass": (BuiltinScheduler, "_admit", loop, "hang"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_checks_trust_nothing(monkeypatch, name):
    monkeypatch.setattr("sim.core.limits.SCHEDULER_SECONDS", 1)
    *target, check = MISTAKES[name]
    monkeypatch.setattr(*target)
    result = sim.run(SCENARIO)
    assert result.summary["correctness"]["findings"][0]["check"] == check
    assert (result.save("run", dashboard=False) / "summary.json").exists()


def test_a_pass_lists_what_it_did_not_cover(cli):
    def not_covered(**engine):
        workload = {"num_prompts": 3, "input_len": 200, "output_len": 4, "shared_prefix_len": 128, "max_concurrency": 1}
        return sim.run({"engine": engine, "workload": workload}).summary["correctness"]["not_covered"]

    assert not_covered() == []
    assert not_covered(block_size=256) == ["engine.enable_prefix_caching"]
    assert not_covered(kv_cache_dtype="fp8", tensor_parallel_size=2) == [
        "engine.kv_cache_dtype",
        "engine.tensor_parallel_size",
    ]
    done = cli("--set", "engine.kv_cache_dtype=fp8", "--set", "workload.num_prompts=2", "--no-dashboard")
    assert "Not covered" in done.out and "engine.kv_cache_dtype" in done.out
