"""vLLM's own scheduler classes, on our kernels."""

import ast
import re

import pytest
from conftest import ROOT, listed, mtp, printed_in, write
from planting import first_finding
from vllm_differential import CLASSES, first_difference, random_scenario

import sim

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("vllm")]
MISTAKES_FILE = ROOT / "tests" / "vllm_mistakes.py"
MISTAKES = [name.id for name in ast.parse(MISTAKES_FILE.read_text()).body[-1].value.elts]


@pytest.fixture
def fuzz_class(fuzz):
    def run(cls, *flags, **engine):
        return fuzz({"engine": {"scheduler_cls": cls, **engine}}, *flags).json

    return run


@pytest.mark.parametrize("asynchronous", CLASSES)
def test_the_built_in_scheduler_gives_the_real_batches(asynchronous):
    """It may differ only where the real one stalls, or cuts an image that it must not."""
    different = {seed: found for seed in range(1000) if (found := first_difference(seed, asynchronous))}
    assert len(different) <= 10
    for seed, (*_, checks) in different.items():
        assert random_scenario(seed, asynchronous)["engine"]["disable_chunked_mm_input"]
        assert checks in (["progress"], ["image_cut"])


@pytest.mark.parametrize("cls", CLASSES.values())
@pytest.mark.parametrize("speculation", [None, mtp(2), mtp(2, method="ngram")])
def test_the_text_is_that_of_the_built_in_scheduler(cls, speculation):
    requests = [
        {"input_len": 40 + 7 * n, "output_len": 30, "shared_prefix_len": 20, "priority": -n, "image_tokens": [9]}
        for n in range(6)
    ]
    engine = {"num_gpu_blocks_override": 14, "max_num_batched_tokens": 48, "speculative_config": speculation}
    scenario = {"model": "Qwen2.5-VL-7B-Instruct", "engine": engine, "workload": {"requests": requests}}
    ours = sim.run(scenario, {"engine.num_gpu_blocks_override": 64}).summary
    theirs = sim.run(scenario, {"engine.scheduler_cls": cls}).summary
    assert theirs["correctness"]["passed"] and theirs["preemptions"] and theirs["prefix_cache_hit_rate"]
    assert theirs["correctness"]["output_digest"] == ours["correctness"]["output_digest"]


@pytest.mark.parametrize("cls", CLASSES.values())
def test_fuzz_gives_no_false_finding(fuzz_class, cls):
    report = fuzz_class(cls, "--runs", 500, scheduling_policy="fcfs")
    assert (report["runs"], report["finding"]) == (500, None)


@pytest.mark.parametrize("seed", range(5))
def test_fuzz_finds_the_priority_bug_and_the_fix_passes(fuzz_class, seed):
    report = fuzz_class(CLASSES[False], "--runs", 300, "--seed", seed, scheduling_policy="priority")
    assert report["requests"] <= 3 and re.search("preempted at step.* no step computed", report["finding"]["message"])
    write("fixed.py", printed_in("vllm-bugs.md", "fixed.py"))
    assert sim.run("out/scenario.yaml", {"engine.scheduler_cls": "fixed.py:Fixed"}).passed
    assert fuzz_class("fixed.py:Fixed", "--runs", report["runs"], "--seed", seed, scheduling_policy="priority")[
        "passed"
    ]


@pytest.mark.parametrize("name", MISTAKES)
def test_fuzz_catches_a_planted_mistake(fuzz_class, name):
    assert fuzz_class(f"{MISTAKES_FILE}:{name}")["finding"]


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("priority.yaml", "skipped_token", "preempted at step 2 with 112 tokens computed, and resumes at position 144"),
        ("padded.yaml", "crash", "scheduler.py line 1663"),
        ("threshold.yaml", "progress", "waits at its image of 9 tokens"),
        ("shift.yaml", "progress", "an image of 8 tokens follows at position 1"),
    ],
)
def test_the_reproducers_in_the_docs(name, check, words):
    summary = sim.run(write(name, printed_in("vllm-bugs.md", name))).summary
    first = summary["correctness"]["findings"][0]
    assert (first["check"], words in first["message"]) == (check, True)
    assert sim.run(name, {"engine.scheduler_cls": None, "engine.scheduler": "vllm"}).passed


def test_settings_that_vllm_refuses(cli):
    engine = {"scheduler_cls": CLASSES[False], "max_num_seqs": 64, "max_num_batched_tokens": 32}
    done = cli(write("s.yaml", {"engine": engine}))
    assert (done.status, "max_num_seqs" in done.err) == (2, True)


def test_a_prompt_is_cut_although_chunking_is_off():
    source = """
from vllm.v1.core.sched.scheduler import Scheduler
class Cuts(Scheduler):
    def schedule(self, *args, **kwargs):
        self.scheduler_config.enable_chunked_prefill = True
        return super().schedule(*args, **kwargs)
"""
    engine = {"enable_chunked_prefill": False, "max_model_len": 64, "max_num_batched_tokens": 64}
    scenario = {"mode": "timing", "engine": engine, "workload": listed((40, 2), (40, 2))}
    assert sim.run(scenario, {"engine.scheduler_cls": CLASSES[False]}).passed
    first = first_finding(scenario, {"engine.scheduler_cls": f"{write('cuts.py', source)}:Cuts"})
    assert (first["check"], first["request"], "its prompt is cut" in first["message"]) == ("budget", 1, True)


@pytest.mark.parametrize("name", ["scheduler:Scheduler", "async_scheduler:AsyncScheduler"])
def test_vllms_classes_serve_sessions_and_aborts_on_the_hybrid_model(name):
    workload = {"num_prompts": 10, "turns": 3, "input_len": 40, "output_len": 30}
    scenario = {"numerics": {"model": "embedded-hybrid"}, "workload": workload}
    engine = {"scheduler_cls": f"vllm.v1.core.sched.{name}", "num_gpu_blocks_override": 90, "max_num_seqs": 8}
    engine["speculative_config"] = {"num_speculative_tokens": 2}
    theirs, ours = sim.run(scenario | {"engine": engine}, {"workload.abort_share": 0.2}), sim.run(scenario)
    assert theirs.passed and theirs.summary["aborted"] and theirs.summary["completed"] > 10
    assert any(row["turn"] == 1 and row["cached_tokens"] == 64 for row in theirs.requests)
    for row, output, right in zip(theirs.requests, theirs.outputs, ours.outputs):
        assert row["status"] == "aborted" or output == right
