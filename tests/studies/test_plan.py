"""What a plan answers, held against plain runs. No test here depends on the values of step times."""

import csv
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import write

import sim
from sim.results.slowdown import Slowdown
from sim.scenario.loading import given_keys
from sim.studies.parallel.replays import Replay
from sim.studies.parallel.tasks import Probe, Task, run_task
from sim.studies.planning import judging
from sim.studies.planning.choices import Choice, Setting
from sim.workload.build import Requests
from sim.workload.spec import RequestSpec

SMALL = {"mode": "timing", "engine": {"scheduler": "vllm", "max_num_seqs": 8}}
ONE_REPLICA = {"search": {"cluster.replicas": [1]}}


@pytest.fixture
def plan(cli):
    def run(scenario, *flags):
        done = cli("plan", write("s.yaml", scenario), "--out", "plan", "--force", "--no-dashboard", "--jobs", 1, *flags)
        assert done.status == 0, done.err
        run.out = " ".join(done.out.split())
        run.err = done.err
        return json.loads(Path("plan/summary.json").read_text())

    return run


def alone(scenario, prompt, output=1):
    return sim.run(scenario, {"workload": {"requests": [{"input_len": prompt, "output_len": output}]}}).summary


def test_it_meets_only_if_the_bad_end_of_the_interval_does(plan):
    scenario = SMALL | {"workload": {"num_prompts": 12, "max_concurrency": 2}, "plan": ONE_REPLICA}
    run = sim.run(scenario)
    slowest = max(row["tpot_ms"] for row in run.requests)
    bad_end = run.summary["prediction_interval"]["mean_tpot_ms"][1] / run.summary["mean_tpot_ms"]
    assert plan(scenario | {"slo": {"tpot_ms": slowest * bad_end * 1.001}})["answer"] == "meets"

    margin = (1 + bad_end) / 2
    unsure = plan(scenario | {"slo": {"tpot_ms": slowest * margin, "ttft_ms": 1e5}})
    assert (unsure["answer"], unsure["verdict"]) == ("may meet", "within the model's error")
    (threshold,) = unsure["to_measure"]
    assert threshold["predicted"] == sim.run("plan/benchmark.yaml").summary["mean_tpot_ms"]
    assert threshold["at_most"] / threshold["predicted"] == pytest.approx(margin, rel=1e-3)
    assert (
        "MAY MEET" in plan.out
        and "run benchmark.sh" in plan.out
        and "mean TPOT on 256-token prompts is at most" in plan.out
    )
    assert "of requests meet it" in unsure["doubt"] and unsure["long_benchmark"] is None
    assert "Planning: 50/100" in plan.err and "Planning: 100/100" in plan.err


def test_the_advice_to_calibrate_can_be_followed(plan, cli):
    scenario = SMALL | {"workload": {"num_prompts": 16, "max_concurrency": 2}, "plan": ONE_REPLICA}
    run = sim.run(scenario)
    plan(scenario | {"slo": {"tpot_ms": 1.001 * max(row["tpot_ms"] for row in run.requests)}})
    figures = ("completed", "total_input_tokens", "total_output_tokens", "mean_ttft_ms", "mean_tpot_ms")
    write("RESULT.json", json.dumps({name: run.summary[name] for name in figures} | {"max_concurrency": 2}))
    advice = re.search(r"mixstep (calibrate [^,]+),", plan.out)[1].replace("benchmark.yaml", "plan/benchmark.yaml")
    assert cli(*advice.split(), "--jobs", 1).status == 0
    assert plan(scenario | {"slo": {"tpot_ms": 1000}, "profile": "profile.yaml"})["answer"] == "meets"


def test_a_safe_choice_is_offered_beside_one_that_may_meet(plan):
    scenario = SMALL | {"workload": {"num_prompts": 4, "input_len": 4000, "output_len": 2}}
    scenario["plan"] = {"search": {"cluster.replicas": [2, 4]}}
    two = sim.run(scenario, {"cluster.replicas": 2})
    found = plan(scenario | {"slo": {"ttft_ms": 1.001 * max(row["ttft_ms"] for row in two.requests)}})
    four = sim.run(scenario, {"cluster.replicas": 4}).summary
    is_safe = four["prediction_interval"]["mean_ttft_ms"][1] <= found["slo"]["ttft_ms"]
    assert (found["answer"], found["proposed"]["cards"]) == ("may meet", 2)
    assert (found["safe"] and found["safe"]["cards"]) == (4 if is_safe else None)


def test_a_doubt_about_long_prompts_gets_a_benchmark_of_its_own(plan):
    prompts = [200] * 18 + [30_000] * 2
    requests = [{"input_len": prompt, "output_len": 4, "arrival_s": 20 * at} for at, prompt in enumerate(prompts)]
    scenario = SMALL | {"workload": {"requests": requests}, "plan": ONE_REPLICA}
    longest_ms = max(row["ttft_ms"] for row in sim.run(scenario).requests)
    found = plan(scenario | {"slo": {"ttft_ms": 1.02 * longest_ms}})
    usual, long = found["to_measure"]
    assert (found["answer"], usual["input_len"], long["input_len"]) == ("may meet", 200, 30_000)
    assert long["at_most"] == pytest.approx(found["slo"]["ttft_ms"], rel=0.01)
    assert "--random-input-len 30000 " in found["long_benchmark"] and "--max-concurrency 1 " in found["long_benchmark"]
    assert Path("plan/benchmark.sh").read_text().splitlines()[1::2] == [found["benchmark"], found["long_benchmark"]]


def test_a_rate_that_a_slower_engine_could_not_sustain_only_may_meet(plan):
    scenario = SMALL | {"workload": {"num_prompts": 30, "request_rate": 1}, "slo": {"ttft_ms": 1e6}}
    scenario["plan"] = ONE_REPLICA
    capacity = plan(scenario)["proposed"]["highest_load"]["capacity"]
    found = plan(scenario, "--set", f"workload.request_rate={capacity / 1.01}")
    (threshold,) = found["to_measure"]
    assert found["answer"] == "may meet" and "the queue would grow" in plan.out
    assert threshold["at_most"] / threshold["predicted"] == pytest.approx(1.01)


def test_it_says_what_the_engine_would_refuse_and_which_requests_it_rejects(plan):
    requests = [{"input_len": prompt, "output_len": 2, "arrival_s": at} for at, prompt in enumerate([50] * 9 + [9000])]
    scenario = {"engine": {"max_num_seqs": 1024, "max_model_len": 8192}, "workload": {"requests": requests}}
    found = plan(scenario | {"slo": {"ttft_ms": 9000, "attainment": 0.9}, "plan": ONE_REPLICA})
    assert "--max-num-seqs 512 " in found["launch"] and sum(found["proposed"]["rejections"].values()) == 1
    assert "Today, FastDeploy would refuse to start: max_num_seqs is 1,024" in plan.out
    assert "Requests that it rejects: 1, each because" in plan.out


def test_three_seeds_at_exactly_the_target_meet_it(monkeypatch):
    run = {"summary": {"slo_attainment": 0.99}, "slo": {"requests": 600, "missed": [0] * 6}}
    monkeypatch.setattr(judging, "fresh_outcomes", lambda *_: [run] * 3)
    assert sum([0.99] * 3) / 3 < 0.99
    assert judging.Judge(SimpleNamespace(target=0.99)).holds_on_fresh_seeds(None)
    assert not judging.Judge(SimpleNamespace(target=0.9901)).holds_on_fresh_seeds(None)


def test_prompts_that_miss_even_alone_are_named(plan):
    prompts = [200] * 10 + [20_000, 30_000]
    requests = [{"input_len": prompt, "output_len": 4, "arrival_s": at} for at, prompt in enumerate(prompts)]
    scenario = SMALL | {"workload": {"requests": requests}, "plan": {"search": {"cluster.replicas": [1, 8]}}}
    found = plan(scenario | {"slo": {"ttft_ms": 0.9 * alone(SMALL, 20_000)["mean_ttft_ms"]}})
    expected = {"requests": 2, "shortest_prompt": 20_000, "longest_prompt": 30_000, "bound": "ttft_ms"}
    assert found["proposed"] is None and found["nearest"]["missed_alone"] == expected
    assert "even alone on an idle replica, with prompts of 20,000 to 30,000 tokens" in plan.out
    assert "More replicas cannot help" in plan.out and "held back" not in plan.out


def test_a_long_prompt_that_is_cached_does_not_rule_a_layout_out(plan):
    requests = [
        {"input_len": 30_000, "output_len": 2, "shared_prefix_len": 29_900, "arrival_s": 9 * n} for n in range(9)
    ]
    slo = {"ttft_ms": 0.5 * alone(SMALL, 30_000)["mean_ttft_ms"], "attainment": 0.8}
    search = {"search": {"engine.max_num_seqs": [4]}}
    assert plan(SMALL | {"workload": {"requests": requests}, "slo": slo, "plan": search})["proposed"]["cards"] == 1


def test_the_highest_load_is_sustained_however_short_the_workload(plan):
    scenario = SMALL | {"workload": {"num_prompts": 30, "request_rate": 1}, "slo": {"ttft_ms": 60_000}}
    found = plan(scenario | {"plan": ONE_REPLICA})["proposed"]["highest_load"]
    saturated = sim.run(scenario, {"workload": {"num_prompts": 2000}}).summary["request_throughput"]
    assert found["capacity"] == pytest.approx(saturated, rel=0.03) and found["limited_by"] == "capacity"
    at_it, above = (
        sim.run(scenario, {"workload": {"num_prompts": 3000, "request_rate": factor * found["load"]}}).summary
        for factor in (1, 1.25)
    )
    assert not at_it["overloaded"] and above["overloaded"]


def test_a_choice_that_meets_only_because_the_workload_ends_is_passed_over(plan):
    one = sim.run(SMALL, {"workload": {"num_prompts": 500}}).summary["request_throughput"]
    scenario = SMALL | {"workload": {"num_prompts": 30, "request_rate": 1.5 * one}, "slo": {"ttft_ms": 60_000}}
    assert sim.run(scenario).summary["slo_attainment"] == 1
    found = plan(scenario | {"plan": {"search": {"cluster.replicas": [1, 2]}}})
    assert found["proposed"]["cards"] == 2 and found["not_sustained"] == [{"cluster.replicas": 1}]
    assert found["today"]["answer"] == "misses" and "only because the workload ends" in found["today"]["why"]


def test_costs_and_the_frontier(plan):
    scenario = SMALL | {"workload": {"num_prompts": 40, "request_rate": 2}, "slo": {"ttft_ms": 9000}}
    search = {"engine.tensor_parallel_size": [1, 2], "cluster.replicas": [2]}
    found = plan(scenario | {"plan": {"search": search, "prices": {"h100": 3}}})
    run = sim.run("plan/scenario.yaml").summary
    dollars = 3 * run["cards"] * run["duration"] / 3600
    tokens = run["total_output_tokens"]
    assert found["proposed"]["cost_per_million_output_tokens"] == pytest.approx(1e6 * dollars / tokens)
    tokens += run["total_input_tokens"]
    assert found["proposed"]["cost_per_million_tokens"] == pytest.approx(1e6 * dollars / tokens)

    points = found["frontier"]
    assert {point["layout"] for point in points} == {"TP1", "TP2"}
    for point in points:
        better = (all(p[key] > point[key] for key in ("speed_per_user", "throughput_per_card")) for p in points)
        assert not (point["on_frontier"] and any(better))
    assert all(max(points, key=lambda p: p[key])["on_frontier"] for key in ("speed_per_user", "throughput_per_card"))
    busiest = max((point for point in points if point["layout"] == "TP2"), key=lambda point: point["clients"])
    long = {"workload": {"num_prompts": 400, "max_concurrency": busiest["clients"], "output_len": [58, 70]}}
    steady = sim.run(scenario, busiest["settings"] | long).summary
    assert busiest["throughput_per_card"] == pytest.approx(steady["output_throughput"] / 2, rel=0.05)
    assert busiest["speed_per_user"] == pytest.approx(1e3 / steady["mean_tpot_ms"], rel=0.05)
    rows = list(csv.DictReader(Path("plan/frontier.csv").read_text().splitlines()))
    assert [float(row["speed_per_user"]) for row in rows] == [point["speed_per_user"] for point in points]
    assert "Tokens/s per GPU" in plan.out


@pytest.mark.parametrize(
    "keys",
    [
        {"engine.pipeline_parallel_size": 2, "engine.tensor_parallel_size": 2, "cluster.replicas": 3},
        {"cluster.prefill_replicas": 2, "cluster.prefill": {"tensor_parallel_size": 4, "hardware": "h200"}},
        {"cluster.prefill_replicas": 1, "cluster.prefill": {"file": "vllm serve Llama-3.1-8B -tp 2 -pp 2"}},
        {"engine": {"file": "python -m sglang.launch_server --model-path Qwen/Qwen3-30B-A3B --tp 2 --ep 2 --dp 3"}},
    ],
)
def test_a_choice_counts_the_gpus_that_a_run_has(keys):
    scenario = sim.load(None, {"mode": "timing", "engine.scheduler": "vllm", "workload.num_prompts": 1} | keys)
    prices = {"h100": 2.0, "h200": 5.0}
    choice = Choice(Setting(given_keys(scenario), {}, scenario.cluster.prefill_replicas > 0), {}, prices)
    run = sim.run(scenario).summary
    assert choice.gpus == run["cards"] > 2
    assert choice.price == sum(prices[replica["hardware"]] * replica["cards"] for replica in run["replicas"])


def test_a_choice_is_priced_on_the_card_that_its_deployment_file_asks_for():
    container = {"image": "vllm/vllm-openai", "args": ["--model", "Qwen/Qwen3-8B", "-tp", "2"]}
    pod = {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H200"}, "containers": [container]}
    manifest = write(
        "m.yaml", {"kind": "Deployment", "apiVersion": "apps/v1", "spec": {"replicas": 3, "template": {"spec": pod}}}
    )
    setting = Setting(given_keys(sim.load(None, {"engine.file": manifest})), {}, is_split=False)
    assert Choice(setting, {}, {"h100": 2.0, "h200": 5.0}).price == 3 * 2 * 5


def test_without_a_search_it_finds_a_layout_that_fits(plan):
    scenario = SMALL | {"model": "Llama-3.1-70B", "workload": {"num_prompts": 8, "max_concurrency": 2}}
    found = plan(scenario | {"slo": {"tpot_ms": 1000}, "plan": {"max_gpus": 4}})
    rows = sim.sweep(scenario, {"sweep.grid": {"engine.tensor_parallel_size": [1, 2, 4]}}, jobs=1)
    assert "To make it fit" in found["today"]["why"]
    assert found["proposed"]["cards"] <= min(row["cards"] for row in rows if row["status"] == "ok")
    assert sim.run("plan/scenario.yaml").summary["cards"] == found["proposed"]["cards"]


def test_without_a_search_it_splits_prefill_off_when_only_that_meets_the_slo(plan):
    requests = [{"input_len": 16_000, "output_len": 60, "arrival_s": 0}] * 4
    scenario = SMALL | {"model": "Qwen2.5-7B-Instruct", "workload": {"requests": requests}}
    split = sim.run(scenario, {"cluster.prefill_replicas": 1})
    scenario["slo"] = {"tpot_ms": 1.01 * max(row["tpot_ms"] for row in split.requests)}
    for together in ({"cluster.replicas": 2}, {"engine.tensor_parallel_size": 2}):
        assert sim.run(scenario, together).summary["slo_attainment"] < 0.99
    found = plan(scenario | {"plan": {"max_gpus": 2}})
    assert found["proposed"]["layout"] == "1 x TP1 prefill + 1 x TP1 decode"
    assert [command["role"] for command in found["commands"]] == ["prefill", "decode", "router"]
    assert all(command["line"] in Path("plan/launch.sh").read_text() for command in found["commands"])
    assert "kv_producer" in Path("plan/prefill_engine.yaml").read_text()
    benchmark = sim.run("plan/benchmark.yaml").summary
    assert {replica["role"] for replica in benchmark["replicas"]} == {"prefill", "decode"}
    assert f"mean TTFT {benchmark['mean_ttft_ms']:,.0f} ms" in found["benchmark_note"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"engine": {"file": "vllm serve /models/Mystery-9B -tp 8"}}, "Mystery-9B"),
        ({"model": "Mystery-9B"}, "no preset or file is called 'Mystery-9B'"),
        ({"engine": {"tensor_parallel_size": 4}, "plan": {"max_gpus": 2} | ONE_REPLICA}, "plan.max_gpus"),
        ({"plan": {"search": {"cluster.replicas": [0]}}}, "plan.search: cluster.replicas"),
        ({"plan": {"prices": {"h200": 3}}}, "has no price for h100"),
        ({"engine": {"pipeline_parallel_size": 2}, "plan": ONE_REPLICA}, "FastDeploy has no flags for"),
        ({"engine": {"scheduler": "sglang", "kv_cache_dtype": "int8"}}, "SGLang has no int8 KV cache"),
        (
            {"model": "ERNIE-4.5-300B-A47B", "hardware": "h800", "plan": ONE_REPLICA}
            | {"engine": {"quantization": "wint4", "data_parallel_size": 8}},
            "To make it fit, use expert parallelism",
        ),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(cli, keys, words):
    done = cli("plan", write("s.yaml", {"slo": {"ttft_ms": 1000}} | keys), "--jobs", 1)
    assert done.status == 2 and words in done.err and "set engine.quantization" not in done.err


def test_a_run_is_stopped_early_only_if_it_would_miss():
    workload = {"num_prompts": 100, "request_rate": 40, "shared_prefix_len": 64}  # so not fast-forwarded whole
    scenario = SMALL | {"workload": workload}
    ttfts = sorted(row["ttft_ms"] for row in sim.run(scenario).requests)
    for missing in (0, 5, 6, 60):
        slo = {"slo": {"ttft_ms": ttfts[99 - missing], "attainment": 0.95}}
        outcome = run_task(Task(scenario | slo, {}, probe=Probe(stop_at=Slowdown())))
        assert ("stopped_at" in outcome) == (missing > 5)


def test_a_replay_shares_prefixes_only_within_one_pass():
    specs = [RequestSpec(n, 10 * n, 32, 1, hash_ids=(7, n), hash_block_size=16) for n in range(3)]
    replayed = Replay(6)(Requests(specs, None)).specs
    assert [spec.arrival_ns for spec in replayed] == [0, 10, 20, 30, 40, 50]
    first_blocks = [spec.hash_ids[0] for spec in replayed]
    assert first_blocks[:3] == [7] * 3 and len(set(first_blocks[3:])) == 1 and first_blocks[3] != 7


def test_prefix_aware_spreads_requests_that_share_only_a_first_block():
    workload = {"num_prompts": 200, "request_rate": 50, "input_len": 4000, "shared_prefix_len": 64}
    used = {}
    for router in ("least_loaded", "prefix_aware"):
        summary = sim.run(SMALL, {"workload": workload, "cluster": {"replicas": 64, "router": router}}).summary
        used[router] = sum(replica["completed"] > 0 for replica in summary["replicas"])
    assert used["prefix_aware"] >= 0.9 * used["least_loaded"] > 10


def test_prefix_aware_follows_a_long_prefix_to_a_busier_replica():
    def turn(name, at):
        return {"input_len": 4096, "output_len": 500, "hash_ids": [name] * 8, "arrival_s": at}

    requests = [turn(1, 0), turn(2, 0.01), turn(2, 0.5), turn(1, 0.6)]
    result = sim.run(SMALL, {"workload.requests": requests, "cluster": {"replicas": 3, "router": "prefix_aware"}})
    assert [row["replica"] for row in result.requests] == [0, 1, 1, 0]


@pytest.mark.slow
def test_on_real_conversations_it_finds_the_fewest_replicas_with_either_router(plan, data):
    scenario = {"mode": "timing", "model": "Qwen3-30B-A3B", "hardware": "h200", "engine": {"scheduler": "vllm"}}
    scenario["workload"] = {"trace": str(data / "traces/mooncake_conversation.jsonl"), "limit": 300}
    roomy = sim.run(scenario, {"cluster": {"replicas": 6, "router": "least_loaded"}}).summary
    scenario["slo"] = {"ttft_ms": 1.2 * roomy["p99_ttft_ms"], "tpot_ms": 1.2 * roomy["p99_tpot_ms"]}
    counts = {"cluster.replicas": list(range(1, 11))}
    needed = {}
    for router in ("least_loaded", "prefix_aware"):
        routed = scenario | {"cluster": {"router": router}}
        rows = sim.sweep(routed, {"sweep.grid": counts}, jobs=1)
        needed[router] = plan(routed | {"plan": {"search": counts}})["proposed"]["cards"]
        assert needed[router] == min(row["cards"] for row in rows if row["slo_attainment"] >= 0.99)
    assert needed["prefix_aware"] <= needed["least_loaded"] + 1


@pytest.mark.slow
def test_a_deployment_that_was_measured_to_miss_is_not_said_to_meet(plan, data):
    """Its measured mean TPOT is 7.44 ms."""
    scenario = {"model": str(data / "models/checkpoints/gpt-oss-120b"), "hardware": "h100", "slo": {"tpot_ms": 7.2}}
    scenario["engine"] = {"scheduler": "vllm", "tensor_parallel_size": 2, "enable_prefix_caching": False}
    scenario["workload"] = {
        "num_prompts": 80,
        "max_concurrency": 8,
        "input_len": [6553, 8192],
        "output_len": [819, 1024],
    }
    found = plan(scenario | {"plan": ONE_REPLICA})
    assert "meets" not in (found["answer"], found["verdict"], found["today"]["answer"])


@pytest.mark.slow
def test_the_model_of_a_launch_line_is_the_one_that_is_planned(plan, data):
    scenario = {"hardware": "h200", "slo": {"ttft_ms": 5000}, "plan": ONE_REPLICA}
    scenario["engine"] = {"file": "vllm serve deepseek-ai/DeepSeek-R1-0528 -tp 8 --enable-expert-parallel"}
    scenario["workload"] = {"trace": str(data / "traces/mooncake_conversation.jsonl"), "limit": 500}
    found = plan(scenario)
    assert (found["answer"], found["nearest"]["cards"]) == ("misses", 8) and found["nearest"]["slo_attainment"] < 0.9
    assert not Path("plan/launch.sh").exists()


def test_it_names_the_change_its_saving_and_a_priced_gpu_that_it_did_not_search(plan):
    scenario = SMALL | {"cluster": {"replicas": 3}, "slo": {"ttft_ms": 5000}}
    scenario["workload"] = {"num_prompts": 20, "request_rate": 1, "input_len": 100, "output_len": 10}
    scenario["plan"] = {"search": {"cluster.replicas": [1, 3]}, "prices": {"h100": 2, "h200": 3}}
    assert plan(scenario)["changes"] == [{"key": "cluster.replicas", "today": 3, "proposed": 1}]
    assert (
        "4 less an hour than today, or 2,920 a month" in plan.out
        and "h200 has a price and was not searched" in plan.out
    )


def test_of_equally_cheap_choices_it_takes_the_nearest_to_today(plan):
    scenario = SMALL | {"workload": {"num_prompts": 12, "max_concurrency": 12}}
    search = {
        "engine.block_size": [32, 16],
        "engine.max_num_seqs": [8, 16],
        "engine.max_num_batched_tokens": [4096, 8192],
    }
    scenario |= {"engine": SMALL["engine"] | {"block_size": 16}, "plan": {"search": search}}
    slo = {"ttft_ms": 0.9 * sim.run(scenario).summary["p99_ttft_ms"]}
    assert plan(scenario | {"slo": slo})["changes"] == [{"key": "engine.max_num_seqs", "today": 8, "proposed": 16}]


def test_a_run_and_a_plan_agree_on_the_bad_end(plan, cli):
    scenario = SMALL | {"workload": {"num_prompts": 12, "max_concurrency": 2}, "plan": ONE_REPLICA}
    slowest = max(row["tpot_ms"] for row in sim.run(scenario).requests)
    proposed = plan(scenario | {"slo": {"tpot_ms": 1.001 * slowest}})["proposed"]
    run = cli("run", "plan/scenario.yaml", "--out", "run", "--json").json
    assert run["slo_attainment_interval"] == proposed["slo_attainment_interval"] == [0, 1]
    assert "SLO MAY BE MET: 100.0% of requests meet it as predicted, but 0.0%" in Path("run/dashboard.html").read_text()


def test_the_first_curve_is_the_proposals_when_a_safe_choice_costs_the_same(plan):
    scenario = SMALL | {"workload": {"num_prompts": 12, "max_concurrency": 12}}
    slo = {"ttft_ms": 1.01 * max(row["ttft_ms"] for row in sim.run(scenario).requests)}
    found = plan(scenario | {"slo": slo, "plan": {"search": {"engine.max_num_seqs": [8, 16]}}})
    assert (found["today"]["answer"], found["answer"]) == ("may meet", "meets")
    assert found["frontier"][0]["settings"] == {"engine.max_num_seqs": 16}
