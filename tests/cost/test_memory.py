"""KV capacity against vLLM's own starts, and what windows and recurrent state take from the pool."""

import csv
import json
import random
import statistics
from pathlib import Path

import pytest
from conftest import listed, write
from random_scenarios import random_setting, random_workload

import sim
from sim.assembly.pool_size import size_pool
from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.cost.memory import GIB, Overheads
from sim.cost.model_config import model_presets
from sim.results.result import Result

SIZES = "model_type num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim intermediate_size"
SIZES += " vocab_size max_position_embeddings"


def config(*sizes, **more):
    return dict(zip(SIZES.split(), sizes)) | more


SIGLIP = {"vision_config": model_presets()["gemma-3-27b-it"]["config"]["vision_config"], "mm_tokens_per_image": 256}
GEMMA3 = SIGLIP | {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8}}
GRANITE = config("granite", 40, 4096, 32, 8, 128, 12800, 49155, 131072, tie_word_embeddings=True)
GRANITE_2B = GRANITE | {"hidden_size": 2048, "head_dim": 64, "intermediate_size": 8192}
DEEPSEEK_LITE = config("deepseek_v2", 27, 2048, 16, 16, 0, 10944, 102400, 163840, first_k_dense_replace=1)
DEEPSEEK_LITE |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK_LITE |= {
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
PIXTRAL = {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096}
MISTRAL_SMALL = config("mistral3", 40, 5120, 32, 8, 128, 32768, 131072, 131072, vision_config=PIXTRAL)
# The published sizes of models that have no preset.
OTHERS = {
    "CodeLlama-7b-hf": config("llama", 32, 4096, 32, 32, 128, 11008, 32016, 16384),
    "DeepSeek-V2-Lite-Chat": DEEPSEEK_LITE,
    "Kimi-VL-A3B-Instruct": DEEPSEEK_LITE
    | {"intermediate_size": 11264, "vocab_size": 163840, "max_position_embeddings": 131072}
    | {"vision_config": SIGLIP["vision_config"]},
    "Mistral-Small-3.1-24B-Instruct-2503": MISTRAL_SMALL,
    "Mistral-Small-3.1-24B-Instruct-2503-quantized.w8a8": MISTRAL_SMALL,
    "gemma-2-27b-it": config("gemma2", 46, 4608, 32, 16, 128, 36864, 256000, 8192, sliding_window=4096),
    "gemma-2-2b-it": config("gemma2", 26, 2304, 8, 4, 256, 9216, 256000, 8192, sliding_window=4096),
    "gemma-3-12b-it": config("gemma3", 48, 3840, 16, 8, 256, 15360, **GEMMA3),
    "gemma-3-4b-it": config("gemma3", 34, 2560, 8, 4, 256, 10240, **GEMMA3),
    "gemma-7b": config("gemma", 28, 3072, 16, 16, 256, 24576, 256000, 8192),
    "granite-3.1-8b-instruct": GRANITE,
    "granite-3.1-2b-instruct": GRANITE_2B,
    "granite-3.3-8b-instruct": GRANITE,
    "granite-vision-3.3-2b": GRANITE_2B | {"vision_config": SIGLIP["vision_config"], "spatial_merge_size": 1},
    "phi-2": config("phi", 32, 2560, 32, 32, 80, 10240, 51200, 2048),
    "phi-4": config("phi3", 40, 5120, 40, 10, 128, 17920, 100352, 16384),
    "Qwen1.5-MoE-A2.7B": config("qwen2_moe", 24, 2048, 16, 16, 128, 5632, 151936, 8192, num_experts=60)
    | {"num_experts_per_tok": 4, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
}


def started(row):
    name = row["model"].partition("/")[2]
    if name in OTHERS:
        name = write(f"{name}.json", json.dumps(OTHERS[name]))
    line = f"vllm serve -tp {row['tp']} -pp {row['pp']} --max-model-len {row['max_model_len']}"
    line += f" --dtype {row['dtype'].removeprefix('torch.')} --kv-cache-dtype {row['kv_cache_dtype']}"
    line += f" --gpu-memory-utilization {row['gpu_memory_utilization']}"
    line += "" if row["quantization"] == "None" else f" --quantization {row['quantization']}"
    return resolve(sim.load(None, {"model": name, "engine.file": line}))


def fit_overheads(starts):
    """Medians of what the logs give. The bytes for a logit come from the dense models that sampling bounds."""
    single = [(row, setup) for row, setup in starts if row["tp"] == row["pp"] == "1"]
    outside = statistics.median(float(row["non_torch_forward_gib"]) for row, _ in single)
    with_collectives = statistics.median(float(row["non_torch_forward_gib"]) for row, _ in starts if row["tp"] != "1")
    dense = {
        (model.vocab, float(row["activation_memory_gib"]) * GIB - 8192 * model.hidden * 2)
        for row, setup in single
        if (model := setup.deployment.model).vocab > 1e5 and not (model.experts or model.vision or "32" in row["dtype"])
    }
    slope, buffers = statistics.linear_regression(*zip(*dense))
    return Overheads(slope / 1024, buffers / GIB, outside, with_collectives - outside)


def test_blocks_match_vllms_starts_with_each_model_held_out(data):
    rows = list(csv.DictReader((data / "measured/vllm_startups.csv").read_text().splitlines()))
    starts = [(row, started(row)) for row in rows]
    held_out, shipped = [], []
    for row, setup in starts:
        others = [start for start in starts if start[1].deployment.model.vocab != setup.deployment.model.vocab]
        pool = size_pool(setup.scenario.engine, setup.deployment, True, [], fit_overheads(others))
        held_out.append(abs(pool.blocks / int(row["kv_cache_blocks"]) - 1))
        shipped.append(abs(setup.blocks / int(row["kv_cache_blocks"]) - 1))
    print(f"{len(starts)} starts, held out: median {statistics.median(held_out):.2%}, worst {max(held_out):.2%}")
    assert len(starts) == 52
    for errors in (held_out, shipped):
        assert statistics.median(errors) <= 0.01 and max(errors) <= 0.05


def timing(model, workload, **engine):
    return sim.run({"mode": "timing", "model": model, "engine": {"scheduler": "vllm"} | engine, "workload": workload})


def test_the_breakdown_adds_up_and_is_shown(cli):
    done = cli(write("s.yaml", {"mode": "timing"}), "--out", "r")
    summary = json.loads(Path("r/summary.json").read_text())
    total, *parts = summary["memory_gb"].values()
    assert sum(parts) == pytest.approx(total) and "weights 16.1, KV cache" in " ".join(done.out.split())
    assert summary["memory_gb"]["kv_cache"] * 1e9 == pytest.approx(summary["num_gpu_blocks"] * 64 * 128 * 1024)
    assert "Memory (GB)" in Path("r/dashboard.html").read_text()


def test_kv_cache_memory_bytes_sets_the_pool():
    assert timing("Llama-3.1-8B", {}, kv_cache_memory_bytes=2**31).summary["num_gpu_blocks"] == 1024
    with pytest.raises(sim.InputError, match="kv_cache_memory_bytes"):
        timing("Llama-3.1-8B", {}, kv_cache_memory_bytes=10**11)


def test_a_pool_that_is_too_small_names_the_key_that_sizes_it(caplog):
    engine = {"scheduler": "vllm", "kv_cache_memory_bytes": 2**26}  # 512 tokens
    with pytest.raises(sim.InputError, match=r"raise engine\.kv_cache_memory_bytes"):
        resolve(sim.load(None, {"mode": "timing", "engine": engine | {"max_model_len": 4096}}))
    resolve(sim.load(None, {"mode": "timing", "engine": engine | {"max_model_len": 512}}))
    assert "Raise kv_cache_memory_bytes" in caplog.text


@pytest.mark.parametrize(
    ("model", "length", "blocks"),
    [
        ("gemma-2-9b", 1600, 2 * 100),  # within the window, so both halves of the layers hold it all
        ("gemma-2-9b", 8000, 500 + 257),
        ("gemma-3-27b-it", 8000, 500 + 6 * 65),  # 52 windowed layers take six groups of ten
        ("Qwen3.5-35B-A3B", 1600, 100 + 197),  # 30 states of 2 MiB and their convolutions, in blocks of 320 KiB
    ],
)
def test_a_request_holds_its_windows_and_its_state(model, length, blocks):
    result = timing(model, listed((length - 8, 9)), gpu_memory_utilization=0.98)
    assert result.summary["peak_used_blocks"] == blocks


def test_recurrent_state_limits_how_many_short_requests_run():
    workload = {"num_prompts": 40, "input_len": 8, "output_len": 8}
    summary = timing("Qwen3.5-35B-A3B", workload, num_gpu_blocks_override=1 + 10 * 198, quantization="fp8").summary
    assert (summary["limited_by"], summary["peak_prefills_per_step"], summary["completed"]) == ("kv", 10, 40)


def hybrid_scenario(seed):
    rng = random.Random(seed)
    scenario = random_setting(rng, random_workload(rng, 3))
    state = {"linear_num_value_heads": 2, "linear_num_key_heads": 2, "linear_conv_kernel_dim": 4}
    state |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    layers = ["full_attention", "sliding_attention", "linear_attention", "chunked_attention", "full_attention"]
    model = config("llama", 5, 256, 2, 1, 16, 512, 1000, 4096, sliding_window=20, attention_chunk_size=32, **SIGLIP)
    scenario["model"] = write("hybrid.json", json.dumps(model | state | {"layer_types": layers}))
    engine = scenario["engine"]
    tokens = 8 * engine["block_size"] + 200 + 16 * engine["speculative_config"]["num_speculative_tokens"]
    engine["max_num_seqs"] = 16
    engine |= {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 128 * tokens}
    return scenario | {"seed": seed}


def test_fast_forwarding_equals_stepping_with_windows_and_state():
    preemptions = 0
    for seed in range(40):
        setup = resolve(sim.load(None, hybrid_scenario(seed) | {"mode": "timing"}))
        fast, stepped = (Result(Simulation(setup, stepwise=stepwise).run()) for stepwise in (False, True))
        assert fast.requests == stepped.requests and not stepped.summary["engine_findings"], seed
        assert fast.summary["peak_used_blocks"] == stepped.summary["peak_used_blocks"] <= setup.blocks, seed
        preemptions += fast.summary["preemptions"]
    assert preemptions > 10


@pytest.mark.parametrize("seed", range(4))
def test_the_checks_pass_with_windows_and_state(seed):
    assert sim.run(hybrid_scenario(seed)).summary["correctness"]["findings"] == []


def test_advice_names_only_changes_that_make_it_fit():
    engine = {"quantization": "wint4", "data_parallel_size": 8}
    scenario = {"mode": "timing", "model": "ERNIE-4.5-300B-A47B", "hardware": "h800", "engine": engine}
    with pytest.raises(sim.InputError, match="enable_expert_parallel") as refusal:
        sim.run(scenario)
    assert "quantization" not in str(refusal.value)
    assert sim.run(scenario, {"engine.enable_expert_parallel": True}).summary["completed"] == 64


@pytest.mark.parametrize(
    ("engine", "share"),
    [
        ({"data_parallel_size": 8}, 1),
        ({"data_parallel_size": 8, "expert_parallel_size": 1}, 1 / 8),
        ({"data_parallel_size": 8, "expert_parallel_size": 4}, 1 / 8),
        ({"data_parallel_size": 48, "enable_expert_parallel": True}, 3 / 128),  # the fullest holds three of them
        ({"file": "vllm serve -dp 8"}, 1 / 8),
    ],
)
def test_experts_are_divided_among_the_gpus_that_share_them(engine, share):
    experts_gb = 2 * 48 * 128 * 3 * 2048 * 768 / 1e9
    whole, divided = (
        resolve(sim.load(None, {"model": "Qwen3-30B-A3B", "engine": keys})).pool.weights_gb for keys in ({}, engine)
    )
    assert divided == pytest.approx(whole - experts_gb * (1 - share))
