"""The presets, on the engines' own kernels in Triton's interpreter."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import missing

FEW = ("paths-sharp-mixed-d64-b16", "window-40-drafts-d32-b16", "scales-decodes-d80-b16", "big-pool-drafts-d32-b16")


def only(*ids):
    return [word for name in ids for word in ("--case", name)]


@pytest.fixture
def sglang():
    if not importlib.util.find_spec("sglang"):
        missing("SGLang is not installed; run pip install --no-deps sglang")


@pytest.fixture
def checkout(vllm):
    """A copy of vLLM in which one line of a kernel can be changed."""

    def change(file, old, new):
        installed = Path(importlib.util.find_spec("vllm").origin).parent
        shutil.copytree(installed, "mine/vllm", copy_function=lambda source, copy: Path(copy).symlink_to(source))
        path = Path("mine/vllm/v1/attention/ops", file)
        text = path.read_text()
        assert old in text
        path.unlink()
        path.write_text(text.replace(old, new))
        return "--checkout", "mine"

    return change


def test_a_missing_package_is_explained(cli):
    if importlib.util.find_spec("sglang"):
        pytest.skip("SGLang is installed")
    done = cli("check-kernel", "sglang:decode")
    assert done.status == 2 and "sglang:decode: needs" in done.err and "Traceback" not in done.err


@pytest.mark.peers
def test_unified_attention_passes_the_quick_tier(cli, vllm):
    report = cli("check-kernel", "vllm:unified", "--quick", "--json").json
    assert report["passed"] and {"window", "sinks", "k_scale", "big-pool"} <= set(report["covered"])


@pytest.mark.peers
def test_with_tensor_descriptors_it_reads_past_a_sequence(cli, vllm):
    failure = cli("check-kernel", "vllm:unified", "--quick", "--arg", "use_td=true", "--jobs", 1, "--json").json[
        "failure"
    ]
    assert failure["kind"] == "nan" and "NaN in unused slots" in failure["shared"]
    said = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", failure["test"]], capture_output=True, text=True
    ).stdout
    assert "1 failed" in said and "it returned NaN" in said


@pytest.mark.peers
def test_chunked_prefill_reads_blocks_behind_the_window(cli, vllm):
    flags = only(*FEW[:3], "paths-decodes-d80-b16", "window-freed-decodes-d80-b16")
    report = cli("check-kernel", "vllm:chunked-prefill", *flags, "--json").json
    assert (report["cases_passed"], report["failure"]["kind"]) == (4, "nan")
    assert "blocks behind the window that hold anything" in report["failure"]["shared"]


@pytest.mark.peers
def test_decode_passes_but_for_groups_that_span_its_tile(cli, vllm):
    flags = only(*FEW, "mla-d576-b16", "group-48-1-decodes-d32-b16", "group-48-2-decodes-d32-b16")
    report = cli("check-kernel", "vllm:decode", *flags, "--json").json
    assert (report["cases_passed"], report["failure"]["wrong_heads"]) == (6, list(range(24, 32)))


@pytest.mark.peers
def test_offsets_past_32_bits_are_found_when_their_fix_is_undone(cli, checkout):
    flags = checkout("triton_decode_attention.py", ").to(tl.int64)  # page_number", ")  # page_number")
    report = cli("check-kernel", "vllm:decode", *flags, *only(FEW[0], FEW[3]), "--json").json
    assert (report["cases_passed"], report["failure"]["settings"]) == (1, {"big_pool": True})


@pytest.mark.peers
def test_a_changed_signature_is_explained(cli, checkout):
    done = cli("check-kernel", "vllm:decode", *checkout("triton_decode_attention.py", "b_seq_len", "lengths"))
    assert done.status == 2 and "It has no b_seq_len" in done.err and "Traceback" not in done.err


@pytest.mark.peers
@pytest.mark.parametrize("preset", ["sglang:extend", "sglang:decode"])
def test_sglangs_kernels_pass(cli, sglang, preset):
    done = cli("check-kernel", preset, *only(*FEW, "every-keyword-mixed-d64-b16", "mla-d576-b16"), "--dtype", "float16")
    assert done.status == 0, done.out
