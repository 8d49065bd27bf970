import csv
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import CONFIGS, mtp, write
from scipy import stats
from servers import dask_cluster, wait_for

import sim
from sim.scenario.loading import files_named
from sim.studies.parallel.tasks import Task, run_task
from sim.studies.parallel.workers import Workers

SWEEP = [sys.executable, "-m", "sim", "sweep", "s.yaml", "--no-dashboard", "--out"]


def stored(folder):
    path = Path(folder, "runs.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


@pytest.fixture
def scenario():
    write("t.csv", "input_len,output_len\n" + "".join(f"{50 + n % 400},{20 + n % 90}\n" for n in range(1500)))
    grid = {"engine.max_num_seqs": [4, 16, 64], "model": ["Llama-3.1-8B", "Qwen3-8B", "Llama-3.1-70B"]}
    return write(
        "s.yaml",
        {"mode": "timing", "workload": {"trace": "t.csv", "request_rate": 20}, "sweep": {"grid": grid, "seeds": 3}},
    )


@pytest.fixture
def dask():
    with dask_cluster() as address_and_worker:
        yield address_and_worker


@pytest.mark.slow
def test_one_job_two_jobs_and_a_cluster_that_loses_a_worker_agree(cli, scenario, dask):
    address, worker = dask
    for jobs in (1, 2):
        assert cli("sweep", scenario, "--out", jobs, "--jobs", jobs).status == 0
    with subprocess.Popen([*SWEEP, "remote", "--cluster", address]) as remote:
        wait_for(lambda: stored("remote") >= 3)
        worker.kill()
        assert stored("remote") < 27 and remote.wait(240) == 0
    assert (
        Path("1/results.csv").read_bytes()
        == Path("2/results.csv").read_bytes()
        == Path("remote/results.csv").read_bytes()
    )

    task = Task({"mode": "timing", "workload": {"trace": str(Path("t.csv").resolve())}}, {})
    expected = run_task(task)["summary"]
    write("m.csv", "model,input_len,output_len,concurrency,tpot_ms\nQwen3-8B,64,8,2,9\nno-such-model,64,8,2,9\n")
    here, there = (cli("validate", scenario, "m.csv", "--json", *flags).json for flags in ([], ["--cluster", address]))
    assert here["rows"] == there["rows"] and [row["predicted"] is None for row in there["rows"]] == [False, True]
    for flags, status in ((["--runs", 45], 0), (["--set", "faults=missing_qkv_offset"], 1)):
        fuzz = ["fuzz", *flags, "--json", "--out", "fuzz", "--force", "--no-dashboard"]
        here, there = cli(*fuzz), cli(*fuzz, "--cluster", address)
        assert here.status == there.status == status and here.json == there.json
    with Workers(cluster=address, files=files_named(sim.load(scenario))) as workers:
        Path("t.csv").unlink()  # so the worker can only use the copy that it was sent
        assert workers.run([task])[0]["summary"] == expected


def test_a_killed_sweep_resumes_and_a_changed_one_does_not(cli, scenario):
    with subprocess.Popen([*SWEEP, "out", "--jobs", "2"]) as process:
        wait_for(lambda: stored("out") >= 5)
        process.kill()
    kept = stored("out")
    with open("out/runs.jsonl", "a") as stream:
        stream.write('{"run": 26, "summ')
    assert kept < 27 and f"{kept} of 27" in cli("sweep", scenario, "--out", "out").err
    assert sorted(json.loads(line)["run"] for line in Path("out/runs.jsonl").read_text().splitlines()) == list(
        range(27)
    )
    rows = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert {(row["status"], row["completed"], "GB" in row["reason"]) for row in rows} == {
        ("ok", "1500", False),
        ("impossible", "", True),
    }
    sample = [float(row["mean_ttft_ms"]) for row in rows[:3]]
    point = json.loads(Path("out/summary.json").read_text())["points"][0]
    assert point["ci95"]["mean_ttft_ms"] == pytest.approx(stats.t.interval(0.95, 2, scale=stats.sem(sample))[1])
    assert "scenario has changed" in cli("sweep", scenario, "--out", "out", "--set", "seed=5").err
    write("t.csv", "input_len,output_len\n5,5\n")
    assert "t.csv has changed" in cli("sweep", scenario, "--out", "out").err
    assert cli("sweep", scenario, "--out", "out", "--force").status == 0


def test_a_wrong_point_is_never_best_and_formulas_stay_text(cli):
    grid = {"engine.max_num_seqs": [1, 8], "hardware": ["h100", "=1+1"]}
    shutil.copy(CONFIGS / "faults/missing_qkv_offset.yaml", "s.yaml")
    done = cli("sweep", "s.yaml", "--set", f"sweep.grid={json.dumps(grid)}", "--out", "out", "--json")
    points = done.json["points"]
    assert done.status == 1 and [point["status"] for point in points] == ["ok", "impossible", "failed", "impossible"]
    assert points[2]["mean"]["output_throughput"] > points[0]["mean"]["output_throughput"]
    assert set(done.json["best"].values()) == set(done.json["pareto_front"]) == {0}
    assert ",'=1+1," in Path("out/results.csv").read_text()


@pytest.mark.parametrize("script", sorted((CONFIGS / "sweeps").glob("*.py")), ids=lambda path: path.stem)
def test_sweep_scripts_print_their_answer(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    *lines, answer = capsys.readouterr().out.splitlines()
    if script.stem == "speculation":
        gains = [max(float(word[:-1]) for word in line.split() if word.endswith("x")) for line in lines]
        assert gains == sorted(gains, reverse=True) and gains[0] > 1.5 and gains[-1] < 1.05
    if script.stem == "correctness":
        assert answer == "Fails at: [('missing_qkv_offset', 8, 1), ('missing_qkv_offset', 8, 3)]"
    assert any(character.isdigit() for character in answer)


@pytest.mark.slow
def test_plan_agrees_with_an_exhaustive_search(cli):
    search = {
        "hardware": ["h100", "h20"],
        "engine.tensor_parallel_size": [1, 2],
        "engine.max_num_seqs": [8, 16, 32, 64, 128],
    }
    search["cluster.replicas"] = list(range(1, 11))
    prices = {"h100": 2.5, "h20": 0.9}
    scenario = {
        "mode": "timing",
        "workload": {"num_prompts": 300, "request_rate": 60, "input_len": [300, 1500], "output_len": 60},
    }
    scenario |= {
        "slo": {"ttft_ms": 400, "tpot_ms": 25, "attainment": 0.95},
        "plan": {"search": search, "prices": prices},
    }
    plan = cli("plan", write("s.yaml", scenario), "--json", "--out", "plan").json
    rows = sim.sweep(scenario, {"sweep.grid": search})
    passing = [row for row in rows if row["slo_attainment"] >= 0.95]
    cheaper = [row for row in passing if row["cards"] * prices[row["hardware"]] < plan["proposed"]["price_per_hour"]]
    assert plan["proposed"]["settings"] in [{key: row[key] for key in search} for row in passing]
    for settings in ({key: row[key] for key in search} for row in cheaper):  # each must have passed only by luck
        fresh = [sim.run(scenario, settings | {"seed": seed}).summary["slo_attainment"] for seed in (1001, 1002, 1003)]
        saturated = sim.run(scenario, settings | {"workload.request_rate": "inf", "workload.num_prompts": 2000}).summary
        assert sum(fresh) < 3 * 0.95 or saturated["request_throughput"] < 60
    # A choice that passed by luck raises the bar again, and each setting then takes one more run.
    retries = len(plan["failed_on_fresh_seeds"] + plan["not_sustained"]) * len(rows) // len(search["cluster.replicas"])
    assert plan["search_runs"] - retries < len(rows) / 3
    fewer = plan["one_replica_fewer"]
    assert fewer["settings"] in [{key: row[key] for key in search} for row in cheaper] or "slo." in fewer["why"]
    factor = plan["proposed"]["highest_load"]["times_given"]
    loads = ({"workload.time_scale": 1 / factor}, {"workload.time_scale": 0.8 / factor, "workload.num_prompts": 3000})
    shares = [sim.run("plan/scenario.yaml", load).summary["slo_attainment"] for load in loads]
    assert shares[0] >= 0.95 > shares[1]
    assert plan["launch"].startswith("MAX_PREFILL_NUM=3 ") and "prefill" not in Path("plan/engine.yaml").read_text()
    for source in ("plan/engine.yaml", "plan/launch.sh"):
        engine = sim.run({"mode": "timing", "engine": {"file": source}}).scenario.engine
        assert engine.max_num_seqs == plan["proposed"]["settings"]["engine.max_num_seqs"]


def test_plan_verdicts_and_default_acceptance(cli):
    scenario = {
        "engine": {"scheduler": "vllm", "max_num_seqs": 8, "speculative_config": mtp(3)},
        "workload": {"num_prompts": 20, "request_rate": 0.01},
    }
    write("s.yaml", scenario | {"plan": {"search": {"cluster.replicas": [1, 2]}}})
    tpot = sim.run("s.yaml", {"mode": "timing", "engine.speculative_config": None}).summary["p99_tpot_ms"]
    plans = [
        cli("plan", "s.yaml", "--set", f"slo.tpot_ms={tpot * factor}", "--json", "--no-dashboard", "--jobs", 1).json
        for factor in (4, 1.01, 0.8)
    ]
    assert [plan["verdict"] for plan in plans] == ["meets", "within the model's error", "misses"]
    assert [plan["answer"] for plan in plans] == ["meets", "may meet", "misses"]
    assert "speculative" not in plans[0]["launch"] and plans[2]["nearest"]["blocking_bound"] == "tpot_ms"


def test_a_mean_acceptance_does_not_pick_the_shortest_draft(cli):
    lengths = {"engine.speculative_config.num_speculative_tokens": [1, 3]}
    scenario = {"mode": "timing", "engine": {"scheduler": "vllm", "speculative_config": mtp(1, acceptance_length=1.9)}}
    scenario |= {"workload": {"num_prompts": 8, "output_len": 400}, "sweep": {"grid": lengths}}
    tpot = sim.run(scenario).summary["mean_tpot_ms"]
    write("s.yaml", scenario | {"slo": {"tpot_ms": 0.8 * tpot}, "plan": {"search": lengths}})
    assert "[0.9, 0.81, 0.729]" in cli("sweep", "s.yaml", "--no-dashboard", "--jobs", 1).err
    plan = cli("plan", "s.yaml", "--json", "--out", "plan", "--jobs", 1).json
    assert list(plan["proposed"]["settings"].values()) == [3]
    assert sim.run("plan").summary["spec_decode_acceptance_length"] == pytest.approx(1 + 0.9 + 0.81 + 0.729, rel=0.05)


def test_plan_keeps_todays_settings_and_benchmarks_the_busiest_minute(cli):
    calm, burst = [60.0 * n for n in range(10)], [600 + n / 10 for n in range(101)]
    requests = [{"arrival_s": at, "input_len": 500, "output_len": 20} for at in calm + burst]
    search = {"engine.max_num_seqs": [16, 32, 64]}
    scenario = {"engine": {"file": "vllm serve /m/Qwen3-8B --max-num-seqs 32 --port 81"}, "plan": {"search": search}}
    write("s.yaml", scenario | {"workload": {"requests": requests}, "slo": {"ttft_ms": 2000}})
    plan = cli("plan", "s.yaml", "--json", "--no-dashboard", "--jobs", 1).json
    assert plan["proposed"]["settings"] == {"engine.max_num_seqs": 32}
    assert "--num-prompts 101 --request-rate 10.0 " in plan["benchmark"]
    assert plan["launch"].startswith("vllm serve /m/Qwen3-8B ") and "port" in plan["assumptions"][-1]


def test_a_sweep_without_out_finds_its_own_folder(cli):
    write("s.yaml", {"mode": "timing", "workload": {"num_prompts": 2}})
    first, other, again = (cli("sweep", "s.yaml", "--set", f"sweep.seeds={n}", "--jobs", 1) for n in (2, 3, 2))
    assert "s-sweep/" in first.out and "s-sweep-2/" in other.out and "2 of 2 runs were already stored" in again.err
