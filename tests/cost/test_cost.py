import csv
import json
import statistics
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import listed, mtp, write

import sim
from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.cost.coefficients import Coefficients, Profile
from sim.cost.model_config import load_shape, model_presets
from sim.cost.steps import StepPricer
from sim.cost.tables import Tables
from sim.studies.calibration.measurements import read_measurements

# Billions of parameters as the checkpoints hold them, and KiB of 16-bit KV a token.
PUBLISHED = {
    "Llama-3.1-8B": (8.03, 128),
    "Llama-3.1-70B": (70.6, 320),
    "Mixtral-8x7B-v0.1": (46.7, 128),
    "Qwen3-8B": (8.19, 144),
    "Qwen3-14B": (14.8, 160),
    "Qwen3-32B": (32.8, 256),
    "Qwen3-30B-A3B-Instruct-2507": (30.5, 96),
    "Qwen2.5-VL-7B-Instruct": (8.29, 56),
    "DeepSeek-V3": (671, 68.6),
    "ERNIE-4.5-0.3B": (0.36, 18),
    "ERNIE-4.5-21B-A3B": (21.9, 56),
    "ERNIE-4.5-VL-28B-A3B": (29.4, 56),
    "ERNIE-4.5-300B-A47B": (300, 216),
}


def test_presets_agree_with_published_sizes(cli):
    models = {model["name"]: model for model in cli("presets", "--json").json["models"]}
    for name, sizes in PUBLISHED.items():
        assert (models[name]["params"] / 1e9, models[name]["kv_bytes_per_token"] / 1024) == pytest.approx(
            sizes, rel=0.02
        )
    assert "uncalibrated" in sim.run({"mode": "timing", "hardware": "P800"}).summary["standing"]["basis"]


def test_presets_equal_their_config_files(data):
    for path in (data / "models").glob("*.json"):
        preset = load_shape(path.stem.lower())  # ERNIE's file lacks the MTP layer, which is in another folder
        assert replace(load_shape(str(path)), has_mtp=preset.has_mtp) == preset


@pytest.mark.parametrize("skew", [0, 1.2])
def test_experts_touched_match_random_routing(skew):
    profile = Profile(coefficients=Coefficients(routing_skew=skew))
    cost, rng = resolve(sim.load(None, {"model": "Qwen3-30B-A3B"}), profile).cost, np.random.default_rng(0)
    touched = []
    for _ in range(300):
        popularity = rng.gamma(1 / skew, size=128) if skew else np.ones(128)
        chosen = [rng.choice(128, 8, replace=False, p=popularity / popularity.sum()) for _ in range(12)]
        touched.append(len(np.unique(chosen)))
    assert cost.products.experts_read(12) == pytest.approx(np.mean(touched), rel=0.03 if skew else 0.01)


def test_outside_a_graph_a_step_takes_as_long_as_the_cpu_needs_to_launch_it():
    profile = write("p.yaml", {"format_version": 1, "coefficients": {"eager_layer_us": 1000}})
    base = {"mode": "timing", "profile": profile, "workload": listed(*[(8, 40)] * 4)}

    def step_ms(**engine):
        return sim.run(base | {"engine": engine}).summary["median_itl_ms"]

    assert step_ms() < 10 and step_ms(cudagraph_capture_sizes=[4]) == step_ms()
    assert step_ms(enforce_eager=True) == step_ms(cudagraph_capture_sizes=[2]) == pytest.approx(32 + 1.5, abs=0.3)


def test_eager_mode_is_reported_if_the_profile_has_no_time_for_it():
    scenario = {"mode": "timing", "profile": write("p.yaml", {"format_version": 1}), "engine": {"enforce_eager": True}}
    assert "enforce_eager" in sim.run(scenario).summary["notes"][0]


def test_sglang_looks_for_requests_only_so_often():
    def wait_in_steps(interval):
        arrivals = [{"input_len": 8, "output_len": 1, "arrival_s": 0.5 + 0.377 * n} for n in range(40)]
        engine = {"scheduler": "sglang", "scheduler_recv_interval": interval}
        workload = {"requests": [{"input_len": 8, "output_len": 4000}, *arrivals]}
        result = sim.run({"mode": "timing", "engine": engine, "workload": workload})
        return np.mean([row["queue_ms"] for row in result.requests[1:]]) / result.summary["median_itl_ms"]

    assert wait_in_steps(1) < 1 and wait_in_steps(30) == pytest.approx(15, rel=0.3)


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        ("Llama-3.1-8B", {"scheduler": "vllm", "speculative_config": mtp(2)}),
        ("DeepSeek-R1", {"scheduler": "sglang", "tensor_parallel_size": 8, "quantization": "fp4"}),
        ("Qwen3.5-397B-A17B", {"scheduler": "trtllm", "tensor_parallel_size": 8, "expert_parallel_size": 4}),
    ],
)
def test_a_steps_times_by_coefficient_add_up_to_its_price(model, engine):
    setup = resolve(sim.load(None, {"mode": "timing", "model": model, "hardware": "b200", "engine": engine}))
    pricer, pairs = StepPricer(setup.cost), []
    observer = SimpleNamespace(on_step=lambda step: pairs.append((step.batch, step.cost)))
    Simulation(setup, stepwise=True, observers=[observer]).run()
    for batch, cost in pairs[::5]:
        assert pricer.times(batch).sum() == pytest.approx(cost.host_ns + cost.base_ns + cost.draft_ns, abs=20)


def test_a_sliding_window_caps_kv_reads():
    write("c.json", json.dumps(model_presets()["Llama-3.1-8B"]["config"] | {"sliding_window": 512}))
    tpot = [
        sim.run({"mode": "timing", "model": "c.json", "workload": listed((n, 9))}).summary["mean_tpot_ms"]
        for n in (99, 600, 9000)
    ]
    assert tpot[0] < tpot[1] == tpot[2]


@pytest.mark.parametrize(
    "change",
    [
        {"engine.quantization": "wint4"},
        {"engine.kv_cache_dtype": "fp8"},
        {"engine.tensor_parallel_size": 4},
        {"engine.data_parallel_size": 2},
        {"engine.async_scheduling": True},
    ],
)
def test_these_make_decoding_faster(change):
    base = {"mode": "timing", "model": "Qwen3-30B-A3B", "engine": {"tensor_parallel_size": 2, "max_num_seqs": 64}}
    before, after = (sim.run(base, overrides).summary for overrides in ({}, change))
    assert after["mean_tpot_ms"] < before["mean_tpot_ms"] or after["num_gpu_blocks"] > 1.9 * before["num_gpu_blocks"]
    assert sum(after["time_shares"].values()) == pytest.approx(1)


@pytest.mark.parametrize("card", ["rtxpro6000", "rtx4090"])
def test_measured_runs(cli, data, card):
    write("s.yaml", {"hardware": card, "workload": {"trace": str(data / "traces/sharegpt_llama.jsonl")}})
    run, tables = next((data / "measured/runs").glob(f"{card}_*")), data / f"measured/op_profiles/{card}_llama8b_tp1"
    errors = cli("validate", "s.yaml", run, "--set", f"profile={tables}", "--json").json["median_error"]
    assert (
        max(errors["mean_tpot_ms"], errors["mean_e2el_ms"]) < 0.02
        and max(errors["mean_ttft_ms"], errors["p99_ttft_ms"]) < 0.05
    )
    assert cli("validate", "s.yaml", run, "--json").json["median_error"]["mean_tpot_ms"] < 0.10


def test_tables_extrapolate_with_a_warning(data):
    base = {"mode": "timing", "hardware": "rtxpro6000", "profile": data / "measured/op_profiles/rtxpro6000_llama8b_tp1"}
    inside, beyond = (
        sim.run(
            base | {"workload": listed((n, 9))}, {"engine.scheduler": "vllm", "engine.max_num_batched_tokens": 2048}
        ).summary
        for n in (9000, 60_000)
    )
    assert not inside["notes"] and "extrapolated" in beyond["notes"][0]
    assert beyond["mean_tpot_ms"] > inside["mean_tpot_ms"] + 3  # 6.7 GB more KV, at under 1.6 GB a millisecond


def test_eagle3_speed_up(data):
    rows = list(csv.DictReader((data / "measured/speculative/eagle3_on_off.csv").read_text().splitlines()))
    base = {"mode": "timing", "model": "Qwen3-8B", "hardware": "h20", "engine": {"scheduler": "vllm"}}
    base["workload"] = {"max_concurrency": 1, "num_prompts": 16, "input_len": 128, "output_len": 1024}
    plain = sim.run(base).summary["output_throughput"]
    for off, on in zip(rows[:4], rows[4:]):
        config = {"method": "eagle3", "num_speculative_tokens": 2, "acceptance_length": float(on["accept_length"])}
        gain = sim.run(base, {"engine.speculative_config": config}).summary["output_throughput"] / plain
        assert gain == pytest.approx(float(on["output_tok_s"]) / float(off["output_tok_s"]), rel=0.10)


@pytest.mark.parametrize("engine", ["vllm", "fastdeploy"])
def test_benchmark_files_replay_exactly(cli, engine):
    workload = {"num_prompts": 30, "input_len": [100, 900], "output_len": [20, 90], "max_concurrency": 4}
    result = sim.run({"mode": "timing", "engine": {"scheduler": engine}, "workload": workload})
    prompts, outputs, starts = (
        [row[key] for row in result.requests] for key in ("input_len", "output_len", "arrival_s")
    )
    own = (
        {"input_lens": prompts, "start_times": starts}
        if engine == "vllm"
        else {"input_lens": [0] * 30, "infer_input_lens": prompts}
    )
    write(
        "r.json",
        json.dumps(result.summary | own | {"output_lens": outputs, "request_rate": "inf", "max_concurrency": 4}),
    )
    write("s.yaml", "")
    assert statistics.fmean(cli("validate", "s.yaml", "r.json", "--json").json["median_error"].values()) < 1e-6


@pytest.mark.parametrize(
    "rows",
    [
        'input_len,output_len,concurrency,ttft_ms\n"1,024",8,2,"1,170.25"\n64,8,1,95.5\n',
        "Input Len;Output Len;Concurrency;TTFT (ms)\n1.024;8;2;1.170,25\n64;8;1;95,5\n",
    ],
)
def test_measurements_read_as_spreadsheets_save_them(rows):
    first, second = read_measurements(sim.load(), [write("m.csv", rows)])
    assert (first.figures, second.figures) == ({"mean_ttft_ms": 1170.25}, {"mean_ttft_ms": 95.5})
    assert first.overrides["workload"]["input_len"][1] == 1024


def test_a_latency_that_may_be_a_thousand_times_off_is_refused():
    with pytest.raises(sim.InputError, match=r"line 2: ttft_ms .* decimal comma"):
        read_measurements(sim.load(), [write("m.csv", 'input_len,output_len,concurrency,ttft_ms\n64,8,2,"1,170"\n')])


def test_operator_tables_read_as_spreadsheets_save_them():
    write("per_sequence.csv", "layer;sequences;time_us\nlm_head;1;2,5\n")
    write("attention.csv", "prefill_chunk,kv_prefill,n_decode,kv_decode,time_us\n0,0,1,16,3\n")
    dense = 'layer,tokens,time_us\ndown_proj,1,10\ndown_proj,"1,136","2,010.5"\n'
    write("dense.csv", dense)
    tables = Tables(Path())
    assert (tables.dense["down_proj"](1136), tables.per_sequence["lm_head"](1)) == (2_010_500, 2500)
    write("dense.csv", dense + "Total,1137,2020.5\n")
    with pytest.raises(sim.InputError, match="line 4: layer is 'total'"):
        Tables(Path())


def test_a_config_whose_numbers_were_saved_as_text_or_floats():
    config = model_presets()["Llama-3.1-8B"]["config"] | {"num_hidden_layers": 32.0, "hidden_size": "4096"}
    assert (
        load_shape(str(write("config.json", json.dumps(config)).resolve())).params == load_shape("Llama-3.1-8B").params
    )


def test_a_profile_earns_its_error_only_where_it_was_measured():
    profile = {"format_version": 1, "fitted_to": "4 runs", "hardware": "h100", "models": ["Qwen3-8B"]}
    path = write("p.yaml", profile | {"tpot_error": 0.02, "ttft_error": 0.03})
    standings = [
        resolve(sim.load(None, {"profile": path, "model": model, "hardware": card})).standing
        for model, card in (("Qwen3-8B", "h100"), ("Qwen3-14B", "h100"), ("Qwen3-8B", "b200"))
    ]
    assert [(s["calibrated"], s["tpot_error"]) for s in standings] == [(True, 0.02), (True, 0.1), (False, 0.3)]
