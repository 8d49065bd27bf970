"""Batches in flight, and the graph of stages that says what waits for what."""

import json
import tracemalloc
from itertools import pairwise
from pathlib import Path

import pytest
from conftest import listed, mtp

import sim
from sim.core.records import StepCost
from sim.engine.stages import StageGraph


def test_a_step_is_scheduled_before_the_tokens_of_the_one_before_are_known():
    engine = {"scheduler": "vllm", "num_gpu_blocks_override": 14, "speculative_config": mtp(2)}
    scenario = {"engine": engine, "workload": listed((60, 50), (40, 61), (70, 37), (5, 1))}
    waiting, ahead = (sim.run(scenario, {"engine.async_scheduling": on}) for on in (False, True))
    assert ahead.passed and ahead.summary["preemptions"] and ahead.outputs == waiting.outputs
    for result, expected in ((waiting, False), (ahead, True)):
        steps = result.simulation.engines[0].log.sample
        assert any(b.scheduled_ns < a.end_ns for a, b in pairwise(steps)) == expected
        assert any(chunk.unverified_drafts for step in steps for chunk in step.batch.decodes) == expected
    assert ahead.summary["mean_tpot_ms"] < waiting.summary["mean_tpot_ms"]


def cost(host, vision, base, draft):
    return StepCost(host, vision, base, draft, 0, 0, 0, 0, 0)


def test_the_graph_says_what_waits_for_what():
    graph = StageGraph.of(vision=True, speculation=True)
    assert graph.names == ["host", "vision", "base", "verify", "draft"]
    first = graph.ends(cost(2, 3, 10, 4), 100, graph.idle)
    assert first == [102, 105, 115, 115, 119]
    assert graph.critical_path(cost(2, 3, 10, 4), 100, graph.idle) == [
        ("host", 2),
        ("vision", 3),
        ("base", 10),
        ("draft", 4),
    ]
    # The host works while the GPU is busy. Only a slow host is on the path.
    assert graph.ends(cost(2, 0, 10, 4), 100, first) == [104, 119, 129, 129, 133]
    assert graph.critical_path(cost(2, 0, 10, 4), 100, first) == [("earlier step", 19), ("base", 10), ("draft", 4)]
    assert graph.critical_path(cost(30, 0, 10, 4), 100, first)[:2] == [("earlier step", 2), ("host", 30)]


def test_each_recorded_step_has_a_critical_path_as_long_as_the_step(cli):
    cli("--set", "workload.num_prompts=4", "--out", "run", "--no-dashboard")
    steps = json.loads(Path("run/record.json").read_text())["steps"]
    assert steps and all(sum(ns for _, ns in s["critical_path"]) == s["end_ns"] - s["start_ns"] for s in steps)


def test_fast_forwarding_holds_no_more_than_its_ledger_for_long_outputs():
    def peak_bytes(output_len):
        tracemalloc.start()
        sim.run({"mode": "timing", "engine": {"scheduler": "vllm"}, "workload": listed(*[(100, output_len)] * 8)})
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    peak_bytes(2)  # imports
    assert peak_bytes(40_000) == pytest.approx(peak_bytes(20_000), rel=0.5)
