"""`probe`, against our own server and against mocks."""

import json
import random
import socket
import time
import zlib
from pathlib import Path

import pytest
from conftest import ROOT, mtp, write
from servers import mock, serving

import sim
from sim.assembly.setup import resolve
from sim.faults.catalogue import FAULTS
from sim.live.probe import suspects
from sim_dashboards import probe_words

KEY = "sk-secret-0123456789"
MODELS = {"data": [{"id": "tiny", "max_model_len": 256}]}
# These change every answer in the same way, or only the odds of sampled tokens.
BEYOND_A_PROBE = {"last_draft_kv_unwritten", "resample_reuses_noise", "kv_scales_inconsistent"}
WITHIN_REACH = sorted(
    name
    for name, fault in FAULTS.items()
    if fault.changes_values and "image" not in fault.needs and name not in BEYOND_A_PROBE
)
# A server ten times as fast as a real one, so that a test waits little.
QUICK = {"hardware": "b300", "model": "ERNIE-4.5-0.3B", "frontend": {"latency_ms": 1}}


@pytest.fixture
def probe(cli):
    def run(url, *flags):
        return cli("probe", url, "--out", "probed", "--force", "--no-dashboard", "--json", *flags)

    return run


def fake(word, logprobs=True, refuses=(), route="/v1/completions", length=lambda prompt, asked: asked):
    """A server whose word at each place is `word(prompt, place)`. It does not stream."""

    def answer(path, body, headers):
        if path == "/v1/models":
            return 200, MODELS
        if path != route:
            return 404, "no such page"
        if unknown := body.keys() & set(refuses):
            return 400, {"error": {"message": f"unknown {unknown}"}}
        prompt = body.get("prompt") or body["messages"][0]["content"]
        words = [word(prompt, place) for place in range(length(prompt, body["max_tokens"]))]
        odds = {
            "tokens": words,
            "token_logprobs": [-0.1] * len(words),
            "top_logprobs": [{w: -0.1, "?": -5} for w in words],
        }
        return 200, {
            "choices": [{"text": "".join(words), "logprobs": odds if logprobs else None}],
            "usage": usage(prompt, words),
        }

    return mock(answer)


def usage(prompt, words):
    return {"prompt_tokens": len(prompt), "completion_tokens": len(words)}


def steady(prompt, place):
    return "abcdefg"[(len(prompt) + place) % 7]


def unsteady(rate):
    rng = random.Random(0)
    return lambda prompt, place: "!" if rng.random() < rate else steady(prompt, place)


def test_the_suspects_are_the_faults_within_reach():
    named = {*suspects._WHERE_TOKENS_GO_WRONG, *suspects._AFTER_PREEMPTION, *suspects.OF_ACCEPTANCE}
    assert named == set(WITHIN_REACH) and len(named) >= 0.75 * (len(named) + len(BEYOND_A_PROBE))


REMEDIES = {
    "no --speculative-config": {"engine.speculative_config.num_speculative_tokens": 0},
    "--enforce-eager": {"engine.cudagraph_capture_sizes": []},
    "--no-async-scheduling": {"engine.async_scheduling": False},
    "a lower --max-num-seqs": {"engine.max_num_seqs": 1},
    "--no-enable-prefix-caching": {"engine.enable_prefix_caching": False},
    "a higher --max-num-batched-tokens": {"engine.max_num_batched_tokens": 100_000},
    "no --kv-offloading-size": {"engine.kv_offloading_size": None, "engine.kv_offloading_ratio": None},
    "no --kv-transfer-config": {"cluster.prefill_replicas": 0},
    "num_speculative_tokens 1": {"engine.speculative_config.num_speculative_tokens": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("remedy", suspects.remedies(WITHIN_REACH), ids=lambda remedy: remedy["change"])
def test_each_setting_to_try_stops_its_faults(remedy):
    for name in remedy["faults"]:
        broken = sim.run(FAULTS[name].scenario)
        small_pool = {"engine.num_gpu_blocks_override": broken.summary["profile_blocks"], "engine.max_model_len": None}
        assert not broken.passed
        assert sim.run(FAULTS[name].scenario, REMEDIES.get(remedy["vllm_flags"], small_pool)).passed, name


@pytest.mark.slow
@pytest.mark.parametrize("name", WITHIN_REACH)
def test_a_fault_is_found_and_named(probe, name):
    quick = [f"--set={key}={json.dumps(value)}" for key, value in QUICK.items() if name != "prefill_not_told_of_abort"]
    with serving(FAULTS[name].scenario, *quick) as server:
        done = probe(server.url, "--only", "tokens", "--max-concurrency", 8)
    findings = done.json["findings"]
    assert done.status == 1 and any(name in finding["faults"] for finding in findings)
    assert {finding["kind"] for finding in findings} >= {"acceptance" if name in suspects.OF_ACCEPTANCE else "tokens"}
    if name == "missing_qkv_offset":
        assert len(findings[0]["requests"]) == 2 and findings[0]["reproduced"]


@pytest.mark.slow
def test_a_bug_is_found_that_needs_a_preempted_prompt_to_be_evicted(probe):
    engine = {"scheduler": "vllm", "max_num_seqs": 16, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 60}
    engine["scheduler_cls"] = f"{ROOT}/tests/scheduler_that_trusts_the_cache.py:TrustsTheCache"
    with serving(QUICK | {"engine": engine}) as server:
        report = probe(server.url, "--only", "tokens", "--max-concurrency", 16).json
    assert "under memory pressure" in [finding["condition"] for finding in report["findings"]]
    assert "only in conditions with preemptions" in " ".join(probe_words.facts(report))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_healthy_server_passes(probe, seed):
    engine = {
        "scheduler": "vllm",
        "num_gpu_blocks_override": 40,
        "speculative_config": mtp(2),
        "async_scheduling": True,
    }
    with serving(QUICK | {"seed": seed, "engine": engine, "numerics": {"model": "embedded-hybrid"}}) as server:
        report = probe(server.url, "--only", "tokens", "--seed", seed).json
    assert report["passed"] and report["not_covered"] == {} and report["threshold"] < 0.1
    assert sum(row["preemptions"] for row in report["covered"]) and report["acceptance"]


@pytest.mark.slow
@pytest.mark.parametrize("faults", [[], ["missing_qkv_offset"]])
def test_rounding_that_depends_on_the_batch_passes_and_hides_no_bug(probe, faults):
    numerics = {"attention": f"{ROOT}/tests/servers.py:bf16_by_batch"}
    scenario = QUICK | {
        "numerics": numerics,
        "faults": faults,
        "engine": {"speculative_config": mtp(1), "max_model_len": 600},
    }
    with serving(scenario) as server:
        report = probe(server.url, "--only", "tokens", "--max-concurrency", 16).json
    assert report["passed"] == (not faults) and report["noise"] > 0.01


@pytest.mark.slow
def test_probe_and_calibrate_recover_a_server_with_other_constants(probe, cli):
    scenario = {"mode": "timing", "engine": {"scheduler": "vllm"}}
    profile = resolve(sim.Scenario(**scenario)).profile.model_dump()
    for name, value in profile["coefficients"].items():
        factor = 0.6 + zlib.crc32(name.encode()) % 30 / 100
        profile["coefficients"][name] = value * factor if "efficiency" in name else value / factor
    changed = scenario | {"profile": str(write("changed.yaml", profile).absolute())}
    with serving(changed) as server:
        assert probe(server.url, "--only", "latency").status == 0
    assert cli("calibrate", write("s.yaml", scenario), "probed", "--out", "fitted.yaml", "--jobs", 1).status == 0
    workload = {"num_prompts": 96, "max_concurrency": 24, "input_len": 1200, "output_len": 200}
    truth, shipped, fitted = (
        sim.run(base | {"workload": workload}).summary["mean_tpot_ms"]
        for base in (changed, scenario, scenario | {"profile": "fitted.yaml"})
    )
    print(f"TPOT: {truth:.2f} ms; shipped {shipped:.2f}; fitted {fitted:.2f}")
    assert fitted == pytest.approx(truth, rel=0.05) and shipped < 0.85 * truth


@pytest.mark.parametrize(("rate", "status"), [(0, 0), (0.005, 0), (0.2, 1)])
def test_without_logprobs_the_text_is_judged_and_called_weaker(probe, rate, status):
    with fake(unsteady(rate), logprobs=False) as url:
        done = probe(url, "--only", "tokens", "--max-concurrency", 8)
    assert (done.status, done.json["compared_by"]) == (status, "text") and "weaker" in done.json["notes"][0]


@pytest.mark.parametrize("logprobs", [True, False])
def test_answers_that_end_early_are_wrong(probe, logprobs):
    seen = set()

    def length(prompt, asked):
        is_first = prompt not in seen
        seen.add(prompt)
        return asked if is_first else 1

    with fake(steady, logprobs, length=length) as url:
        assert probe(url, "--only", "tokens", "--max-concurrency", 4).status == 1


def test_a_strict_server_with_only_the_chat_route_is_probed(probe):
    with fake(steady, refuses=("ignore_eos", "cache_salt", "priority"), route="/v1/chat/completions") as url:
        report = probe(url + "/v1/", "--max-concurrency", 4).json
    assert report["passed"] and report["compared_by"] == "logprobs"
    assert {"latency", "acceptance", "under memory pressure"} <= report["not_covered"].keys()


def test_it_says_its_load_first_and_keeps_to_its_budget(probe):
    sent = []
    with fake(lambda prompt, place: sent.append(len(prompt) * (place == 0) + 1) or steady(prompt, place)) as url:
        dry = probe(url, "--dry-run")
        assert dry.status == 0 and "Will send about" in dry.err and not sent and not Path("probed").exists()
        done = probe(url, "--max-tokens", 5000)
        assert 2500 < sum(sent) <= 5000 and "--max-tokens was reached" in " ".join(done.json["not_covered"].values())
        assert done.json["cut_short"] and probe_words.verdict(done.json)[1].startswith("INCOMPLETE")
        assert probe(url, "--max-requests", 3).status == 2


def test_the_key_is_sent_and_never_shown(probe):
    def answer(path, body, headers):
        if headers["authorization"] != f"Bearer {KEY}":
            return 401, f"bad key {headers['authorization']}"
        return 200, {"data": [{"id": KEY}]} if path == "/v1/models" else {"choices": [{"text": KEY}]}

    with mock(answer) as url:
        wrong = probe(url, "--api-key", KEY + "x")
        right = probe(url, "--api-key", KEY, "--max-requests", 40)
        in_url = probe(url.replace("//", f"//me:{KEY}@"))
    assert (wrong.status, right.status, in_url.status) == (2, 0, 2) and "--api-key" in wrong.err
    saved = [path.read_text() for path in Path("probed").iterdir()]
    assert KEY not in "".join([*saved, *(text for done in (wrong, right, in_url) for text in (done.out, done.err))])


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda *_: (200, "<html>Welcome</html>"), "not the OpenAI API"),
        (lambda *_: (404, "no"), "with the OpenAI API"),
        (lambda path, *_: (200, MODELS if "models" in path else {"choices": 3}), "not the OpenAI API"),
        (lambda path, *_: (200, MODELS) if "models" in path else (500, "boom"), "answered 500"),
        (lambda *_: time.sleep(1) or (200, ""), "raise --timeout"),
    ],
)
def test_a_server_that_is_slow_or_not_this_api_is_named(probe, answer, words):
    with mock(answer) as url:
        done = probe(url, "--timeout", 0.5)
    assert done.status == 2 and words in done.err and url in done.err and not Path("probed").exists()


@pytest.mark.parametrize(
    ("route", "page"),
    [
        ("/v1/models", {"data": [{"id": "tiny", "meta": "a note"}]}),
        ("/metrics", "vllm:num_preemptions_total NaN\n"),
        ("/metrics", "vllm:num_preemptions_total +Inf\n"),
    ],
)
def test_odd_metadata_is_passed_over(probe, route, page):
    def answer(path, body, headers):
        pages = {"/v1/models": MODELS, "/metrics": "", route: page}
        return 200, pages.get(path, {"choices": [{"text": "a"}]})

    with mock(answer) as url:
        assert probe(url, "--only", "tokens", "--max-requests", 40).status == 0


def test_a_server_that_is_down_or_goes_down(probe):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = probe(f"127.0.0.1:{unused.getsockname()[1]}")
    assert done.status == 2 and "cannot connect" in done.err
    tokens = iter(range(1500))
    with fake(lambda prompt, place: (next(tokens), steady(prompt, place))[1]) as url:
        done = probe(url)
    assert done.status == 2 and done.json["covered"] and not done.json["passed"] and "connection broke" in done.err


def test_it_names_the_batch_at_which_answers_go_wrong(probe):
    """The mock holds each request for a moment, so that those of a wave overlap."""
    running = []

    def length(prompt, asked):
        running.append(prompt)
        time.sleep(0.1)
        crowd = len(running)
        time.sleep(0.02)
        running.pop()
        return asked if crowd <= 4 else 1

    with fake(steady, length=length) as url:
        report = probe(url, "--only", "tokens", "--max-concurrency", 8, "--max-requests", 70).json
    assert [(row["requests"], bool(row["wrong"])) for row in report["by_batch"]] == [(2, False), (4, False), (8, True)]
