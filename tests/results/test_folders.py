import csv
import errno
import json
import shutil
from pathlib import Path

import pytest
from conftest import CONFIGS, ROOT, write

import sim
from sim.results.result import Result

TIMING = ("--set", "mode=timing", "--no-dashboard")


def test_a_run_folder_runs_again_to_the_same_bytes(cli, tmp_path, monkeypatch):
    write("t.csv", "input_len,output_len\n40,9\n70,1\n")
    write("e.yaml", "speculative_config: {method: mtp}")
    done = cli("--set", "workload.trace=t.csv", "--set", "engine.file=e.yaml", "--out", "a", "--json")
    assert done.out == Path("a/summary.json").read_text() and str(tmp_path) not in done.out
    rows = list(csv.DictReader(Path("a/requests.csv").read_text().splitlines()))
    assert [(row["request"], row["status"], bool(row["tpot_ms"])) for row in rows] == [
        ("0", "completed", True),
        ("1", "completed", False),
    ]
    assert [len(json.loads(line)["token_ids"]) for line in Path("a/outputs.jsonl").read_text().splitlines()] == [9, 1]
    monkeypatch.chdir("a")
    assert cli("scenario.yaml", "--json").out == done.out


def test_out_never_destroys(cli):
    Path("mine").mkdir()
    write("mine/summary.json", "{}")
    assert cli(*TIMING, "--out", "mine", "--force").status == 2 and Path("mine/summary.json").read_text() == "{}"
    assert cli("--set", "workload.num_prompts=1", "--out", "run").status == 0
    write("run/notes.txt", "keep")
    assert "--force" in cli(*TIMING, "--out", "run").err
    assert cli(*TIMING, "--out", "run", "--force").status == 0
    assert {path.name for path in Path("run").glob("[!.]*")} == {
        "notes.txt",
        "summary.json",
        "scenario.yaml",
        "requests.csv",
        "record.json",
    }


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [(OSError(errno.ENOSPC, "No space left"), 2, "No space"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_a_failed_write_leaves_what_was_there(cli, monkeypatch, error, status, words):
    cli(*TIMING, "--out", "run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}

    def fail(self):
        raise error

    monkeypatch.setattr(Result, "_csv_lines", fail)
    for out in ("run", "new"):
        done = cli(*TIMING, "--set", "seed=1", "--out", out, "--force")
        assert done.status == status and words in done.err
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before and list(Path().iterdir()) == [
        Path("run")
    ]


def test_version_1_files_still_open(cli):
    shutil.copytree(ROOT / "tests/formats/v1", "v1")
    assert cli("explain", "v1/run", "--json").json["stage"] == "base"
    assert cli("dashboard", "v1/run").status == cli("dashboard", "v1/sweep").status == 0
    assert cli("v1/run/scenario.yaml", "--set", "profile=v1/profile.yaml", "--no-dashboard").status == 1
    stored = Path("v1/sweep/results.csv").read_text()
    assert "2 of 2 runs were already stored" in cli("sweep", "v1/sweep/scenario.yaml", "--out", "v1/sweep").err
    assert Path("v1/sweep/results.csv").read_text() == stored
    write("v1/run/record.json", '{"format_version": 1, "blame": {"step": 1}}')
    assert cli("explain", "v1/run").status == cli("dashboard", "v1/run").status == 2
    write("v1/run/summary.json", '{"format_version": 99}')
    assert all("Upgrade" in cli(command, "v1/run").err for command in ("explain", "dashboard"))


def test_reading_a_run_folder_runs_no_code(cli):
    write("k.py", "open('ran', 'w').close()\ndef attention(q, *a, **k): return q")
    assert (
        cli(
            CONFIGS / "demo.yaml",
            "--set",
            "numerics.attention=k.py:attention",
            "--set",
            "workload.limit=2",
            "--out",
            "run",
        ).status
        == 1
    )
    Path("ran").unlink()
    assert (
        cli("explain", "run").status,
        cli("dashboard", "run").status,
        cli("shrink", "run", "--out", "s.yaml").status,
    ) == (0, 0, 2)
    assert not Path("ran").exists()


def test_init_runs_with_any_line_uncommented(cli):
    text = cli("init").out
    assert sim.run(write("s.yaml", text), {"mode": "timing"}).summary["completed"] == 32
    opened = "\n".join(
        line.replace("# ", "", 1) if line.lstrip().startswith("#") else line for line in text.splitlines()[2:]
    )
    assert sim.load(write("s.yaml", opened)).engine.speculation.method == "mtp"
    assert "max_num_seqs" in cli("init", "--schema").json["$defs"]["Engine"]["properties"]


def test_a_result_shows_in_a_notebook():
    assert "TIMING ONLY" in sim.run({"mode": "timing"})._repr_html_()
