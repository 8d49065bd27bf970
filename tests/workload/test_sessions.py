"""Sessions and aborts, from the client's side."""

import csv
from collections import Counter, defaultdict

import pytest
from conftest import mtp, write
from planting import simple_with

import sim
from sim.studies.debugging.shrink import listed_workload

TIMING = {"mode": "timing", "engine": {"scheduler": "vllm"}}


def end_s(row):
    return row["arrival_s"] + row["e2el_ms"] / 1e3


def turn(input_len, output_len, **more):
    return {"input_len": input_len, "output_len": output_len, "session": "a", **more}


def test_a_synthetic_turn_waits_and_holds_the_history():
    workload = {"num_prompts": 3, "turns": 3, "think_time_s": 2, "input_len": 100, "output_len": 40}
    result = sim.run(TIMING | {"workload": workload})
    rows = result.requests
    assert [(row["session"], row["turn"], row["input_len"]) for row in rows[3:6]] == [
        ("1", 0, 100),
        ("1", 1, 240),
        ("1", 2, 380),
    ]
    for earlier, later in zip(rows, rows[1:]):  # noqa: RUF007
        if later["turn"]:
            assert later["arrival_s"] == pytest.approx(end_s(earlier) + 2)
            assert later["cached_tokens"] == (earlier["input_len"] + 39) // 16 * 16  # the last token has no KV
    by_turn = result.summary["turns"]
    assert [entry["prefix_cache_hit_rate"] for entry in by_turn] == [0, 128 / 240, 272 / 380]
    assert by_turn[2]["mean_ttft_ms"] == pytest.approx(sum(row["ttft_ms"] for row in rows[2::3]) / 3)


@pytest.mark.parametrize("model", ["embedded", "embedded-hybrid"])
def test_a_later_turn_reads_the_real_answer(model):
    scenario = {"numerics": {"model": model}, "engine": {"block_size": 4, "speculative_config": mtp(2)}}
    opening = {"prompt": "The amber fox", "input_len": 1, "output_len": 30}
    chat = sim.run(scenario | {"workload": {"requests": [turn(**opening), turn(1, 30, prompt=" One ")]}})
    whole = f"The amber fox{chat.outputs[0]['text']} One "
    alone = sim.run(scenario | {"workload": {"requests": [opening | {"prompt": whole, "id": 1}]}})
    assert chat.passed and chat.requests[1]["cached_tokens"] == 40
    assert chat.outputs[1]["text"] == alone.outputs[0]["text"]


def test_a_turn_is_not_sent_before_its_own_time():
    rows = sim.run(
        TIMING | {"workload": {"requests": [turn(10, 5), turn(20, 5, arrival_s=9, think_time_s=1)]}}
    ).requests
    assert rows[1]["arrival_s"] == 9


@pytest.mark.parametrize(("history", "cached"), [("all", 96), ("prompt", 64), ("none", 0)])
def test_history_says_what_a_listed_turn_shares(history, cached):
    requests = [turn(64, 40), turn(120, 5, history=history)]
    assert sim.run(TIMING | {"workload": {"requests": requests}}).requests[1]["cached_tokens"] == cached


def test_a_listed_turn_too_short_for_its_history_is_refused(cli):
    done = cli(write("s.yaml", {"workload": {"requests": [turn(64, 40), turn(30, 5)]}}))
    assert done.status == 2 and "workload.requests.1" in done.err and "104 tokens" in done.err


def test_traced_turns_wait_for_their_parents():
    write(
        "t.jsonl",
        '{"chat_id": 1, "parent_chat_id": -1, "timestamp": 0, "input_length": 64, "output_length": 900}\n'
        '{"chat_id": 2, "parent_chat_id": 1, "timestamp": 1, "input_length": 96, "output_length": 9}\n'
        '{"chat_id": 3, "parent_chat_id": 1, "timestamp": 2, "input_length": 1000, "output_length": 9}\n',
    )
    parent, short, long = sim.run(TIMING | {"workload": {"trace": "t.jsonl"}}).requests
    assert short["arrival_s"] == long["arrival_s"] == pytest.approx(end_s(parent))
    assert (short["cached_tokens"], long["cached_tokens"]) == (64, 960)


def test_a_traces_delay_and_hash_ids():
    line = '{{"session_id": "a", {}, "input_length": {}, "output_length": 200, "hash_ids": {}}}\n'
    turns = [('"timestamp": 0', 1024, [1, 2]), ('"delay": 5000', 1536, [1, 2, 3]), ('"delay": 0', 2048, [1, 2, 3, 4])]
    write("t.jsonl", "".join(line.format(*entry) for entry in [*turns, ('"delay": 0', 2560, [1, 9, 8, 7, 6])]))
    rows = sim.run(TIMING | {"workload": {"trace": "t.jsonl"}}).requests
    assert rows[1]["arrival_s"] == pytest.approx(end_s(rows[0]) + 5)
    assert [row["cached_tokens"] for row in rows] == [0, 1216, 1728, 512]


def test_a_closed_loop_client_stays_with_its_session():
    workload = {"num_prompts": 2, "turns": 2, "think_time_s": 1, "max_concurrency": 1}
    rows = sim.run(TIMING | {"workload": workload}).requests
    assert rows[2]["arrival_s"] == pytest.approx(end_s(rows[1]))


def test_a_rejected_turn_ends_its_session():
    requests = [turn(10, 5), turn(20, 500), turn(10, 5, history="none")]
    result = sim.run(TIMING | {"workload": {"requests": requests}}, {"engine.max_model_len": 100})
    assert [row["status"] for row in result.requests] == ["completed", "rejected", "rejected"] and result.passed


def test_sessions_survive_a_listing_and_their_own_csv():
    scenario = TIMING | {"model": "Qwen2.5-VL-7B-Instruct"}
    workload = {"num_prompts": 4, "turns": [1, 4], "think_time_s": [0, 3], "images_per_request": [0, 1]}
    result = sim.run(scenario | {"workload": workload | {"abort_share": 0.2, "request_rate": 2}})
    assert sim.run(scenario | {"workload": listed_workload(result.scenario)}).requests == result.requests

    result = sim.run(scenario | {"workload": {"requests": [turn(9, 9, session='=a,"b'), turn(40, 9, session='=a,"b')]}})
    result.save("run", dashboard=False)
    with open("run/requests.csv") as stream:
        assert [row["session"] for row in csv.DictReader(stream)] == ["'=a,\"b"] * 2
    again = sim.run(scenario | {"workload": {"trace": "run/requests.csv"}}).requests
    assert [(row["turn"], row["cached_tokens"]) for row in again] == [(0, 0), (1, 16)]


def test_the_session_router_keeps_sessions_together():
    workload = {"num_prompts": 40, "request_rate": 2, "turns": 5, "think_time_s": [1, 9], "input_len": 500}
    scenario = TIMING | {"workload": workload, "cluster": {"replicas": 4}}
    sticky, blind = (sim.run(scenario, {"cluster.router": name}) for name in ("session_aware", "round_robin"))
    homes = defaultdict(set)
    for row in sticky.requests:
        homes[row["session"]].add(row["replica"])
    assert Counter(min(home) for home in homes.values()) == dict.fromkeys(range(4), 10)
    assert all(len(home) == 1 for home in homes.values())
    assert sticky.summary["prefix_cache_hit_rate"] > 1.5 * blind.summary["prefix_cache_hit_rate"]


def test_the_session_router_moves_sessions_off_an_overloaded_engine():
    """Every fourth session comes back, and they all began on one replica."""
    first = [turn(20, 2, session=n, arrival_s=n / 10) for n in range(160)]
    second = [turn(40, 200, session=n, arrival_s=100) for n in range(0, 160, 4)]
    cluster = {"replicas": 4, "router": "session_aware"}
    rows = sim.run(TIMING | {"cluster": cluster, "workload": {"requests": first + second}}).requests
    loads = Counter(row["replica"] for row in rows[160:])
    assert 10 < loads[0] <= 1.25 * 10 + 5 and len(loads) == 4


@pytest.mark.parametrize("changes", [{}, {"engine.speculative_config": mtp(3)}, {"workload.shared_prefix_len": 256}])
def test_abort_share_is_the_share_that_is_aborted(changes):
    workload = {"num_prompts": 1500, "request_rate": 30, "output_len": [1, 60], "abort_share": 0.3}
    result = sim.run(TIMING | {"workload": workload}, changes)
    aborted = [request for request in result.simulation.requests if request.aborted]
    assert result.summary["aborted"] == len(aborted) == pytest.approx(450, abs=45)
    assert result.summary["completed"] == 1500 - len(aborted) and not result.summary["rejected"]
    assert 0.3 < sum(0 < request.first_token_ns <= request.left_ns for request in aborted) / len(aborted) < 0.8


def test_an_abort_frees_the_slot_and_ends_the_session():
    requests = [turn(50, 5000, abort_after_s=1), turn(5100, 5), {"input_len": 50, "output_len": 5}]
    result = sim.run(TIMING | {"workload": {"requests": requests}}, {"engine.max_num_seqs": 1})
    assert [row["status"] for row in result.requests] == ["aborted", "aborted", "completed"]
    assert result.requests[0]["ttft_ms"] is None and result.summary["rejections"] == {}
    assert 1000 < result.requests[2]["ttft_ms"] < 1040


def test_only_an_abort_that_was_already_late_counts_against_the_slo():
    requests = [{"input_len": 50, "output_len": 500, "abort_after_s": after} for after in (None, 0.05, 2)]
    result = sim.run(TIMING | {"workload": {"requests": requests}, "slo": {"ttft_ms": 100}}, {"engine.max_num_seqs": 1})
    assert [row["meets_slo"] for row in result.requests] == [True, None, False]
    assert result.summary["slo_attainment"] == 0.5


def test_a_users_scheduler_is_told_of_aborts():
    workload = {"num_prompts": 12, "input_len": 30, "output_len": 40, "abort_share": 0.5}
    schedule = "    def schedule("
    abort = "    def abort(self, index):\n        {}\n        del self.sequences[index]\n\n" + schedule
    told, deaf, leaky = (
        sim.run({"engine": simple_with(schedule, methods), "workload": workload})
        for methods in (
            abort.format("index in self.slots and self.release(index)"),
            schedule,
            abort.format("self.slots.pop(index, None)"),
        )
    )
    assert told.passed and deaf.passed and told.summary["aborted"] == deaf.summary["aborted"] > 0
    lengths = [sum(len(output["token_ids"]) for output in run.outputs) for run in (told, deaf)]
    assert lengths[0] < lengths[1] == 12 * 40 and "no abort method" in deaf.summary["notes"][-1]
    assert leaky.summary["correctness"]["findings"][0]["check"] == "blocks_conserved"


def test_a_plan_for_sessions_counts_their_turns(cli):
    workload = {"num_prompts": 60, "request_rate": 6, "turns": 4, "think_time_s": 3, "input_len": 1500}
    scenario = TIMING | {"workload": workload | {"abort_share": 0.1}, "slo": {"ttft_ms": 400, "attainment": 0.9}}
    scenario |= {"cluster": {"router": "session_aware"}, "plan": {"search": {"cluster.replicas": [1, 2, 4]}}}
    plan = cli("plan", write("s.yaml", scenario), "--json", "--no-dashboard", "--jobs", 1).json
    assert plan["verdict"] != "misses" and plan["proposed"]["slo_attainment"] >= 0.9


def test_a_client_can_leave_in_the_front_end_whatever_came_before():
    requests = [{"input_len": 20, "output_len": 4, "abort_after_s": 0}] * 3
    result = sim.run(TIMING | {"workload": {"requests": requests}, "slo": {"ttft_ms": 1}})
    assert [(row["replica"], row["meets_slo"]) for row in result.requests] == [(None, None)] * 3
    assert result.summary["slo_attainment"] is None


def test_random_aborts_reach_the_engine():
    workload = {"num_prompts": 50, "request_rate": 0.2, "input_len": 1000, "output_len": 4, "abort_share": 1}
    assert {(row["status"], row["replica"]) for row in sim.run(TIMING | {"workload": workload}).requests} == {
        ("aborted", 0)
    }


@pytest.mark.parametrize(
    ("command", "workload", "words"),
    [
        ("plan", {"num_prompts": 4, "abort_share": 1}, "every request is aborted"),
        ("run", {"num_prompts": 1, "turns": 100, "think_time_s": 3e8}, "think_time_s"),
    ],
)
def test_workloads_that_give_no_answer_are_refused(cli, command, workload, words):
    done = cli(
        command, write("s.yaml", TIMING | {"workload": workload, "slo": {"ttft_ms": 500}, "plan": {"max_gpus": 1}})
    )
    assert done.status == 2 and words in done.err
