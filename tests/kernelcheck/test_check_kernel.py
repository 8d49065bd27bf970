import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import CONFIGS, ROOT, missing, write
from kernels_under_test import BUGS

import sim

FILE = ROOT / "tests/kernels_under_test.py"
FEW = ("--case", "mixed-d64-b16", "--case", "decode-edges-d32-b16", "--case", "blocks-ahead-d64-b16")


@pytest.mark.parametrize(
    "arguments",
    [
        ("sim_kernels:paged_attention",),
        ("sim_kernels:fused_attention", "--op", "fused"),
        ("sim_kernels:rope_cache_write", "--op", "cache_write", "--dtype", "bfloat16"),
        (f"{FILE}:online",),
        (f"{FILE}:half", "--dtype", "float16"),
        (f"{FILE}:write_interleaved", "--op", "cache_write", "--rope", "interleaved", *FEW),
        (f"{FILE}:flash", "--convention", "flash-attn", *FEW),
        (f"{FILE}:flashinfer", "--convention", "flashinfer", *FEW),
    ],
)
def test_right_kernels_pass(cli, arguments):
    done = cli("check-kernel", *arguments)
    assert done.status == 0, done.out


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_on_torchs_attention_passes(cli, dtype):
    if not importlib.util.find_spec("torch"):
        missing("torch is not installed")
    done = cli("check-kernel", f"{FILE}:by_torch", "--tensors", "torch", "--dtype", dtype)
    assert done.status == 0, done.out


@pytest.mark.parametrize("bug", BUGS)
def test_subtly_wrong_kernels_fail(cli, bug):
    assert cli("check-kernel", f"{FILE}:bad_{bug}", "--json").json["failure"]["kind"] in ("mismatch", "nan", "modified")


@pytest.mark.parametrize(
    ("name", "kind", "more"),
    [
        ("raises", "raised", ()),
        ("crashes", "crash", ()),
        ("hangs", "hang", ("--timeout", "0.3")),
        ("flattens", "shape", ()),
        ("half", "mismatch", ()),
        ("bad_skips_key_1024", "mismatch", ("--dtype", "bfloat16")),
        ("write_and_scribble", "modified", ("--op", "cache_write")),
    ],
)
def test_failures_are_named(cli, tmp_path, name, kind, more):
    done = cli("check-kernel", f"{FILE}:{name}", "--json", "--out", "found", *more)
    assert (done.status, done.json["failure"]["kind"]) == (1, kind) and (tmp_path / "found/batch.npz").exists()


def test_the_missing_offset_shrinks_to_one_prefill_and_one_decode(cli, tmp_path):
    kernel = tmp_path / "mine.py"
    kernel.write_text(FILE.read_text())
    failure = cli("check-kernel", "mine.py:fused_without_offset", "--op", "fused", "--json").json["failure"]
    assert [seq["kind"] for seq in failure["sequences"]] == ["prefill", "decode"]
    command = [sys.executable, "-m", "pytest", "-q", failure["test"]]
    assert "1 failed" in subprocess.run(command, capture_output=True, text=True).stdout
    kernel.write_text("from sim_kernels import fused_attention as fused_without_offset")
    assert subprocess.run(command).returncode == 0


def test_size_limits(cli):
    report = cli("check-kernel", f"{FILE}:raises", "--head-sizes", "128", "--block-sizes", "64", "--json").json
    assert report["skipped"] > 50 and report["failure"]["case"].endswith("d128-b64")
    assert cli("check-kernel", f"{FILE}:attention", "--head-sizes", "7").status == 2


@pytest.mark.parametrize(
    ("name", "check"), [("attention", None), ("bad_interleaved_heads", "logits"), ("raises", "kernel")]
)
def test_a_kernel_inside_a_simulation(caplog, name, check):
    result = sim.run(CONFIGS / "demo.yaml", {"numerics.attention": f"{FILE}:{name}", "workload.num_prompts": 4})
    assert next((finding["check"] for finding in result.summary["correctness"]["findings"]), None) == check
    assert "Python code" in caplog.text


SLIPS = """
from sim_kernels import paged_attention

def misnamed(q, k, v, *, offsets, seq_lens, block_table, scale): ...

def pair(*args, **keywords):
    return paged_attention(*args, **keywords), None

def warm(*args, scale, **keywords):
    return paged_attention(*args, scale=1.05 * scale, **keywords)
"""


def test_slips_in_the_signature_are_named(cli):
    write("k.py", SLIPS)
    for command in (("check-kernel", "k.py:misnamed"), ("--set", "numerics.attention=k.py:misnamed")):
        done = cli(*command)
        assert done.status == 2 and "cu_seqlens_q, seq_lens" in done.err
    assert "a tuple" in cli("check-kernel", "k.py:pair", "--json").json["failure"]["message"]
    assert "Did you mean --dtype?" in cli("check-kernel", "k.py:pair", "--dtpye", "float16").err


def test_a_small_error_in_the_scale_shows_in_bfloat16_and_its_reproducer_travels(cli):
    Path("here").mkdir()
    write("here/k.py", SLIPS)
    flags = ("--dtype", "bfloat16", "--case", "scores-faint-d128-b64", "--out", "here/failure")
    assert cli("check-kernel", "here/k.py:warm", *flags).status == 1
    Path("here").rename("there")
    command = [sys.executable, "-m", "pytest", "there/failure/test_reproducer.py"]
    assert b"mismatch" in subprocess.run(command, capture_output=True).stdout
    write("there/k.py", SLIPS.replace("1.05", "1"))
    assert subprocess.run(command).returncode == 0
