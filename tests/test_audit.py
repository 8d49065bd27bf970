import copy
import csv
import gzip
import json
import random
import re
from collections import deque
from pathlib import Path

import pytest
from conftest import ROOT, missing, printed_in

from sim.studies.audit import replay
from sim_kernels import cache_write

POOL = {"block_size": 4, "num_blocks": 50}
A = list(range(100, 110))
B = list(range(200, 206))


def seq(request, start, tokens, table, prompt=None, **more):
    given = {"request": request, "start": start, "token_ids": tokens, "block_table": table, **more}
    return given if prompt is None else given | {"prompt_token_ids": prompt}


def step(*seqs, **lists):
    return {"seqs": list(seqs), **lists}


def lines(steps, pool=POOL):
    return "".join(json.dumps(line) + "\n" for line in [pool, *steps])


FIRST = step(seq("a", 0, A, [1, 2, 3], A))
DECODES = [step(seq("a", 10 + n, [n + 1], [1, 2, 3, 4])) for n in range(3)]


@pytest.fixture
def audit(cli):
    def run(steps=None, *flags, pool=POOL):
        if steps is not None:
            Path("steps.jsonl").write_text(steps if isinstance(steps, str) else lines(steps, pool))
        return cli("audit", "steps.jsonl", "--out", "out", "--force", "--json", "--no-dashboard", *flags)

    return run


def findings(done):
    assert done.status in (0, 1), done.err
    return done.json["correctness"]["findings"]


HEALTHY = {
    "rollback": [FIRST, step(seq("a", 10, [1, 8, 9], [1, 2, 3, 4])), step(seq("a", 12, [3, 7], [1, 2, 3, 4]))],
    "a hit within a step": [step(seq("b", 8, [5], [1, 2, 9], [*A[:8], 5]), *FIRST["seqs"])],
    "a hit on output": [FIRST, *DECODES, step(seq("b", 12, [6], [1, 2, 3, 9], [*A, 1, 2, 6]), finished=["a"])],
    "a whole hit that rewrites a shared slot": [FIRST, step(seq("b", 7, A[7:8], [1, 2], A[:8])), *DECODES],
    "a whole hit that skips its write": [FIRST, step(seq("b", 7, A[7:8], [1, 2], A[:8], slot_mapping=[-1]))],
    "duplicates merged": [FIRST, step(seq("b", 0, A, [5, 6, 7], A)), step(seq("b", 10, [4], [1, 2, 7]))],
    "recompute in chunks, then a hit on its own output": [
        *(FIRST, *DECODES, step(preempted=["a"]), step(seq("a", 0, A[:4], [7])), step(preempted=["a"])),
        step(seq("a", 12, [3, 4], [7, 2, 3, 8])),
    ],
    "preempted and recomputed in one step": [FIRST, step(seq("a", 0, [*A, 1], [4, 5, 6]), preempted=["a"])],
    "resuming on a twin's output, past a rejected draft": [
        *(FIRST, step(seq("a", 10, [1, 99], [1, 2, 3]))),
        step(seq("b", 8, [*A[8:], 1, 2], [1, 2, 5], [*A, 1, 2]), seq("a", 12, [3], [1, 2, 5, 6])),
    ],
    "accepted placeholders, then a hit and a recompute": [
        *(FIRST, step(seq("a", 10, [1, -1, -1], [1, 2, 3, 4])), step(seq("a", 12, [3, -1], [1, 2, 3, 4]))),
        step(seq("b", 12, [6], [1, 2, 3, 9], [*A, 1, 2, 6]), preempted=["a"]),
        step(seq("a", 8, [*A[8:], 1, 2, 3], [1, 2, 7, 8]), seq("b", 13, [7], [1, 2, 3, 9])),
    ],
    "blocks with and without placeholders joined": [
        *(FIRST, step(seq("a", 10, [1, -1, 3, 4, 5, 6], [1, 2, 3, 4]))),
        step(seq("b", 8, [*A[8:], 1, 2], [1, 2, 5], [*A, 1, 2])),
        step(seq("c", 16, [7, 8, 9, 10], [1, 2, 5, 4, 6], [*A, *range(1, 11)])),
        step(seq("d", 20, [11], [1, 2, 3, 4, 6, 7], [*A, *range(1, 12)])),
    ],
    "padded tables and block 0": [step(seq("a", 0, A, [0, 1, 2, 0, -1, 999], A), seq("b", 0, B, [3, 4, 0, 0], B))],
    "finished never listed": [FIRST, step(seq("b", 0, B, [1, 2], B)), step(seq("a", 0, B[:3], [1], B[:3]))],
    "an id used again": [
        *(step(seq(7, 0, A, [1, 2, 3], A)), step(seq(7, 0, B, [1, 2], B), finished=[7]), {}, step()),
        *(step(seq(7, 6, [1], [1, 2]), finished=["7"]), step(), step(seq(7, 4, B[4:], [1, 3], B))),
    ],
    "one step past the end": [FIRST, DECODES[0] | {"finished": ["a"]}, DECODES[1]],
    "unknown keys, nulls and huge ids": [
        step(seq("a", 0, [2**62, 0], [1], [2**62, 0], slot_mapping=None, lora=1), finished=None, t=float("nan"))
    ],
    "slot mappings": [
        step(seq("b", 0, B, [3, 1], B, slot_mapping=[12, 13, 14, 15, 4, 5])),
        step(seq("b", 6, [1], [3, 1]), seq("c", 0, [5], [2], [5]), slot_mapping=[6, 8, -1, 0]),
    ],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_recordings_pass(audit, name):
    done = audit(HEALTHY[name])
    assert (findings(done), done.status) == ([], 0)
    assert done.json["correctness"]["checked_rows"] > 0


# The steps; then the first finding's check, request and words. It lies in the last step.
BROKEN = {
    "a shared block": (
        [FIRST, step(seq("b", 0, B, [2, 5], B)), DECODES[0]],
        ("single_owner", "a", "step 1 by request 'b', which is not listed as finished"),
    ),
    "a block shared within a step": (
        [step(*FIRST["seqs"], seq("b", 0, B, [5, 3], B))],
        ("single_owner", "a", "position 8 in block 3"),
    ),
    "twins that share their last block": (
        [FIRST, step(seq("b", 8, A[8:], [1, 2, 3], A)), step(*DECODES[0]["seqs"], seq("b", 10, [2], [1, 2, 3]))],
        ("single_owner", "a", "token 2, not 1"),
    ),
    "a block twice": ([step(seq("a", 0, A, [1, 2, 1], A))], ("single_owner", "a", "block 1 twice")),
    "a padding row": (
        [FIRST, DECODES[0] | {"slot_mapping": [14, 4]}],
        ("single_owner", "a", "step 1 by a padding row"),
    ),
    "a skipped decode": ([FIRST, DECODES[1]], ("skipped_token", "a", "position 10 in block 3")),
    "a skip onto an old draft": (
        [FIRST, step(seq("a", 10, [9, 9], [1, 2, 3])), DECODES[0], DECODES[2]],
        ("skipped_token", "a", "position 11"),
    ),
    "a hit on nothing": ([step(seq("a", 4, A[4:], [1, 2, 3], A))], ("skipped_token", "a", "never written")),
    "a first step past the prompt": (
        [FIRST, step(seq("b", 8, [1], [1, 2, 5], A[:6]))],
        ("skipped_token", "b", "position 6"),
    ),
    "a hit on an id that is equal modulo the vocabulary": (
        [FIRST, step(seq("b", 4, [1], [1, 5], [*A[:3], 103 + 2**20, 1]), finished=["a"])],
        ("prefix_content", "b", "step 0 by request 'a', which finished at step 1"),
    ),
    "a hit on the same tokens after others": (
        [FIRST, step(seq("b", 0, B[:4], [5], B[:4])), step(seq("c", 8, [1], [5, 2, 6], [*B[:4], *A[4:8], 1]))],
        ("prefix_content", "c", "same token, computed after other tokens"),
    ),
    "a hit on a rejected draft": (
        [FIRST, step(seq("a", 10, [1, 9], [1, 2, 3])), step(seq("b", 12, [3], [1, 2, 3, 4], [*A, 1, 2, 3]))],
        ("prefix_content", "b", "token 9, not 2"),
    ),
    "a wrong slot": ([FIRST, step(seq("a", 10, [1], [1, 2, 3], slot_mapping=[13]))], ("slot_mapping", "a", "slot 14")),
    "no slot": ([FIRST, DECODES[0] | {"slot_mapping": [-1]}], ("slot_mapping", "a", "dropped")),
    "a block past the pool": ([step(seq("b", 0, B, [50, 51], B))], ("out_of_range", "b", "block 50")),
    "a short table": ([FIRST, step(seq("a", 10, [1, 2, 3], [1, 2, 3]))], ("out_of_range", "a", "need 4 blocks")),
    "resuming past the cache": (
        [FIRST, step(seq("b", 0, B, [2, 3], B), preempted=["a"]), step(seq("a", 10, [1], [1, 2, 7]))],
        ("preempted_runs", "a", "preempted at step 1"),
    ),
    "a hit on a block that a preempted request lost": (
        [FIRST, step(preempted=["a"]), step(seq("b", 4, B[4:], [1, 5], B))],
        ("prefix_content", "b", "request 'a', which was preempted at step 1"),
    ),
    "other tokens than the prompt's": ([step(seq("b", 0, [*B[:5], 9], [1, 2], B))], ("tokens", "b", "position 5")),
}
# These read no wrong value.
FORBIDDEN = {
    "preempted and running": ([FIRST, DECODES[0] | {"preempted": ["a"]}], ("preempted_runs", "a", "also runs")),
    "no recompute": ([FIRST, step(preempted=["a"]), DECODES[0]], ("preempted_runs", "a", "gave up")),
    "running long after the end": ([FIRST, step(finished=["a"]), {}, DECODES[0]], ("output_length", "a", "step 1")),
    "listed twice": ([FIRST, step(*DECODES[0]["seqs"] * 2)], ("invalid_batch", "a", "twice")),
    "a start far past the table": ([FIRST, step(seq("a", 10**15, [1], [1]))], ("out_of_range", "a", "has 1")),
}


@pytest.mark.parametrize("name", BROKEN | FORBIDDEN)
def test_a_mistake_is_named_with_its_request_step_and_line(audit, name):
    steps, (check, request, words) = (BROKEN | FORBIDDEN)[name]
    done = audit(steps)
    first, *others = findings(done)
    assert done.status == 1
    assert (first["check"], first["request"], first["step"]) == (check, request, len(steps) - 1)
    assert f"line {len(steps) + 1}, request '{request}'" in first["message"]
    assert words in first["message"]
    diverged = [finding["request"] for finding in others if finding["check"] == "logits"]
    assert (request in diverged) == (name in BROKEN)


def test_values_go_through_the_paged_kernels(audit, monkeypatch):
    monkeypatch.setattr(cache_write, "rotate", lambda x, cos, sin: x)
    assert [finding["check"] for finding in findings(audit([FIRST]))] == ["logits"]


def test_every_row_is_compared_when_few_may_wait(audit, monkeypatch):
    monkeypatch.setattr(replay, "PENDING_ROWS", 3)
    assert audit([FIRST, *DECODES]).json["correctness"]["checked_rows"] == 13


def test_a_huge_pool_takes_no_memory(audit):
    pool = {"block_size": 256, "num_blocks": 2 * 10**9}
    assert audit([step(seq("a", 0, A, [2 * 10**9 - 1], A))], pool=pool).status == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ": is empty"),
        (lines([]), ": no step has any rows"),
        (lines([], FIRST), ", line 1: block_size: is missing. Begin the file"),
        (lines([FIRST], POOL | {"block_size": 0}), ", line 1: block_size: expected int >= 1"),
        (lines([FIRST]) + '\n{"seqs": [', ", line 4: is not valid JSON"),
        (lines([FIRST]) + "[" * 100_000, ", line 3: is not valid JSON"),
        (lines([[1]]), ", line 2: is not a JSON object"),
        (lines([FIRST, POOL]), ", line 3: gives the pool again"),
        (lines([{"sequences": []}]), ", line 2: seqs: is missing"),
        (lines([step({"request": "a"})]), ", line 2: seqs[0].start: is missing"),
        (lines([step(seq("a", -1, A, [1], A))]), ", line 2: seqs[0].start: expected int >= 0"),
        (lines([step(seq("a", 0, [2**70], [1], A))]), ", line 2: seqs[0].token_ids[0]: expected int <="),
        (lines([step(seq("a", 0, A, [[1]], A))]), ", line 2: seqs[0].block_table[0]: expected int, got array. Give"),
        (lines([step(seq("a", 0, A, [1]))]), ", line 2: seqs[0].prompt_token_ids: is missing"),
        (lines([step(seq("a", 0, A, [1], A, slot_mapping=[1]))]), ", line 2: seqs[0].slot_mapping: has 1 slots for 10"),
        (lines([FIRST | {"finished": "a"}]), ", line 2: finished: expected array"),
        (lines([step(seq("a", 300_000, [1], [1] * 80_000, A))]), ", line 2: a request has 300,001 tokens"),
    ],
    ids=range(17),
)
def test_bad_input_is_named(audit, text, words):
    done = audit(text)
    assert done.status == 2
    assert f"steps.jsonl{words}" in done.err
    assert not Path("out").exists()


def test_settings(audit):
    assert "numerics.max_minutes" in audit([FIRST], "--set", "numerics.max_minutes=1e-6").err
    assert "does not apply" in audit([FIRST], "--set", "engine.block_size=8").err
    assert audit([FIRST], "--set", "numerics.logit_tolerance=1e-12").status == 1


def test_files_as_people_save_them(audit):
    text = lines([FIRST, *DECODES])
    clean = audit(text).json
    spaced = text.replace("\n", "\r\n \r\n")
    for data in (spaced.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())):
        Path("steps.jsonl").write_bytes(data)
        assert audit().json == clean


def test_the_folder_is_a_run_and_ids_stay_text(cli):
    name = "=1+1</script><b>"
    Path("steps.jsonl").write_text(lines([FIRST, step(seq(name, 4, B[4:], [1, 5], B))]))
    done = cli("audit", "steps.jsonl", "--out", "bad")
    assert (done.status, "has no times" in done.out) == (1, True)
    explained = cli("explain", "bad").out
    assert f"step 1, scheduler stage, request {name}" in explained
    assert "<- wrong" in explained
    rows = csv.DictReader(Path("bad/requests.csv").read_text().splitlines())
    assert [row["request"] for row in rows] == ["a", f"'{name}"]
    assert name not in Path("bad/dashboard.html").read_text()
    assert cli("dashboard", "bad").status == cli("dashboard", "bad", "bad").status == 0
    shrunk = cli("shrink", "bad", "--out", "small.yaml")
    assert (shrunk.status, "is an audit" in shrunk.err) == (2, True)


def test_the_example_in_the_docs(audit, cli):
    audit(printed_in("audit.md", "steps.jsonl"))
    printed = re.search(r"\[prefix_content\]: (.*?)```", (ROOT / "docs/audit.md").read_text(), re.S)[1]
    assert cli("explain", "out", "--json").json["message"] == " ".join(printed.split())


@pytest.fixture(scope="module")
def vllm_config(tmp_path_factory):
    """Makes a config for asynchronous or synchronous scheduling with two MTP drafts, on a machine with no GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        try:
            from vllm.engine.arg_utils import EngineArgs
            from vllm.platforms import current_platform
        except ImportError:
            missing("vLLM is not installed")
        patch.setattr(type(current_platform), "device_type", "cpu", raising=False)
        model = tmp_path_factory.mktemp("model")
        shape = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "num_nextn_predict_layers": 1}
        (model / "config.json").write_text(json.dumps(shape))

        def make(asynchronous):
            return EngineArgs(
                model=str(model),
                skip_tokenizer_init=True,
                max_model_len=256,
                max_num_seqs=6,
                max_num_batched_tokens=64,
                block_size=16,
                enable_prefix_caching=True,
                async_scheduling=asynchronous,
                speculative_config={"method": "mtp", "num_speculative_tokens": 2},
                scheduler_cls=f"mixstep_recorder.{'Async' * asynchronous}Recording",
            ).create_engine_config()

        yield make


def vllm_scheduler(config, blocks):
    import torch
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
    from vllm.v1.structured_output import StructuredOutputManager

    config.cache_config.num_gpu_blocks = blocks
    spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=16, dtype=torch.float16)
    group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[group]),
        structured_output_manager=StructuredOutputManager(config),
        block_size=16,
    )


def continuation(text, count):
    """A stand-in for a greedy model: equal texts go on equally."""
    text = list(text)
    for _ in range(count):
        text.append(hash(tuple(text)) % 150_000)
    return text[-count:]


def serve(config, seed):
    """Runs vLLM's scheduler on prompts that share prefixes and outputs, in a pool that is too small for them."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
    from vllm.v1.request import Request

    rng = random.Random(seed)
    scheduler = vllm_scheduler(config, rng.randint(11, 18))
    asynchronous = config.scheduler_config.async_scheduling
    init_none_hash(sha256)
    hasher = get_request_block_hasher(16, sha256, config.num_hash_lookahead_tokens)
    for n in range(16):
        prompt = continuation([rng.randrange(3)], 20)
        prompt += continuation(prompt, 70)[: rng.choice([0, 12, 13, 29, 70])] + [n] * rng.choice([0, 0, 5])
        params = SamplingParams(max_tokens=rng.randint(1, 50), ignore_eos=True)
        scheduler.add_request(Request(f"r{n}", prompt, params, None, block_hasher=hasher))
    texts, computed, in_flight = {}, {}, deque()
    while scheduler.has_requests() or in_flight:
        output = scheduler.schedule()
        for new in output.scheduled_new_reqs:
            texts[new.req_id], computed[new.req_id] = list(new.prefill_token_ids), new.num_computed_tokens
        names, sampled = list(output.num_scheduled_tokens), []
        for name in names:
            drafts = output.scheduled_spec_decode_tokens.get(name, [])
            computed[name] += output.num_scheduled_tokens[name] - len(drafts)
            right = continuation(texts[name], 3)
            accepted = 0
            while accepted < len(drafts) and (
                rng.random() < 0.6 if asynchronous else drafts[accepted] == right[accepted]
            ):
                accepted += 1
            sampled.append(right[: accepted + 1] if computed[name] >= len(texts[name]) else [])
            texts[name] += sampled[-1]
            computed[name] += accepted
        in_flight.append((output, ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)))
        while len(in_flight) > (asynchronous and bool(names)):
            scheduler.update_from_output(*in_flight.popleft())
        if not asynchronous:
            proposed = [[t if rng.random() < 0.6 else 0 for t in continuation(texts[name], 2)] for name in names]
            scheduler.update_draft_token_ids(DraftTokenIds(names, proposed))


@pytest.mark.peers
@pytest.mark.parametrize("asynchronous", [False, True])
def test_recorded_vllm(audit, vllm_config, monkeypatch, asynchronous):
    from vllm.v1.core import kv_cache_utils

    Path("mixstep_recorder.py").write_text(printed_in("audit.md", "mixstep_recorder.py"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("MIXSTEP_STEPS", "steps.jsonl")
    config = vllm_config(asynchronous)
    summaries = []
    for seed in range(10):
        serve(copy.copy(config), seed)
        done = audit()
        assert (findings(done), done.json["correctness"]["checked_requests"]) == ([], 16), seed
        summaries.append(done.json)
    assert sum(summary["preemptions"] for summary in summaries) > 10
    assert all(summary["prefix_cache_hit_rate"] > 0 and summary["mixed_steps"] for summary in summaries)
    assert ("-1" in Path("steps.jsonl").read_text()) or not asynchronous

    hash_block = kv_cache_utils.hash_block_tokens
    monkeypatch.setattr(
        kv_cache_utils,
        "hash_block_tokens",
        lambda function, parent, tokens, *rest, **more: hash_block(function, parent, [0], *rest, **more),
    )
    serve(copy.copy(config), 0)
    assert findings(audit())[0]["check"] == "prefix_content"
