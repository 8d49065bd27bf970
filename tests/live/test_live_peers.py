"""Other people's clients against `serve`, and `probe` against llama.cpp. `benchmarks/serve.py` compares their times."""

import json
import shutil
import socket
import subprocess
import sys
import time

import httpx
import pytest
from conftest import missing
from huggingface_hub import hf_hub_download
from servers import serving

pytestmark = pytest.mark.peers
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_BENCH = """
import argparse, vllm.benchmarks.serve as serve
serve.add_cli_args(parser := argparse.ArgumentParser())
serve.main(parser.parse_args())
"""
CLIENTS = {
    "vllm": [*("-c", VLLM_BENCH), *("--save-result", "--result-filename", "result.json")],
    "sglang": ["-m", "sglang.benchmark.serving", "--output-file", "result.json", "--warmup-requests", "0"],
}


@pytest.mark.parametrize(
    ("client", "flags"),
    [
        ("vllm", "--backend openai-chat --endpoint /v1/chat/completions --dataset-name random"),
        ("sglang", "--backend vllm --dataset-name random-ids --random-range-ratio 1"),
    ],
)
def test_a_benchmark_client_drives_serve(vllm, client, flags):
    with serving({"mode": "timing", "engine": {"scheduler": "vllm"}}, "--tokenizer", SMOL) as server:
        load = (
            f"--base-url {server.url} --tokenizer {SMOL} --num-prompts 12 --random-input-len 200 --random-output-len 20"
        )
        subprocess.run([sys.executable, *CLIENTS[client], *f"{flags} {load}".split()], check=True)
        status, summary = server.stop()
    with open("result.json") as file:
        result = json.load(file)
    assert (status, result["completed"], result["total_output_tokens"]) == (0, 12, 240)
    assert summary["total_input_tokens"] / summary["completed"] == pytest.approx(200, rel=0.15)


def write_gguf(path):
    import gguf
    import ml_dtypes  # noqa: F401 - teaches numpy bfloat16
    from safetensors.numpy import load_file

    def fetched(name):
        with open(hf_hub_download(SMOL, name)) as file:
            return json.load(file)

    config, tokenizer = fetched("config.json"), fetched("tokenizer.json")["model"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in load_file(hf_hub_download(SMOL, "model.safetensors")).items():
        weights = weights.astype("float32")
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            weights = weights.reshape(-1, 2, 32, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quants.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_llama_cpp_passes_a_probe(cli):
    if not shutil.which("llama-server"):
        missing("llama-server is not on PATH; conda-forge has it as llama.cpp")
    write_gguf("smol.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"llama-server -m smol.gguf --host 127.0.0.1 --port {port} --parallel 4 --ctx-size 1024 --threads 1"
    with subprocess.Popen(command.split(), stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not is_healthy(port):
                time.sleep(0.2)
            flags = "--max-concurrency 4 --max-model-len 128 --only tokens --seconds 45 --json --no-dashboard"
            report = cli("probe", f"127.0.0.1:{port}", *flags.split()).json
        finally:
            process.kill()
    assert report["passed"] and report["compared_by"] == "logprobs" and len(report["covered"]) >= 3


def is_healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health").status_code == 200
    except httpx.TransportError:
        return False
