"""Inputs for which a careless reading would answer for another deployment. They go through the command line."""

import json
import math
from pathlib import Path

import pytest
from conftest import listed, mtp, write

from sim.cost.model_config import model_presets

LLAMA = model_presets()["Llama-3.1-8B"]["config"]
SERVE = "vllm serve meta-llama/Llama-3.1-8B --max-model-len 4096"


@pytest.fixture
def run(cli):
    def run(file=None, **keys):
        scenario = {"mode": "timing", "engine": {"file": file and str(file)}, "workload": listed((500, 4))} | keys
        return cli(write("s.yaml", scenario), "--json", "--no-dashboard", "--out", "run", "--force")

    return run


def folder(config, **files):
    Path("m").mkdir(exist_ok=True)
    for name, values in {"config": config, **files}.items():
        write(f"m/{name}.json", json.dumps(values))
    return "m"


def pod(args, **more):
    container = {"image": "vllm/vllm-openai", "args": ["Qwen/Qwen3-8B", *args.split()]}
    return write("pod.yaml", {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container], **more}})


def test_stages_another_engine_and_float32_are_as_given(run):
    assert run(f"{SERVE} -tp 2 --pipeline-parallel-size 2").json["cards"] == 4
    assert run("python -m sglang.launch_server --model-path Qwen/Qwen3-8B").json["scheduler"] == "sglang"
    wide = run(f"{SERVE} --dtype float32 --gpu-memory-utilization 0.95").json
    assert wide["num_gpu_blocks"] == pytest.approx(10_956, rel=0.01)  # as vLLM logged it on an H100


def test_validate_keeps_the_launch_lines_precision(cli):
    line = "python -m fastdeploy.entrypoints.openai.api_server --model baidu/ERNIE-4.5-21B-A3B-Paddle"
    write("m.csv", "input_len,output_len,concurrency,ttft_ms,tpot_ms\n200,40,4,100,10\n")

    def predicted(flags, *more):
        write("s.yaml", {"mode": "timing", "hardware": "h800", "engine": {"file": f"{line} {flags}"}})
        return [
            row["predicted"] for row in cli("validate", "s.yaml", "m.csv", "--json", "--jobs", 1, *more).json["rows"]
        ]

    assert predicted("--quantization wint4") == predicted("", "--set", "engine.quantization=wint4") != predicted("")


def test_fastdeploys_logged_ratios_are_each_given_the_one_before(run):
    ratios = [0.817, 0.6746, 0.6187]
    expected = 1 + sum(math.prod(ratios[:count]) for count in (1, 2, 3))
    engine = {"speculative_config": mtp(3, accept_ratio_per_head=ratios)}
    summary = run(engine=engine, workload={"num_prompts": 8, "output_len": 4000}).json
    assert summary["spec_decode_acceptance_length"] == pytest.approx(expected, rel=0.02)
    assert summary["fastdeploy_accept_ratio_per_head"] == pytest.approx(ratios, abs=0.02)


@pytest.mark.parametrize(
    "name", ["LlamaModel", "LlamaForSequenceClassification", "LlamaForRewardModel", "Eagle3LlamaForCausalLM"]
)
def test_a_checkpoint_that_generates_no_text_is_refused(run, name):
    done = run(model=folder(LLAMA | {"architectures": [name]}))
    assert done.status == 2 and name in done.err


def test_a_precision_that_replaces_the_checkpoints_is_said(run):
    (note,) = run("vllm serve Qwen/Qwen3-8B-AWQ -q fp8").json["notes"]
    assert "stored as int4" in note
    assert run(f"{SERVE} -q bitsandbytes").json["precision"] == "int4"


def test_a_multimodal_checkpoints_own_precision_goes_before_its_text_sections(run):
    config = {"text_config": LLAMA | {"quantization_config": None}, "quantization_config": {"quant_method": "fp8"}}
    assert run(model=folder(config)).json["precision"] == "fp8"


def test_a_requantised_checkpoint_keeps_fp8_in_the_modules_that_it_leaves_out(run):
    config = model_presets()["DeepSeek-V4-Pro"]["config"] | {"num_hidden_layers": 2}
    original = run(model=folder(config), hardware="b200").json
    experts = {f"layers.{n}.ffn.experts": {"quant_algo": "NVFP4"} for n in range(2)}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": experts, "exclude_modules": ["*.attn.*"]}
    requantised = run(model=folder(config, hf_quant_config={"quantization": mixed}), hardware="b200").json
    more_scales_gb = 2 * 384 * 3 * 7168 * 3072 * (1 / 16 - 1 / 32) / 1e9
    assert requantised["weights_gb"] == pytest.approx(original["weights_gb"] + more_scales_gb)


def test_layers_that_a_search_has_cut_down_have_their_own_sizes(run):
    def block(heads_in_group, ffn_mult):
        attention = {"n_heads_in_group": heads_in_group, "no_op": heads_in_group is None}
        return {"attention": attention, "ffn": {"ffn_mult": ffn_mult, "no_op": ffn_mult is None}}

    blocks = [block(4, 5.25), block(None, 2.625), block(32, None), block(None, None)]
    config = LLAMA | {"model_type": "nemotron-nas", "num_hidden_layers": 4, "intermediate_size": None}
    summary = run(model=folder(config | {"block_configs": blocks})).json
    assert summary["parameters"] == 4096 * (2 * 128_256 + 2 * 128 * (32 + 8 + 32 + 1) + 3 * (14_336 + 7168))
    assert (summary["kv_bytes_per_token"], summary["notes"]) == (512 * (8 + 1), [])
    blocks[0]["attention"]["window_length"] = 64
    assert "attention.window_length" in run(model=folder(config | {"block_configs": blocks})).err


def test_an_eagle_head_is_told_by_its_name(run):
    run(f"{SERVE} --spec-model yuhuili/EAGLE3-LLaMA3.1-Instruct-8B --spec-tokens 2")
    assert "method: eagle3" in Path("run/scenario.yaml").read_text()


def on_nodes_with(*cards):
    terms = [{"matchExpressions": [{"key": "nvidia.com/gpu.product", "operator": "In", "values": list(cards)}]}]
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


@pytest.mark.parametrize(
    ("selector", "keys", "simulated", "warns"),
    [
        ({"nodeSelector": {"cloud.google.com/gke-accelerator": "nvidia-a100-80gb"}}, {}, "a100", False),
        (on_nodes_with("NVIDIA-H200"), {}, "h200", False),
        (on_nodes_with("NVIDIA-H200"), {"hardware": "b200"}, "b200", True),
        (on_nodes_with("NVIDIA-H200", "NVIDIA-B200"), {"hardware": "b200"}, "b200", False),
        (on_nodes_with("NVIDIA-A100-SXM4-40GB"), {}, "h100", True),
    ],
)
def test_the_card_is_the_one_that_a_pod_asks_for(run, selector, keys, simulated, warns):
    done = run(pod("", **selector), **keys)
    assert (done.json["hardware"], "asks for" in done.err) == (simulated, warns)


def test_an_engine_on_two_nodes_crosses_the_network(run, cli):
    def ttft_ms(flags, **keys):
        return run(f"{SERVE} -tp 8 {flags}", **keys).json["mean_ttft_ms"]

    assert ttft_ms("--nnodes 2", hardware="gb200") == ttft_ms("", hardware="gb200")
    assert ttft_ms("") < ttft_ms("", cluster={"cards_per_node": 4}) == ttft_ms("--nnodes 2")
    assert cli("run/scenario.yaml", "--json", "--no-dashboard").out == Path("run/summary.json").read_text()


def test_one_half_of_a_prefill_and_decode_pair_is_said_to_do_both(run):
    notes = run("python -m sglang.launch_server --model Qwen/Qwen3-8B --disaggregation-mode decode").json["notes"]
    assert "only does decode" in notes[-1]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model": "Unheard-Of-7B"}, "Unheard-Of-7B"),
        ({"hardware": "tpu-v5"}, "tpu-v5"),
        ({"engine": {"file": "vllm serve /models/Llama-3.1-8B-Instruct-Reward"}}, "Reward"),
        ({"engine": {"file": f"{SERVE} --kv-cache-dtype turboquant_k8v4"}}, "turboquant_k8v4"),
        ({"engine": {"file": f"{SERVE} --spec-method medusa --spec-tokens 2"}}, "medusa"),
        ({"engine": {"file": f"{SERVE} -tp 2 -dcp 2"}}, "context parallelism"),
        ({"engine": {"file": "vllm serve Qwen/Qwen3-30B-A3B -dp 2 -pp 2"}}, "share their experts"),
    ],
)
def test_what_cannot_be_simulated_exits_2_and_is_named(run, keys, named):
    done = run(**keys)
    assert done.status == 2 and named in done.err and not done.out
