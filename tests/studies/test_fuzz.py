"""`fuzz`, on the built-in scheduler and on the one that the docs print."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from conftest import listed, write
from planting import simple_with

from sim.core.records import Batch, Chunk, Usage
from sim.core.settings import EngineSettings
from sim.faults.catalogue import FAULTS
from sim.studies.fuzz.situations import Situation, Situations
from sim.workload.spec import RequestSpec


def test_the_built_in_scheduler_passes_whatever_the_jobs(fuzz):
    one, two = (fuzz({}, "--runs", 12, "--jobs", jobs) for jobs in (1, 2))
    assert (one.status, one.json["runs"], one.json) == (0, 12, two.json)
    assert one.json != fuzz({}, "--runs", 12, "--seed", 1).json | {"seed": 0}


def test_a_pass_says_how_large_its_cases_were(fuzz):
    requests = [{"input_len": 30, "output_len": 4}, {"input_len": 9, "output_len": 2}]
    report = fuzz({"workload": {"requests": requests}}, "--runs", 2).json
    assert (report["longest_request"], report["most_requests"]) == (34, 2)


def test_a_pass_has_no_run_to_explain(fuzz, cli):
    assert fuzz({}, "--runs", 1).json == json.loads(Path("out/summary.json").read_text())
    done = cli("explain", "out")
    assert (done.status, "that fuzz found nothing" in done.err) == (2, True)


@pytest.mark.slow
def test_every_situation_is_reached(fuzz):
    done = fuzz({}, "--runs", 300)
    assert (done.status, done.json["never_reached"]) == (0, [])


def test_fixed_keys_rule_situations_out(fuzz):
    engine = {"enable_prefix_caching": False, "speculative_config": None, "async_scheduling": False}
    report = fuzz({"engine": engine}, "--runs", 30).json
    ruled_out = {"a prefix cache hit", "a draft rejected", "a step scheduled while another runs"}
    assert ruled_out <= set(report["never_reached"]) and "a decoder preempted" in report["reached"]


@pytest.mark.slow
def test_the_priority_bug_is_found_shrunk_and_replayed(fuzz, cli):
    engine = {"scheduler": "vllm", "scheduling_policy": "priority", "block_size": 4}
    done = fuzz({"faults": ["priority_preemption_stale_cache"], "engine": engine}, "--runs", 300)
    report, small = done.json, yaml.safe_load(Path("out/scenario.yaml").read_text())
    assert done.status == 1 and report == json.loads(Path("out/fuzz.json").read_text())
    assert len(small["workload"]["requests"]) == report["requests"] <= 3 and engine.items() <= small["engine"].items()
    replayed = cli(*shlex.split(report["replay"])[1:], "--json", "--no-dashboard")
    assert replayed.json["correctness"]["findings"][0] == report["finding"]
    assert "was preempted at step" in cli("explain", "out", "--json").json["message"]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(FAULTS.keys() - {"resample_reuses_noise"}))
def test_each_fault_is_found_with_nothing_else_fixed(fuzz, name):
    """A bias in sampling takes more tokens than a case has."""
    done = fuzz({"faults": [name]})
    assert done.status == 1 and done.json["requests"] <= done.json["requests_before"]


def test_a_scheduler_of_ones_own(fuzz):
    assert fuzz({"engine": simple_with()}, "--runs", 30).status == 0
    no_recompute = simple_with("seq.computed, seq.drafts = 0, None", "seq.drafts = None")
    done = fuzz({"engine": no_recompute})
    assert done.status == 1 and "preempted" in done.json["finding"]["message"]


def test_ones_own_requests_are_kept(fuzz):
    report = fuzz({"faults": ["recompute_as_decode"], "workload": listed(*[(9, 24)] * 4)}).json
    small = yaml.safe_load(Path("out/scenario.yaml").read_text())
    assert report["requests_before"] == 4 and all(one["input_len"] <= 9 for one in small["workload"]["requests"])
    alone = fuzz({"workload": listed((9, 4))}, "--runs", 12).json
    assert "prefills and decodes in one step" in alone["never_reached"]


@pytest.mark.parametrize(
    ("scenario", "runs", "words"),
    [
        ({}, 0, "--runs 0"),
        ({}, 10**9, "1,000,000"),
        ({"engine": {"scheduler_cls": "nowhere.py:Mine"}}, 5, "nowhere.py"),
        ({"engine": {"max_model_len": 8}, "workload": listed((20, 20))}, 5, "no request can run"),
    ],
)
def test_bad_input(fuzz, scenario, runs, words):
    done = fuzz(scenario, "--runs", runs)
    assert (done.status, words in done.err, Path("out").exists()) == (2, True, False)


def test_vllm_is_not_installed(fuzz, monkeypatch):
    class NoVllm:
        @staticmethod
        def find_spec(name, *_):
            if name == "vllm":
                raise ModuleNotFoundError("No module named 'vllm'", name="vllm")

    monkeypatch.setattr("sys.meta_path", [NoVllm, *sys.meta_path])
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        monkeypatch.delitem(sys.modules, name)
    write("mine.py", "from vllm.v1.core.sched.scheduler import Scheduler as Mine")
    done = fuzz({"engine": {"scheduler_cls": "mine.py:Mine"}})
    assert done.status == 2 and "python -m sim.scheduling.vllm_install" in done.err


@pytest.mark.parametrize(("added", "is_overtaken"), [((0, 1), True), ((1, 0), False)])
def test_only_a_request_that_came_earlier_can_be_overtaken(added, is_overtaken):
    """A session's later turn has a low number, and may come after requests with higher ones."""
    settings = EngineSettings(4, 12, 8, 64, 0, 0, True, rules="vllm", draft_model=False)
    reached = set()
    situations = Situations(settings, [RequestSpec(0, 0, 4, 2, priority=1), RequestSpec(1, 0, 4, 2)], reached)
    for request in added:
        situations.on_add(request)
    situations.on_schedule(0, Batch((Chunk(1, 0, 0, 4, ((0,),), True),), ()), Usage(1, 1, 1))
    assert (Situation.OVERTAKEN in reached) == is_overtaken
