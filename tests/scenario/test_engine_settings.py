"""Each engine's defaults, limits and flags. The expected values are from the engines' sources."""

import shlex

import pytest
from conftest import listed, mtp, write

import sim
from sim.assembly.setup import resolve
from sim.scenario.to_engine import engine_config, launch_line, left_out

VLLM = "vllm serve m"
FASTDEPLOY = "python -m fastdeploy.entrypoints.openai.api_server"
SGLANG = "python -m sglang.launch_server"
TRTLLM = "trtllm-serve m"
SIZES = ("block_size", "max_num_seqs", "max_num_batched_tokens", "max_model_len", "async_scheduling")
CONTEXT = 131_072


def setup_of(engine, **keys):
    engine = {"file": engine} if isinstance(engine, str) else engine
    return resolve(sim.load(None, {"mode": "timing", "model": "Llama-3.1-8B", "engine": engine} | keys))


def settled(engine, **keys):
    return setup_of(engine, **keys).scenario.engine


def card(gib):
    return write("card.yaml", {"memory_gb": gib * 2**30 / 1e9, "bandwidth_gb_s": 1000, "tflops": 100})


@pytest.mark.parametrize(
    ("engine", "hardware", "expected"),
    [
        ({}, "h100", (64, 8, 8192, CONTEXT, False)),
        ({}, "p800", (64, 8, CONTEXT, CONTEXT, False)),
        (FASTDEPLOY, "p800", (64, 8, 8192, 2048, False)),
        (FASTDEPLOY, "rtx4090", (64, 8, 8192, 2048, False)),
        ({"file": FASTDEPLOY, "max_model_len": None}, "h100", (64, 8, 8192, CONTEXT, False)),
        ({"scheduler": "vllm"}, "b200", (16, 1024, 8192, CONTEXT, False)),
        ({"scheduler": "vllm", "max_num_batched_tokens": 64}, "h100", (16, 1024, 64, CONTEXT, False)),
        (VLLM, "a100", (16, 256, 2048, CONTEXT, True)),
        (VLLM, "h200", (16, 1024, 8192, CONTEXT, True)),
        (VLLM, "b200", (16, 1024, 16_384, CONTEXT, True)),
        (f"{VLLM} --max-num-batched-tokens 64 --no-async-scheduling", "h100", (16, 64, 64, CONTEXT, False)),
        (f"{VLLM} --max-num-seqs 2 --max-model-len 100", "h100", (16, 2, 200, 100, True)),
        ({"scheduler": "sglang"}, "h100", (1, 2048, 8192, CONTEXT, True)),
        ({"scheduler": "sglang", "speculative_config": mtp(2)}, "b200", (1, 48, 16_384, CONTEXT, True)),
        ({"scheduler": "trtllm"}, "a100", (32, 2048, 8192, CONTEXT, True)),
    ],
)
def test_defaults(engine, hardware, expected, caplog):
    found = settled(engine, hardware=hardware)
    assert tuple(getattr(found, name) for name in SIZES) == expected
    assert "refuse" not in caplog.text


@pytest.mark.parametrize(("gib", "chunk"), [(19, 2048), (21, 4096), (59, 4096), (61, 8192), (159, 8192), (161, 16_384)])
def test_sglangs_chunk_follows_the_card(gib, chunk):
    assert settled(SGLANG, hardware=card(gib), model="ERNIE-4.5-0.3B").max_num_batched_tokens == chunk


def test_the_memory_share_has_each_engines_meaning():
    def kv_gb(name, share):
        setup = setup_of({"scheduler": name, "gpu_memory_utilization": share})
        return setup.blocks * setup.scenario.engine.block_size * 131_072 / 1e9

    context_gb = 0.51 * 2**30 / 1e9  # SGLang measures free memory, of which the CUDA context has taken this much
    assert kv_gb("sglang", 0.5) == pytest.approx(0.5 * 85 - 16.06 - context_gb, abs=0.1)
    assert kv_gb("trtllm", 0.4) == pytest.approx(kv_gb("trtllm", 0.8) / 2, rel=1e-3)
    assert [settled(e).gpu_memory_utilization for e in ({"scheduler": "vllm"}, VLLM, SGLANG)] == [0.9, 0.92, 0.828]
    assert settled({"file": VLLM, "gpu_memory_utilization": 0.9}).gpu_memory_utilization == 0.9


def test_a_calibration_keeps_the_scheduling_that_it_was_fitted_with(cli):
    write("old.yaml", {"format_version": 1, "fitted_to": "4 runs", "host_time_hidden": False})
    assert not settled(VLLM, profile="old.yaml").async_scheduling
    write("s.yaml", {"engine": {"file": "vllm serve Llama-3.1-8B"}})
    write("m.csv", "input_len,output_len,concurrency,ttft_ms,tpot_ms\n512,8,1,40,8\n")
    assert cli("calibrate", "s.yaml", "m.csv", "--out", "new.yaml", "--jobs", 1).status == 0
    assert settled({"scheduler": "vllm"}, profile="new.yaml").async_scheduling


@pytest.mark.parametrize(
    ("engine", "key", "last_good", "first_bad"),
    [
        ({"scheduler": "vllm", "max_num_batched_tokens": 64}, "max_num_seqs", 64, 65),
        ({"scheduler": "vllm", "num_gpu_blocks_override": 4}, "max_model_len", 48, 49),
        ({"scheduler": "vllm", "max_model_len": 99}, "long_prefill_token_threshold", 99, 100),
        ({"file": "vllm serve Llama-3.1-8B"}, "num_gpu_blocks_override", 8193, 8192),
        ({"file": FASTDEPLOY}, "num_gpu_blocks_override", 34, 33),
        ({"file": FASTDEPLOY}, "max_num_seqs", 4, 3),
        ({"num_gpu_blocks_override": 20}, "max_model_len", 1215, 1216),
        ({}, "max_num_seqs", 512, 513),
        ({"max_num_seqs": 32, "speculative_config": mtp(2)}, "max_num_batched_tokens", 96, 95),
        ({}, "max_num_batched_tokens", 64, 63),
        ({"max_num_batched_tokens": 64}, "max_model_len", 16, 15),
        ({}, "speculative_config", mtp(5), mtp(6)),
        ({}, "speculative_config", {"method": "ngram"}, {"method": "eagle3"}),
        ({"scheduler": "sglang", "block_size": 16}, "max_num_batched_tokens", 96, 100),
    ],
)
def test_what_the_engine_would_refuse_runs_with_a_warning(cli, engine, key, last_good, first_bad):
    for value, warnings in ((last_good, 0), (first_bad, 1)):
        scenario = {"mode": "timing", "engine": engine | {key: value}, "workload": listed((9, 5))}
        done = cli(write("s.yaml", scenario), "--json", "--no-dashboard")
        assert done.json["completed"] == 1 and done.err.count("would refuse to start") == warnings


def test_fastdeploy_cuts_outputs_and_a_stored_run_does_too():
    scenario = {"workload": listed((30, 20), (30, 10), (40, 1)), "engine": {"max_model_len": 40}}
    assert sim.run(scenario).summary["rejected"] == 2
    result = sim.run(scenario, {"engine.file": FASTDEPLOY})
    assert result.passed and [len(line["token_ids"]) for line in result.outputs] == [10, 10, 0]
    assert "cut to fit max_model_len (40): 1 of 3" in result.summary["notes"][0]
    assert sim.run(result.save("run", dashboard=False)).requests == result.requests


def test_a_short_limit_in_a_sweep_leaves_the_other_points_outputs_whole():
    write("t.csv", "input_len,output_len\n30,50\n")
    scenario = {"mode": "timing", "engine": {"file": FASTDEPLOY}, "workload": {"trace": "t.csv"}}
    short, long = sim.sweep(scenario, {"sweep.grid": {"engine.max_model_len": [40, 80]}}, jobs=1)
    assert (short["total_output_tokens"], long["total_output_tokens"]) == (10, 50)


EXTRA = {
    "kv_cache_config": {"tokens_per_block": 64, "max_tokens": 6400, "free_gpu_memory_fraction": 0.5, "dtype": "fp8"},
    "speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 3},
    "disable_overlap_scheduler": True,
    "max_batch_size": 99,
}
SET_BY_BOTH = {
    "max_model_len": 4096,
    "max_num_seqs": 12,
    "max_num_batched_tokens": 1024,
    "block_size": 64,
    "num_gpu_blocks_override": 100,
    "gpu_memory_utilization": 0.7,
    "async_scheduling": False,
    "enable_prefix_caching": False,
    "tensor_parallel_size": 2,
    "enable_expert_parallel": True,
}


@pytest.mark.parametrize(
    ("scheduler", "text"),
    [
        (
            "sglang",
            "docker run --gpus all -p 80:80 lmsysorg/sglang:latest python3 -m sglang.launch_server "
            "--model-path Qwen/Qwen3-30B-A3B --context-length 4096 --max-running-requests 12 --tp 2 --ep 2 "
            "--chunked-prefill-size 1024 --page-size 64 --max-total-tokens 6400 --mem-fraction 0.7 "
            "--disable-overlap-schedule --disable-radix-cache --kv-cache-dtype fp8_e4m3 --speculative-algorithm NEXTN "
            "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4 --port 80",
        ),
        (
            "sglang",
            "model-path: Qwen/Qwen3-30B-A3B\ncontext-length: 4096\nmax-running-requests: 12\ntp-size: 2\nep-size: 2\n"
            "chunked-prefill-size: 1024\npage-size: 64\nmax-total-tokens: 6400\nmem-fraction-static: 0.7\nport: 80\n"
            "disable-overlap-schedule: true\ndisable-radix-cache: true\nkv-cache-dtype: fp8_e4m3\n"
            "speculative-algorithm: EAGLE\n",
        ),
        *(
            (
                "trtllm",
                f"{start} --tp_size 2 --ep_size 2 --max_seq_len 4096 --max_batch_size 12 --max_num_tokens 1024 "
                "--backend pytorch --kv_cache_free_gpu_memory_fraction 0.7 --extra_llm_api_options extra.yaml "
                "--set kv_cache_config.enable_block_reuse=false",
            )
            for start in (
                "trtllm-serve Qwen/Qwen3-30B-A3B --port 80",
                "mpirun -n 1 /usr/bin/trtllm-serve serve Qwen/Qwen3-30B-A3B --port 80",
                "trtllm-serve --port 80 Qwen/Qwen3-30B-A3B",
            )
        ),
    ],
)
def test_sglangs_and_trtllms_flags(cli, scheduler, text):
    write("extra.yaml", EXTRA)
    write("s.yaml", {"mode": "timing", "engine": {"file": str(write("e", text))}, "workload": listed((9, 5))})
    done = cli("s.yaml", "--json", "--no-dashboard", "--out", "run")
    engine = sim.load("run").engine
    assert {name: getattr(engine, name) for name in SET_BY_BOTH} == SET_BY_BOTH
    assert (engine.speculation.method, engine.speculation.num_speculative_tokens) == ("mtp", 3)
    assert engine.kv_cache_dtype.startswith("fp8") and "port" in done.err and "warning" not in done.err
    assert (done.json["scheduler"], done.json["served_model"]) == (scheduler, "Qwen3-30B-A3B-Instruct-2507")
    assert done.json["standing"]["basis"].endswith("none of them with Qwen3-30B-A3B-Instruct-2507 or speculation")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{SGLANG} --tp 2 --dp 4", (2, 4, False, 8192)),
        (f"{SGLANG} --tp 8 --dp 4 --enable-dp-attention --ep 8", (2, 4, True, 2048)),
        (f"{SGLANG} --tp 8 --attn-dp-size 8 --ep 8 --chunked-prefill-size 4096", (1, 8, True, 512)),
        (f"{TRTLLM} --tp_size 4 --ep_size 4 --enable_attention_dp", (1, 4, True, 8192)),
    ],
)
def test_data_parallel_attention_keeps_the_number_of_cards(line, expected):
    found = settled(line, model="Qwen3-30B-A3B")
    names = ("tensor_parallel_size", "data_parallel_size", "enable_expert_parallel", "max_num_batched_tokens")
    assert tuple(getattr(found, name) for name in names) == expected


@pytest.mark.parametrize(
    ("text", "reported"),
    [
        (f"{SGLANG} --schedule-policy lpm --enable-mixed-chunk", "schedule_policy, enable_mixed_chunk"),
        (f"{SGLANG} --enable-priority-scheduling", "enable_priority_scheduling"),
        (f"{SGLANG} --chunked-prefill-size -1", "chunked_prefill_size"),
        (f"{SGLANG} --speculative-algorithm STANDALONE", "speculative_algorithm"),
        (f"{SGLANG} --speculative-algorithm EAGLE3 --speculative-eagle-topk 4", "speculative_eagle_topk"),
        (f"{SGLANG} --json-model-override-args '{{\"num_hidden_layers\": 2}}'", "json_model_override_args"),
        (f"{VLLM} --long-prefill-token-threshold-adaptive", "long_prefill_token_threshold_adaptive"),
        (f"{VLLM} --hf-overrides.num_hidden_layers 2 --rope-scaling {{}} --swap-space 16", "hf_overrides"),
        (f"{VLLM} --scheduler-cls os.system", "scheduler_cls"),
        (f"VLLM_ATTENTION_BACKEND=FLASHINFER {VLLM}", "VLLM_ATTENTION_BACKEND"),
        ("kv_cache_config: {sink_token_length: 9}", "kv_cache_config.sink_token_length"),
        (f"{TRTLLM} --set scheduler_config.capacity_scheduler_policy=MAX_UTILIZATION", "capacity_scheduler_policy"),
        (f"{VLLM} --no-enable-chunked-prefill", "enable_chunked_prefill"),
        (f"{FASTDEPLOY} --speculative-config '{{\"num_speculative_tokens\": 2}}'", "drafts nothing. Add one"),
    ],
)
def test_flags_that_are_not_modelled_are_reported(text, reported, caplog):
    settled({"file": str(write("e", text))})
    assert [record.levelname for record in caplog.records if record.message.endswith(f"{reported}.")] == ["WARNING"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{SGLANG} --max-running-requests many", "max_running_requests"),
        (f"{SGLANG} --tp 4 --attn-dp-size 3", "multiple"),
        (f"{SGLANG} --max-total-tokens 0", "max_total_tokens is 0"),
        (f"{TRTLLM} --config gone.yaml", "gone.yaml: no such file"),
    ],
)
def test_a_bad_flag_is_named(line, words):
    with pytest.raises(sim.InputError, match=words):
        settled(line)


COMMON = {"num_gpu_blocks_override": 9000, "block_size": 64, "max_model_len": 4096, "enable_prefix_caching": False}
LAYOUT = {"data_parallel_size": 2, "enable_expert_parallel": True, "gpu_memory_utilization": 0.8}
OWN_KEYS = {
    "fastdeploy": {"max_prefill_batch": 5, "enc_dec_block_num": 3, "prealloc_dec_block_slot_num_threshold": 7}
    | {"enable_output_caching": False, "quantization": "wint8", "kv_cache_dtype": "fp8"},
    "vllm": {"long_prefill_token_threshold": 99, "disable_chunked_mm_input": True, "scheduling_policy": "priority"}
    | {"cudagraph_capture_sizes": [8, 16], "quantization": "fp8", "kv_cache_dtype": "fp8", "enforce_eager": True},
    "sglang": {"max_prefills_per_step": 2, "scheduling_policy": "priority", "quantization": "fp8"}
    | {"enforce_eager": True, "scheduler_recv_interval": 10},
    "trtllm": {"enable_chunked_prefill": True, "kv_cache_dtype": "fp8"},
}


@pytest.mark.parametrize("scheduler", OWN_KEYS)
def test_a_launch_line_and_a_file_read_back_as_they_were_written(scheduler, caplog):
    # Without expert parallelism, vLLM's data-parallel engines still share the experts, and TensorRT-LLM has none.
    without_expert_parallelism = {"vllm": {"data_parallel_size": 2, "expert_parallel_size": 1}, "trtllm": {}}.get(
        scheduler, {"data_parallel_size": 2}
    )
    for keys in (
        {},
        {"async_scheduling": True} | without_expert_parallelism,
        COMMON | {"async_scheduling": False, "speculative_config": {"method": "ngram", "num_speculative_tokens": 4}},
        LAYOUT | OWN_KEYS[scheduler] | {"speculative_config": mtp(3)},
    ):
        planned = settled({"scheduler": scheduler} | keys, model="Qwen3-30B-A3B", hardware="b200")
        files = [{"file": launch_line(planned, "Qwen/Qwen3-30B-A3B")}]
        if scheduler != "fastdeploy" or "max_prefill_batch" not in keys:  # which is a variable, not a key
            files.append({"file": str(write("e.yaml", engine_config(planned))), "scheduler": scheduler})
        for file in files:
            read_back = settled(file, model="Qwen3-30B-A3B", hardware="b200")
            assert dict(read_back) == dict(planned) | {"truncate_outputs": scheduler == "fastdeploy"}
        assert left_out(planned) == [] and not caplog.text


@pytest.mark.parametrize(
    ("engine", "flag", "said"),
    [
        ({"scheduler": "vllm", "max_num_batched_tokens": 512}, "--max-num-seqs 512", "lowers max_num_seqs"),
        ({"num_gpu_blocks_override": 40}, "--max-model-len 2495", "lowers max_model_len"),
        ({"max_num_seqs": 600}, "--max-num-seqs 512", "lowers max_num_seqs"),
        ({"scheduler": "sglang", "encoder_cache_size": 9}, "--page-size 1", "leaves out encoder_cache_size"),
        ({"scheduler": "trtllm", "quantization": "fp8"}, "/path/to/Llama-3.1-8B-fp8", "already fp8"),
    ],
)
def test_plan_says_where_its_launch_line_differs(cli, engine, flag, said):
    scenario = {"engine": engine, "workload": listed((9, 5)) | {"max_concurrency": 1}, "slo": {"ttft_ms": 2000}}
    write("s.yaml", scenario | {"plan": {"search": {"cluster.replicas": [1]}}})
    plan = cli("plan", "s.yaml", "--json", "--out", "plan", "--no-dashboard", "--jobs", 1).json
    assert f"{flag} " in plan["launch"] and any(said in line for line in plan["assumptions"])
    done = cli("--set", "engine.file=plan/launch.sh", "--set", "mode=timing", "--json", "--no-dashboard")
    assert done.json["scheduler"] == plan["scheduler"] and "warning" not in done.err


SCHEDULING = {
    "max_prefill_batch": 1,
    "enable_output_caching": False,
    "disable_chunked_mm_input": True,
    "enable_chunked_prefill": False,
    "max_prefills_per_step": 1,
    "encoder_cache_size": 9,
}


def read_keys(engine):
    (note,) = setup_of(engine | SCHEDULING).notes
    return {name for name in SCHEDULING if name not in note}


@pytest.mark.parametrize(
    ("scheduler", "own"),
    [
        ("fastdeploy", {"max_prefill_batch", "enable_output_caching"}),
        ("vllm", {"disable_chunked_mm_input"}),
        ("sglang", set()),
        ("trtllm", {"enable_chunked_prefill"}),
    ],
)
def test_keys_of_another_scheduler_are_reported(scheduler, own):
    assert read_keys({"scheduler": scheduler}) == own | {"max_prefills_per_step", "encoder_cache_size"}


@pytest.fixture
def vllm_class(vllm):
    return {"scheduler_cls": "vllm.v1.core.sched.scheduler:Scheduler"}


@pytest.mark.peers
def test_settings_with_vllms_class(vllm_class):
    assert read_keys(vllm_class) == {"disable_chunked_mm_input", "enable_chunked_prefill", "encoder_cache_size"}
    engine = vllm_class | {"num_gpu_blocks_override": 4, "max_num_batched_tokens": 32}
    result = sim.run({"mode": "timing", "engine": engine, "workload": listed((40, 8), (40, 9))})
    assert [row["status"] for row in result.requests] == ["completed", "rejected"]
    assert (result.scenario.engine.max_model_len, result.scenario.engine.max_num_seqs) == (48, 32)
    with pytest.raises(sim.InputError, match="holds a request of 48 tokens"):
        settled(engine | {"max_model_len": 49})


@pytest.mark.peers
def test_vllm_itself_reads_launch_lines_as_we_do(vllm_class, monkeypatch):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from sim.scheduling.vllm_setup import _model_folder

    platform = type(current_platform)
    monkeypatch.setattr(platform, "device_type", platform.device_type or "cpu")
    monkeypatch.setattr(platform, "is_device_capability", lambda *_: False)
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    chosen = {"scheduler": "vllm", "speculative_config": mtp(2), "scheduling_policy": "priority", "block_size": 32}
    planned = settled(COMMON | chosen)
    for name, gb, flags in (
        ("a100", 85, "--max-model-len 9000"),
        ("h200", 150, "--max-model-len 9000"),
        ("b200", 191, "--max-model-len 9000"),
        ("b200", 191, "--max-model-len 100 --max-num-seqs 3"),
        ("h100", 85, "--max-model-len 9000 --max-num-batched-tokens 70"),
        ("b200", 191, launch_line(planned, "m").removeprefix(VLLM)),
    ):
        monkeypatch.setattr(platform, "get_device_name", lambda *_, name=name: name)
        monkeypatch.setattr(platform, "get_device_total_memory", lambda *_, gb=gb: gb * 10**9)
        words = ["--model", _model_folder().name, "--skip-tokenizer-init", *shlex.split(flags)]
        config = EngineArgs.from_cli_args(parser.parse_args(words)).create_engine_config(UsageContext.OPENAI_API_SERVER)
        ours = settled(f"{VLLM} {flags}", hardware=name)
        for key in ("max_num_seqs", "max_num_batched_tokens", "async_scheduling"):
            assert getattr(ours, key) == getattr(config.scheduler_config, key), (name, flags, key)
        sizes = ours.block_size, config.cache_config.block_size
        assert sizes == ((32, 32) if "--block-size" in flags else (16, 64))  # docs/scenario.md says why
        share = config.cache_config.gpu_memory_utilization or config.cache_config.DEFAULT_GPU_MEMORY_UTILIZATION
        assert ours.gpu_memory_utilization == share
