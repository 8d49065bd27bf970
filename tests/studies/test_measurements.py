"""Each tool's own output, as `calibrate` and `validate` read it. The keys are those in the tools' sources."""

import json
import math
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from conftest import mtp, write

import sim
from sim.scenario import loading
from sim.studies.calibration.measurements import read_measurements

TOTALS = {"completed": 3, "total_input_tokens": 1700, "total_output_tokens": 120}
FIGURES = {"mean_ttft_ms": 60.5, "mean_tpot_ms": 9.5}
LENGTHS = {"input_lens": [500, 900, 300], "output_lens": [40, 60, 20]}
SERVER = {"model_path": "Qwen/Qwen3-30B-A3B", "tp_size": 4, "dp_size": 2, "enable_dp_attention": True, "ep_size": 4}
SERVER |= {"page_size": 16, "quantization": None, "disable_radix_cache": True, "random_seed": 7}
SERVER |= {"chunked_prefill_size": 1024.0}
SGLANG = {"backend": "sglang", "request_rate": math.inf, "max_concurrency": 2, "mean_e2e_latency_ms": 430.0}
SGLANG |= TOTALS | FIGURES


def log_line(end_s, prompt, output, ttft, queue, e2e, cached=0):
    at = (datetime(2026, 5, 1, 23, 59, 59) + timedelta(seconds=end_s)).isoformat(" ", "milliseconds").replace(".", ",")
    return (
        f"INFO     {at} 100   token_processor.py[line:1] Request=r_0, InputToken={prompt}, "
        f'CachedDetail={{"CachedToken": {cached}, "GPU": {cached}, "CPU": 0}}, OutputToken={output}, '
        f"TokenRatio=40.00, TTFT={ttft:.2f}, TTFT_S={ttft + queue:.2f}, E2E={e2e:.2f}, IsPrefill=False, "
        "RecoveryStop=False, PreemptedCount=0\n"
    )


LOG = log_line(1.6, 900, 11, 0.2, 0.1, 1.0) + log_line(2, 500, 21, 0.1, 0, 2.0, cached=128)
OTHER_LINE = "INFO     2026-05-01 23:00:00,000 100   engine.py[line:2] {}\n"


def read(content, name="r.json", **keys):
    """Each measurement, with the run that it asks for."""
    path = write(name, content if isinstance(content, str) else json.dumps(content))
    scenario = sim.load(None, keys)
    return [(m, sim.run(loading.override(scenario, m.overrides))) for m in read_measurements(scenario, [path])]


def requests_of(result):
    return [(row["input_len"], row["output_len"]) for row in result.requests]


def test_fastdeploys_log_is_a_measurement_and_a_trace():
    pool = OTHER_LINE.format("Reset block num, the total_block_num:777, prefill_kvcache_block_num:777")
    ((measurement, result),) = read(pool + OTHER_LINE.format('{"a": 1}') * 99 + LOG, "fastdeploy.log")
    expected = {"mean_ttft_ms": 200, "p99_ttft_ms": 298, "mean_tpot_ms": (80 + 95) / 2, "mean_e2el_ms": 1550}
    assert measurement.figures == pytest.approx(expected)
    assert (result.summary["scheduler"], result.summary["num_gpu_blocks"]) == ("fastdeploy", 777)
    trace = sim.run({"mode": "timing", "workload": {"trace": "fastdeploy.log"}})
    assert requests_of(result) == requests_of(trace) == [(500, 21), (900, 11)]
    assert [row["arrival_s"] for row in trace.requests] == [0, 0.5]


def test_fastdeploys_cached_tokens_and_acceptance_are_replayed():
    Path("log").mkdir()
    write("log/speculate.log", "".join(OTHER_LINE.format(f" Single head accept ratio: [{a}, 0.5]") for a in (0.1, 0.8)))
    log = "".join(log_line(9 * n, 500, 900, 0.1, 0, 5, cached=256) for n in range(3))
    ((_, result),) = read(log, "log/fastdeploy.log")
    assert [row["cached_tokens"] > 0 for row in result.requests] == [False, True, True]
    assert result.summary["spec_decode_acceptance_length"] == pytest.approx(1 + 0.8 + 0.4, rel=0.05)
    (own,) = read_measurements(sim.load(None, {"engine.speculative_config": mtp(1, acceptance=[0.5])}), [Path("log")])
    assert not any("speculative" in key for key in own.overrides)


@pytest.mark.parametrize(
    "changed",
    [
        LOG.replace("INFO ", "2026-05-02T07:00:00.123456789Z \x1b[32mINFO "),
        LOG.replace("\n", "\r\n") + LOG[:120],
        "".join(json.dumps({"log": line, "stream": "stdout"}) + "\n" for line in LOG.splitlines(True)),
    ],
    ids=["with a container's times", "cut short", "as docker stores it"],
)
def test_fastdeploys_log_as_it_is_collected(changed):
    ((measurement, result),) = read(changed, "a.log")
    assert measurement.figures["mean_e2el_ms"] == pytest.approx(1550)
    assert [row["arrival_s"] for row in result.requests] == [0, 0.5]


def test_sglangs_results_bring_their_server():
    detailed = SGLANG | LENGTHS | {"server_info": SERVER, "ttfts": [0.05, 0.06, 0.07]}
    plain = SGLANG | {"dataset_name": "random", "random_input_len": 1000, "random_output_len": 40}
    plain |= {"random_range_ratio": 0.5, "request_rate": 2.5, "max_concurrency": None}
    (first, listed), (second, drawn) = read(f"{json.dumps(detailed)}\n{json.dumps(plain)}\n", "sglang.jsonl")
    assert first.figures == second.figures == FIGURES | {"mean_e2el_ms": 430} and first.label != second.label
    engine = listed.scenario.engine
    assert (engine.tensor_parallel_size, engine.data_parallel_size, engine.block_size) == (2, 2, 16)
    assert engine.max_num_batched_tokens == 1024
    assert listed.summary["served_model"].startswith("Qwen3-30B-A3B") and not engine.enable_prefix_caching
    assert requests_of(listed) == [(500, 40), (900, 60), (300, 20)] and first.ttfts_ms == pytest.approx([50, 60, 70])
    workload = drawn.scenario.workload
    assert (drawn.summary["scheduler"], workload.request_rate, workload.input_len) == ("sglang", 2.5, (317, 817))


def test_a_result_from_sglangs_router_brings_both_sides_of_its_split():
    prefill = {"model_path": "Qwen/Qwen3-30B-A3B", "tp_size": 1, "disaggregation_mode": "prefill"}
    info = {"prefill": [prefill] * 2, "decode": [SERVER | {"disaggregation_mode": "decode"}]}
    ((_, result),) = read(SGLANG | {"server_info": info})
    assert [each["role"] for each in result.summary["replicas"]].count("prefill") == 2
    assert (result.summary["cards"], result.summary["completed"]) == (2 * 1 + 4, 3)


def test_the_scenario_goes_before_what_a_result_suggests():
    ((_, result),) = read(SGLANG | {"server_info": SERVER}, **{"engine.block_size": 64})
    assert result.scenario.engine.block_size == 64
    ((_, result),) = read(SGLANG | {"backend": "vllm-chat"})
    assert result.summary["scheduler"] == "vllm"


def test_a_measured_acceptance_is_used():
    draft = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3, "speculative_eagle_topk": 1}
    ((_, result),) = read(SGLANG | {"server_info": SERVER | draft, "accept_length": 2.6})
    assert result.scenario.engine.speculation.acceptance_length == 2.6
    ((_, result),) = read(TOTALS | FIGURES | {"spec_decode_per_position_acceptance_rates": [0.7, 0.4]})
    assert result.scenario.engine.speculation.acceptance == [0.7, 0.4]


def test_vllms_appended_results_keep_their_own_requests(caplog):
    result = TOTALS | FIGURES | LENGTHS | {"request_rate": 1.0, "start_times": [100.0, 100.5, 103.0]}
    with_failure = result | {"output_lens": [40, 0, 20], "failed": 1}
    (_, whole), (_, partial) = read(f"{json.dumps(result)}\n{json.dumps(with_failure)}")
    assert [row["arrival_s"] for row in whole.requests] == [0, 0.5, 3]
    assert requests_of(partial) == [(500, 40), (300, 20)] and "result 2: 1 requests failed" in caplog.text


def test_fastdeploys_result_with_dropped_ends_uses_its_means():
    result = TOTALS | FIGURES | {"infer_input_lens": [9] * 5, "input_lens": [0] * 5, "output_lens": [40, 60, 20]}
    ((_, run),) = read(result | {"request_rate": "inf", "max_concurrency": 2})
    assert run.summary["scheduler"] == "fastdeploy" and [row["output_len"] for row in run.requests] == [40] * 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (OTHER_LINE.format("Loading weights"), "has no finished request"),
        (LOG.replace("E2E=2.00", "E2E=nan"), "line 2: E2E is 'nan'"),
        (LOG.replace("IsPrefill=False", "IsPrefill=True"), "line 1: is a prefill instance's"),
        (LOG[LOG.index("Request=") :], "line 1: has no time"),
        (json.dumps(SGLANG | {"request_rate": "trace"}), "its rate varied"),
        (json.dumps(SGLANG | {"request_rate": "fast"}), "request_rate is 'fast'"),
        (json.dumps(SGLANG | {"completed": 0}), "none of its requests succeeded"),
        (json.dumps(SGLANG | {"accept_length": 2.0}), "engine.speculative_config"),
        (json.dumps(SGLANG | {"server_info": SERVER | {"disaggregation_mode": "decode"}}), "cluster.prefill_replicas"),
        (json.dumps(SGLANG | {"server_info": {"prefill": [], "decode": [SERVER]}}), "one setting for each side"),
        (json.dumps(TOTALS | FIGURES | LENGTHS | {"infer_input_lens": [0] * 3}), "prompt lengths are all 0"),
        (json.dumps(SGLANG) + "\n" + json.dumps(SGLANG)[:50], "line 2"),
    ],
)
def test_a_file_that_cannot_be_replayed_says_why(cli, content, words):
    done = cli("validate", write("s.yaml", "mode: timing"), write("measured.txt", content))
    assert done.status == 2 and "measured.txt" in done.err and words in done.err


def test_validate_scores_a_log_of_its_own_run_as_nearly_exact(cli):
    workload = {"num_prompts": 30, "request_rate": 1, "input_len": [4000, 8000], "output_len": [100, 300]}
    rows = sim.run({"mode": "timing", "frontend": {"latency_ms": 0}, "workload": workload}).requests
    lines = []
    for row in sorted(rows, key=lambda row: row["arrival_s"] + row["e2el_ms"] / 1e3):
        queue, ttft, e2e = (row[key] / 1e3 for key in ("queue_ms", "ttft_ms", "e2el_ms"))
        lines.append(
            log_line(row["arrival_s"] + e2e, row["input_len"], row["output_len"], ttft - queue, queue, e2e - queue)
        )
    done = cli("validate", write("s.yaml", "mode: timing"), write("a.log", "".join(lines)), "--json", "--no-dashboard")
    assert max(done.json["median_error"].values()) < 0.05


def test_a_logged_number_too_large_for_a_float_is_named(cli):
    row = {"queued_ts": 1, "first_token_ts": 2, "last_token_ts": 3, "input_toks": 5, "output_toks": 10**400}
    done = cli("validate", write("s.yaml", {"mode": "timing"}), write("requests.jsonl", json.dumps(row)))
    assert done.status == 2 and "line 1: output_toks" in done.err
