"""The folders that release 0.2 saved, as recorded by `tools/record_formats.py`, open in this one."""

import json
import re
import shutil
from pathlib import Path

import pytest
from conftest import ROOT

STORED = ROOT / "tests/formats/v1_release2"


@pytest.fixture(autouse=True)
def copied(cli):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("run", "FAILED"),
        ("sessions", "By turn"),
        ("served", "PASSED"),
        ("audit", "prefix_content"),
        ("sweep", "engine.max_num_seqs"),
        ("plan", "What lost"),
        ("validation", "1024/16"),
        ("fuzz", "PASSED: 2 runs"),
        ("fuzz_finding", "FAILED"),
        ("kernel_check", "Wrong rows"),
        ("probe", "127.0.0.1"),
    ],
)
def test_each_gets_its_page(cli, folder, words):
    assert cli("dashboard", folder).status == 0
    page = Path(folder, "dashboard.html").read_text()
    assert words in re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)


def test_a_run_is_explained_and_exported(cli):
    assert cli("explain", "run", "--json").json["stage"] == "base"
    assert cli("perfetto", "sessions").status == 0


@pytest.mark.parametrize("folder", ["run", "fuzz_finding"])
def test_a_scenario_gives_the_same_finding_again(cli, folder):
    stored = json.loads(Path(folder, "summary.json").read_text())["correctness"]
    found = cli(f"{folder}/scenario.yaml", "--no-dashboard", "--json").json["correctness"]
    assert (found["passed"], found["checked_requests"]) == (False, stored["checked_requests"])
    assert found["findings"][0]["check"] == stored["findings"][0]["check"]


def test_a_sweep_resumes_and_a_profile_is_used(cli):
    assert "2 of 2 runs were already stored" in cli("sweep", "sweep/scenario.yaml", "--out", "sweep").err
    run = ("sessions/scenario.yaml", "--no-dashboard", "--json")
    shipped, fitted = cli(*run).json, cli(*run, "--set", "profile=profile.yaml").json
    assert shipped["completed"] == fitted["completed"] == 8
    assert shipped["mean_tpot_ms"] != fitted["mean_tpot_ms"]
