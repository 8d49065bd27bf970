"""Launch lines and engines' own YAML files. The expected values are from the engines' parsers."""

import random
import shlex
import subprocess
from pathlib import Path

import pytest
from conftest import mtp, write

import sim
from sim.scenario import loading
from sim.scenario.dialects.table import table_of
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import ENGINE_NAMES, Engine
from sim.scenario.to_engine import launch_line, left_out, quoted_path

SGLANG = "python -m sglang.launch_server --model-path m"
TRTLLM = "trtllm-serve m"
FASTDEPLOY = "python -m fastdeploy.entrypoints.openai.api_server --model m"


def read(file, **own):
    return read_engine(sim.load(None, {"engine": {"file": str(file)} | own}).engine)


def set_by(file, **own):
    keys = loading.given_keys(read(file, **own).engine)
    return {name: value for name, value in keys.items() if name not in ("file", "scheduler")}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-pp 2 -dp=3 -ep", {"pipeline_parallel_size": 2, "data_parallel_size": 3, "enable_expert_parallel": True}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--no-enable-prefix-caching --enable_prefix_caching", {"enable_prefix_caching": True}),
        ("--enable-chunked-mm-input", {"disable_chunked_mm_input": False}),
        ("--kv-cache-memory 2G --max-model-len auto", {"kv_cache_memory_bytes": 2**31, "max_model_len": None}),
        ("--dtype float -qcompressed-tensors", {"dtype": "float32", "quantization": "compressed-tensors"}),
        ("--spec-method mtp --spec-tokens 3", {"speculative_config": mtp(3)}),
        ("-sc.method mtp -sc.num-speculative-tokens=2", {"speculative_config": mtp(2)}),
        ("--speculative-model [ngram] --num-speculative-tokens 4", {"speculative_config": mtp(4, method="ngram")}),
        ("-cc '{\"cudagraph_capture_sizes\": [1, 8]}'", {"cudagraph_capture_sizes": [1, 8]}),
        ("--enforce-eager", {"enforce_eager": True}),
        ("--cuda-graph-sizes 16", {"cudagraph_capture_sizes": [1, 2, 4, 8, 16]}),
        ("--disable-log-requests --swap-space 4 -O2 -dcp 1 --enable-chunked-prefill --seed -1", {}),
    ],
)
def test_vllms_flags(flags, expected, caplog):
    assert set_by(f"vllm serve m {flags}") == expected and "WARNING" not in caplog.text


@pytest.mark.parametrize("before", ["--trust-remote-code", "--port 80", "-tp 2 -ep", "--unheard-of", "--model"])
def test_the_model_may_follow_flags(before):
    assert read(f"vllm serve {before} org/name --seed 1").model == "org/name"


def test_a_line_with_json_in_it_may_be_given_with_set():
    line = """vllm serve m -sc '{"method": "mtp"}' # as in production"""
    assert loading.parse_assignments([f"engine.file={line}"]) == {"engine.file": line}


def test_each_flag_is_reported_as_its_table_says(caplog):
    caplog.set_level("INFO")
    file = read("HF_TOKEN=t TZ=UTC VLLM_NEW=1 vllm serve m --port 1 --enable-lora --max-num-sqes 4 --log-tokens $MORE")
    assert file.not_modelled == ["enable_lora", "VLLM_NEW", "max_num_sqes", "log_tokens"]
    assert file.unused == ["HF_TOKEN", "port", *file.not_modelled]
    ignored, not_modelled, unknown = caplog.messages
    assert ignored.endswith("HF_TOKEN, port.") and not_modelled.endswith("enable_lora.")
    assert "unknown among vLLM's" in unknown and "Did you mean max_num_seqs" in unknown


@pytest.mark.parametrize("engine", ENGINE_NAMES)
def test_a_table_lists_a_name_once(engine):
    document = sim.io.markup.read_mapping(Path(sim.__file__).parent / f"scenario/dialects/tables/{engine}.yaml")
    groups = [document[treatment] for treatment in ("modelled", "irrelevant", "not_modelled", "refused")]
    names = [name for group in groups for listed in group.values() for name in listed]
    assert len(names) == len(set(names)) > 100 and set(document["as_simulated"]) <= set(names)


@pytest.mark.parametrize(
    ("line", "tp", "pp", "dp", "experts", "replicas"),
    [
        (f"{SGLANG} --tp 8 --dp 8 --enable-dp-attention", 1, 1, 8, 1, None),
        (f"{SGLANG} --tp 8 --ep-size 4 --pp-size 2", 8, 2, 1, 4, None),
        (f"{SGLANG} --tp 8 --dp 2 --enable-dp-attention --moe-a2a-backend deepep --ep 2", 4, 1, 2, "all", None),
        (f"{SGLANG} --tp 4 --enable-ep-moe", 4, 1, 1, "all", None),
        (f"{SGLANG} --tp 4 --ep 4 --dp 3", 4, 1, 1, "all", 3),
        (f"{SGLANG} --tp 4 --attn-dp-size 2 --dp 3", 2, 1, 2, 1, 3),
        (f"{SGLANG} --tp 4 --dp 3", 4, 1, 3, None, None),
        (f"{TRTLLM} --tp_size 8 --pp_size 2", 8, 2, 1, None, None),
        (f"{TRTLLM} --tp_size 8 --enable_attention_dp", 1, 1, 8, 1, None),
        (f"{TRTLLM} --tp_size 8 --set moe_tensor_parallel_size=4", 8, 1, 1, 2, None),
        (f"{FASTDEPLOY} -tp 2 --data-parallel-size 4 --enable-expert-parallel", 2, 1, 4, "all", None),
    ],
)
def test_layouts(line, tp, pp, dp, experts, replicas):
    file = read(line)
    engine = file.engine
    assert (engine.tensor_parallel_size, engine.pipeline_parallel_size, engine.data_parallel_size) == (tp, pp, dp)
    assert ("all" if engine.enable_expert_parallel else engine.expert_parallel_size, file.replicas) == (
        experts,
        replicas,
    )


def test_the_scenarios_key_replaces_the_files_other_way_to_say_it():
    engine = read(f"{SGLANG} --tp 8 --ep 2", enable_expert_parallel=True).engine
    assert engine.enable_expert_parallel and engine.expert_parallel_size is None
    assert read("vllm serve m -tp $TP", tensor_parallel_size=4).engine.tensor_parallel_size == 4


def test_fastdeploy_runs_one_draft_forward_unless_told():
    config = '--speculative-config \'{"method": "mtp", "num_speculative_tokens": 3}\''
    assert read(f"{FASTDEPLOY} {config}").engine.speculation.num_model_steps == 1
    assert read(f"vllm serve m {config}").engine.speculation.num_model_steps is None


@pytest.mark.parametrize(
    ("text", "scheduler"),
    [
        ("max_num_seqs: 4\nquantization: fp8", "fastdeploy"),
        ("max-num-seqs: 4\nenforce-eager: true", "vllm"),
        ("limit-mm-per-prompt: {image: 4}\nenforce-eager: true", "vllm"),
        ("tp: 2\nmem-fraction-static: 0.8", "sglang"),
        ("cuda_graph_config: {enable_padding: true}", "trtllm"),
        ("--tp 2 --context-length 99", "sglang"),
    ],
)
def test_settings_with_no_program_are_recognised_by_their_names(text, scheduler):
    assert read(write("e", text)).engine.scheduler == scheduler


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("vllm serve m -tp 8 -dcp 2", "decode_context_parallel_size is 2.*context parallelism"),
        ("vllm serve m --runner pooling", "pooling"),
        (f"{SGLANG} --tp 8 --attn-cp-size 2", "context parallelism"),
        (f"{TRTLLM} --cp_size 2", "context parallelism"),
        (f"{SGLANG} --tp 8 --ep 3", "multiple"),
        ("vllm serve m --max-num-seqs --port 1", "--max-num-seqs has no value"),
        ("vllm serve m -tp $GPUS", r"tensor_parallel_size depends on \$GPUS.*engine.tensor_parallel_size"),
        ("vllm serve m -tp $(nvidia-smi -L | wc -l)", "depends on"),
        ("vllm serve m\n--chat-template 'a", "line 2.*quotes"),
        ("text-generation-launcher --model-id m --num-shard 2", "starts no server.*engine.scheduler"),
        ("vllm bench serve --model m", "starts no server"),
        ("name: chat\nport: 80", "holds no engine's settings"),
    ],
)
def test_what_cannot_be_simulated_is_refused(text, words):
    with pytest.raises(sim.InputError, match=words):
        read(write("e", text))


def test_a_program_of_ones_own_is_read_as_the_engine_that_the_scenario_names():
    assert set_by("python serve.py --max-num-seqs 4", scheduler="vllm") == {"max_num_seqs": 4}


def test_a_config_is_found_beside_the_scenario_and_flags_go_before_it(cli, monkeypatch):
    Path("my site").mkdir()
    config = {"model": "a", "max-num-seqs": 5, "block_size": 32, "speculative_config": mtp(2, method="ngram")}
    write("my site/c.yaml", config)
    line = "vllm serve Llama-3.1-8B --max-num-seqs 7 --config c.yaml"
    sweep = {"grid": {"seed": [1]}}
    scenario = {"mode": "timing", "engine": {"file": line}, "workload": {"num_prompts": 1}, "sweep": sweep}
    loaded = sim.load(write("my site/s.yaml", scenario))
    assert loading.files_named(loaded) == [Path("my site/c.yaml").absolute()]
    assert cli("sweep", "my site/s.yaml", "--out", "out", "--jobs", 1, "--no-dashboard").status == 0
    monkeypatch.chdir("out")
    again = sim.load("scenario.yaml")
    file = read_engine(again.engine)
    assert (file.model, file.engine.max_num_seqs, file.engine.block_size) == ("Llama-3.1-8B", 7, 32)
    assert again.engine.file == loaded.engine.file
    with pytest.raises(sim.InputError, match=r"out.c\.yaml: no such file"):
        read(line)


SIZES = {"max_model_len": 4096, "max_num_seqs": 8, "max_num_batched_tokens": 512, "block_size": 32}
NEW_KEYS = {
    "pipeline_parallel_size": 2,
    "expert_parallel_size": 2,
    "dtype": "float32",
    "kv_cache_memory_bytes": 10**9,
    "speculative_config": mtp(3, num_model_steps=2),
}
STEPS = "speculative_config.num_model_steps"


@pytest.mark.parametrize(
    ("scheduler", "missing"),
    [
        ("vllm", ["expert_parallel_size", STEPS]),
        ("sglang", ["kv_cache_memory_bytes", STEPS]),
        ("trtllm", ["kv_cache_memory_bytes", STEPS]),
        ("fastdeploy", ["kv_cache_memory_bytes", "pipeline_parallel_size", "expert_parallel_size", "dtype"]),
    ],
)
def test_a_launch_line_carries_each_key_or_says_that_it_does_not(scheduler, missing):
    planned = Engine(scheduler=scheduler, tensor_parallel_size=4, async_scheduling=False, **SIZES, **NEW_KEYS)
    wanted = dict(loading.leaves(NEW_KEYS))
    found = dict(loading.leaves(set_by(launch_line(planned, "m"))))
    assert left_out(planned) == missing
    assert {name for name in wanted if found.get(name) != wanted[name]} == set(missing)


def test_a_models_path_expands_as_it_was_written_and_runs_nothing():
    paths = ["~/my models/$NAME", "${NAME}-8B", "$(echo ran)`echo ran`"]
    script = "printf '%s\\n' " + " ".join(map(quoted_path, paths))
    done = subprocess.run(["/bin/sh", "-c", script], env={"HOME": "/h", "NAME": "a b"}, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["/h/my models/a b", "a b-8B", paths[2]]


def test_the_keys_of_prefill_replicas_are_anchored_and_listed(monkeypatch):
    Path("site/model").mkdir(parents=True)
    names = ["p.yaml", "card.yaml", "big.yaml", "mine.py", "model/config.json", "model/hf_quant_config.json"]
    for name in [*names, "model/weights.bin"]:
        write(f"site/{name}", "max_num_seqs: 1")
    prefill = {"file": "p.yaml", "hardware": "card.yaml", "policy": "mine.py:First", "max_model_len": "8k"}
    grid = {"cluster.prefill.hardware": ["big.yaml", "h100"]}
    write("site/s.yaml", {"model": "model", "cluster": {"prefill": prefill}, "sweep": {"grid": grid}})
    scenario = sim.load("site/s.yaml", {"cluster.prefill.speculative_config.method": "ngram"})
    site = Path("site").absolute()
    assert loading.files_named(scenario) == sorted(site / name for name in names)
    assert loading.code_named(scenario) == [f"{site / 'mine.py'}:First"]
    assert scenario.cluster.prefill["max_model_len"] == 8000
    assert scenario.cluster.prefill["speculative_config"] == {"method": "ngram"}


def test_a_sweep_may_vary_the_prefill_replicas():
    scenario = {"mode": "timing", "workload": {"num_prompts": 2, "output_len": 2}, "cluster": {"prefill_replicas": 1}}
    rows = sim.sweep(scenario, {"sweep.grid": {"cluster.prefill.tensor_parallel_size": [1, 4]}}, jobs=1)
    assert [row["cards"] for row in rows] == [2, 5]
    with pytest.raises(sim.InputError, match=r"Did you mean 'cluster\.prefill\.max_num_seqs'"):
        sim.sweep(scenario, {"sweep.grid": {"cluster.prefill.max_num_seq": [1]}}, jobs=1)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"cluster.prefill.max_num_seq": 2}, "--set: unknown key 'cluster.prefill.max_num_seq'. Did you mean 'max_num"),
        ({"cluster.prefill.block_size": 0}, "--set: cluster.prefill.block_size: should be greater"),
        ({"cluster.prefill": [1]}, "cluster.prefill: should be keys and values"),
    ],
)
def test_a_bad_key_of_prefill_replicas_is_named(overrides, words):
    with pytest.raises(sim.InputError, match=words):
        sim.load(None, overrides)


@pytest.fixture(scope="module")
def built_parsers():
    return []


@pytest.fixture
def parser(vllm, built_parsers, monkeypatch):
    """That of the `vllm` command, and that of its `serve`."""
    if not built_parsers:
        from sim.scheduling.vllm_setup import before_import

        before_import()
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.platforms import current_platform
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        monkeypatch.setattr(type(current_platform), "device_type", current_platform.device_type or "cpu")
        command = FlexibleArgumentParser()
        built_parsers += [command, ServeSubcommand().subparser_init(command.add_subparsers(dest="subparser"))]
    return built_parsers


@pytest.mark.peers
def test_every_flag_of_vllms_parser_is_in_the_table(parser):
    table = table_of("vllm")
    options = parser[1]._option_string_actions
    for option, action in options.items():
        flag, negated = table.spellings[option.lstrip("-").replace("-", "_")]
        takes = "switch" if action.nargs == 0 else "list" if action.nargs in ("+", "*") else "value"
        assert (table.flags[action.dest], flag.takes) == (flag, takes), option
        assert negated == (option in getattr(action, "negative_option_strings", ())), option
    assert len({action.dest for action in options.values()}) > 300


VALUES = {
    "tensor_parallel_size": ["1", "2", "8"],
    "pipeline_parallel_size": ["1", "2"],
    "data_parallel_size": ["1", "4"],
    "max_model_len": ["4096", "32k", "32K", "4.1k", "1M", "auto", "-1"],
    "max_num_batched_tokens": ["512", "8K", "2.5k"],
    "kv_cache_memory_bytes": ["1000000", "10g", "4G", "None"],
    "max_num_seqs": ["1", "96", "1_024"],
    "block_size": ["16", "64"],
    "gpu_memory_utilization": ["0.85", ".5", "1", "9e-1"],
    "num_gpu_blocks_override": ["100", "None"],
    "encoder_cache_size": ["4096"],
    "long_prefill_token_threshold": ["0", "700"],
    "scheduling_policy": ["fcfs", "priority"],
    "dtype": ["auto", "half", "bfloat16", "float32"],
    "quantization": ["fp8", "compressed-tensors", "awq_marlin", "None"],
    "kv_cache_dtype": ["auto", "fp8", "fp8_e5m2"],
    "cudagraph_capture_sizes": ["1 2 4", "8 16"],
}
SWITCHES = ("enable_prefix_caching", "enable_expert_parallel", "async_scheduling", "disable_chunked_mm_input")
OTHERS = {
    "port": ["80"],
    "seed": ["-1"],
    "served_model_name": ["a b"],
    "hf_overrides": ['{"a":1}'],
    "watermark": [".1"],
}
SWITCHES += ("enforce_eager",)
OTHER_SWITCHES = ("enable_lora", "trust_remote_code", "disable_log_stats", "long_prefill_token_threshold_adaptive")
SPECULATIONS = [
    """-sc '{"method": "mtp", "num_speculative_tokens": 2}'""",
    """--speculative_config='{"method": "ngram", "num-speculative-tokens": 5}'""",
    "--spec-method eagle3 --spec-model org/draft --spec-tokens 3",
    """--spec-tokens 4 -sc '{"method": "mtp"}'""",
    "--speculative-config.method ngram --speculative-config.num_speculative_tokens=6",
    """-sc.method mtp -sc.num_speculative_tokens 1 -sc '{"method": "ngram", "num_speculative_tokens": 7}'""",
]


def random_flag(draw, options):
    """Any of a flag's spellings, perhaps cut as short as argparse allows."""
    values = VALUES | OTHERS
    name = draw.choice([*values, *SWITCHES, *SWITCHES, *OTHER_SWITCHES])
    option = draw.choice([option for option, action in options.items() if action.dest == name])
    if option.startswith("--"):
        start = option[: draw.randint(3, len(option) + 8)]
        option = start if sum(other.startswith(start) for other in options) == 1 else option
        option = draw.choice([option, "--" + option[2:].replace("-", "_")])
    words = draw.choice(values[name]).split() if name in values else []
    return [f"{option}={words[0]}"] if len(words) == 1 and draw.random() < 0.3 else [option, *words]


def random_line(draw, options):
    flags = [random_flag(draw, options) for _ in range(draw.randint(0, 12))]
    if draw.random() < 0.4:
        flags.append(shlex.split(draw.choice(SPECULATIONS)))
    draw.shuffle(flags)
    if draw.random() < 0.3:
        config = {
            name.replace("_", draw.choice("_-")): draw.choice(VALUES[name]) for name in draw.sample(list(VALUES), 4)
        }
        config = {name: value.split() if " " in value else value for name, value in config.items()}
        write("c.yaml", config | {"model": "org/other", "enable-expert-parallel": True})
        flags.insert(draw.randint(0, len(flags)), ["--config", "c.yaml"])
    elif draw.random() < 0.3:
        return [*(word for flag in flags for word in flag), "--trust-remote-code", "--model", "org/name"]
    elif draw.random() < 0.3 and not any("serve" in flag[0] for flag in flags):
        return [*(word for flag in flags for word in flag), "--trust-remote-code", "org/name"]
    return ["org/name", *(word for flag in flags for word in flag)]


@pytest.mark.peers
def test_random_lines_give_the_settings_that_vllms_parser_gives(parser):
    command, serve = parser
    for seed in range(500):
        words = ["serve", *random_line(random.Random(seed), serve._option_string_actions)]
        line = f"vllm {shlex.join(words)}"
        theirs, ours = command.parse_args(words), read(line)
        assert ours.model == theirs.model_tag, line
        assert set(ours.not_modelled) <= set(vars(theirs)), line
        for name in (*VALUES, *SWITCHES):
            expected = getattr(theirs, name)
            if name not in ours.engine.model_fields_set:
                assert expected == serve.get_default(name), (name, line)
            else:
                assert getattr(ours.engine, name) == (None if expected == -1 else expected), (name, line)
        config = {key.replace("-", "_"): value for key, value in (theirs.speculative_config or {}).items()}
        draft = ours.engine.speculation
        assert (draft and draft.method) == (theirs.spec_method or config.get("method")), line
        assert (draft and draft.num_speculative_tokens) == (theirs.spec_tokens or config.get("num_speculative_tokens"))


def test_a_null_draft_length_is_an_input_error():
    with pytest.raises(sim.InputError, match="num_speculative_tokens"):
        read("""vllm serve m --speculative-config '{"method": "mtp", "num_speculative_tokens": null}'""")
