"""A plan's commands: read back, run by a shell, and given to vLLM's own parser."""

import json
import subprocess
from pathlib import Path

import pytest
from conftest import mtp, write

import sim
from sim.assembly.refusals import refusals
from sim.assembly.setup import resolve
from sim.cost.model_config import load_shape
from sim.scenario import loading
from sim.scenario.schema import Engine
from sim.studies.planning.choices import Choice, Setting
from sim.studies.planning.launch.files import launching
from sim.studies.planning.layouts import layouts_for

ENGINES = ("vllm", "sglang", "trtllm", "fastdeploy")
ACCEPTANCE = [0.8, 0.5, 0.3]
SHELL = {"HOME": "/home/me", "MODEL": "/models/a b", "HEAD_IP": "10.0.0.1", "HOST_IP": "10.0.0.2", "PATH": ""}
SHELL |= {"ROUTER_IP": "10.0.0.3", "PREFILL_1": "p1:8100", "PREFILL_2": "p2:8100", "DECODE_1": "d1:8200"}


def planned(scheduler, keys=None, **engine):
    """The setup that a plan would simulate, and its commands."""
    given = {"mode": "timing", "hardware": "h200", "engine": {"scheduler": scheduler} | engine}
    scenario = loading.override(loading.from_mapping(given), keys or {})
    setting = Setting(loading.given_keys(scenario), {}, scenario.cluster.prefill_replicas > 0)
    assert setting.started.problem is None
    scenario = loading.override(scenario, Choice(setting, {}, {}).overrides)
    setup = resolve(scenario)
    return setup, launching(setup, scenario.engine)


def as_a_shell_runs(line):
    """The words that the program gets."""
    stubs = "".join(
        f'{name}() {{ printf "%s\\n" {name} "$@"; }}\n' for name in ("vllm", "python", "vllm-router", "trtllm-serve")
    )
    done = subprocess.run(["/bin/bash", "-c", stubs + line], env=SHELL, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def value_of(flag, line):
    words = as_a_shell_runs(line)
    return words[words.index(flag) + 1]


def read_back(line, **keys):
    return resolve(sim.load(None, {"mode": "timing", "hardware": "h200", "engine.file": line} | keys))


def every_layout(scheduler, model="Qwen3-30B-A3B"):
    return layouts_for(load_shape(model), Engine(scheduler=scheduler), 8)


@pytest.mark.parametrize("scheduler", ENGINES)
def test_every_layout_reads_back_from_its_launch_script(scheduler):
    layouts = every_layout(scheduler)
    assert any(layout.dp > 1 for layout in layouts)
    assert any(layout.pp > 1 for layout in layouts) == (scheduler != "fastdeploy")
    for layout in layouts:
        setup, started = planned(scheduler, {"model": "Qwen3-30B-A3B"}, **layout.keys())
        lines = [command["line"] for command in started.launch["commands"] if command["role"] != "router"]
        assert len(lines) == (1 if scheduler == "trtllm" else -(-layout.gpus // 8))
        found = read_back(str(write("launch.sh", "\n".join(lines))))
        assert (found.deployment.layout, found.scenario.cluster.replicas) == (setup.deployment.layout, 1), lines
        assert found.blocks == setup.blocks, lines


@pytest.mark.parametrize("scheduler", ["vllm", "sglang", "fastdeploy"])
def test_data_parallel_engines_without_expert_parallelism_are_simulated_as_launched(scheduler):
    setup, started = planned(scheduler, {"model": "Qwen3-30B-A3B"}, data_parallel_size=2)
    found = read_back(started.launch["launch"])
    assert (found.deployment.layout, found.blocks) == (setup.deployment.layout, setup.blocks)
    assert setup.deployment.layout.shares_experts == (scheduler == "vllm")


def test_layouts_that_an_engine_refuses_are_not_tried():
    def sizes(model, **kind):
        return {each.tp for each in every_layout("vllm", model) if each == each._replace(dp=1, pp=1, **kind)}

    assert sizes("Qwen2.5-7B-Instruct") == {1, 2, 4}  # 28 heads
    assert sizes("MiniMax-M2.5", spreads_experts=False) == {1, 2, 4}  # 1,536 / 8 is not whole FP8 blocks of 128
    assert 8 in sizes("MiniMax-M2.5", spreads_experts=True)
    assert all(each.tp == 1 for each in every_layout("trtllm") if each.dp > 1)


@pytest.mark.parametrize(
    ("scheduler", "prefill", "decode", "router"),
    [
        ("vllm", "kv_producer", "kv_consumer", ["http://p1:8100", "http://p2:8100", "http://d1:8200"]),
        ("sglang", "--disaggregation-mode prefill", "--disaggregation-mode decode", ["http://p2:8100"]),
        ("trtllm", "disable_overlap_scheduler=true", "cache_transceiver_config", ["disaggregated", "router.yaml"]),
        ("fastdeploy", "--splitwise-role prefill", "--splitwise-role decode", ["--splitwise"]),
    ],
)
def test_a_split_has_a_line_for_each_role_and_the_router(scheduler, prefill, decode, router):
    cluster = {"prefill_replicas": 2, "prefill": {"tensor_parallel_size": 2}}
    _, started = planned(scheduler, {"cluster": cluster}, tensor_parallel_size=4)
    lines = {command["role"]: command["line"] for command in started.launch["commands"]}
    assert prefill in lines["prefill"] and decode in lines["decode"] and started.port == 8000
    assert [read_back(lines[role]).deployment.tp for role in ("prefill", "decode")] == [2, 4]
    assert set(router) <= set(as_a_shell_runs(lines["router"]))
    if scheduler == "trtllm":
        assert json.loads(Path("router.yaml").read_text())["context_servers"]["urls"] == ["p1:8100", "p2:8100"]
    if scheduler == "fastdeploy":
        assert value_of("--router", lines["decode"]) == "10.0.0.3:8000"


@pytest.mark.parametrize(("budget", "drafts", "seqs"), [(2048, 3, 512), (1024, 3, 256), (8192, 8, 512)])
def test_fastdeploy_gets_only_limits_that_it_starts_with(budget, drafts, seqs):
    draft = mtp(drafts, acceptance=[0.5] * drafts)
    engine = {"max_num_seqs": 1024, "max_num_batched_tokens": budget, "speculative_config": draft}
    setup, started = planned("fastdeploy", {"model": "ERNIE-4.5-21B-A3B"}, **engine)
    line = started.launch["launch"]
    config = json.loads(value_of("--speculative-config", line))
    assert int(value_of("--max-num-seqs", line)) == setup.scenario.engine.max_num_seqs == seqs
    assert config["num_model_steps"] == config["num_speculative_tokens"] == min(drafts, 5)
    assert config["model"].endswith("/mtp") and value_of("--model", line) == "baidu/ERNIE-4.5-21B-A3B-Paddle"
    found = read_back(line)
    assert refusals(found.scenario.engine, found.blocks, found.deployment.hardware) == []


def test_fastdeploys_data_parallel_engines_each_get_a_server():
    _, started = planned(
        "fastdeploy", {"model": "ERNIE-4.5-21B-A3B"}, data_parallel_size=4, enable_expert_parallel=True
    )
    router, engines = (command["line"] for command in started.launch["commands"])
    assert "fastdeploy.router.launch" in router and "CUDA_VISIBLE_DEVICES=0,1,2,3 " in engines
    assert value_of("--num-servers", engines) == "4" and len(value_of("--ports", engines).split(",")) == 4


@pytest.mark.parametrize(
    ("scheduler", "keys", "model", "flag"),
    [
        ("vllm", {}, "meta-llama/Llama-3.1-8B", None),
        ("vllm", {"model": "Llama-3.1-8B-Instruct"}, "meta-llama/Llama-3.1-8B-Instruct", None),
        ("vllm", {"engine.quantization": "block_wise_fp8"}, "meta-llama/Llama-3.1-8B", "fp8"),
        ("vllm", {"engine.quantization": "wint8"}, "/path/to/Llama-3.1-8B-w8a16", None),
        ("vllm", {"engine.quantization": "awq"}, "/path/to/Llama-3.1-8B-int4", None),
        ("vllm", {"engine.file": "vllm serve Qwen/Qwen3-8B-AWQ -q awq_marlin"}, "Qwen/Qwen3-8B-AWQ", "awq_marlin"),
        ("sglang", {"model": "Qwen3-8B-FP4"}, "/path/to/Qwen3-8B-FP4", None),
        ("fastdeploy", {"engine.quantization": "w8a16"}, "meta-llama/Llama-3.1-8B", "wint8"),
    ],
)
def test_the_line_names_a_checkpoint_of_the_planned_precision(scheduler, keys, model, flag):
    setup, started = planned(scheduler, keys)
    assert (started.model, started.launch["engine_config"].get("quantization")) == (model, flag)
    assert read_back(started.launch["launch"]).deployment.precision == setup.deployment.precision
    assert model.startswith("/path/to/") == any(f"Replace {model}" in note for note in started.notes)


@pytest.mark.parametrize(
    ("written", "expanded"),
    [("~/m/Qwen3-8B", "/home/me/m/Qwen3-8B"), ("$MODEL", "/models/a b"), ("'/m/$(touch ran)'", "/m/$(touch ran)")],
)
def test_paths_expand_as_written_and_run_nothing(written, expanded):
    line = f"vllm serve {written} --spec-method eagle3 --spec-tokens 3 --spec-model {written}"
    keys = {"model": "Qwen3-8B", "engine.speculative_config.acceptance": ACCEPTANCE}
    launch = planned("vllm", keys, file=line)[1].launch["launch"]
    assert value_of("serve", launch) == json.loads(value_of("--speculative-config", launch))["model"] == expanded
    assert not Path("ran").exists()


VLLM_CASES = [
    {"max_num_batched_tokens": 512},
    {"async_scheduling": False, "enable_prefix_caching": False, "dtype": "bf16"},
    {"kv_cache_dtype": "int8"},
    {"kv_cache_dtype": "bf16", "quantization": "fp8"},
    {"quantization": "wint8"},
    {"data_parallel_size": 2},
    {"long_prefill_token_threshold": 9000, "max_model_len": 4096},
    {"speculative_config": mtp(3, acceptance=ACCEPTANCE), "async_scheduling": True},
    {"speculative_config": {"method": "eagle3", "num_speculative_tokens": 3, "acceptance": ACCEPTANCE}},
    {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "acceptance": ACCEPTANCE}},
]
SAME_NAMES = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "gpu_memory_utilization"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel"),
    *("async_scheduling", "long_prefill_token_threshold"),
)


@pytest.fixture
def parser(vllm, monkeypatch):
    """For `vllm serve` and `vllm bench serve`."""
    from sim.scheduling.vllm_setup import before_import

    before_import()
    from vllm.benchmarks.serve import add_cli_args
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.setattr(type(current_platform), "device_type", current_platform.device_type or "cpu")
    parser = FlexibleArgumentParser()
    commands = parser.add_subparsers(dest="subparser")
    ServeSubcommand().subparser_init(commands)
    add_cli_args(commands.add_parser("bench").add_subparsers().add_parser("serve"))
    return parser


@pytest.mark.peers
def test_vllm_is_told_of_a_scheduler_class_and_accepts_the_benchmark(parser, cli):
    write("mine.py", "from vllm.v1.core.sched.scheduler import Scheduler\nclass Mine(Scheduler): pass\n")
    scenario = {"engine": {"scheduler_cls": "mine.py:Mine", "max_num_seqs": 2}, "slo": {"ttft_ms": 9000, "tpot_ms": 90}}
    scenario["workload"] = {"num_prompts": 4, "max_concurrency": 2, "input_len": 40, "output_len": 2}
    scenario["plan"] = {"search": {"cluster.replicas": [1]}}
    plan = cli("plan", write("s.yaml", scenario), "--json", "--no-dashboard", "--jobs", 1).json
    server, client = (parser.parse_args(as_a_shell_runs(plan[key])[1:]) for key in ("launch", "benchmark"))
    assert (server.scheduler_cls, server.async_scheduling, client.model) == ("mine.Mine", False, server.model_tag)
    assert (client.random_input_len, client.random_output_len, client.max_concurrency) == (40, 2, 2)
    assert client.goodput == ["ttft:9000", "tpot:90"]


@pytest.mark.peers
def test_vllm_accepts_each_line_and_gets_the_planned_settings(parser):
    from vllm.config.cache import CacheConfig
    from vllm.config.scheduler import SchedulerConfig
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    model = {"model": "Qwen3-30B-A3B"}
    cases = [(model, engine) for engine in (*VLLM_CASES, *(layout.keys() for layout in every_layout("vllm")))]
    cases.append((model | {"cluster": {"prefill_replicas": 1, "prefill": {"tensor_parallel_size": 16}}}, {}))
    for keys, engine in cases:
        setup, started = planned("vllm", keys, **engine)
        commands = [command for command in started.launch["commands"] if command["role"] != "router"]
        for command in commands:
            theirs = parser.parse_args(as_a_shell_runs(command["line"])[1:])
            ours = setup.for_role(command["role"]).scenario.engine
            assert {name: getattr(theirs, name) for name in SAME_NAMES} == ours.model_dump(include=set(SAME_NAMES))
            assert (theirs.enable_prefix_caching is not False) == ours.enable_prefix_caching
            assert "/" in theirs.model_tag and theirs.quantization in (None, *QUANTIZATION_METHODS)
            assert CacheConfig(cache_dtype=theirs.kv_cache_dtype).cache_dtype.startswith(ours.kv_cache_dtype[:2])
            limits = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold")
            SchedulerConfig(is_encoder_decoder=False, **{name: getattr(theirs, name) for name in limits})
            gpus = ours.tensor_parallel_size * ours.pipeline_parallel_size * ours.data_parallel_size
            assert theirs.nnodes == -(-gpus // 8) and theirs.headless == (theirs.node_rank > 0)
            role = theirs.kv_transfer_config and theirs.kv_transfer_config.kv_role
            assert role == {"prefill": "kv_producer", "decode": "kv_consumer"}.get(command["role"])
            if draft := ours.speculation:
                config = theirs.speculative_config
                assert (config["method"], config["num_speculative_tokens"]) == (draft.method, 3)
                assert ("model" in config) == (draft.method == "eagle3")
