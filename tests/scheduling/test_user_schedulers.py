"""The policy and the scheduler that the docs print, healthy and with mistakes planted in them."""

import json
import random
from pathlib import Path

import pytest
from conftest import listed, mtp, printed_in, write
from planting import SIMPLE, first_finding, simple_with
from random_scenarios import random_workload

import sim

MIXED = {
    "engine": {
        "scheduler_cls": "mine.py:Simple",
        "block_size": 8,
        "max_num_batched_tokens": 48,
        "num_gpu_blocks_override": 24,
        "speculative_config": mtp(2),
    },
    "workload": {"num_prompts": 10, "request_rate": 200, "input_len": [10, 70], "output_len": [10, 40]},
}


def planted(old, new):
    assert SIMPLE.count(old) == 1
    write("mine.py", SIMPLE.replace(old, new))
    return write("s.yaml", MIXED)


def test_the_printed_scheduler_serves_mixed_batches_and_gives_our_text():
    assert len(SIMPLE.splitlines()) <= 65
    write("mine.py", SIMPLE)
    theirs, ours = sim.run(MIXED), sim.run(MIXED, {"engine.scheduler_cls": None})
    assert theirs.passed and theirs.summary["mixed_steps"] and theirs.summary["preemptions"]
    assert theirs.summary["correctness"]["checked_requests"] == 10 and theirs.outputs == ours.outputs
    timed = sim.run(MIXED, {"mode": "timing"}, accepted=theirs.accepted)
    assert timed.passed and timed.requests == theirs.requests


@pytest.mark.parametrize(
    ("limit", "changes"),
    [
        ("kv", {"engine.max_num_batched_tokens": 999}),
        ("slots", {"engine.num_gpu_blocks_override": 999, "engine.max_num_seqs": 2}),
        (
            "none",
            {"engine.num_gpu_blocks_override": 999, "engine.max_num_batched_tokens": 999, "engine.max_num_seqs": 99},
        ),
    ],
)
def test_the_limit_is_inferred_for_a_scheduler_that_gives_none(limit, changes):
    assert "limit=" not in SIMPLE
    write("mine.py", SIMPLE)
    assert sim.run(MIXED, changes | {"mode": "timing"}).summary["limited_by"] == limit


@pytest.mark.parametrize("seed", range(12))
def test_the_printed_scheduler_passes_on_tight_pools(seed):
    write("mine.py", SIMPLE)
    rng = random.Random(seed)
    lengths = [(request["input_len"], request["output_len"]) for request in random_workload(rng)["requests"]]
    k = rng.choice([0, 1, 3])
    engine = {
        "max_num_batched_tokens": rng.choice([3, 16, 99]),
        "max_num_seqs": rng.choice([2, 8]),
        "num_gpu_blocks_override": -(-(max(map(sum, lengths)) + 2 * k) // 8),
        "speculative_config": {"method": rng.choice(["mtp", "ngram"]), "num_speculative_tokens": k},
    }
    result = sim.run({"engine": MIXED["engine"] | engine, "workload": listed(*lengths)})
    assert result.passed and result.summary["completed"] == len(lengths)


MISTAKES = {
    "a shared block": (
        "self.pool.block_tables(seq.request)",
        "[[0, *self.pool.block_tables(seq.request)[0][1:]]]",
        "single_owner",
        "block 0",
    ),
    "a skipped token": ("computed += chunk.rows", "computed += chunk.rows + 1", "skipped_token", "no step computed"),
    "a starved request": (
        "            is_new =",
        "            if index == 3:\n                continue\n            is_new =",
        "progress",
        "request 3 was never scheduled",
    ),
    "an early end": (">= seq.request.output_len", ">= seq.request.output_len // 2", "output_length", "was ended after"),
    "no end": (">= seq.request.output_len", "> 999", "output_length", "did not finish it"),
    "a leak": ("        self.pool.free(seq.request)\n", "", "blocks_conserved", "neither free"),
    "no budget": ("budget -= rows", "pass", "budget", "over the limit of 48"),
    "one slot for all": ("index, self.slots[index],", "index, 0,", "batch_slot", "both have batch slot 0"),
    "an exception": ("budget -= rows", "budget /= 0", "crash", "ZeroDivisionError"),
    "an exit": ("budget -= rows", "raise SystemExit", "crash", "mine.py line"),
    "a loop": ("budget -= rows", "while True: pass", "hang", "mine.py line"),
    "a sleep": ("budget -= rows", "__import__('time').sleep(999)", "hang", "did not return"),
    "no batch": ("return sim.Batch(prefills, decodes, preempted=preempted)", "return 7", "invalid_batch", "is 7"),
    "a stranger": ("place = index,", "place = 99,", "invalid_batch", "request 99"),
    "half a row": ("seq.computed, rows, self", "seq.computed, rows / 2, self", "invalid_batch", "Chunk.rows"),
}


@pytest.mark.parametrize("mode", ["numeric", "timing"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_is_named_and_the_run_is_saved(cli, monkeypatch, name, mode):
    monkeypatch.setattr("sim.core.limits.SCHEDULER_SECONDS", 1)
    old, new, check, words = MISTAKES[name]
    done = cli(planted(old, new), "--set", f"mode={mode}", "--out", "run", "--no-dashboard")
    assert done.status == 1 and "Traceback" not in done.err
    summary = json.loads(Path("run/summary.json").read_text())
    first = (summary["engine_findings"] or summary["correctness"]["findings"])[0]
    assert (first["check"], first["stage"]) == (check, "scheduler") and words in first["message"]
    assert summary["completed"] + summary["rejected"] == 10
    assert check in cli("explain", "run").out
    assert cli("dashboard", "run").status == 0


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("class Simple: pass", "not a subclass"),
        ("import sim\nclass Simple(sim.Scheduler): pass", "lacks add"),
        ("import nothing_of_that_name", "ModuleNotFoundError"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(cli, source, words):
    write("mine.py", source)
    done = cli(write("s.yaml", MIXED))
    assert done.status == 2 and words in done.err


OVERLOAD = {"workload": {"num_prompts": 40, "request_rate": 2000, "input_len": [10, 600], "output_len": 6}}


def test_shortest_first_lowers_mean_ttft_and_keeps_the_text():
    source = write("shortest.py", printed_in("schedulers.md", "shortest.py"))
    assert len(source.read_text().splitlines()) <= 10
    fcfs, shortest = (sim.run(OVERLOAD, {"engine.policy": policy}) for policy in (None, "shortest.py:ShortestFirst"))
    assert shortest.summary["mean_ttft_ms"] < 0.9 * fcfs.summary["mean_ttft_ms"]
    assert shortest.passed and shortest.outputs == fcfs.outputs


@pytest.mark.parametrize("mode", ["numeric", "timing"])
def test_a_policy_chooses_the_victim(mode):
    write("p.py", "import sim\nclass Oldest(sim.Policy):\n    def victim(self, running): return running[0]")
    engine = {"scheduler": "vllm", "num_gpu_blocks_override": 5}
    scenario = {"mode": mode, "engine": engine, "workload": listed((30, 20), (30, 20))}
    for policy, preempted in ((None, [False, True]), ("p.py:Oldest", [True, False])):
        result = sim.run(scenario, {"engine.policy": policy})
        assert result.passed and [row["preemptions"] > 0 for row in result.requests] == preempted


@pytest.mark.parametrize("method", ["queue_key(self, request): return None", "victim(self, running): return 0"])
def test_a_policy_that_returns_nonsense_is_a_finding(method):
    write("p.py", f"import sim\nclass Bad(sim.Policy):\n    def {method}")
    engine = {"scheduler": "vllm", "num_gpu_blocks_override": 5, "policy": "p.py:Bad"}
    result = sim.run({"mode": "timing", "engine": engine, "workload": listed((30, 20), (30, 20))})
    assert result.summary["engine_findings"][0]["check"] == "invalid_policy"


def test_priorities_come_from_a_trace_and_order_the_queue():
    write("t.csv", "input_len,output_len,tier\n" + "50,4,2\n50,4,\n50,4,-1\n")
    scenario = {"mode": "timing", "workload": {"trace": "t.csv", "columns": {"priority": "tier"}}}
    result = sim.run(scenario, {"engine.max_num_seqs": 1, "engine.scheduling_policy": "priority"})
    assert [row["priority"] for row in sorted(result.requests, key=lambda row: row["ttft_ms"])] == [-1, 0, 2]
    assert "priorities" in sim.run(scenario).summary["notes"][0]


def test_a_fault_in_a_part_that_the_class_replaces_is_reported():
    faults = ["encoder_cache_starves", "draft_blocks_leak"]
    summary = sim.run({"faults": faults, "engine": simple_with(), "workload": listed((4, 2))}).summary
    assert "Not modelled with engine.scheduler_cls: the fault encoder_cache_starves." in summary["notes"]


def test_an_abort_that_never_returns_is_a_finding(monkeypatch):
    monkeypatch.setattr("sim.core.limits.SCHEDULER_SECONDS", 1)
    write("mine.py", SIMPLE + "\nclass Stuck(Simple):\n    def abort(self, request): __import__('time').sleep(10)")
    overrides = {"mode": "timing", "engine.scheduler_cls": "mine.py:Stuck", "workload.abort_share": 1}
    assert first_finding(MIXED, overrides)["check"] == "hang"
