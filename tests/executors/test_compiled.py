"""The `fast` extra's kernels, against dense attention in float64 and the numpy kernels."""

import importlib.util

import numpy as np
import pytest
from conftest import mtp

import sim
from sim_kernels import attention, cache_write, dense

compiled = pytest.importorskip("sim_kernels.compiled", reason="the `fast` extra is not installed")
compiled_rows = pytest.importorskip("sim_kernels.compiled_rows")


def batch(seed, size=1.0):
    rng = np.random.default_rng(seed)
    kv_heads, group, block_size = (int(rng.choice(values)) for values in ([1, 2], [1, 2, 3, 20], [1, 5, 16, 64]))
    rows = rng.choice([0, 1, 1, 2, 2, 4, 9, 70], 5)
    rows[0] += 1
    lengths = rows + rng.choice([0, 1, 3, 127, 128, 300], 5)
    columns = -(-lengths.max() // block_size)
    table = rng.permutation(5 * columns).reshape(5, columns)
    q = size * rng.standard_normal((rows.sum(), kv_heads * group, 16), np.float32)
    caches = np.full((2, table.size, kv_heads, block_size, 16), np.nan, np.float32)
    expected = []
    for own, length, blocks in zip(np.split(q, rows.cumsum()[:-1]), lengths, table):
        k, v = kv = rng.standard_normal((2, length, kv_heads, 16), np.float32)
        for at in range(length):
            caches[:, blocks[at // block_size], :, at % block_size] = kv[:, at]
        for seen, query in enumerate(own.astype(float), length - len(own) + 1):
            scores = np.einsum("hd,khd->hk", query, k[:seen].repeat(group, 1)) / 4
            weights = np.exp(scores - scores.max(1, keepdims=True))
            expected.append(np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v[:seen].repeat(group, 1)))
    keywords = {"cu_seqlens_q": np.append(0, rows.cumsum()), "seq_lens": lengths, "block_table": table}
    return (q, *caches), {name: array.astype(np.int32) for name, array in keywords.items()}, expected


def test_it_equals_dense_attention_and_reads_no_unused_slot(monkeypatch):
    monkeypatch.delattr(attention, "paged_attention")
    for seed in range(40):
        arrays, keywords, expected = batch(seed)
        np.testing.assert_allclose(compiled.paged_attention(*arrays, **keywords, scale=0.25), expected, atol=3e-6)


def test_scores_too_large_for_it_go_to_the_numpy_kernel():
    arrays, keywords, expected = batch(0, size=100)
    np.testing.assert_allclose(compiled.paged_attention(*arrays, **keywords, scale=0.25), expected, atol=1e-3)


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (7, 100), (300, 1)])
@np.errstate(over="ignore")
def test_the_norm_and_the_mlp_equal_numpys(rows, size):
    rng = np.random.default_rng(rows)
    x, weight, gate_up, down = (
        rng.standard_normal(shape, np.float32) for shape in ((rows, 64), 64, (64, 96), (48, 64))
    )
    x *= size
    np.testing.assert_allclose(compiled_rows.rms_norm(x, weight, 0.1), dense.rms_norm(x, weight, 0.1), atol=1e-5)
    expected = dense.gated_mlp(x, gate_up, down)
    np.testing.assert_allclose(compiled_rows.gated_mlp(x, gate_up, down), expected, atol=1e-5 * abs(expected).max())


def test_the_cache_write_equals_numpys_and_skips_rows_without_a_slot():
    rng = np.random.default_rng(0)
    qkv, (cos, sin) = rng.standard_normal((6, 8, 16), np.float32), rng.standard_normal((2, 4, 8), np.float32)
    group = cache_write.Group(2, cos, sin, np.array([14, cache_write.NO_SLOT, 0, 5]))
    ours, theirs = np.zeros((2, 2, 3, 2, 5, 16), np.float32)
    q = compiled_rows.write_group(qkv, group, *ours)
    np.testing.assert_allclose(q, cache_write.write_multi_decode(qkv, group, *theirs), atol=1e-6)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    with pytest.raises(IndexError):
        compiled_rows.write_group(qkv, group._replace(slots=group.slots + 1), *ours)


@pytest.mark.parametrize("faults", [[], ["missing_qkv_offset"], ["stale_draft_cache"]])
def test_a_run_gives_the_same_text_and_verdict(faults, monkeypatch):
    engine = {"speculative_config": mtp(1), "max_num_seqs": 4, "max_num_batched_tokens": 64}
    scenario = {
        "engine": engine,
        "faults": faults,
        "workload": {"num_prompts": 8, "input_len": [200, 400], "output_len": 12},
    }
    plain = sim.run(scenario, {"numerics.compiled": False})
    monkeypatch.delattr(attention, "_Sums")
    fast = sim.run(scenario, {"numerics.compiled": True})
    assert fast.outputs == plain.outputs and fast.passed == plain.passed == (not faults)


def test_it_says_when_it_cannot_be_used(monkeypatch):
    scenario = {"numerics": {"compiled": True}, "workload": {"num_prompts": 1, "output_len": 2}}
    assert "numerics.compiled" in str(sim.run(scenario, {"numerics.kv_cache_dtype": "fp8"}).summary["notes"])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(sim.InputError, match=r"mixstep\[fast\]"):
        sim.run(scenario)
