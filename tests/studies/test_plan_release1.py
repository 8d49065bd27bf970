"""Plans that release 1 stored still open, and a new plan has every key and file that they have."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT

STORED = ROOT / "tests/formats/v1"


def dotted_keys(document, prefix=""):
    for name, value in document.items():
        yield prefix + name
        if isinstance(value, dict) and name in ("today", "proposed", "nearest", "highest_load", "worst_minute", "slo"):
            yield from dotted_keys(value, f"{prefix}{name}.")


@pytest.mark.parametrize(("name", "words"), [("plan", "is 3 GPUs"), ("plan_that_misses", "no choice meets the SLO")])
def test_a_stored_plan_opens(cli, name, words):
    shutil.copytree(STORED / name, "old")
    assert cli("dashboard", "old").status == 0
    assert words in Path("old/dashboard.html").read_text()


@pytest.mark.parametrize(("name", "ttft_ms"), [("plan", 5000), ("plan_that_misses", 1)])
def test_a_new_plan_has_the_same_keys_and_files(cli, name, ttft_ms):
    flags = ("--set", f"slo.ttft_ms={ttft_ms}", "--out", "new", "--force", "--no-dashboard", "--json", "--jobs", 1)
    new = cli("plan", STORED / "plan/scenario.yaml", *flags).json
    old = json.loads((STORED / name / "summary.json").read_text())
    assert set(dotted_keys(old)) <= set(dotted_keys(new))
    assert {path.name for path in (STORED / name).iterdir()} <= {path.name for path in Path("new").iterdir()}
