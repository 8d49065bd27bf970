"""Served models: their shapes, precision and names."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from conftest import listed, write

import sim
from sim.assembly.setup import resolve
from sim.cost.model_config import model_presets

# Billions of parameters, as transformers 5.25 builds the language model on the meta device. Kimi-K3's is its model
# card's. Then the bytes that a token adds in 16 bits, once past every window, worked out by hand from the configs.
CHECKPOINTS = {
    "DeepSeek-R1": (671.03, 61 * 576 * 2),
    "DeepSeek-V3.1-NVFP4": (671.03, 61 * 576 * 2),
    "DeepSeek-V3.2": (671.88, 61 * (576 * 2 + 132)),
    "DeepSeek-V4-Pro": (1573.0, 31 * 1024 / 128 + 30 * (1024 + 132) / 4),
    "GLM-5-FP8": (743.91, 78 * (576 * 2 + 132)),
    "Kimi-K2.5": (1026.4, 61 * 576 * 2),
    "Kimi-K3": (2800, 24 * 576 * 2),
    "Llama-3.1-70B-Instruct-FP8": (70.554, 80 * 4096),
    "Llama-4-Scout-17B-16E-Instruct": (107.77, 12 * 4096),
    "MiniMax-M2.5": (228.69, 62 * 4096),
    "MiniMax-M2.5-NVFP4": (228.69, 62 * 4096),
    "MiniMax-M3": (426.17, 60 * 2048 + 57 * 256),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (31.578, 6 * 1024),
    "Qwen2.5-7B-Instruct": (7.6156, 28 * 2048),
    "Qwen3-235B-A22B-FP8": (235.09, 94 * 2048),
    "Qwen3-VL-30B-A3B-Instruct": (30.532, 48 * 2048),
    "Qwen3.5-35B-A3B": (34.661, 10 * 2048),
    "Qwen3.5-397B-A17B": (396.35, 15 * 2048),
    "gemma-2-9b": (9.2417, 21 * 8192),
    "gemma-3-27b-it": (27.009, 10 * 8192),
    "gemma-4-26B-A4B": (25.233, 5 * 4096),
    "gpt-oss-120b": (116.83, 18 * 2048),
}
LLAMA = model_presets()["Llama-3.1-8B"]["config"]
MOE = model_presets()["Qwen3-30B-A3B-Instruct-2507"]["config"]


def run(model, **engine):
    """On one card that holds anything."""
    write(
        "card.yaml", {"memory_gb": 9000, "bandwidth_gb_s": 8000, "tflops": 2000, "tflops_fp8": 4e3, "tflops_fp4": 8e3}
    )
    scenario = {"mode": "timing", "model": model, "hardware": "card.yaml", "engine": engine}
    return sim.run(scenario | {"workload": listed((8000, 3), (40, 9))}).summary


def checkpoint(config, name="m", **files):
    Path(name).mkdir(exist_ok=True)
    for file, values in {"config": config, **files}.items():
        write(f"{name}/{file}.json", json.dumps(values))
    return name


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_and_its_preset_have_the_published_size(data, name):
    billions, kv_bytes = CHECKPOINTS[name]
    folder = data / "models/checkpoints" / name
    summary = run(folder, kv_cache_dtype="bf16")
    assert summary["parameters"] / 1e9 == pytest.approx(billions, rel=0.01 if name == "Kimi-K3" else 0.001)
    assert (summary["kv_bytes_per_token"], summary["completed"], summary["notes"]) == (kv_bytes, 2, [])
    from_folder, from_preset = run(folder), run(name)
    for key in ("parameters", "weights_gb", "num_gpu_blocks", "kv_bytes_per_token", "mean_e2el_ms"):
        assert from_preset[key] == pytest.approx(from_folder[key], rel=0.002), key


@pytest.mark.parametrize(
    ("name", "served", "precision", "gb"),
    [
        # The sizes are those of the published files, less any draft layer.
        ("deepseek-ai/DeepSeek-R1-0528", "DeepSeek-R1", "fp8", 674),
        ("nvidia/DeepSeek-R1-0528-FP4-v2", "DeepSeek-R1", "nvfp4 and bf16", 397),
        ("DeepSeek-V3.1", "DeepSeek-V3.1", "fp8", 674),
        ("/models/GLM-5", "GLM-5", "bf16", 1488),
        ("Qwen/Qwen3-235B-A22B", "Qwen3-235B-A22B", "bf16", 470),
        ("moonshotai/Kimi-K2.5", "Kimi-K2.5", "int4 and bf16", 595),
        ("openai/gpt-oss-120b", "gpt-oss-120b", "mxfp4 and bf16", 65),
        ("nvidia-nemotron-3-nano-30b-a3b", "NVIDIA-Nemotron-3-Nano-30B-A3B", "bf16", 63),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", "Llama-3.1-8B", "int4", 5.7),
        ("hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4", "Llama-3.1-8B", "int4", 5.7),
        ("/hub/models--Qwen--Qwen3-8B-FP8/snapshots/1a2b", "Qwen3-8B", "fp8", 9.4),
    ],
)
def test_a_launch_line_serves_the_model_that_it_names(name, served, precision, gb):
    write("card.yaml", {"memory_gb": 9000, "bandwidth_gb_s": 8000, "tflops": 2000})
    setup = resolve(sim.load(None, {"hardware": "card.yaml", "engine.file": f"vllm serve {name}"}))
    assert (setup.deployment.model.name, setup.deployment.precision) == (served, precision)
    assert setup.pool.weights_gb == pytest.approx(gb, rel=0.025)


@pytest.mark.parametrize(
    "name", ["DeepSeek-R1-0528-Qwen3-8B", "DeepSeek-R1-Distill-Llama-70B", "Llama-3.1-8B-Instruct-GGUF", "/models/mine"]
)
def test_a_name_that_only_resembles_a_preset_is_refused(cli, name):
    done = cli("run", "--set", f"engine.file=vllm serve {name}")
    assert done.status == 2 and name in done.err and "config.json" in done.err


def test_the_precision_in_a_launch_line_holds_over_the_scenarios_model():
    line = "vllm serve nvidia/DeepSeek-R1-FP4 --tensor-parallel-size 4 --enable-expert-parallel"
    for model in ("DeepSeek-V3", checkpoint(model_presets()["DeepSeek-V3"]["config"])):
        summary = sim.run({"mode": "timing", "model": model, "hardware": "b200", "engine": {"file": line}}).summary
        assert summary["precision"].startswith("nvfp4") and summary["num_gpu_blocks"] > 40_000


def test_an_engine_file_without_a_model_says_which_is_simulated(caplog):
    resolve(sim.load(None, {"engine.file": "vllm serve --max-num-seqs 4"}))
    assert "names a model, so it is Llama-3.1-8B" in caplog.text


ATTENTION, EXPERTS, OUTSIDE = 48 * 2048 * 9216, 48 * 128 * 3 * 2048 * 768, 2 * 151936 * 2048 + 48 * 2048 * 128
FP8_GROUP = {"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8, "type": "float"}}
INT4_GROUP = {"weights": {"num_bits": 4, "type": "int", "group_size": 128}}


@pytest.mark.parametrize(
    ("config", "attention_bytes", "expert_bytes"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["lm_head", "gate", "model.layers.0.mlp.gate"]}, 1, 1),
        ({"quant_method": "fp8", "ignored_layers": [f"model.layers.{n}.self_attn" for n in range(48)]}, 2, 1),
        ({"quant_method": "mxfp4"}, 2, 17 / 32),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 0.5195, 0.5195),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "dynamic": {"-:.*attn.*": {}}}, 2, 1),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_attn*"]}}, 2, 9 / 16),
        # The pattern takes layers 1 and 10 to 19, and the name takes layer 2 alone.
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.1*", "model.layers.2"]}, 1.25, 1.25),
        ({"quant_algo": "FP8", "exclude_modules": ["visual.blocks.0.mlp*", "vision_model.layers.3.self_attn"]}, 1, 1),
        ({"config_groups": {"a": INT4_GROUP | {"targets": ["re:.*experts.*"]}, "b": FP8_GROUP}}, 1, 0.5 + 2 / 128),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {f"model.layers.{n}.mlp.experts": {"quant_algo": "NVFP4"} for n in range(48)},
            },
            2,
            9 / 16,
        ),
    ],
)
def test_each_module_has_its_own_precision(config, attention_bytes, expert_bytes):
    expected = (attention_bytes * ATTENTION + expert_bytes * EXPERTS + 2 * OUTSIDE) / 1e9
    inside = checkpoint(MOE | {"quantization_config": config}, "inside")
    beside = checkpoint(MOE, "beside", hf_quant_config=config)
    assert [run(inside)["weights_gb"], run(beside)["weights_gb"]] == pytest.approx([expected] * 2, rel=1e-4)


def test_the_kv_cache_has_the_checkpoints_type_unless_told():
    folder = checkpoint(LLAMA, hf_quant_config={"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}})
    sizes = [run(folder, **keys)["kv_bytes_per_token"] for keys in ({}, {"kv_cache_dtype": "bf16"})]
    assert sizes == [64 * 1024, 128 * 1024]
    assert run(folder, quantization="modelopt")["weights_gb"] == run(folder)["weights_gb"]


@pytest.mark.parametrize(
    ("change", "engine", "named"),
    [
        ({"model_type": "new", "architectures": ["NewForCausalLM"], "loops_per_layer": 4}, {}, "loops_per_layer"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, {}, "BertModel"),
        ({"model_type": "jamba"}, {}, "jamba"),
        ({"layer_types": ["full_attention", "conv"] * 16}, {}, "conv"),
        ({"layer_types": ["full_attention"]}, {}, "layer_types"),
        ({"hidden_size": None}, {}, "hidden_size"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "aqlm"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, {}, "regular expression"),
        ({}, {"quantization": "compressed-tensors"}, "names none"),
        ({}, {"quantization": "gguf"}, "gguf"),
        ({}, {"dtype": "float64"}, "float64"),
        ({}, {"pipeline_parallel_size": 33}, "32 layers"),
        (MOE, {"tensor_parallel_size": 4, "expert_parallel_size": 3}, "expert_parallel_size"),
    ],
)
def test_what_cannot_be_simulated_is_named(change, engine, named):
    with pytest.raises(sim.InputError, match=named):
        run(checkpoint(LLAMA | change), **engine)


def test_what_is_not_understood_is_named_and_a_new_family_runs_by_its_fields():
    assert "loops_per_layer" in run(checkpoint(LLAMA | {"loops_per_layer": 4}))["notes"][0]
    new = run(checkpoint(MOE | {"model_type": "qwen9", "architectures": ["Qwen9ForCausalLM"]}))
    assert new["parameters"] == run("Qwen3-30B-A3B")["parameters"] and "qwen9" in new["notes"][0]


@pytest.mark.parametrize("model", ["DeepSeek-V3.2", "MiniMax-M3", "gpt-oss-120b", "Llama-4-Scout-17B-16E"])
def test_a_chunk_costs_what_its_rows_cost_one_by_one(model):
    """Windows, chunks and sparse attention bend the cost, and a long chunk must follow the bend."""
    cost = resolve(sim.load(None, {"model": model, "hardware": "gb300", "engine.tensor_parallel_size": 8})).cost
    whole, halves = (
        cost.attention_ns(0, 0, 0, [sim.Chunk(0, 0, start, rows, ()) for start, rows in chunks])[1]
        for chunks in ([(0, 20_000)], [(0, 3000), (3000, 17_000)])
    )
    assert whole == pytest.approx(halves, rel=0.02)


def test_sparse_attention_reads_less_than_latent_attention_at_long_context():
    def attention_ns(model, context):
        cost = resolve(sim.load(None, {"model": model, "hardware": "h200", "engine.tensor_parallel_size": 8})).cost
        return cost.attention_ns(1, 1, cost.reach(context), [])[0]

    assert attention_ns("DeepSeek-V3.2", 1000) > attention_ns("DeepSeek-V3", 1000)
    assert attention_ns("DeepSeek-V3.2", 100_000) < 0.4 * attention_ns("DeepSeek-V3", 100_000)


@pytest.mark.slow
def test_a_hub_name_is_downloaded_or_refused():
    files = {"config.json": LLAMA | {"num_hidden_layers": 2}, "hf_quant_config.json": {"quant_algo": "FP8"}}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            body = json.dumps(files.get(name)).encode()
            self.send_response(200 if name in files and "/us/tiny/" in self.path else 404)
            headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40, "Content-Length": len(body)}
            for key, value in headers.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": "cache"}
        command = [sys.executable, "-m", "sim", "run", "--set", "mode=timing", "--json", "--no-dashboard", "--set"]
        found, lost = (
            subprocess.run([*command, f"model=us/{name}"], env=env, capture_output=True, text=True)
            for name in ("tiny", "none")
        )
        hub.shutdown()
    assert found.returncode == 0, found.stderr
    assert [json.loads(found.stdout)[key] for key in ("served_model", "precision")] == ["tiny", "fp8"]
    assert lost.returncode == 2 and "us/none" in lost.stderr and "Traceback" not in lost.stderr
