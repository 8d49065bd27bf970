import csv
import gzip
import json
import random
import re
from pathlib import Path

import pytest
from conftest import ROOT, mtp, printed_in, write

import sim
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
    "resuming with the output as prompt": [
        *(FIRST, *DECODES, step(preempted=["a"])),
        step(seq("a", 12, [3, 4], [1, 2, 3, 8], [*A, 1, 2, 3, 4])),
    ],
    "a preemption that is not listed": [FIRST, *DECODES, step(seq("a", 4, [*A[4:], 1, 2, 3, 4], [1, 7, 8, 9]))],
    "rejected drafts": [FIRST, step(seq("a", 10, [1, 2, -1], [1, 2, 3, 4], rejected=1)), DECODES[2]],
    "the prompt with every step": [FIRST, step(seq("a", 10, [1], [1, 2, 3], A), finished=["a"]), {"finished": []}],
    "padded tables and block 0": [step(seq("a", 0, A, [0, 1, 2, 0, -1, 999], A), seq("b", 0, B, [3, 4, 0, 0], B))],
    "finished never listed": [FIRST, step(seq("b", 0, B, [1, 2], B)), step(seq("a", 0, B[:3], [1], B[:3]))],
    "an id used again": [
        *(step(seq(7, 0, A, [1, 2, 3], A)), step(seq(7, 0, B, [1, 2], B), finished=[7]), step(), step()),
        *(step(seq(7, 6, [1], [1, 2]), finished=["7"]), step(), step(seq(7, 4, B[4:], [1, 3], B))),
    ],
    "one step past the end": [FIRST, DECODES[0] | {"finished": ["a"]}, DECODES[1]],
    "unknown keys, nulls and huge ids": [
        step(seq("a", 0, [2**62, 0], [1], [2**62, 0], slot_mapping=None, lora=1), finished=None, t=float("nan"))
    ],
    "slot mappings": [
        step(seq("b", 0, B, [3, 1], B, slot_mapping=[12, 13, 14, 15, 4, 5])),
        step(seq("b", 6, [1], [3, 1]), seq("c", 0, [5], [2], [5]), slot_mapping=[6, 8]),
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
        ("single_owner", "a", "holds token 2, not"),
    ),
    "a block twice": ([step(seq("a", 0, A, [1, 2, 1], A))], ("single_owner", "a", "It holds position 8")),
    "a skipped decode": ([FIRST, DECODES[1]], ("skipped_token", "a", "position 10 in block 3")),
    "a skip onto an old draft": (
        [FIRST, step(seq("a", 10, [9, 9], [1, 2, 3])), DECODES[0], DECODES[2]],
        ("skipped_token", "a", "position 11"),
    ),
    "a rejected draft is kept": (
        [FIRST, step(seq("a", 10, [1, 9], [1, 2, 3], rejected=1)), DECODES[2]],
        ("skipped_token", "a", "rolled back"),
    ),
    "a skip onto an equal draft": (
        [FIRST, step(seq("a", 10, [1, 2, 3], [1, 2, 3, 4])), DECODES[1], step(seq("a", 13, [4], [1, 2, 3, 4]))],
        ("skipped_token", "a", "position 12"),
    ),
    "a skipped chunk": (
        [step(seq("a", 0, A[:3], [1], A)), step(seq("a", 4, A[4:], [1, 2, 3]))],
        ("skipped_token", "a", "position 3"),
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
        ("prefix_content", "b", "holds token 9, not"),
    ),
    "a wrong slot": ([FIRST, step(seq("a", 10, [1], [1, 2, 3], slot_mapping=[13]))], ("slot_mapping", "a", "slot 14")),
    "no slot": ([FIRST, DECODES[0] | {"slot_mapping": [-1]}], ("slot_mapping", "a", "slot -1")),
    "resuming past the cache": (
        [FIRST, step(seq("b", 0, B, [2, 3], B), preempted=["a"]), step(seq("a", 10, [1], [1, 2, 7]))],
        ("prefix_content", "a", "preempted at step 1"),
    ),
    "a hit on a block that a preempted request lost": (
        [FIRST, step(preempted=["a"]), step(seq("b", 4, B[4:], [1, 5], B))],
        ("prefix_content", "b", "request 'a', which was preempted at step 1"),
    ),
}
# These read no wrong value, or cannot run.
FORBIDDEN = {
    "other tokens than the prompt's": ([step(seq("b", 0, [*B[:5], 9], [1, 2], B))], ("tokens", "b", "position 5")),
    "a block past the pool": ([step(seq("b", 0, B, [50, 1], B))], ("out_of_range", "b", "block 50")),
    "a short table": ([FIRST, step(seq("a", 10, [1, 2, 3], [1, 2, 3]))], ("out_of_range", "a", "room for 12")),
    "preempted and running": ([FIRST, DECODES[0] | {"preempted": ["a"]}], ("preempted_runs", "a", "also runs")),
    "no recompute": ([FIRST, step(preempted=["a"]), DECODES[0]], ("preempted_runs", "a", "gave up")),
    "running long after the end": ([FIRST, step(finished=["a"]), step(), DECODES[0]], ("output_length", "a", "step 1")),
    "listed twice": ([FIRST, step(*DECODES[0]["seqs"] * 2)], ("invalid_batch", "a", "twice")),
    "a start far past the table": (
        [FIRST, step(seq("a", 10**15, [1], [1]))],
        ("skipped_token", "a", "computed position 10"),
    ),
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
        (lines([]), ": no step has any seqs"),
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
        (lines([step(seq("a", 10**6, [1], [1] * 260_000, A))]), ", line 2: by this line, the replay would take over"),
        (lines([step(seq("a", 0, A, [1], A, rejected=10))]), ", line 2: seqs[0].rejected: is 10"),
        (lines([FIRST | {"slot_mapping": [1]}]), ", line 2: slot_mapping: has 1 slots for 10"),
        (lines([step(seq("a", 0, [], [1], A))]), ", line 2: seqs[0].token_ids: expected array of length >= 1"),
    ],
    ids=range(20),
)
def test_bad_input_is_named(audit, text, words):
    done = audit(text)
    assert done.status == 2
    assert f"steps.jsonl{words}" in done.err
    assert not Path("out").exists()


def test_settings(audit):
    assert "numerics.max_minutes" in audit([FIRST], "--set", "numerics.max_minutes=1e-6").err
    ignored = audit([FIRST], "--set", "engine.block_size=8")
    assert (ignored.status, "engine.block_size" in ignored.err) == (0, True)
    misspelt = audit([FIRST], "--set", "numerics.logit_tolerence=1")
    assert (misspelt.status, "logit_tolerance" in misspelt.err) == (2, True)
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
    assert (done.status, done.out.startswith("FAILED")) == (1, True)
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


@pytest.fixture
def record_vllm(vllm, monkeypatch):
    """Runs a subclass of vLLM's scheduler under the recorder. Returns the run, and leaves steps.jsonl."""
    monkeypatch.setenv("MIXSTEP_STEPS", "steps.jsonl")

    def run(engine, requests, base="Recorder", body="pass"):
        write("mine.py", f"from sim.scheduling.vllm_recorder import {base}\nclass Mine({base}):\n    {body}")
        engine = {"scheduler_cls": "mine.py:Mine", "block_size": 16, "enable_prefix_caching": True} | engine
        return sim.run(
            {"mode": "timing", "model": "Qwen2.5-VL-7B-Instruct", "engine": engine, "workload": {"requests": requests}}
        )

    return run


def crowded(seed, method):
    """Prompts that share prefixes and images, in a pool that is too small for them."""
    rng = random.Random(seed)
    requests = [
        {"input_len": rng.choice([17, 33, 48, 70]), "output_len": rng.randint(1, 50), "shared_prefix_len": 33}
        for _ in range(12)
    ]
    for request in requests[-3:]:
        request |= {"input_len": 60, "image_tokens": [20], "image_offsets": [0], "image_ids": [rng.randrange(2)]}
    engine = {"num_gpu_blocks_override": 12, "max_model_len": 160, "max_num_seqs": 6, "max_num_batched_tokens": 64}
    return engine | ({"speculative_config": mtp(2, method=method)} if method else {}), requests


def required_only(text):
    pool, *steps = map(json.loads, text.splitlines())
    admitted = set()
    for one in (one for line in steps for one in line["seqs"]):
        one.pop("rejected", None)
        if one["request"] in admitted:
            one.pop("prompt_token_ids", None)
        admitted.add(one["request"])
    return lines([step(*line["seqs"]) for line in steps], pool)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("base", "method"),
    [("Recorder", None), ("Recorder", "mtp"), ("Recorder", "ngram"), ("AsyncRecorder", None), ("AsyncRecorder", "mtp")],
)
def test_healthy_vllm_passes(audit, record_vllm, base, method):
    preemptions = 0
    for seed in range(3):
        run = record_vllm(*crowded(seed, method), base)
        text = Path("steps.jsonl").read_text()
        done = audit()
        assert (run.passed, findings(done), done.json["correctness"]["checked_requests"]) == (True, [], 12)
        for key in ("preemptions", "total_input_tokens"):
            assert done.json[key] == run.summary[key]
        assert done.json["prefix_cache_hit_rate"] > 0 and ("rejected" in text) == bool(method)
        assert findings(audit(required_only(text))) == []
        preemptions += done.json["preemptions"]
    assert preemptions


PLANTED = {
    "single_owner": """def _update_after_schedule(self, output):
        super()._update_after_schedule(output)
        for new in output.scheduled_new_reqs:
            if new.req_id == "1":
                new.block_ids[0][-1] = self.kv_cache_manager.get_block_ids("0")[0][-1]""",
    "skipped_token": """def _update_after_schedule(self, output):
        super()._update_after_schedule(output)
        if "1" in output.num_scheduled_tokens and self.requests["1"].is_prefill_chunk:
            self.requests["1"].num_computed_tokens += 1""",
    "prefix_content": """def add_request(self, request):
        if request.request_id == "1":
            request.block_hashes[0] = self.requests["0"].block_hashes[0]
        super().add_request(request)""",
}


@pytest.mark.peers
@pytest.mark.parametrize("check", PLANTED)
def test_a_mistake_in_vllm_is_named(audit, record_vllm, check):
    requests = [{"input_len": length, "output_len": 8, "shared_prefix_len": 0} for length in (20, 60)]
    record_vllm({"max_num_batched_tokens": 64, "max_num_seqs": 4}, requests, body=PLANTED[check])
    first = findings(audit())[0]
    expected = {"single_owner": ("0", 0), "skipped_token": ("1", 1), "prefix_content": ("1", 0)}[check]
    assert (first["check"], first["request"], first["step"]) == (check, *expected)


@pytest.mark.peers
def test_the_stale_cache_that_vllm_ships(audit, record_vllm):
    engine = {"scheduling_policy": "priority", "num_gpu_blocks_override": 12, "max_model_len": 176}
    engine |= {"max_num_batched_tokens": 64, "max_num_seqs": 4, "long_prefill_token_threshold": 48}
    requests = [
        {"input_len": 170, "output_len": 4, "priority": 1},
        {"input_len": 16, "output_len": 4, "priority": 0, "arrival_s": 1e-4},
    ]
    record_vllm(engine, requests)
    first = findings(audit())[0]
    assert (first["check"], first["request"]) == ("skipped_token", "0")
    assert re.search("was preempted at step.* position 144.* position 112", first["message"])
