"""`check-kernel` beyond the plain contract: features, reports, options and the pytest plug-in."""

import subprocess
import sys
from pathlib import Path

import kernels_under_test
import numpy as np
import pytest
from conftest import ROOT, write
from kernels_with_features import BUGS

from sim.kernelcheck.case import Case, Seq
from sim.kernelcheck.catalogue import Selection, choose
from sim.kernelcheck.causes import Cause, Failure, merged
from sim.kernelcheck.drawing import draw
from sim.kernelcheck.keys_seen import KeysSeen
from sim.kernelcheck.options import FEATURES, KEYWORDS, Abilities, Options
from sim.kernelcheck.quick import QUICK
from sim.kernelcheck.reference import attend
from sim.kernelcheck.slips import Diagnosis

FILE = ROOT / "tests/kernels_with_features.py"
PLAIN = ROOT / "tests/kernels_under_test.py"
EVERYTHING = [*KEYWORDS, *FEATURES[1:]]


def cases(features=None, **selection):
    tested = frozenset(EVERYTHING if features else ())
    return choose(Selection(**selection), Abilities(Options("k", features=features), "", tested, tested, {}))[0]


def pytest_says(*args):
    return subprocess.run([sys.executable, "-m", "pytest", "-q", *args], capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("dense", "float32"),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in (("tiled", "float32"), ("half", "float16"))),
    ],
)
def test_right_kernels_pass_with_every_feature(cli, name, dtype):
    report = cli("check-kernel", f"{FILE}:{name}", "--features", "all", "--dtype", dtype, "--json").json
    assert (report["failure"], report["covered"], report["not_covered"]) == (None, EVERYTHING, [])


@pytest.mark.parametrize("bug", BUGS)
def test_the_quick_tier_catches_a_mistake_and_points_at_it(cli, bug):
    failure = cli("check-kernel", f"{FILE}:bad_{bug}", "--features", "all", "--quick", "--jobs", 1, "--json").json[
        "failure"
    ]
    assert any(BUGS[bug] in words for words in failure["slips"] + failure["shared"]), failure


@pytest.mark.slow
@pytest.mark.parametrize("bug", sorted(set(kernels_under_test.BUGS) - {"batch_256", "window"}))
def test_the_quick_tier_catches_plain_mistakes_that_need_no_large_batch(cli, bug):
    assert cli("check-kernel", f"{PLAIN}:bad_{bug}", "--quick", "--jobs", 1).status == 1


def test_without_features_the_cases_are_those_of_release_1():
    assert sorted(case.id for case in cases()) == (ROOT / "tests/release1/kernel_cases.txt").read_text().split()
    assert not any(case.needs for case in cases())
    assert {case.id for case in cases(FEATURES, quick=True)} == QUICK


def test_the_reference_agrees_with_a_closed_form():
    """With equal scores of s, a row takes its window's mean value, less the share of the sink."""
    (case,) = cases(FEATURES, ids=["every-keyword-mixed-d64-b16"])
    problem, _ = draw(case, "float32")
    problem = problem._replace(q=np.ones_like(problem.q), k_cache=np.ones_like(problem.k_cache))
    seq, (out, _) = case.seqs[0], attend(problem, "float32")
    score = case.softcap * np.tanh(64 * case.k_scale * problem.scale / case.softcap)
    at = np.arange(seq.cached + seq.rows)[-case.window :]
    mean = case.v_scale * problem.v_cache[np.array(seq.table)[at // 16], 1, at % 16].mean(0, dtype=float)
    share = len(at) / (len(at) + np.exp(problem.sinks[3] - score))
    assert out[seq.rows - 1, 3] == pytest.approx(share * mean, abs=1e-6)


def test_only_named_keywords_are_tested_and_the_others_are_reported(cli):
    done = cli("check-kernel", f"{FILE}:converts_the_pool", "--features", "keywords,big-pool", "--quick", "--json")
    assert (done.status, done.json["covered"], done.json["not_covered"]) == (0, [], [*KEYWORDS, "big-pool"])
    assert "copies the whole cache" in done.err
    assert "--features keywords" in cli("check-kernel", f"{FILE}:dense").err


def test_keep_going_gives_each_cause_a_reproducer(cli):
    flags = ("--features", "keywords", "--quick", "--keep-going", "--out", "found")
    report = cli("check-kernel", f"{FILE}:two_mistakes", *flags, "--json").json
    slips = {cause["slips"]: cause for cause in ({**cause, "slips": cause["slips"][0]} for cause in report["causes"])}
    assert set(slips) == {"the window is off by one: it is a key too long", "the sinks are ignored"}
    assert report["cases_passed"] + sum(len(cause["cases"]) for cause in slips.values()) == report["cases"]
    assert slips["the sinks are ignored"]["shared"] == ["sinks"]
    assert "2 failed" in pytest_says("found")


@pytest.mark.parametrize(
    ("bug", "key", "offset"), [("window_too_long", "extra", -1), ("window_too_short", "missed", 0)]
)
def test_the_report_names_the_key_that_a_row_gets_wrong(cli, bug, key, offset):
    flags = ("--features", "window", "--quick", "--json")
    failure = cli("check-kernel", f"{FILE}:bad_{bug}", *flags).json["failure"]
    keys = failure["keys"]
    assert keys[key] == keys["missed"] + keys["extra"] == [keys["first"] + offset] and not keys["reads_elsewhere"]
    assert keys["last"] + 1 - keys["first"] == failure["settings"]["window"] < 6


UNKNOWN_SLIPS = """
from kernels_with_features import tiled
def merges_wrongly(q, k, v, *, seq_lens, window=None, **more):
    whole, first_split = (tiled(q, k, v, seq_lens=lengths, **more) for lengths in (seq_lens, seq_lens.clip(0, 512)))
    return whole + 0.4 * (whole - first_split)
def two(q, k, v, *, window=None, **more):
    return tiled(q, k, v, window=window + 3, **more) if window else merges_wrongly(q, k, v, **more)
"""


def test_an_unknown_mistake_in_a_feature_is_its_own_cause_and_gets_no_wrong_name(cli):
    write("kernels_with_features.py", FILE.read_text())
    write("k.py", UNKNOWN_SLIPS)
    causes = cli("check-kernel", "k.py:two", "--features", "keywords", "--quick", "--keep-going", "--json").json[
        "causes"
    ]
    assert [bool(cause["keys"]["extra"]) for cause in causes] == [False, True]
    done = cli("check-kernel", "k.py:merges_wrongly", "--dtype", "bfloat16", "--case", "context-512-d128-b16")
    assert done.status == 1 and "the scale" not in done.out and "Add --features keywords" in done.out


def test_the_report_names_the_wrong_rows_and_heads(cli):
    text = "from sim_kernels import paged_attention\ndef f(*a, **k):\n out = paged_attention(*a, **k)\n"
    write("k.py", text + " out[2:3, 3:, 8:] *= 2\n return out")
    failure = cli("check-kernel", "k.py:f", "--quick", "--json").json["failure"]
    assert (failure["wrong_rows"], failure["wrong_heads"], failure["wrong_dims"][0]) == ([2], [3], 8)
    assert failure["slips"] == ["those values are multiplied by 2"]


@pytest.mark.parametrize("bug", ["int32_offsets", "assumes_contiguous", "last_sequence_takes_padding"])
def test_a_reproducer_needs_no_mixstep_and_passes_once_the_kernel_is_fixed(cli, bug):
    write("k.py", FILE.read_text() + f"\nmine = bad_{bug}\n")
    assert cli("check-kernel", "k.py:mine", "--features", "all", "--quick", "--out", "found").status == 1
    assert Path("found/batch.npz").stat().st_size < 10**6
    write("found/conftest.py", "import sys\nsys.modules['sim'] = sys.modules['sim.kernelcheck'] = None")
    assert "1 failed" in pytest_says("found")
    write("k.py", FILE.read_text() + "\nmine = tiled\n")
    assert "1 passed" in pytest_says("found")


@pytest.mark.parametrize("convention", ["flashinfer", "flashinfer-hnd"])
def test_a_class_is_planned_and_then_run(cli, convention):
    command = ("check-kernel", f"{FILE}:Wrapper", "--convention", convention, "--features", "all", "--quick", "--json")
    report = cli(*command).json
    assert report["passed"] and report["covered"] == ["window", "k_scale", "strided", "big-pool", "wide-groups"]
    failure = cli(*command, "--arg", "slack=1").json["failure"]
    assert "too long" in failure["slips"][0] and "mismatch" in pytest_says(failure["test"])


def test_one_job_and_several_find_the_same_first_failure(cli):
    one, three = (cli("check-kernel", f"{PLAIN}:bad_softcap", "--jobs", n, "--json").json for n in (1, 3))
    assert (one["failure"]["case"], one["cases_passed"]) == (three["failure"]["case"], three["cases_passed"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((f"{FILE}:tiled", "--features", "mlaa"), "mla"),
        ((f"{FILE}:tiled", "--arg", "bgu=1"), "bug"),
        ((f"{FILE}:tiled", "--arg", "bug"), "NAME=VALUE"),
        ((f"{FILE}:tiled", "--checkout", "."), "for a preset"),
        ((f"{FILE}:Wrapper",), "--convention flashinfer"),
        ((f"{PLAIN}:attention", "--case", "sinks-mixed-d64-b16"), "needs sinks"),
        (("vllm:unifed",), "vllm:unified"),
        (("sglang:decode", "--checkout", "."), "has no package sglang"),
        (("sglang:decode", "--op", "fused"), "Drop --op"),
    ],
)
def test_bad_input_is_named(cli, flags, words):
    done = cli("check-kernel", *flags)
    assert done.status == 2 and words in done.err and "Traceback" not in done.err


def test_the_plugin_makes_each_case_a_test():
    line = f"{FILE}:tiled --features keywords --quick --arg bug=sinks_scaled"
    said = pytest_says("--check-kernel", line, "-k", "sinks-mixed or one-token")
    assert "1 failed, 2 passed" in said and "the sinks are multiplied by the scale" in said
    write("pytest.ini", f"[pytest]\ncheck_kernel = {FILE}:tiled --quick\n")
    assert f"{len([case for case in cases(FEATURES, quick=True) if not case.needs])} passed" in pytest_says("-n", "2")


def test_a_lost_tile_is_not_taken_for_a_mask_that_is_off_by_one(cli):
    write(
        "kernel.py",
        "import numpy as np\n"
        "from sim_kernels import paged_attention\n"
        "def attention(q, k_cache, v_cache, *, cu_seqlens_q, seq_lens, block_table, scale):\n"
        "    seq_lens = np.where(np.diff(cu_seqlens_q) == 1, np.minimum(seq_lens, 512), seq_lens).astype(np.int32)\n"
        "    return paged_attention(q, k_cache, v_cache, cu_seqlens_q=cu_seqlens_q, seq_lens=seq_lens,\n"
        "                           block_table=block_table, scale=scale)\n",
    )
    (cause,) = cli("check-kernel", "kernel.py:attention", "--keep-going", "--json").json["causes"]
    assert cause["keys"]["missed"] == [512] and cause["wider"]["missed"] == list(range(512, 532))
    assert not any("off by one" in slip for slip in cause["slips"]) and "a context over 512" in cause["shared"]


def test_causes_that_shrink_to_the_same_wrong_keys_are_one():
    def cause(name, missed):
        case = Case(name, 32, 16, (Seq(512, 1, False),), 40)
        keys = KeysSeen(0, 0, 0, 512, missed, (), False)
        return Cause(case, Failure("mismatch", "", Diagnosis(keys=keys)), (), [case])

    causes = merged([cause("a", (512,)), cause("b", (0,)), cause("c", (512,)), cause("d", ()), cause("e", ())])
    assert [[case.name for case in each.cases] for each in causes] == [["a", "c"], ["b"], ["d"], ["e"]]
