import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from conftest import CONFIGS, listed, mtp, write

import sim
from sim.executors.parts import NumericParts
from sim.faults.catalogue import FAULTS
from sim.kv.block_ids import BlockIds
from sim.scheduling.builtin import BuiltinScheduler
from sim.scheduling.engines.fastdeploy import FastDeploy
from sim_kernels import attention, cache_write, sampling

FIRST_FINDING = {
    "stale_draft_cache": ("draft", "out_of_range"),
    "missing_qkv_offset": ("base", "logits"),
    "image_features_overwritten": ("vision", "logits"),
    "one_token_prefill_as_decode": ("base", "logits"),
    "slot_block_size_mismatch": ("base", "slot_mapping"),
    "padding_slot_wraps": ("base", "slot_mapping"),
    "draft_rows_mismapped": ("draft", "slot_mapping"),
    "last_draft_kv_unwritten": ("draft", "slot_mapping"),
    "draft_blocks_leak": ("scheduler", "blocks_conserved"),
    "image_not_in_prefix_key": ("scheduler", "prefix_content"),
    "chunk_positions_misaligned": ("base", "logits"),
    "draft_slot_from_position": ("draft", "slot_mapping"),
    "recompute_positions_short": ("base", "logits"),
    "recompute_as_decode": ("base", "logits"),
    "resample_reuses_noise": ("verify", "distribution"),
    "encoder_cache_starves": ("scheduler", "encoder_references"),
    "priority_preemption_stale_cache": ("scheduler", "skipped_token"),
    "accepted_counts_stale": ("base", "logits"),
    "sampling_settings_cut": ("verify", "tokens"),
    "moved_row_keeps_blocks": ("base", "slot_mapping"),
    "placeholders_in_state": ("base", "logits"),
    "dummy_run_uses_stale_row": ("base", "logits"),
    "block_reused_before_store": ("base", "logits"),
    "prefill_not_told_of_abort": ("scheduler", "single_owner"),
    "window_mask_left_out": ("base", "logits"),
    "kv_scales_inconsistent": ("base", "logits"),
}


def incident(name, overrides=None):
    return sim.run(CONFIGS / "incidents" / f"{name}.yaml", overrides)


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_caught_and_explained(cli, name):
    path = next(fault["scenario"] for fault in cli("faults", "--json").json if fault["name"] == name)
    assert cli(path, "--out", "run").status == 1
    Path("run/scenario.yaml").unlink()  # the only file that names the fault
    assert not any(name in file.read_text() for file in Path("run").glob("*.json"))
    blame = cli("explain", "run", "--json").json
    assert (blame["stage"], blame["check"]) == FIRST_FINDING[name]
    assert f"{blame['stage']} stage" in cli("explain", "run").out
    assert sim.run(path, {"faults": []}).passed


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("draft_blocks_leak", "progress"),
        ("encoder_cache_starves", "progress"),
        ("padding_slot_wraps", "logits"),
        ("image_not_in_prefix_key", "logits"),
        ("moved_row_keeps_blocks", "logits"),
        ("prefill_not_told_of_abort", "logits"),
        ("last_draft_kv_unwritten", "draft_logits"),
        ("draft_slot_from_position", "draft_logits"),
    ],
)
def test_faults_do_their_harm_too(name, check):
    summary = sim.run(FAULTS[name].scenario).summary
    assert check in {finding["check"] for finding in summary["correctness"]["findings"]}
    assert (summary["rejected"] > 0) == (check == "progress")


@pytest.mark.parametrize(
    ("name", "layer", "kernel", "words"),
    [
        ("accepted_counts_stale", 1, "recurrent_state", "row in the worker has just moved"),
        ("placeholders_in_state", 1, "recurrent_state", "the state that the row starts from"),
        ("dummy_run_uses_stale_row", 1, "recurrent_state", "the state that the row starts from"),
        ("block_reused_before_store", 0, "attention", "to host memory before step"),
        ("prefill_not_told_of_abort", None, None, "after it was aborted at step 0"),
        ("window_mask_left_out", 0, "attention", "at position 20"),
        ("kv_scales_inconsistent", 0, "cache_write", "at position 0"),
    ],
)
def test_faults_in_state_windows_and_moving_kv_are_located(cli, name, layer, kernel, words):
    cli(FAULTS[name].scenario, "--out", "run", "--no-dashboard")
    blame = cli("explain", "run", "--json").json
    assert (blame["layer"], blame["kernel"]) == (layer, kernel)
    assert words in json.dumps(blame)


def test_stale_draft_cache(cli):
    summary = cli("incident", "stale_draft_cache", "--json", "--out", "it").json
    before, after, rate = summary["before"], summary["after"], "spec_decode_acceptance_rate"
    faulty, healthy = ([point for point in summary["curve"] if point["run"] == run] for run in ("before", "after"))
    drops = [(a["peak_used_blocks"] > before["profile_blocks"], b[rate] - a[rate]) for a, b in zip(faulty, healthy)]
    beyond = [drop for passed, drop in drops if passed]
    assert {drop for passed, drop in drops if not passed} == {0} and beyond == sorted(beyond) and beyond[-1] >= 20
    assert before["correctness"]["output_digest"] == after["correctness"]["output_digest"]
    assert before["output_throughput"] < after["output_throughput"]
    blame = cli("explain", "it/before", "--json").json
    record = json.loads(Path("it/before/record.json").read_text())
    touching = (
        s
        for s in record["steps"]
        for _, _, a, n, t in s["pieces"]
        if max(record["block_tables"][t][: -(-(a + n) // 16)]) >= 96
    )
    assert (blame["stage"], blame["step"]) == ("draft", next(touching)["step"])
    assert blame["pattern"]["traits"] == ["a block id of 96 and above"]


def test_missing_qkv_offset(cli):
    assert cli("incident", "missing_qkv_offset", "--out", "it").status == 0
    record = json.loads(Path("it/before/record.json").read_text())
    mixed = [step for step in record["steps"] if len({piece[1] for piece in step["pieces"]}) == 2]
    hit = {piece[0] for step in mixed for piece in step["pieces"] if not piece[1]}
    assert {check["request"] for check in record["checks"] if check["diverged"]} == hit
    blame = record["blame"]
    assert (blame["step"], blame["layer"], blame["kernel"]) == (mixed[0]["step"], 0, "rope")
    assert blame["pattern"]["traits"] == ["mixed (prefill and decode rows)"]
    assert blame["chain"][0]["written"] == {"step": blame["step"], "request": blame["request"]}
    assert blame["chain"][0]["read"][0]["last_step"] > blame["step"]
    shrunk = cli("shrink", "it/before", "--out", "small.yaml", "--json").json
    assert shrunk["requests_before"] == 64 and shrunk["requests"] <= 3
    assert sim.run("small.yaml").summary["correctness"]["findings"][0]["check"] == "logits"
    for change in ({"engine.max_num_seqs": 1}, {"engine.speculative_config": None}):
        assert incident("missing_qkv_offset", change | {"workload.limit": 12}).passed


def test_one_prefill_per_step(cli):
    summary = cli("incident", "one_prefill_per_step", "--json").json
    before, lifted, after = (summary[name] for name in summary["runs"])
    assert [run["correctness"]["passed"] for run in (before, lifted, after)] == [True, False, True]
    assert (lifted["correctness"]["findings"][0]["stage"], lifted["correctness"]["findings"][0]["step"]) == (
        "vision",
        0,
    )
    assert before["correctness"]["output_digest"] == after["correctness"]["output_digest"]
    assert after["mean_ttft_ms"] < before["mean_ttft_ms"] and after["output_throughput"] > before["output_throughput"]
    assert (before["peak_prefills_per_step"], after["peak_prefills_per_step"]) == (1, 8)


def test_priority_preemption_stale_cache(cli):
    summary = cli("incident", "priority_preemption_stale_cache", "--json").json
    before, after = summary["before"]["correctness"], summary["after"]["correctness"]
    assert "preempted at step 2 with 112 tokens computed" in before["findings"][0]["message"]
    assert after["passed"] and before["output_digest"] != after["output_digest"]
    for change in ({"engine.scheduling_policy": "fcfs"}, {"engine.enable_prefix_caching": False}):
        assert incident("priority_preemption_stale_cache", change).passed


@pytest.mark.slow
def test_diagnose(cli):
    engine = {"max_num_seqs": 64, "max_num_batched_tokens": 2048, "speculative_config": mtp(1)}
    workload = {"num_prompts": 256, "max_concurrency": 64, "input_len": 1000, "output_len": 200}
    write("s.yaml", {"mode": "timing", "engine": engine, "workload": workload})
    found = {
        fault["name"]: fault
        for fault in cli("diagnose", "s.yaml", "--symptom", "low-acceptance", "--json").json["candidates"]
    }
    assert not any("image" in name or "position" in name for name in found)
    stale = found["stale_draft_cache"]
    assert stale["test_clears_it"] and "192 blocks" in stale["evidence"][-1]
    assert found["slot_block_size_mismatch"]["test_clears_it"]
    write("plain.yaml", {"workload": {"num_prompts": 2}})
    assert "Cannot tell" in cli("diagnose", "plain.yaml", "--symptom", "leak").out


def _lose_the_first_block(q, k, v, *, block_table, **more):
    table = block_table.copy()
    table[:, 0] = table[:, 1]
    return attention.paged_attention(q, k, v, block_table=table, **more)


ROTATE, VERIFY = cache_write.rotate, sampling.verify_match
MISTAKES = {
    "rope turns backwards": ("sim_kernels.cache_write.rotate", lambda x, c, s: ROTATE(x, c, -s), "base", "rope"),
    "no causal mask": ("sim_kernels.attention._future", lambda rows, group: 0, "base", "attention"),
    "softmax not normalised": (
        "sim_kernels.attention._ones",
        lambda bits: np.full(1 << bits, 0.5, "f"),
        "base",
        "attention",
    ),
    "relu for silu": ("sim_kernels.dense.silu", lambda x: np.maximum(x, 0), "base", "mlp"),
    "rows not put back": ("sim.executors.numeric.ungroup", lambda packed, order: packed, "base", "lm_head"),
    "draft skips its norms": ("sim.executors.drafting.MtpDrafter._norm", lambda _, x, weight: x, "draft", "embedding"),
    "every draft accepted": ("sim_kernels.sampling.verify_match", lambda d, s: [*d, s[-1]], "verify", "sampling"),
    "a mismatch accepted": ("sim_kernels.sampling.verify_match", lambda d, s: s, "verify", "sampling"),
    "slots off by one": (
        "sim.executors.runner.slot_mapping",
        lambda *a: cache_write.slot_mapping(*a) + 1,
        "base",
        "cache_write",
    ),
    "no draft accepted": ("sim_kernels.sampling.verify_match", lambda d, s: VERIFY(d, s)[:1], "verify", "sampling"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_explain_locates_mistakes_that_are_in_no_catalogue(cli, monkeypatch, name):
    target, mistake, stage, kernel = MISTAKES[name]
    monkeypatch.setattr(target, mistake)
    assert (
        cli(FAULTS["missing_qkv_offset"].scenario, "--set", "faults=[]", "--out", "run", "--no-dashboard").status == 1
    )
    blame = cli("explain", "run", "--json").json
    assert (blame["stage"], blame["kernel"]) == (stage, kernel)


def test_explain_names_a_threshold_in_the_batch_size(cli, monkeypatch):
    def crowded(q, *caches, **lengths):
        return attention.paged_attention(q, *caches, **lengths) * (len(lengths["seq_lens"]) < 6)

    monkeypatch.setattr("sim.faults.catalogue.NumericParts", lambda: NumericParts(attention=crowded))
    workload = {"num_prompts": 40, "request_rate": 30, "input_len": [20, 90], "output_len": [8, 30]}
    assert cli(write("s.yaml", {"workload": workload}), "--out", "run", "--no-dashboard").status == 1
    pattern = cli("explain", "run", "--json").json["pattern"]
    assert (pattern["traits"], pattern["clean_steps_alike"]) == (["6 or more requests"], 0)


def test_wrong_ngram_drafts_are_caught(monkeypatch):
    monkeypatch.setattr("sim.executors.numeric.ngram_drafts", lambda tokens, *a: sampling.ngram_drafts(tokens[:-1], *a))
    scenario = {"engine": {"speculative_config": {"method": "ngram"}}, "workload": listed((200, 20))}
    (finding,) = sim.run(scenario).summary["correctness"]["findings"]
    assert (finding["check"], finding["stage"]) == ("draft_tokens", "draft")


def test_a_crash_is_a_finding_that_explain_can_read(cli, monkeypatch):
    monkeypatch.setattr("sim.executors.drafting.MtpDrafter._norm", lambda _, x, weight: x[99_999])
    done = cli("--out", "run")
    assert done.status == 1 and "Traceback" not in done.err
    blame = cli("explain", "run", "--json").json
    assert (blame["check"], blame["stage"]) == ("crash", "draft") and "IndexError" in blame["message"]


def test_a_fault_that_cannot_act_is_reported(cli):
    done = cli("--set", "faults=[padding_slot_wraps]", "--set", "workload.num_prompts=2", "--no-dashboard")
    assert done.status == 0 and "cudagraph_capture_sizes" in done.err


def test_losing_a_distant_block_moves_the_logits(monkeypatch):
    def late(q, *caches, **lengths):
        return (_lose_the_first_block if len(q) == 1 else attention.paged_attention)(q, *caches, **lengths)

    monkeypatch.setattr(
        "sim.faults.catalogue.NumericParts", lambda: dataclasses.replace(NumericParts(), attention=late)
    )
    assert sim.run({"workload": listed((3000, 30))}).summary["correctness"]["diverged_requests"] == 1


@pytest.mark.parametrize(
    ("target", "name", "mistake", "check"),
    [
        (BlockIds, "take", lambda self, n: list(range(n)), "single_owner"),
        (FastDeploy, "chunk", lambda self, request, start, *_: request.prefill_end - start, "budget"),
        (FastDeploy, "decode_blocks", lambda self, held, computed: held, "out_of_range"),
        (BuiltinScheduler, "_vacate", lambda *_: None, "slots_conserved"),
        (FastDeploy, "intake", lambda *_: 0, "progress"),
    ],
)
def test_invariants_fail_when_the_engine_is_broken(monkeypatch, target, name, mistake, check):
    monkeypatch.setattr(target, name, mistake)
    result = sim.run(
        {"engine": {"max_num_batched_tokens": 100, "block_size": 16}, "workload": listed((60, 9), (60, 9))}
    )
    assert result.summary["correctness"]["findings"][0]["check"] == check


def test_top_p_verification_shifts_the_distribution_and_rejection_does_not():
    def test(strategy):
        changes = {"faults": [], "engine.speculative_config.verify_strategy": strategy, "workload.limit": 12}
        result = sim.run(FAULTS["resample_reuses_noise"].scenario, changes)
        assert result.passed
        return result.summary["correctness"]["distribution"]

    assert test("top_p")["top_p_shift"] > 0.005
    assert test("rejection")["log10_evidence"] < 2


def test_rejection_sampling_follows_the_base():
    rng, base, draft = np.random.default_rng(0), np.array([[0.5, 0.3, 0.2]]), np.array([[0.1, 0.1, 0.8]])
    tokens = [
        sampling.verify_rejection(
            [rng.choice(3, p=draft[0])], [0, 0], base, draft, rng.random(1), rng.gumbel(size=(1, 3))
        )[0]
        for _ in range(5000)
    ]
    assert np.bincount(tokens) / 5000 == pytest.approx(base[0], abs=0.025)


def test_ngram_drafts_follow_the_longest_match():
    assert sampling.ngram_drafts(np.array([2, 9, 1, 2, 3, 4, 1, 2]), 5, 2).tolist() == [3, 4]
    assert sampling.ngram_drafts(np.array([1, 2, 3]), 5, 2).tolist() == []


def test_a_leak_is_reported_in_timing_mode_too(cli):
    done = cli(FAULTS["draft_blocks_leak"].scenario, "--set", "mode=timing", "--json")
    assert done.status == 1 and done.json["engine_findings"][0]["check"] == "blocks_conserved"
