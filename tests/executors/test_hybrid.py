"""The window layer, the recurrent layer, quantised KV and persistent rows."""

import numpy as np
import pytest
from conftest import listed, mtp, write

import sim
from sim.executors.parts import NumericParts
from sim.models.loading import load_model
from sim_kernels.quantise import Quantiser, quantise

HYBRID = {"numerics": {"model": "embedded-hybrid"}}


def test_one_text_with_everything_at_once():
    workload = {"num_prompts": 8, "input_len": [40, 90], "output_len": 50, "shared_prefix_len": 37}
    engine = {"scheduler": "vllm", "block_size": 8, "max_num_batched_tokens": 48, "max_num_seqs": 8}
    engine |= {"num_gpu_blocks_override": 40, "async_scheduling": True, "speculative_config": mtp(3)}
    plain = {"max_num_seqs": 1, "enable_prefix_caching": False}
    busy, alone = (sim.run(HYBRID | {"workload": workload, "engine": keys}).summary for keys in (engine, plain))
    assert busy["preemptions"] and busy["prefix_cache_hit_rate"] and 40 < busy["spec_decode_acceptance_rate"] < 95
    assert busy["correctness"]["passed"] and not busy["correctness"]["not_covered"]
    assert busy["correctness"]["output_digest"] == alone["correctness"]["output_digest"]


@pytest.mark.parametrize("caching", [False, True])
def test_the_window_layers_kv_stops_growing(caching):
    engine = {"block_size": 8, "enable_prefix_caching": caching}
    short, long = (sim.run(HYBRID | {"engine": engine, "workload": listed((10, n))}) for n in (60, 600))
    assert long.passed and long.summary["peak_used_blocks"] > 5 * short.summary["peak_used_blocks"]
    assert short.summary["peak_window_blocks"] == long.summary["peak_window_blocks"] == 4  # 20 tokens touch 4 blocks
    if not caching:
        assert long.simulation.engines[0].replica.parts.executor.caches.window.cache.held == 4


def test_the_hybrid_model_writes_words_and_needs_its_state(monkeypatch):
    scenario = HYBRID | {"workload": listed((300, 200)), "engine": {"max_num_batched_tokens": 299}}
    words = sim.run(scenario, {"numerics.temperature": 0}).outputs[0]["text"].split()
    assert sum(word.lower() in ("the", "its", "our", "one", "that") for word in words) > len(words) / 6
    monkeypatch.setattr(
        "sim.faults.catalogue.NumericParts", lambda: NumericParts(state_after_prefill=lambda s, n: 0 * s[n])
    )
    assert sim.run(scenario).summary["correctness"]["max_logit_error"] > 0.5


def test_the_window_kernel_passes_check_kernel(cli):
    done = cli("check-kernel", "sim_kernels.window:window_attention", "--features", "keywords", "--quick", "--json")
    assert done.status == 0 and "window" in done.out


def test_a_users_kernel_runs_the_window_layer_if_it_can():
    source = "from sim_kernels.window import window_attention as w\ndef f(*arrays, {}**more): return w(*arrays, **more)"
    scenario = {"numerics": {"model": "embedded-hybrid", "attention": "k.py:f"}, "workload": listed((60, 4))}
    write("k.py", source.format(""))
    result = sim.run(scenario)
    assert result.passed and "takes no `window`" in result.summary["notes"][-1]
    write("ignores.py", source.format("window, "))
    assert not sim.run(scenario, {"numerics.attention": "ignores.py:f"}).passed


def test_fp8_rounds_as_ml_dtypes_does():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x = (np.random.default_rng(0).normal(size=20_000) * np.logspace(-4, 2, 20_000)).astype(np.float32)
    assert (quantise(x, "fp8") == x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)).all()
    assert quantise(np.array([1e4, -1e4]), "fp8").tolist() == [448, -448]
    assert quantise(np.array([1e4, -2.4, 2.6]), "int8").tolist() == [127, -2, 3]


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
@pytest.mark.parametrize("model", ["embedded", "embedded-hybrid"])
def test_right_scales_pass_and_those_wrong_by_one_percent_fail(monkeypatch, model, dtype):
    scenario = {"numerics": {"model": model, "kv_cache_dtype": dtype}, "workload": listed((200, 30), (50, 30))}
    result = sim.run(scenario)
    cache = result.simulation.engines[0].replica.parts.executor.caches.base.data[-1][:, 0]
    assert result.passed and 50 < len(np.unique(cache)) <= 255
    assert (np.abs(cache) >= {"fp8": 448, "int8": 127}[dtype]).mean() < 0.001
    for k_factor, v_factor in ((1.01, 1), (1, 1.01)):

        def wrong(layer, format_, k_factor=k_factor, v_factor=v_factor):
            return Quantiser(format_, layer.k_scale * k_factor, layer.v_scale * v_factor)

        monkeypatch.setattr("sim.faults.catalogue.NumericParts", lambda wrong=wrong: NumericParts(quantiser=wrong))
        assert "cache_write" in sim.run(scenario).summary["correctness"]["findings"][0]["message"]


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_a_float32_kernel_on_quantised_kv_has_a_tolerance_of_its_own(dtype):
    numerics = {"kv_cache_dtype": dtype, "attention": "sim_kernels:paged_attention"}
    scenario = {"numerics": numerics, "engine": {"speculative_config": mtp(2)}, "workload": {"num_prompts": 12}}
    assert sim.run(scenario).passed
    assert not sim.run(scenario | {"faults": ["kv_scales_inconsistent"]}).passed


def test_quantising_leaves_the_plain_model_as_it_is():
    assert load_model("embedded", "fp8").layers[0].k_scale != 1 == load_model("embedded").layers[0].k_scale


@pytest.mark.parametrize("strategy", ["target_match", "rejection"])
def test_each_request_is_sampled_at_its_own_temperature(strategy):
    engine = {"max_num_seqs": 3, "speculative_config": mtp(2, verify_strategy=strategy)}
    requests = [{"input_len": 30, "output_len": 10 + 9 * n, "id": n, "temperature": n % 3} for n in range(6)]
    together = sim.run({"engine": engine, "workload": {"requests": requests}})
    assert together.passed and any(f.prelude.moved_rows for f in together.simulation.numeric.checker.forwards)
    for request, output in zip(requests, together.outputs):
        numerics = {"temperature": request.pop("temperature")}
        alone = sim.run({"engine": engine, "numerics": numerics, "workload": {"requests": [request]}})
        assert alone.outputs[0]["text"] == output["text"]
