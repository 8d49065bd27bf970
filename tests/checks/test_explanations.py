"""What the checks say about a wrong read or a stall, and healthy batches about which they say nothing."""

import dataclasses
from types import SimpleNamespace

import pytest
from conftest import listed
from planting import first_finding, simple_with

import sim
from sim.checks.schedule import ScheduleCheck
from sim.checks.slots import SlotHistory, SlotWrite
from sim.core.records import Batch, Chunk, Step, StepOutput, Usage
from sim.core.settings import EngineSettings
from sim.faults.catalogue import FAULTS
from sim.workload.spec import RequestSpec

SETTINGS = EngineSettings(4, 12, 8, 64, 0, 0, True, rules="vllm", draft_model=False)


class Script:
    """Batches written by hand, for requests of 17 tokens that share their first 12. Blocks hold 4."""

    def __init__(self, input_len=17, **settings):
        self.findings = []
        specs = [RequestSpec(n, 0, input_len, 9, shared_prefix_len=12) for n in range(3)]
        specs.append(RequestSpec(3, 0, 8, 9))  # shares nothing
        self._check = ScheduleCheck(
            dataclasses.replace(SETTINGS, **settings), specs.__getitem__, lambda _, v: self.findings.append(v), False
        )
        self._in_flight = []
        self._steps = 0
        for spec in specs:
            self._check.on_add(spec.id)

    def launch(self, prefills=(), decodes=(), preempted=()):
        batch = Batch(tuple(prefills), tuple(decodes), preempted=tuple(preempted))
        self._check.on_schedule(self._steps + len(self._in_flight), batch, Usage(0, 0, 0))
        self._in_flight.append(batch)

    def land(self, finished=()):
        """Every draft is rejected."""
        batch = self._in_flight.pop(0)
        output = StepOutput({c.request: (0,) for c in batch.prefills + batch.decodes if c.samples}, {})
        self._check.on_step(Step(0, self._steps, batch, None, output, None, None, finished, 0, 0, 0, [1], 0, ()))
        self._steps += 1

    def step(self, *prefills, decodes=(), preempted=(), finished=()):
        self.launch(prefills, decodes, preempted)
        self.land(finished)


def chunk(request, start, rows, table, samples=True, drafts=0, unverified=0):
    return Chunk(request, request, start, rows, (tuple(table),), samples, drafts, unverified)


@pytest.mark.parametrize("reader", [0, 1])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_hit_on_a_chunk_that_a_preemption_took_back(reader, used_before):
    script = Script()
    script.step(chunk(3, 0, 8, [2, 5] if used_before else [6, 5]), finished=[3])
    script.step(chunk(0, 0, 8, [0, 1], samples=False))
    script.step(chunk(2, 0, 4, [7], samples=False), preempted=[0])
    script.step(chunk(reader, 12, 5, [0, 1, 2, 3, 4]))
    ((check, request, message),) = script.findings
    assert (check, request) == ("skipped_token", reader)
    assert ("it" if reader == 0 else "prefix of request 0, which") + " was preempted at step 2 with 8 tokens" in message
    assert "no step computed positions 8 to 11 in block 2" in message
    assert ("Request 3 last wrote that block at step 0" if used_before else "never written") in message


def test_a_hit_on_a_rejected_draft():
    script = Script(input_len=14, num_speculative_tokens=1)
    script.step(chunk(0, 0, 14, range(4)))
    script.step(decodes=[chunk(0, 14, 2, range(4), drafts=1)])
    script.step(chunk(3, 0, 8, [8, 9]), preempted=[0])
    script.step(chunk(0, 12, 4, [0, 1, 2, 5]))
    script.step(decodes=[chunk(3, 8, 1, [8, 9, 10])], preempted=[0])
    assert script.findings == []
    script.step(chunk(0, 16, 1, range(5)))
    assert "no step computed position 15 in block 3" in script.findings[0].message
    assert "preempted at step 2 with 15 tokens computed" in script.findings[0].message


def test_a_cache_entry_outlives_the_reuse_of_its_block():
    script = Script()
    script.step(chunk(0, 0, 17, range(5)), finished=[0])
    script.step(chunk(3, 0, 8, [0, 9]), finished=[3])
    script.step(chunk(1, 12, 5, range(5)), finished=[1])
    script.step(chunk(2, 12, 5, range(5)))
    assert [finding.check for finding in script.findings] == ["prefix_content"] * 2
    assert (
        "Request 3 last wrote that block at step 1, for its positions 0 to 3. Then request 3 finished at step 1 and "
        "the block was freed or cached, request 1 held it until it finished at step 2, request 2 took it as cached "
        "at step 3"
    ) in script.findings[1].message


@pytest.mark.parametrize(("preempted", "words"), [([], "no batch listed request 0"), ([0], "still ran in that step")])
def test_a_block_is_given_away_while_its_request_runs(preempted, words):
    script = Script()
    script.step(chunk(0, 0, 8, [0, 1], samples=False))
    script.step(chunk(0, 8, 4, [0, 1, 2], samples=False), preempted=preempted)
    script.step(chunk(3, 0, 8, [1, 8]))
    script.step(chunk(0, 12, 5, range(5)))
    ((check, request, message),) = script.findings
    assert (check, request) == ("single_owner", 0) and words in message
    assert "request 3 wrote block 1 at step 2" in message


def hit_in_the_same_step(script):
    script.step(chunk(1, 12, 5, [0, 1, 2, 5, 6]), chunk(0, 0, 17, range(5)), chunk(2, 12, 5, [0, 1, 2, 7, 8]))


def hit_on_a_step_in_flight(script):
    script.launch([chunk(0, 0, 17, range(5))])
    script.launch([chunk(1, 12, 5, [0, 1, 2, 5, 6])], [chunk(0, 17, 1, range(5))])


def duplicate_cached_blocks(script):
    script.step(chunk(0, 0, 17, range(5)), chunk(1, 0, 17, range(5, 10)), finished=[0])
    script.step(chunk(2, 12, 5, [0, 6, 2, 3, 4]), decodes=[chunk(1, 17, 1, range(5, 10))])


def duplicates_merged_later(script):
    script.step(chunk(0, 0, 17, range(5)), chunk(1, 0, 17, range(5, 10)))
    script.step(chunk(3, 0, 8, [5, 6]))
    script.step(decodes=[chunk(0, 17, 1, range(5)), chunk(1, 17, 1, [0, 1, 2, 8, 9])])


def padded_admission(script):
    script.step(chunk(0, 0, 13, range(4)))
    script.launch([chunk(1, 12, 3, [0, 1, 2, 5], drafts=2)], [chunk(0, 13, 3, range(4), drafts=2)])
    script.launch([], [chunk(1, 15, 3, [0, 1, 2, 5, 6], drafts=2, unverified=2)])
    script.land()
    script.land()
    script.step(decodes=[chunk(1, 14, 3, [0, 1, 2, 5, 6], drafts=2)])


def clipped_drafts(script):
    script.step(chunk(0, 0, 17, range(5)))
    script.step(decodes=[chunk(0, 17, 2, range(5), drafts=1)])
    script.step(decodes=[chunk(0, 18, 1, range(5))])


def decoders_sit_out(script):
    script.step(chunk(0, 0, 17, range(5)))
    script.step(decodes=[chunk(0, 17, 1, range(5))])
    script.step(chunk(1, 12, 5, [0, 1, 2, 5, 6]))
    script.step(chunk(3, 0, 8, [7, 8]))
    script.step(decodes=[chunk(0, 18, 1, range(5)), chunk(1, 17, 1, [0, 1, 2, 5, 6]), chunk(3, 8, 1, [7, 8, 9])])


def preempted_and_admitted_in_one_batch(script):
    script.step(chunk(0, 0, 8, [0, 1], samples=False))
    script.step(chunk(0, 8, 9, range(5)), preempted=[0])
    script.step(decodes=[chunk(0, 17, 1, range(5))])


HEALTHY = {
    hit_in_the_same_step: {},
    hit_on_a_step_in_flight: {},
    duplicate_cached_blocks: {},
    duplicates_merged_later: {},
    padded_admission: {"input_len": 13, "num_speculative_tokens": 2},
    clipped_drafts: {"num_speculative_tokens": 3, "lookahead_slots": 3, "max_model_len": 20},
    decoders_sit_out: {"rules": "sglang"},
    preempted_and_admitted_in_one_batch: {},
}


@pytest.mark.parametrize("play", HEALTHY)
def test_healthy_batches_give_no_finding(play):
    script = Script(**HEALTHY[play])
    play(script)
    assert script.findings == []


NEVER_PREEMPTS = ("while index in self.slots and", "while False and")
NEVER_DECODES = (
    "            is_new =",
    "            if seq.generated:\n                continue\n            is_new =",
)
STALLS = {
    "blocks": (
        NEVER_PREEMPTS,
        {"num_gpu_blocks_override": 4},
        "request 0 was left running after 3 of its 9 output tokens, and waits for blocks: it needs 1 more to hold 17 "
        "tokens, with 0 free; of the other 4, request 0 holds 2, request 1 holds 2",
    ),
    "a slot": (
        NEVER_DECODES,
        {"max_num_seqs": 1},
        "the scheduler passes over its decode. Also, request 1 was never scheduled, and waits for a slot: they are "
        "held by request 0",
    ),
    "the head of the queue": (("if budget == 0 or", "if True or"), {}, "so it may wait behind request 0"),
}


@pytest.mark.parametrize("name", STALLS)
def test_a_stall_says_who_waits_for_what(name):
    change, engine, words = STALLS[name]
    first = first_finding(
        {"mode": "timing", "engine": simple_with(*change, **engine), "workload": listed((14, 9), (14, 9))}
    )
    assert first["check"] == "progress" and words in first["message"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("draft_blocks_leak", "no running request holds the other"),
        ("encoder_cache_starves", "room in the encoder cache"),
    ],
)
def test_a_stall_of_the_built_in_scheduler(fault, words):
    findings = sim.run(FAULTS[fault].scenario, {"mode": "timing"}).summary["engine_findings"]
    assert words in next(finding["message"] for finding in findings if finding["check"] == "progress")


def test_a_count_that_outlives_a_preemption_is_named():
    script = Script()
    script.launch([Chunk(0, 0, 0, 8, ((1, 2),), samples=False)])
    script.land()
    script.launch([Chunk(3, 0, 0, 7, ((1, 2),), samples=False)], preempted=[0])
    script.land()
    script.launch([Chunk(0, 0, 8, 4, ((1, 2, 3),), samples=False)], preempted=[3])
    script.land()
    assert "may have outlived the preemption" in script.findings[0].message


def test_a_block_that_its_owner_kept_is_not_said_to_be_given_again():
    """Request 1 holds block 0 from step 0. Request 0 writes it at step 2, through a table that is wrong."""
    own, wrong = (SimpleNamespace(request=request, start=0, block_tables=[(0,)]) for request in (1, 0))
    forward = SimpleNamespace(replica=0, stage="base", step=2, order=2, depth=0)
    steps = [
        SimpleNamespace(
            replica=0, number=n, finished=(), batch=SimpleNamespace(preempted=(), prefills=chunks, decodes=[])
        )
        for n, chunks in enumerate([[own], [own], [wrong, own]])
    ]
    history = SlotHistory(forward, [], steps, 4, None)
    assert history.since(SlotWrite(2, 0, 0), 0) == ["request 1 still held the block, which it got at step 0"]


def test_a_block_lost_in_the_step_that_gave_it_is_not_called_uncomputed():
    script = Script()
    script.step(chunk(0, 0, 4, [0], samples=False), chunk(3, 0, 4, [0], samples=False))
    script.step(chunk(0, 4, 4, [0, 1], samples=False))
    assert script.findings and {finding.check for finding in script.findings} == {"single_owner"}
