"""Mistakes that could pass if the checks trusted the engine."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from conftest import listed, mtp, write
from planting import VISION, explained, first_finding, simple_with

import sim
from sim.core.records import Image
from sim.core.settings import EngineSettings
from sim.executors import drafting, row
from sim.executors.numeric import NumericExecutor
from sim.executors.parts import NumericParts
from sim.scheduling.builtin import BuiltinScheduler
from sim.workload import spec
from sim_kernels import attention, sampling

SCENARIO = {"engine": {"speculative_config": mtp(1)}, "workload": listed(*[(60, 40)] * 4)}
PROMPT_TOKENS = row.prompt_tokens
REJECTION = sampling.verify_rejection


def half_overwritten(request, prompts):
    tokens = PROMPT_TOKENS(request, prompts)
    return tokens[: len(tokens) // 2] * 2


def loop(self):
    while True:
        pass


MISTAKES = {
    "finish is never called": (NumericExecutor, "finish", lambda *_: None, "coverage"),
    "requests end at half their length": (EngineSettings, "tokens_to_generate", lambda _, n: n // 2, "output_length"),
    "half of each prompt is overwritten": (row, "prompt_tokens", half_overwritten, "logits"),
    "the temperature is ignored": (sim.executors.numeric, "temperature_of", lambda *_: 1.0, "tokens"),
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


@pytest.mark.parametrize(("budget", "cut"), [(32, True), (20, False)])
def test_an_image_is_cut_although_that_is_disabled(monkeypatch, budget, cut):
    """An image that no chunk could hold has to be cut."""
    engine = {"scheduler": "vllm", "disable_chunked_mm_input": True, "max_num_batched_tokens": budget}
    request = {"input_len": 50, "output_len": 2, "image_tokens": [24], "image_offsets": [12]}
    scenario = {"model": VISION, "engine": engine, "workload": {"requests": [request]}}
    assert sim.run(scenario).passed

    def ignoring_it(self, settings, *parts, **more):
        real(self, dataclasses.replace(settings, disable_chunked_mm_input=False), *parts, **more)

    real = BuiltinScheduler.__init__
    monkeypatch.setattr(BuiltinScheduler, "__init__", ignoring_it)
    findings = sim.run(scenario).summary["correctness"]["findings"]
    assert [(f["check"], f["step"], f["request"]) for f in findings] == [("image_cut", 0, 0)] * cut
    assert all("after 20 of the 24 tokens of the image at position 12" in f["message"] for f in findings)


@pytest.mark.parametrize("mode", ["numeric", "timing"])
@pytest.mark.parametrize("victim", [(4, 30), (33, 4)], ids=["decoder", "prefill"])
def test_a_request_runs_in_the_step_that_preempts_it(mode, victim):
    """The oldest request is the victim, and the chunk that it already has in this pass is not taken back."""
    engine = simple_with(
        *("next(reversed(self.slots))", "next(iter(self.slots))"),
        *("rows = min(budget,", "rows = min(budget, 8,"),
        num_gpu_blocks_override=5,
    )
    first = first_finding({"mode": mode, "engine": engine, "workload": listed(victim, (17, 20))})
    assert (first["check"], first["stage"], first["request"]) == ("preempted_runs", "scheduler", 0)
    assert "preempted in this step" in first["message"]


def test_the_chain_shows_the_block_that_the_draft_really_read(cli, monkeypatch):
    def from_a_block_that_nobody_wrote(*fields, **more):
        given = real(*fields, **more)
        given.table = given.table.copy()
        given.table[given.lengths > 16, 0] = 7
        return given

    real = drafting.Pass
    monkeypatch.setattr(drafting, "Pass", from_a_block_that_nobody_wrote)
    blame = explained(cli, {"engine": {"block_size": 16, "speculative_config": mtp(1)}, "workload": listed((12, 12))})
    assert (blame["check"], blame["stage"], blame["kernel"]) == ("block_table", "draft", "attention")
    assert "draft cache slot 112 in block 7, which was never written" in blame["message"]
    (link,) = blame["chain"]
    assert (link["cache"], link["blocks"], link["written"]) == ("draft", [7], None)
    assert link["read"][0]["first_step"] == blame["step"] < link["read"][0]["last_step"]


def test_the_draft_reads_what_an_earlier_request_left(cli, monkeypatch):
    """The draft sees only last chunks, as vLLM's saw only the tokens after a cache hit."""

    def only_last_chunks(self, step, cache, table, kept, settings):
        if kept[0].samples:
            real(self, step, cache, table, kept, settings)

    real = drafting.MtpDrafter.run
    monkeypatch.setattr(drafting.MtpDrafter, "run", only_last_chunks)
    engine = simple_with(max_num_seqs=1, max_num_batched_tokens=16, speculative_config=mtp(1))
    blame = explained(cli, {"engine": engine, "workload": listed((16, 1), (24, 3))})
    assert (blame["check"], blame["kernel"], blame["request"], blame["step"]) == ("draft_logits", "attention", 1, 2)
    since = ["request 0 finished at step 0", "the block was given to request 1 at step 1"]
    assert "which request 0 last wrote at step 0" in blame["message"] and ", ".join(since) in blame["message"]
    assert (blame["chain"][0]["written"], blame["chain"][0]["since"]) == ({"step": 0, "request": 0}, since)
    assert json.loads(Path("run/summary.json").read_text())["correctness"]["findings"][0]["message"] == blame["message"]


def test_the_prefix_key_and_its_check_share_no_digest(monkeypatch):
    monkeypatch.setattr(Image, "digest", property(lambda image: image.tokens))
    request = {"input_len": 40, "output_len": 2, "shared_prefix_len": 24, "image_tokens": [16], "image_offsets": [8]}
    workload = {"requests": [request | {"image_ids": [n]} for n in (0, 1)], "max_concurrency": 1}
    first = first_finding({"model": VISION, "engine": {"block_size": 8}, "workload": workload})
    assert (first["check"], first["request"]) == ("prefix_content", 1)
    assert "differ from position 8, in an image" in first["message"]


def test_the_prefix_key_and_its_check_share_no_segments(monkeypatch):
    def without_the_tokens(request):
        return [(0, length) for _, length in spec.text_segments(request)]

    for module in ("sim.kv.content", "sim.checks.prompt"):
        monkeypatch.setattr(f"{module}.text_segments", without_the_tokens)
    write("p.jsonl", '{"prompt": "the red fox ran to the old barn"}\n{"prompt": "the big dog ran to the old barn"}\n')
    workload = {"prompts": "p.jsonl", "output_len": 2, "max_concurrency": 1}
    first = first_finding({"engine": {"block_size": 8}, "workload": workload})
    assert (first["check"], first["request"]) == ("prefix_content", 1)
    assert "differ from position 4, in their text" in first["message"]


@pytest.mark.parametrize("mode", ["numeric", "timing"])
def test_a_chunk_is_rounded_down_to_nothing(cli, mode):
    rounded = "            if seq.drafts is None and not (rows := rows // 8 * 8):\n                continue\n"
    engine = simple_with("            tokens = seq", f"{rounded}            tokens = seq")
    done = cli(write("s.yaml", {"mode": mode, "engine": engine, "workload": listed((16, 3), (21, 3))}), "--out", "run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert done.status == 1 and summary["limited_by"] == "stall"
    page = Path("run/dashboard.html").read_text()
    for text in (done.out, cli("explain", "run").out, json.dumps(summary), page):
        text = " ".join(text.split())
        assert "request 1 was left running after 16 of the 21 tokens" in text and "offered load" not in text
        assert "cuts its chunk of the 5 tokens left down to nothing" in text


@pytest.mark.parametrize("victims", [slice(None), slice(-1, None)], ids=["all rows", "the last row"])
def test_a_kernel_fails_at_nine_requests(cli, monkeypatch, victims):
    """Twelve start together and end one by one, so the steps with 9 to 11 hold only requests that failed earlier."""

    def crowded(q, *caches, **lengths):
        out = attention.paged_attention(q, *caches, **lengths)
        out[victims] *= len(lengths["seq_lens"]) < 9
        return out

    monkeypatch.setattr("sim.faults.catalogue.NumericParts", lambda: NumericParts(attention=crowded))
    engine = {"scheduler": "vllm", "max_num_seqs": 12}
    pattern = explained(cli, {"engine": engine, "workload": listed(*[(9, 2 + n) for n in range(12)])})["pattern"]
    assert (pattern["traits"], pattern["clean_steps_alike"]) == (["9 or more requests"], 0)
    assert pattern["failing_steps"] == 5


def block_verification(threshold, longest):
    """Drafts are tested by their joint odds, and the new token is still drawn as for the token-wise test."""

    def verify(drafts, samples, base, draft, uniforms, noise):
        joint, passes = 1.0, []
        for n, token in enumerate(drafts):
            joint = min(1.0, joint * base[n, token] / draft[n, token])
            passes.append(joint >= threshold(uniforms)[n])
        accepted = max(np.flatnonzero(passes) + 1, default=0) if longest else [*passes, False].index(False)
        return REJECTION(drafts, samples, base, draft, np.where(np.arange(len(drafts)) < accepted, 0, np.inf), noise)

    return verify


@pytest.mark.parametrize(("threshold", "longest"), [(np.cumprod, True), (np.asarray, True), (np.asarray, False)])
def test_block_verification_with_the_token_wise_test(monkeypatch, threshold, longest):
    engine = {"speculative_config": mtp(3, verify_strategy="rejection")}
    scenario = {"numerics": {"temperature": 1.0}, "engine": engine, "workload": listed(*[(24, 60)] * 8)}
    monkeypatch.setattr(sampling, "verify_rejection", block_verification(threshold, longest))
    first = first_finding(scenario)
    assert (first["check"], first["stage"]) == ("acceptance", "verify") and "rejection sampling" in first["message"]


@pytest.mark.parametrize("mode", ["numeric", "timing"])
def test_no_rollback_after_a_rejection(mode):
    engine = simple_with(
        *("for chunk in batch.prefills:", "for chunk in [*batch.prefills, *batch.decodes]:"),
        *("seq.computed = seq.request.input_len + seq.generated - 1", "pass"),
        *("left + (seq.drafts or 0)", "max(1, left) + (seq.drafts or 0)"),
        speculative_config=mtp(2),
    )
    first = first_finding({"mode": mode, "engine": engine, "workload": listed((20, 40))})
    assert first["check"] == "lengths"
    assert f"did not roll back after the rejection at step {first['step'] - 1}" in first["message"]
