import gzip
import json
import math
from pathlib import Path

import pytest
from conftest import CONFIGS, mtp, write
from hypothesis import given, settings
from hypothesis import strategies as st

import sim
from sim.assembly.setup import resolve
from sim.assembly.simulation import build_workload
from sim.cli import main
from sim.scenario.loading import all_keys

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 "
    "18:15:46.5000000,374,44\n2023-11-16 18:15:50.7500000,1396,109\n"
)
EXPECTED = [(0, 374, 44), (4.25, 1396, 109)]
HEADER, FIRST, SECOND = AZURE.splitlines()


def read(content, **keys):
    Path("t").write_bytes(content if isinstance(content, bytes) else content.encode())
    specs = build_workload(sim.load(None, {"workload": {"trace": "t", **keys}})).specs
    return [(spec.arrival_ns / 1e9, spec.input_len, spec.output_len) for spec in specs]


@pytest.mark.parametrize(
    "content",
    [
        AZURE.encode("utf-8-sig"),
        AZURE.encode("utf-16"),
        gzip.compress(AZURE.encode(), mtime=0),
        AZURE.replace("\n", "\r\n").lower(),
        AZURE.replace(",", ";"),
        AZURE.replace(",", "\t"),
        f"Export, November\n\n{HEADER}\n\n{SECOND}\n,,\n{FIRST}",
        f'{HEADER}\n16/11/2023 18:15:46.5,374.0,44\n16/11/2023 18:15:50.75,"1,396",109',
        f"{HEADER}\n2023-11-16T19:15:46.5+01:00,374,44\n2023-11-16T18:15:50.75Z,1396,109",
        f'{HEADER}\n"Nov 16, 2023 6:15:46.5 PM",374,44\n"Nov 16, 2023 6:15:50.75 PM",1396,109',
        "arrived_at;num_prefill_tokens;num_decode_tokens\n0,5;374;44\n4,75;1396;109",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log "
        "Type\n5,A,374,44,418,API\n9.25,A,1396,109,1505,API",
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n2024-10-15T12:00:00Z,9,374,44\n2024-10-15T12:00:04.25Z,0,1396,109",
        '{"timestamp": 0, "input_length": 374, "output_length": 44}\n'
        '{"timestamp": 4250, "input_length": 1396, "output_length": 109}',
        json.dumps(
            [{"chat_id": 1, "timestamp": t, "input_length": a, "output_length": b} for t, a, b in EXPECTED], indent=1
        ),
        "timestamp,input_length,output_length\n1714554000,374,44\n1714554004.25,1396,109",
        "time,input_len,output_len\n1714554000000,374,44\n1714554004250,1396,109",
        "date,time,input_len,output_len\n2024-05-01,23:59:58,374,44\n2024-05-02,00:00:02.25,1396,109",
        f"{HEADER}\n01/May/2024:09:00:00 +0000,374,44\n01/May/2024:09:00:04.25 +0000,1396,109",
        f'{HEADER}\n"May 1, 2024 @ 09:00:00.000",374,44\n"May 1, 2024 @ 09:00:04.250",1396,109',
        "\n".join(
            json.dumps({"created": 1714554000 + t, "usage": {"prompt_tokens": a, "completion_tokens": b}})
            for t, a, b in EXPECTED
        ),
        json.dumps({"input_lens": [1396, 374], "output_lens": [109, 44], "start_times": [104.25, 100]}),
    ],
    ids=lambda content: repr(content)[-30:],
)
def test_traces_as_people_save_them(content):
    assert read(content) == EXPECTED
    assert read(content, limit=1) == EXPECTED[:1]


@pytest.mark.parametrize(
    ("content", "message", "fix"),
    [
        (f"{HEADER}\n01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1", "date_order", {"date_order": "day_first"}),
        ("time,input_len,output_len\n0,1,1\n86400,1,1", "time_unit", {"time_unit": "s"}),
        (
            "at,a,b\n0,1,1\n86400000,1,1",
            "columns",
            {"time_unit": "ms", "columns": {"arrival": "at", "input_len": "a", "output_len": "b"}},
        ),
        (AZURE.replace("374", "-3"), "line 2: ContextTokens", None),
        (AZURE.replace("1396", "1,396"), "line 3: 4 values", None),
        (AZURE.replace("1396", "1.000"), "line 3", None),
        ("arrived_at,input_len,output_len\nnan,1,1", "line 2", None),
        ("arrived_at,input_len,output_len\n#DIV/0!,1,1\n2,1,1", "line 2", None),
        ("timestamp,input_length,output_length\n0.5,1,1\n86400.5,1,1", "time_unit", {"time_unit": "s"}),
        (f"{HEADER}\n23:59:58,1,1\n00:00:01,1,1", "line 3: .* another day", None),
        (HEADER, "no requests", None),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(content, message, fix):
    with pytest.raises(sim.InputError, match=message):
        read(content)
    if fix:
        assert read(content, **fix)[1][0] == 86_400


def test_limit_leaves_the_rest_of_a_large_file_unread():
    rows = "".join(f"{n},5,5\n" for n in range(200_000))
    assert len(read(f"arrived_at,input_len,output_len\n{rows}0,9,9\nbroken\n", limit=3)) == 3


def test_every_public_trace_is_read(data):
    found = {
        path.name: build_workload(sim.load(None, {"workload.trace": path})).specs
        for path in (data / "traces").iterdir()
    }
    assert [len(found[name]) for name in sorted(found)] == [19_366, 12_031, 2000, 300, 300, 8819]
    assert [found[name][0].hash_block_size for name in ("mooncake_conversation.jsonl", "sharegpt_qwen.jsonl")] == [
        512,
        16,
    ]


def test_sample_engine_configs_run(cli, data):
    for path in (data / "engine_configs").iterdir():
        model = "ERNIE-4.5-VL-28B-A3B" if "vl" in path.name else "ERNIE-4.5-300B-A47B"
        write(
            "s.yaml",
            {"model": model, "hardware": "p800" if "p800" in path.name else "h800", "engine": {"file": str(path)}},
        )
        done = cli("s.yaml", "--json", "--no-dashboard", "--set", "workload.num_prompts=4")
        assert done.status == 0 and (done.json["spec_decode_acceptance_rate"] is not None) == ("mtp" in path.name)
        assert "swap_space" not in done.err


@pytest.mark.parametrize(
    "text",
    [
        "max-model-len: 32K\nenable-prefix-caching: False\nport: 80\nenable-lora: true\nmax-num-seqs: 5\n"
        'speculative-config: \'{"method": "mtp", "num_speculative_tokens": 2}\'',
        "vllm serve meta-llama/Llama-3.1-8B --max-model-len=32K --no-enable-prefix-caching "
        "\\\n --port 80 --enable-lora --max-num-seqs 5 "
        '--speculative-config \'{"method": "deepseek_mtp", "num_speculative_tokens": 2}\'',
    ],
)
def test_engine_files_and_launch_lines(cli, text):
    write("e", text)
    write(
        "s.yaml",
        {"mode": "timing", "engine": {"file": "e", "max_num_seqs": 7, "speculative_config": {"acceptance_length": 2}}},
    )
    engine = resolve(sim.load("s.yaml")).scenario.engine
    assert (engine.max_model_len, engine.enable_prefix_caching, engine.max_num_seqs) == (32_768, False, 7)
    assert (engine.speculation.num_speculative_tokens, engine.speculation.acceptance_length) == (2, 2)
    ignored, warned, *_ = cli("s.yaml", "--no-dashboard").err.splitlines()
    assert ignored.endswith("port.") and warned.startswith("warning") and warned.endswith("enable_lora.")


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve Qwen/Qwen3-32B-FP8 -tp 2",
        "CUDA_VISIBLE_DEVICES=0,1 /usr/bin/vllm serve /data/Qwen3-32B-FP8/ --tensor-parallel 2",
        "python3 -m vllm.entrypoints.openai.api_server --model Qwen/Qwen3-32B -q fp8 -tp 2",
        "docker run --gpus all --name vllm -p 80:80 vllm/vllm-openai:latest --model Qwen/Qwen3-32B-FP8 -tp=2",
        "docker run --ipc=host vllm/vllm-openai Qwen/Qwen3-32B-FP8 --tensor-parallel-size 2",
    ],
)
def test_a_launch_line_gives_the_engine_and_the_model(cli, line):
    engine = {"scheduler": "vllm", "tensor_parallel_size": 2, "quantization": "fp8"}
    engine |= {"async_scheduling": True, "gpu_memory_utilization": 0.92}
    spelt_out = sim.run({"mode": "timing", "model": "Qwen3-32B", "engine": engine}).summary
    done = cli(write("s.yaml", {"mode": "timing", "engine": {"file": line}}), "--json", "--out", "run")
    assert done.json == spelt_out == sim.run("run").summary and "warning" not in done.err


@pytest.mark.parametrize(
    ("keys", "text", "served", "said"),
    [
        ({"model": "Qwen3-8B"}, "vllm serve Qwen/Qwen3-14B", "Qwen3-8B", "names Qwen/Qwen3-14B"),
        ({}, "model: Qwen/Qwen3-14B", "Qwen3-14B", "engine.scheduler: vllm"),
        ({}, "tensor-paralel-size: 2", "Llama-3.1-8B", "Did you mean tensor_parallel_size?"),
    ],
)
def test_what_an_engine_file_leaves_in_doubt_is_said(cli, keys, text, served, said):
    scenario = {"mode": "timing", "engine": {"file": str(write("e", text))}} | keys
    done = cli(write("s.yaml", scenario), "--json", "--no-dashboard")
    assert done.json["served_model"] == served and said in done.err


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ("engine: {max_num_seq: 3}", "s.yaml: unknown key 'engine.max_num_seq'. Did you mean 'max_num_seqs'?"),
        ("max_num_seqs: 3\nmax_model_len: 99\nport: 1", "--set engine.file=s.yaml"),
        ("max_num_seqs: 3", "engine.max_num_seqs"),
        ("workload: {trace: gone.csv}", "gone.csv: no such file"),
        ("model: Llama-3.1-70B", "141.1 GB"),
        ("model: Llama-3.1-70B", "tensor_parallel_size that fits is 2"),
        ("engine: {file: vllm serve /models/Unheard-Of-7B}", "no folder here, no preset"),
        ("hardware: h10", "h100"),
        ("workload: {images_per_request: 1}", "no vision tower"),
        ("workload: {request_rate: .nan}", "request_rate"),
        ("workload: {input_len: [9, 3]}", "low first"),
        ("seed: 1\nseed: 2", "line 2"),
        ("a: &a [*a]", "nested"),
        ("workload: {num_prompts: 1e9}", "num_prompts"),
        ("workload: {num_prompts: 100000, input_len: 8000}", "workload.limit"),
        ({"mode": "timing", "faults": ["stale_draft_cache"]}, "mode: numeric"),
        ({"engine": {"speculative_config": mtp(2, acceptance=[0.5])}}, "each of the 2"),
        ({"engine": {"speculative_config": mtp(2, acceptance=[0.5, 0.6])}}, "never rises"),
        ({"engine": {"speculative_config": mtp(1, acceptance=[0.5], accept_ratio=0.4)}}, "keep one"),
    ],
)
def test_bad_input_gets_one_message(cli, scenario, words):
    done = cli(write("s.yaml", scenario))
    assert done.status == 2 and words in done.err and done.err.count("\n") == 1 and not done.out
    assert not Path("runs").exists()


def test_keys_that_cannot_act_are_reported():
    notes = sim.run(
        {"mode": "timing", "engine": {"long_prefill_token_threshold": 9}, "numerics": {"temperature": 1}}
    ).summary["notes"]
    assert "long_prefill_token_threshold" in notes[0] and "temperature" in notes[1]


def test_three_syntaxes_and_relative_paths(tmp_path):
    (tmp_path / "in").mkdir()
    texts = {
        "yaml": "workload: {trace: t.csv}",
        "json": '{"workload": {"trace": "t.csv"}}',
        "toml": 'workload.trace = "t.csv"',
    }
    for suffix, text in texts.items():
        assert sim.load(write(f"in/s.{suffix}", text)).workload.trace == str(tmp_path / "in/t.csv")
    assert sim.load("in/s.yaml", {"workload.trace": "t.csv"}).workload.trace == str(tmp_path / "t.csv")


def damage(draw, text):
    content = bytearray(text.encode())
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        pieces = st.sampled_from(
            [b"", b'"', b",", b"\n", b"-", b"[", b"{", b"}", b"null", b"e99", b": ", b"\xff", b".", b"*", b"!!"]
        )
        content[at : at + draw(st.integers(0, 6))] = draw(pieces | st.binary(max_size=3))
    return bytes(content)


MOONCAKE = '{"timestamp": 5, "input_length": 40, "output_length": 4, "hash_ids": [1, 2, 3], "image_tokens": [8]}\n' * 2
BENCHMARK = '{"input_lens": [13, 37], "output_lens": [1, 4], "start_times": [1.5, 2], "max_concurrency": 2}'
QUICK = ["--set", "mode=timing", "--set", "workload.limit=4", "--no-dashboard", "--json", "--force", "--out", "out"]


@settings(max_examples=400)
@given(st.data())
def test_damaged_files_never_crash(data):
    key, text = data.draw(
        st.sampled_from(
            [
                *(("workload.trace", text) for text in (AZURE, MOONCAKE, BENCHMARK)),
                ("engine.file", 'max_num_seqs: 4\nspeculative_config: \'{"method": "mtp"}\''),
                ("engine.file", "vllm serve m -tp 2 --speculative-config.method mtp"),
                ("engine.file", "sglang serve m --tp 4 --attn-dp-size 2 --speculative-algorithm NEXTN --page-size 8"),
                ("engine.file", "trtllm-serve m --tp_size 2 --ep_size 2 --set kv_cache_config.max_tokens=9000"),
                ("engine.file", "kv_cache_config: {dtype: fp8}\nspeculative_config: {decoding_type: MTP}"),
                (None, (CONFIGS / "demo.yaml").read_text()),
            ]
        )
    )
    Path("file").write_bytes(damage(data.draw, text))
    assert main([*(["--set", f"{key}=file"] if key else ["file"]), "--set", "model=Qwen2.5-VL-7B", *QUICK]) in (0, 2)


@pytest.mark.parametrize("key", list(all_keys(sim.Scenario)))
def test_odd_values_never_crash(key):
    for value in (
        None,
        -1,
        0,
        1,
        10**30,
        1e-300,
        math.nan,
        math.inf,
        True,
        "",
        "x",
        "\0",
        [],
        [None],
        [2, 1],
        {},
        {1: 2},
    ):
        try:
            summary = sim.run({"mode": "timing", "workload": {"num_prompts": 2, "output_len": 2}}, {key: value}).summary
        except sim.InputError:
            continue
        assert (
            json.loads(json.dumps(summary, allow_nan=False))["completed"] + summary["rejected"] + summary["aborted"] > 0
        )


def test_a_gateways_failed_requests_and_cache_hits(cli):
    write(
        "t.csv",
        "arrival_s,prompt_tokens,completion_tokens,cached_tokens\n0,200,5,\n1,200,0,0\n2,200,5,128\n3,200,5,128\n",
    )
    write("s.yaml", {"mode": "timing", "engine": {"scheduler": "vllm"}, "workload": {"trace": "t.csv"}})
    done = cli("s.yaml", "--json", "--no-dashboard")
    assert (done.json["rejected"], done.json["prefix_cache_hit_rate"]) == (1, 0)
    assert "workload.skip_bad_rows" in done.err and "workload.columns.cached_tokens" in done.err
    keys = {"workload.skip_bad_rows": True, "workload.columns": {"cached_tokens": "cached_tokens"}}
    summary = sim.run("s.yaml", keys).summary
    assert (summary["completed"], summary["rejected"]) == (3, 0)
    assert summary["prefix_cache_hit_rate"] == pytest.approx(128 / 600)
