"""Large input, too little memory, folders in use and output that nobody reads."""

import csv
import functools
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import CONFIGS, listed, write

import sim
from sim.core import limits
from sim.workload.traces import reader

MIXSTEP = [sys.executable, "-m", "sim"]
SMALL = {"mode": "timing", "workload": {"num_prompts": 4}}

GREEDY_POLICY = """
import os, signal, sim

class Refused(sim.Policy):
    def queue_key(self, request):
        return bytearray(2**60)

class Killed(sim.Policy):
    def queue_key(self, request):
        os.kill(os.getpid(), signal.SIGKILL)
"""

WAITING_POLICY = """
import pathlib, time, sim

class Waits(sim.Policy):
    def queue_key(self, request):
        pathlib.Path("started").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.02)
        return 0
"""


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("ending", ["Refused", "Killed"])
def test_a_point_that_runs_out_of_memory_is_a_row_and_is_tried_again(cli, ending, jobs):
    write("p.py", GREEDY_POLICY)
    write("s.yaml", SMALL | {"sweep": {"grid": {"seed": [0, 1, 2], "engine.policy": [None, f"p.py:{ending}"]}}})
    sweep = ["sweep", "s.yaml", "--out", "out", "--jobs", jobs, "--no-dashboard"]
    assert cli(*sweep).status == 0
    rows = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["ok", "impossible"] * 3
    assert all("out of memory" in row["reason"] for row in rows[1::2])
    assert "3 of 6 runs were already stored" in cli(*sweep).err


@contextmanager
def waiting(*args):
    """A command that has begun, and goes on when the block ends."""
    write("p.py", WAITING_POLICY)
    write("waits.yaml", SMALL | {"engine": {"policy": "p.py:Waits"}, "sweep": {"seeds": 2}})
    command = [*MIXSTEP, *args, "waits.yaml", "--no-dashboard"]
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=as_in_a_terminal) as process:
        try:
            while not Path("started").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            yield process
        finally:
            Path("go").touch()


@pytest.mark.parametrize("first", ["sweep", "run"])
def test_a_folder_in_use_is_refused(cli, first):
    write("s.yaml", SMALL | {"sweep": {"seeds": 3}})
    with waiting(first, "--out", "out") as process:
        for command in (["sweep"], ["sweep", "--force"], ["run"], ["run", "--force"]):
            done = cli(*command, "s.yaml", "--out", Path("out").resolve())
            assert done.status == 2 and "in use" in done.err
        with pytest.raises(sim.InputError, match="in use"):
            sim.run(SMALL).save("out", force=True)
    assert process.returncode == 0 and "p.py:Waits" in Path("out/scenario.yaml").read_text()
    assert not list(Path().glob(".*")) and cli("s.yaml", "--out", "out", "--force", "--no-dashboard").status == 0


def test_two_runs_at_once_get_a_folder_each(cli):
    with waiting("run"):
        write("waits.json", '{"mode": "timing"}')
        assert cli("waits.json", "--no-dashboard").status == 0
    assert sorted(path.name for path in Path("runs").iterdir()) == ["waits", "waits-2"]


@pytest.mark.parametrize("command", ["run", "sweep", "fuzz"])
def test_ctrl_c_stops_cleanly(command):
    with waiting(command, "--out", "out") as process:
        process.send_signal(signal.SIGINT)
        error = process.stderr.read().decode()
    assert process.returncode == 130 and "interrupted" in error and "Traceback" not in error
    assert not Path("out/summary.json").exists() and not list(Path().rglob("*.partial"))


@pytest.mark.parametrize(("scenario", "status"), [("demo.yaml", 0), ("faults/missing_qkv_offset.yaml", 1)])
def test_a_closed_pipe_leaves_the_status_alone(scenario, status):
    read_end, writer = os.pipe()
    os.close(read_end)
    done = subprocess.run([*MIXSTEP, CONFIGS / scenario, "--no-dashboard"], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status


def test_closed_output_and_a_name_that_it_cannot_hold():
    command = [*MIXSTEP, write("s.yaml", SMALL), "--no-dashboard", "--force", "--out", "结果"]
    closed = subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *command])
    assert closed.returncode == 0 and Path("结果/summary.json").exists()
    narrow = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert narrow.returncode == 0 and rb"Saved: \u7ed3\u679c" in narrow.stdout and not narrow.stderr


@pytest.mark.parametrize("row", ["5,1\n", '{"input_len": 5, "output_len": 1}\n'])
def test_a_trace_past_the_limit_is_refused_before_it_is_read(monkeypatch, row):
    monkeypatch.setattr(limits, "REQUESTS", 4000)
    monkeypatch.setattr(reader, "_SAMPLE_ROWS", 100)
    header = "" if "{" in row else "input_len,output_len\n"
    scenario = {"mode": "timing", "workload": {"trace": "t.txt"}}
    write("t.txt", header + row * 2000 + "{broken,1,2,3\n" + row * 2000)
    with pytest.raises(sim.InputError, match="over the limit of 4,000 requests"):
        sim.run(scenario)
    write("t.txt", header + row * 4000 + "\n \n")
    assert sim.run(scenario).summary["completed"] == 4000


def test_yaml_past_the_limits_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(limits, "CONFIG_VALUES", 100)
    with pytest.raises(sim.InputError, match=r"^s.yaml: holds more than the limit of 100 values. Give .*trace.$"):
        sim.load(write("s.yaml", "faults: [" + "1, " * 101 + "}} broken"))
    with pytest.raises(sim.InputError, match="nest"):
        sim.load(write("s.yaml", "[" * 200_000))
    just_within = {"workload": listed(*((n, 1) for n in range(32)))}
    assert len(sim.load(write("s.yaml", just_within)).workload.requests) == 32


def test_a_long_list_of_requests_is_stored_whole(cli):
    requests = [{"input_len": 9, "output_len": 2, "arrival_s": n * 1e-7, "session": f"é: {n}"} for n in range(1001)]
    result = sim.run({"mode": "timing", "workload": {"requests": requests}, "slo": {"ttft_ms": 123}})
    result.save("a")
    assert sim.load("a").workload.requests == result.scenario.workload.requests
    assert "123" in Path("a/dashboard.html").read_text()


@pytest.mark.parametrize("keep", [0, 0.01, 0.5, "whole lines"])
def test_a_table_that_is_cut_short_is_damaged(cli, keep):
    sim.run({"mode": "timing"}).save("run", dashboard=False)
    text = Path("run/requests.csv").read_text()
    write("run/requests.csv", text[: text.rindex("\n", 0, -1) + 1 if keep == "whole lines" else int(keep * len(text))])
    done = cli("dashboard", "run")
    assert done.status == 2 and "requests.csv is damaged" in done.err


def test_the_stated_limit_of_engines_is_the_real_one():
    assert sim.run(SMALL | {"cluster": {"replicas": 2000}}).summary["cards"] == 2000
    with pytest.raises(sim.InputError, match="4,096"):
        sim.run(SMALL | {"cluster": {"replicas": 4000, "prefill_replicas": 97}})


@pytest.mark.parametrize(
    ("row", "problem"),
    [("2.5;10;2", "another decimal mark"), ("2,5;10 2;2", "whole number"), ("2,5;12,34.0;2", "whole number")],
)
def test_a_separator_that_does_not_group_thousands_is_not_dropped(cli, row, problem):
    write("t.csv", f"timestamp;input_len;output_len\n1,5;10;2\n{row}\n")
    done = cli(write("s.yaml", {"mode": "timing", "workload": {"trace": "t.csv", "time_unit": "s"}}), "--no-dashboard")
    assert done.status == 2 and "line 3" in done.err and problem in done.err


def test_replacing_a_run_removes_the_page_and_the_trace_that_were_made_from_it(cli):
    flags = (write("s.yaml", SMALL), "--out", "run", "--no-dashboard")
    cli(*flags)
    assert cli("dashboard", "run").status == cli("perfetto", "run").status == 0
    write("run/notes.txt", "mine")
    done = cli(*flags, "--force", "--set", "workload.num_prompts=2")
    assert done.out.endswith("Saved: run\n") and Path("run/notes.txt").exists()
    assert not Path("run/dashboard.html").exists() and not Path("run/perfetto.json").exists()
