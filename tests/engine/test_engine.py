import csv
import os

import numpy as np
import pytest
import simpy
from conftest import CONFIGS, listed, mtp, write
from scipy.special import softmax

import sim
from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.checks.reference import _causal
from sim.cluster.network import Network
from sim.cluster.placement import Footprint, topology
from sim.engine.clock import now_ns
from sim.engine.gaps import Gaps
from sim.executors.parts import NumericParts
from sim.kv.pool import KvPool
from sim.models import corpus
from sim.scheduling.builtin import BuiltinScheduler
from sim_kernels import cache_write, paged_attention

VL = "Qwen2.5-VL-7B-Instruct"


def timing(**keys):
    return sim.run({"mode": "timing", **keys})


def test_mean_wait_matches_m_d_1():
    fixed = {"input_len": 100, "output_len": 4}
    alone = timing(workload=fixed | {"num_prompts": 1}, frontend={"latency_ms": 0})
    service_ms, load = alone.summary["mean_e2el_ms"], 0.5
    queue = timing(
        engine={"max_num_seqs": 1}, workload=fixed | {"num_prompts": 30_000, "request_rate": load * 1e3 / service_ms}
    )
    assert queue.summary["mean_queue_ms"] == pytest.approx(load * service_ms / (2 * (1 - load)), rel=0.05)


def test_processes_are_live_and_kernels_run_on_every_step(monkeypatch):
    calls, store = [], cache_write._split_rope_store

    def spy(name, kernel):
        def call(*args, **kwargs):
            calls.append((name, replica.steps, run.env.active_process))
            return kernel(*args, **kwargs)

        return call

    monkeypatch.setattr(cache_write, "_split_rope_store", spy("write", store))
    monkeypatch.setattr(
        "sim.faults.catalogue.NumericParts", lambda: NumericParts(attention=spy("attention", paged_attention))
    )
    run = Simulation(resolve(sim.load(CONFIGS / "demo.yaml", {"workload.num_prompts": 6})))
    ((replica, log, _),) = run.engines
    monkeypatch.setattr(BuiltinScheduler, "schedule", spy("schedule", BuiltinScheduler.schedule))
    monkeypatch.setattr(KvPool, "release", spy("release", KvPool.release))
    run.env.run(until=1)
    processes = {"arrivals": run.arrivals.process, **replica.processes}
    assert all(isinstance(process, simpy.Process) and process.is_alive for process in processes.values())
    assert set(processes) == {"arrivals", "admission", "allocator", "base", "verify", "draft"}
    run.run()
    for kernel in ("write", "attention"):
        for stage in ("base", "draft"):
            assert {s for name, s, by in calls if name == kernel and by is processes[stage]} == set(range(log.steps))
    assert {by for name, _, by in calls if name == "schedule"} == {processes["admission"]}
    assert {by for name, _, by in calls if name == "release"} == {processes["allocator"]}


@pytest.mark.slow
def test_azure_requests_at_full_length(data):
    trace = data / "traces/azure_conv.csv"
    lengths = np.loadtxt(trace, int, delimiter=",", skiprows=1, usecols=(1, 2))
    scenario = {"engine": {"speculative_config": mtp(1)}, "workload": {"trace": trace, "limit": 200}}
    result, ahead = sim.run(scenario), sim.run(scenario, {"engine.async_scheduling": True})
    assert ahead.passed and ahead.outputs == result.outputs
    assert [len(line["token_ids"]) for line in result.outputs] == lengths[:200, 1].tolist()
    assert result.passed and result.summary["correctness"]["max_logit_error"] < 1e-3
    assert 60 < result.summary["spec_decode_acceptance_rate"] < 95
    whole = timing(workload={"trace": trace}).summary
    assert (whole["completed"], whole["total_input_tokens"], whole["total_output_tokens"]) == (19_366, *lengths.sum(0))


@pytest.mark.slow
def test_servegen_images(data):
    scenario = {
        "model": VL,
        "engine": {"speculative_config": mtp(1)},
        "workload": {"trace": data / "traces/servegen_images.jsonl"},
    }
    assert sim.run(scenario, {"mode": "timing"}).summary["completed"] == 2000
    checks = sim.run(scenario, {"workload.limit": 50}).summary["correctness"]
    assert checks["passed"] and checks["checked_requests"] == 50


def test_acceptance_and_words_hold_at_12000_tokens():
    result = sim.run({"engine": {"speculative_config": mtp(1)}, "workload": listed((11_600, 400))})
    assert result.passed and result.summary["spec_decode_acceptance_rate"] > 60
    known = set(bytes(corpus.text_tokens(0, 200_000)).decode().split())
    assert np.mean([word in known for word in result.outputs[0]["text"].split()]) > 0.9


def test_text_follows_its_image():
    request = {"id": 0, "input_len": 400, "output_len": 200, "image_tokens": [200]}
    result = sim.run({"model": VL, "workload": {"requests": [request | {"image_ids": [n]} for n in range(4)]}})
    assert len({line["text"] for line in result.outputs}) == 4
    for line, served in zip(result.outputs, result.simulation.requests):
        shown = [
            words.split()[n]
            for words, n in zip(corpus.SUBJECTS.values(), corpus.pictured(served.spec.images[0].digest))
        ]
        assert sum(word in line["text"] for word in shown) >= 2


def test_shared_hash_ids_share_tokens():
    requests = [{"input_len": 64, "output_len": 30, "hash_ids": ids} for ids in ([1, 2], [1, 2], [1, 3])]
    texts = [
        line["text"] for line in sim.run({"numerics": {"temperature": 0}, "workload": {"requests": requests}}).outputs
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("given", "length"),
    [({"acceptance": [0.9, 0.3]}, 2.2), ({"acceptance_length": 2.5}, 2.5), ({"accept_ratio": 0.5}, 2.0), ({}, 2.44)],
)
def test_drawn_acceptance_has_the_given_mean(given, length):
    summary = timing(engine={"speculative_config": mtp(2, **given)}, workload={"output_len": 1000}).summary
    assert summary["spec_decode_acceptance_length"] == pytest.approx(length, rel=0.01)
    assert summary["fastdeploy_accept_ratio"] == pytest.approx(1 - 1 / length, abs=0.005)
    assert any("default" in note for note in summary["notes"]) == (not given)


def test_gap_statistics_match_numpy():
    values, gaps = np.random.default_rng(0).lognormal(16, 1, 5000).astype(int), Gaps()
    gaps.add(values, np.full(len(values), 2))
    assert (gaps.total, gaps.squares) == (2 * sum(values.tolist()), 2 * sum(n * n for n in values.tolist()))
    for percent in (50, 90, 99):
        assert gaps.percentile_ns(percent) == pytest.approx(np.percentile(values.repeat(2), percent), rel=1e-3)
    summary = timing(workload={"output_len": 50}).summary
    assert summary["mean_itl_ms"] == pytest.approx(summary["mean_tpot_ms"])


def test_a_closed_loop_sends_when_a_client_is_free():
    rows = timing(workload={"num_prompts": 3, "max_concurrency": 1}).requests
    assert rows[1]["arrival_s"] == pytest.approx(rows[0]["e2el_ms"] / 1e3)
    assert rows[1]["ttft_ms"] == rows[0]["ttft_ms"]


def test_image_workers_queue():
    frontend = {"latency_ms": 1, "image_ms": 50, "workers": 2}
    rows = timing(model=VL, frontend=frontend, workload={"num_prompts": 4, "images_per_request": 2}).requests
    assert [row["frontend_ms"] for row in rows] == [101, 101, 201, 201]


def test_transfers_share_a_link():
    env, ended = simpy.Environment(), {}
    network = Network(env, topology([Footprint("both", 1, "card", 1, link_gb_s=100, network_gb_s=2)] * 3))
    env.step()  # starts its process
    for source, size in ((0, 1000), (1, 3000)):
        network.send(source, 2, size, source, lambda source=source: ended.update({source: now_ns(env)}))
    env.run()
    assert ended == {0: 1000, 1: 2000}  # a byte a nanosecond each, and then two for the one that is left


def test_prefill_apart_keeps_the_text_and_hides_the_qkv_fault():
    path = CONFIGS / "faults/missing_qkv_offset.yaml"
    together, apart = sim.run(path, {"faults": []}).summary, sim.run(path, {"cluster.prefill_replicas": 1}).summary
    assert together["mixed_steps"] > apart["mixed_steps"] == 0
    assert (
        apart["correctness"]["passed"]
        and apart["correctness"]["output_digest"] == together["correctness"]["output_digest"]
    )


@pytest.mark.slow
def test_prefix_aware_routing_hits_more_within_the_traces_limit(data):
    import json

    trace, seen, repeated, total = data / "traces/mooncake_conversation.jsonl", set(), 0, 0
    for row in map(json.loads, trace.read_text().splitlines()):
        repeated += min(row["input_length"], 512 * sum(name in seen for name in row["hash_ids"]))
        total += row["input_length"]
        seen.update(row["hash_ids"])
    hits = [
        timing(workload={"trace": trace}, cluster={"replicas": 8, "router": router}).summary["prefix_cache_hit_rate"]
        for router in ("round_robin", "prefix_aware")
    ]
    assert 0 < hits[0] < hits[1] <= repeated / total


@pytest.mark.parametrize("scheduler", ["fastdeploy", "vllm"])
def test_two_requests_that_keep_evicting_each_other_finish(scheduler):
    engine = {"scheduler": scheduler, "block_size": 16, "num_gpu_blocks_override": 8}
    result = sim.run({"engine": engine, "workload": listed((30, 98), (30, 98))})
    assert result.passed and result.summary["completed"] == 2 and result.summary["preemptions"]


def test_requests_that_cannot_run_are_rejected_and_the_rest_run():
    result = timing(
        engine={"num_gpu_blocks_override": 4},
        workload=listed((500, 5), (9, 0), (0, 5), (9, 5)) | {"max_concurrency": 1},
    )
    assert [row["status"] for row in result.requests] == ["rejected"] * 3 + ["completed"]
    assert len(result.summary["rejections"]) == 3
    with pytest.raises(sim.InputError, match="max_model_len"):
        timing(engine={"num_gpu_blocks_override": 4, "max_model_len": 512})


@pytest.mark.parametrize("mode", ["numeric", "timing"])
def test_every_prompt_too_long(cli, mode):
    done = cli("--set", f"mode={mode}", "--set", "engine.max_model_len=100", "--json")
    assert done.status == 0 and done.json["completed"] == 0 and done.json["mean_ttft_ms"] is None
    assert "max_model_len" in next(iter(done.json["rejections"]))


def test_an_overloaded_run_finishes_and_says_so():
    calm, flooded = (timing(workload={"num_prompts": 400, "request_rate": rate}).summary for rate in (2, 100))
    assert flooded["completed"] == 400 and flooded["limited_by"] == "slots"
    assert "without bound" in flooded["notes"][0] and not calm["notes"]


@pytest.mark.parametrize("offset", [0, 75, 200, -75, -200])
def test_kernel_and_reference_hold_where_exp_leaves_float32(offset):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((80, heads, 16), np.float32) for heads in (4, 2, 2))
    q[40:, :, 0], k[..., 0] = offset, 1
    scores = np.einsum("qhd,khd->hqk", q.astype(float), k.repeat(2, 1)) + np.triu(np.full((80, 80), -np.inf), 1)
    expected = np.einsum("hqk,khd->qhd", softmax(scores, -1), v.repeat(2, 1))
    caches = (x.reshape(5, 16, 2, 16).swapaxes(1, 2) for x in (k, v))
    batch = {"cu_seqlens_q": np.array([0, 80]), "seq_lens": np.array([80]), "block_table": np.arange(5)[None]}
    assert paged_attention(q, *caches, **batch, scale=1.0) == pytest.approx(expected, abs=3e-4)
    with np.errstate(all="ignore"):
        assert _causal(q[::3], k, v, np.arange(0, 80, 3)) == pytest.approx(expected[::3], abs=3e-4)


def _die(*_):
    os._exit(9)


def test_a_killed_reference_is_a_message(cli, monkeypatch):
    monkeypatch.setattr("sim.assembly.numeric_run._OWN_PROCESS_SECONDS", 0)
    monkeypatch.setattr("sim.io.processes.has_spare_core", lambda: True)
    monkeypatch.setattr("sim.checks.checker._compare", _die)
    done = cli("--set", "workload.num_prompts=2")
    assert done.status == 2 and "reference's process was killed" in done.err


def test_the_csv_holds_the_rows_that_python_gets():
    result = timing(engine={"max_model_len": 2000}, slo={"ttft_ms": 50}, workload=listed((3000, 5), (9, 1), (9, 5)))
    with (result.save("run", dashboard=False) / "requests.csv").open() as stream:
        written = list(csv.DictReader(stream))
    assert "," in written[0]["reason"]
    assert written == [{key: "" if v is None else str(v) for key, v in row.items()} for row in result.requests]


def test_a_kernel_that_exits_fails_the_run(cli):
    write("k.py", "def attention(q, k, v, **lengths): raise SystemExit(0)")
    done = cli(write("s.yaml", {"numerics": {"attention": "k.py:attention"}, "workload": listed((10, 4))}), "--json")
    assert done.status == 1 and "the kernel raised SystemExit" in done.out


def test_a_time_limit_under_five_minutes_holds():
    with pytest.raises(sim.InputError, match=r"about \d+ seconds.*raise numerics.max_minutes"):
        sim.run({"numerics": {"max_minutes": 0.001}, "workload": listed((4000, 2000))})


@pytest.mark.parametrize("fault", ["missing_qkv_offset", "last_draft_kv_unwritten", "resample_reuses_noise"])
def test_the_reference_finds_the_same_in_a_process_of_its_own(fault, monkeypatch):
    path = CONFIGS / f"faults/{fault}.yaml"
    here = sim.run(path)
    monkeypatch.setattr("sim.assembly.numeric_run._OWN_PROCESS_SECONDS", 0)
    monkeypatch.setattr("sim.io.processes.has_spare_core", lambda: True)
    there = sim.run(path)
    assert there.simulation.numeric.checker._pool and not here.passed
    assert there.summary == here.summary and there._record == here._record
