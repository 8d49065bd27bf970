"""The pages of comparisons, sweeps, plans, validations and checks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import CONFIGS, ROOT, write
from servers import serving

from sim.studies.fuzz import campaign

pytestmark = pytest.mark.slow
MIXED = {
    "mode": "timing",
    "workload": {"num_prompts": 20, "input_len": [50, 2000], "output_len": 8, "request_rate": 40},
}


def test_a_comparison_shows_rejections_beside_the_figures(cli, visit):
    cli(write("s.yaml", MIXED), "--out", "all")
    rejected = cli("s.yaml", "--set", "engine.max_model_len=400", "--out", "few", "--json").json["rejected"]
    cli("dashboard", "all", "few", "--out", "both")
    page, count = visit("both"), f"{rejected} of 20 rejected"
    assert rejected > 10 and count in page.inner_text(".banner") and count in page.text_content("#ttft_ms")
    assert count in page.locator("tr", has_text="Not served").inner_text()


def test_a_sweep_marks_rejections_and_keeps_its_bands_possible(cli, visit):
    sweep = {"grid": {"engine.max_model_len": [400, 4000]}, "seeds": 2}
    points = cli(
        "sweep", write("s.yaml", MIXED | {"slo": {"ttft_ms": 110}, "sweep": sweep}), "--out", "out", "--json"
    ).json["points"]
    page, count = visit("out"), f"{points[0]['rejected']} rejected"
    assert count in page.text_content("#lines") and count in page.text_content("#pareto")
    assert "Rejected" in page.locator("table").last.inner_text() and "are rejected at 1" in page.inner_text(".banner")
    share = [(point["mean"]["slo_attainment"], point["ci95"]["slo_attainment"]) for point in points]
    assert any(mean - half < 0 for mean, half in share) and any(mean + half > 1 for mean, half in share)
    figures = dict(json.loads(page.text_content("section:has(#lines) script")))
    bands = {name: trace["y"] for name, figure in figures.items() for trace in figure["data"] if "fill" in trace}
    assert min(map(min, bands.values())) == 0 and max(bands["SLO met (share)"]) == 1


def test_a_sweep_names_the_fewest_gpus_that_meet_the_slo(cli):
    workload = {"num_prompts": 40, "input_len": 2000, "output_len": 8, "request_rate": 40}
    sweep = {"grid": {"cluster.replicas": [1, 8, 16]}, "seeds": 1}
    scenario = {"mode": "timing", "workload": workload, "slo": {"ttft_ms": 400}, "sweep": sweep}
    points = cli("sweep", write("s.yaml", scenario), "--out", "out", "--json").json["points"]
    assert [point["mean"]["slo_attainment"] == 1 for point in points] == [False, True, True]
    assert "2 of 3 points meet the SLO. The fewest GPUs that do are 8" in Path("out/dashboard.html").read_text()


def test_a_plan_says_why_what_lost_and_what_to_run(cli, visit):
    smaller = ("--set", "workload.num_prompts=150", "--set", "engine.max_num_seqs=32")
    plan = cli("plan", CONFIGS / "plan.yaml", *smaller, "--out", "plan", "--json").json
    page = visit("plan")
    assert "Why: " in page.inner_text(".banner") and "One replica fewer" in page.inner_text("main")
    lost = page.locator("section:has-text('What lost, and why') tbody tr").all_inner_texts()
    assert "It varied only " in page.inner_text(".banner")
    assert len(lost) == 3 and all("slo." in row or "no cheaper" in row or "queue" in row for row in lost)
    for chart in ("#frontier .point", "#cost .point", "#cost .xerror"):
        assert page.locator(chart).count() == len(plan["frontier"])
    assert all(p["tpot_low_ms"] < 1e3 / p["speed_per_user"] < p["tpot_high_ms"] for p in plan["frontier"])
    page.locator(".copy").first.press("Enter")
    assert page.evaluate("String(getSelection())").strip() == plan["launch"]


def test_a_validation_is_filtered_by_gpu(cli, visit):
    rows = [f"Llama-3.1-8B,{card},vllm,{tokens},20,2,60,9" for card in ("h100", "a100") for tokens in (100, 500, 900)]
    write("m.csv", "model,hardware,engine,input_len,output_len,concurrency,ttft_ms,tpot_ms\n" + "\n".join(rows))
    scores = cli("validate", write("s.yaml", ""), "m.csv", "--out", "scores", "--json").json
    page = visit("scores")
    assert page.locator("#mean_tpot_ms .point").count() == 6
    page.select_option("[aria-label=GPU]", "a100")
    page.wait_for_function("document.querySelectorAll('#mean_tpot_ms .point').length == 3")
    errors = sorted(abs(r["error"]) for r in scores["rows"] if (r["hardware"], r["metric"]) == ("a100", "mean_tpot_ms"))
    assert f"TPOT (ms): median error {errors[1]:.1%} over 3 runs" in page.inner_text("#filtered")
    assert page.locator("tbody tr:visible").count() == 6


def test_a_fuzz_that_passes_and_one_that_fails(cli, visit):
    report = cli("fuzz", "--runs", 3, "--jobs", 1, "--out", "passed", "--json").json
    page = visit("passed")
    assert page.inner_text("#verdict").startswith("PASSED: 3 runs") and report["never_reached"][0] in page.inner_text(
        "main"
    )
    report = cli("fuzz", "--set", "faults=[slot_block_size_mismatch]", "--jobs", 1, "--out", "failed", "--json").json
    saved = Path("failed/dashboard.html").read_text()
    assert cli("dashboard", "failed").status == 0 and Path("failed/dashboard.html").read_text() == saved
    page = visit("failed")
    assert report["replay"] in page.inner_text("main") and page.locator("#step-table tr.wrong").count()


def test_a_kernel_check(cli, visit):
    kernels = ROOT / "tests/kernels_under_test.py"
    failure = cli("check-kernel", f"{kernels}:half", "--quick", "--out", "bad", "--json").json["failure"]
    text = visit("bad").inner_text("main")
    assert failure["message"] in text and f"pytest {failure['test']}" in text and "Wrong rows" in text
    cli("check-kernel", "sim_kernels:paged_attention", "--quick", "--out", "good")
    assert visit("good").inner_text("#verdict").startswith("PASSED")
    assert "a window\t0" in visit("good").inner_text("main")
    flags = ("--quick", "--features", "keywords", "--keep-going", "--out", "all")
    cli("check-kernel", f"{ROOT}/tests/kernels_with_features.py:bad_window_too_long", *flags)
    page = visit("all")
    assert "window" in page.inner_text("section:has-text('Which batches fail') tbody tr")
    cli("check-kernel", "sim_kernels:paged_attention", "--out", "whole")
    page = visit("whole")
    page.fill(".table-filter input", "Scheduler vllm")
    cases = json.loads(Path("whole/summary.json").read_text())["cases_run"]
    built = sum(case["case"].startswith("vllm") for case in cases)
    assert page.inner_text(".table-filter output") == f"{built} of 128 rows"
    assert page.locator("section:has-text('Cases that ran') tbody tr:visible").count() == built > 0
    assert cli("explain", "good").status == 2


def test_a_probe(cli, visit):
    with serving(CONFIGS / "faults/missing_qkv_offset.yaml", "--set", "model=ERNIE-4.5-0.3B") as server:
        flags = f"{server.url} --max-concurrency 4 --max-requests 80 --out probed"
        subprocess.run([sys.executable, "-m", "sim", "probe", *flags.split()])  # playwright holds this thread's loop
    report = json.loads(Path("probed/summary.json").read_text())
    page = visit("probed")
    assert page.inner_text("#verdict").startswith("FAILED") and page.locator("mark").count()
    assert "Switch speculative decoding off\tno --speculative-config\tmissing_qkv_offset" in page.inner_text("main")
    assert "missing_qkv_offset" in page.inner_text("main") and page.locator("#differences .point").count() == len(
        report["covered"]
    )


def test_release_1_folders(cli, visit):
    shutil.copytree(ROOT / "tests/formats/v1", "v1")
    for name in ("run", "sweep", "plan", "plan_that_misses"):
        assert cli("dashboard", f"v1/{name}").status == 0
        assert visit(f"v1/{name}").locator(".plot").count()
    page = visit("v1/run")
    assert page.locator("#request-table tbody tr").count() and page.locator("#step-table tr.wrong").count()
    diverged = json.loads(Path("v1/run/summary.json").read_text())["correctness"]["diverged_requests"]
    page.select_option("#request-kind", "wrong")
    assert page.locator("#request-table tbody tr", has_text="wrong").count() == diverged > 0
    assert page.locator("#request-table tbody tr").count() == diverged


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_comparison_says_in_its_heading_when_it_draws_only_replica_0(cli, replicas):
    cli(write("s.yaml", MIXED), "--out", "first", "--no-dashboard")
    cli("s.yaml", "--set", f"cluster.replicas={replicas}", "--out", "second", "--no-dashboard")
    cli("dashboard", "first", "second", "--out", "both")
    assert ("replica 0 only</h2>" in Path("both/dashboard.html").read_text()) == (replicas > 1)


def test_the_page_of_a_fuzz_has_the_warnings_that_it_printed(cli):
    write("p.py", "import sim\n\nclass Even(sim.Policy):\n    def queue_key(self, request):\n        return 0\n")
    done = cli("fuzz", "--set", "engine.policy=p.py:Even", "--runs", 1, "--jobs", 1, "--out", "out")
    warning = "loading and running Python code"
    assert done.status == 0 and warning in done.err
    assert cli("dashboard", "out").status == 0 and warning in Path("out/dashboard.html").read_text()


def test_the_page_of_a_fuzz_fails_even_if_its_case_passes_the_second_time(cli, monkeypatch):
    finding = {"check": "logits", "stage": "base", "step": 1, "request": 0, "message": "wrong", "replica": 0}
    trial = campaign._trial
    monkeypatch.setattr(campaign, "_trial", lambda *args: trial(*args)._replace(finding=finding))
    done = cli("fuzz", "--runs", 1, "--jobs", 1, "--out", "out")
    page = Path("out/dashboard.html").read_text()
    assert done.status == 1 and '<h2 id="verdict">FAILED' in page and "failed once and then passed" in page
