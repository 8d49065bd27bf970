"""The exports of AIPerf, GuideLLM and inference-perf, as traces and as measurements."""

import csv
import json
from pathlib import Path

import pytest
import yaml
from conftest import write

from sim.core.errors import InputError
from sim.io.table import flat
from sim.scenario import loading
from sim.scenario.schema import Workload
from sim.studies.calibration.measurements import read_measurements
from sim.workload.traces import read_trace

MS = 10**6
EPOCH_S = 1_770_000_000
REQUESTS = [(0, 400, 11), (500, 800, 21), (1250, 200, 6)]  # ms, tokens in, tokens out
FIGURES = {"mean_ttft_ms": 50, "p99_ttft_ms": 50, "mean_tpot_ms": 10, "mean_e2el_ms": 50 + 350 / 3}


def e2e_ms(outputs):
    return 50 + 10 * (outputs - 1)


def aiperf_record(ms, inputs, outputs, **metadata):
    start = EPOCH_S * 10**9 + ms * MS
    metadata = {"x_correlation_id": f"c{ms}", "benchmark_phase": "profiling", "was_cancelled": False} | metadata
    tokens = {"input_sequence_length": inputs, "output_sequence_length": outputs, "usage_prompt_tokens": inputs + 8}
    times = {"time_to_first_token": 50, "inter_token_latency": 10, "request_latency": e2e_ms(outputs)}
    return {
        "metadata": metadata | {"request_start_ns": start, "request_end_ns": start + e2e_ms(outputs) * MS},
        "metrics": {name: {"value": value, "unit": "tokens"} for name, value in tokens.items()}
        | {name: {"value": value, "unit": "ms"} for name, value in times.items()},
    }


def json_lines(records):
    return write("profile_export.jsonl", "".join(json.dumps(record) + "\n" for record in records))


def aiperf_records():
    failed = aiperf_record(-9, 1, 1) | {"metrics": {}, "error": {"code": 500, "type": "Error", "message": "no"}}
    warm_up = aiperf_record(-900, 7, 7, benchmark_phase="warmup")
    return [failed, warm_up, *(aiperf_record(*request) for request in reversed(REQUESTS))]


def aiperf():
    return json_lines(aiperf_records())


def aiperf_csv():
    rows = [{k: v for k, v in flat(record).items() if not isinstance(v, dict)} for record in aiperf_records()]
    with Path("aiperf.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0] | rows[1]))
        writer.writeheader()
        writer.writerows(rows)
    return Path("aiperf.csv")


def guidellm_request(ms, inputs, outputs, conversation=None):
    start = EPOCH_S + ms / 1e3
    return {
        "info": {"conversation_id": conversation or f"c{ms}", "agent_id": "default"},
        "request_start_time": start,
        "request_end_time": start + e2e_ms(outputs) / 1e3,
        "request_latency": e2e_ms(outputs) / 1e3,
        "prompt_tokens": inputs,
        "output_tokens": outputs,
        "time_to_first_token_ms": 50,
        "time_per_output_token_ms": e2e_ms(outputs) / outputs,
        "inter_token_latency_ms": 10,
    }


def benchmark(requests, strategy=None, **more):
    return {
        "config": {"strategy": strategy or {"type_": "poisson", "rate": 2.0}, "backend": {"model": "Qwen/Qwen3-8B"}},
        "requests": {"successful": [guidellm_request(*each) for each in requests], "errored": [{}], "total": None},
        "start_time": EPOCH_S,
    } | more


def guidellm():
    return write("benchmarks.json", json.dumps({"benchmarks": [benchmark([(-900, 7, 7), *REQUESTS])]}))


def guidellm_yaml():
    return write("benchmarks.yaml", yaml.safe_dump({"benchmarks": [benchmark(REQUESTS)]}))


def inference_perf(is_old=False):
    error = {"error_type": "HTTP Error 500", "error_msg": ""}
    entries = [{"start_time": 1.0, "end_time": 2.0, "request": "{}", "info": None, "error": error}]
    for ms, inputs, outputs in REQUESTS:
        start = 80 + ms / 1e3
        response = {"output_tokens": outputs, "output_token_times": [start + 0.05 + n / 100 for n in range(outputs)]}
        info = {"request_metrics": {"text": {"input_tokens": inputs}}, "response_metrics": response}
        entry = {"start_time": start, "end_time": start + e2e_ms(outputs) / 1e3, "error": None}
        entries.append(entry | {"info": response | {"input_tokens": inputs} if is_old else info})
    return write("per_request_lifecycle_metrics.json", json.dumps(entries, indent=2))


def older_inference_perf():
    return inference_perf(is_old=True)


def stage(**load):
    latency = {"time_to_first_token": {"mean": 0.05, "p99": 0.08}, "time_per_output_token": {"mean": 0.01}}
    successes = {"count": 6, "latency": latency, "prompt_tokens": {"mean": 300.0}, "output_len": {"mean": 20.0}}
    successes["throughput"] = {"requests_per_sec": 1.5}
    report = {"load_summary": {"count": 6} | load, "successes": successes, "failures": {"count": 0}}
    return write("stage.json", json.dumps(report, indent=2))


def measured(path):
    return read_measurements(loading.from_mapping({"mode": "timing"}), [path])


EXPORTS = [aiperf, aiperf_csv, guidellm, guidellm_yaml, inference_perf, older_inference_perf]


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_is_a_trace_of_its_successful_requests(export, caplog):
    trace = read_trace(export(), Workload(time_unit="s"))
    assert (trace.input_len, trace.output_len) == ([400, 800, 200], [11, 21, 6])
    assert (trace.arrival_ns, trace.session) == ([0, 500 * MS, 1250 * MS], None)
    assert "left out 1 failed" in caplog.text
    assert read_trace(export(), Workload(limit=2)).input_len == [400, 800]


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_is_a_measurement(export):
    (measurement,) = measured(export())
    assert measurement.figures == pytest.approx(FIGURES)
    assert [tuple(each.values()) for each in measurement.overrides["workload"]["requests"]] == [
        (inputs, outputs, ms / 1e3) for ms, inputs, outputs in REQUESTS
    ]


@pytest.mark.parametrize("export", [aiperf, guidellm, inference_perf, stage])
def test_validate_takes_an_export(export, cli):
    done = cli("validate", write("s.yaml", {"model": "Qwen3-8B"}), export(), "--json", "--no-dashboard", "--jobs", 1)
    assert done.status == 0 and done.json["rows"][0]["measured"] == pytest.approx(50)
    assert done.json["rows"][0]["predicted"] > 0


def test_columns_choose_among_an_exports_counts():
    columns = {"input_len": "metrics.usage_prompt_tokens.value", "arrival": "metadata.request_end_ns"}
    trace = read_trace(aiperf(), Workload(columns=columns))
    assert (trace.input_len, trace.arrival_ns) == ([408, 808, 208], [0, 600 * MS, 1200 * MS])


@pytest.mark.parametrize("has_correlation_ids", [True, False])
def test_each_play_of_an_aiperf_conversation_is_a_session(has_correlation_ids):
    records = [
        aiperf_record(
            *(ms, 100 * (turn + 1), 6),
            conversation_id="same",
            turn_index=turn,
            was_cancelled=ms == 1400,
            x_correlation_id=play if has_correlation_ids else None,
        )
        for play, turn, ms in (("a", 0, 0), ("a", 1, 400), ("b", 0, 1000), ("b", 1, 1400), ("b", 2, 1800))
    ]
    trace = read_trace(json_lines(records), Workload())
    assert (trace.previous, trace.think_ns) == ([None, 0, None, 2], [None, 300 * MS, None, 700 * MS])
    assert len(set(trace.session)) == 2


def test_a_bad_record_of_an_export_can_be_skipped(caplog):
    path = json_lines([aiperf_record(0, 5, 5), aiperf_record(1, 5, 5) | {"metrics": {}}])
    with pytest.raises(InputError, match=r"line 2: the input length is missing.*skip_bad_rows"):
        read_trace(path, Workload())
    assert read_trace(path, Workload(skip_bad_rows=True)).input_len == [5] and "skipped 1 bad row" in caplog.text


def test_an_export_in_which_everything_failed_is_refused():
    with pytest.raises(InputError, match="none of its measured requests succeeded"):
        read_trace(json_lines(aiperf_records()[:2]), Workload())


def test_guidellms_benchmarks_are_one_trace_and_a_measurement_each():
    turns = benchmark([(5000, 100, 6, "x"), (5500, 200, 6, "x")], {"type_": "concurrent", "streams": 4})
    path = write("benchmarks.json", json.dumps({"benchmarks": [benchmark(REQUESTS), turns]}, indent=1))
    trace = read_trace(path, Workload())
    assert (trace.arrival_ns[3:], trace.previous) == ([5000 * MS, 5500 * MS], [None, None, None, None, 3])
    first, second = measured(path)
    assert (first.label, second.label) == ("benchmarks #1 poisson@2", "benchmarks #2 concurrent@4")
    assert second.overrides["workload"]["max_concurrency"] == 4 and "Qwen3-8B" in second.overrides["model"]
    assert second.overrides["workload"]["requests"][1] == pytest.approx(
        {"input_len": 200, "output_len": 6, "arrival_s": 0.5, "session": "x", "think_time_s": 0.4}, abs=1e-6
    )


def test_a_sample_of_guidellms_requests_gives_way_to_its_totals():
    means = {"prompt_token_count": 256, "output_token_count": 64, "time_to_first_token_ms": 33}
    metrics = {name: {"successful": {"mean": mean}} for name, mean in means.items()}
    sampled = benchmark(REQUESTS, metrics=metrics | {"request_totals": {"successful": 90}})
    path = write("benchmarks.json", json.dumps({"benchmarks": [sampled]}))
    assert read_trace(path, Workload()).input_len == [256] * 90
    (measurement,) = measured(path)
    assert (measurement.figures, measurement.overrides["workload"]["request_rate"]) == ({"mean_ttft_ms": 33}, 2)


@pytest.mark.parametrize(
    ("load", "clients", "rate"),
    [({"achieved_rate": 4.0}, None, 4), ({"achieved_rate": 4.0, "concurrency": 2}, 2, None), ({}, None, 1.5)],
)
def test_inference_perfs_totals_give_mean_lengths_at_their_load(load, clients, rate):
    (measurement,) = measured(stage(**load))
    workload = measurement.overrides["workload"]
    assert measurement.figures == {"mean_ttft_ms": 50, "p99_ttft_ms": 80, "mean_tpot_ms": 10}
    assert (workload["max_concurrency"], workload.get("request_rate"), workload["num_prompts"]) == (clients, rate, 6)
    trace = read_trace(stage(**load), Workload())
    assert (trace.input_len, trace.output_len, trace.max_concurrency) == ([300] * 6, [20] * 6, clients)
