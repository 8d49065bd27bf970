"""GuideLLM's `benchmarks.json`, which holds a benchmark for each load that it tried."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sim.core.errors import InputError
from sim.io.documents import Document, dig
from sim.io.table import flat, plain
from sim.workload.traces.runs import Run, Sent, Totals, as_ns, first_of, scaled

_CLOSED_LOOPS = ("synchronous", "concurrent", "throughput")


def is_report(document: Document | None) -> bool:
    benchmarks = dig(document, "benchmarks")
    return isinstance(benchmarks, list) and any(isinstance(dig(each, "requests"), dict) for each in benchmarks)


def read(path: Path, report: Document, keeps_records: bool) -> list[Run]:
    numbers = itertools.count(1)
    runs = []
    for place, benchmark in enumerate(report["benchmarks"], 1):
        if not isinstance(dig(benchmark, "requests"), dict):
            raise InputError(f"{path}: benchmark {place} has no requests. Give the file as GuideLLM wrote it.")
        run = _run(benchmark, numbers, keeps_records)
        run.label = f"#{place} {run.label}".strip()
        runs.append(run)
    return runs


def _run(benchmark: Document, numbers: Iterator[int], keeps_records: bool) -> Run:
    strategy = dig(benchmark, "config", "strategy") or dig(benchmark, "args", "strategy")
    kind = dig(strategy, "type_")
    clients = 1 if kind == "synchronous" else scaled(dig(strategy, "streams") or dig(strategy, "max_concurrency"))
    rate = scaled(dig(strategy, "rate"))
    model = dig(benchmark, "config", "backend", "model") or dig(benchmark, "worker", "backend_model")
    run = Run(model=model if isinstance(model, str) and model else None)
    run.clients = round(clients) if clients and kind in _CLOSED_LOOPS else None
    load = run.clients or rate
    run.label = f"{kind}@{load:.3g}" if kind and load else str(kind or "")

    totals = dig(benchmark, "metrics", "request_totals") or benchmark.get("request_totals")
    for status, reason in (("errored", "failed"), ("incomplete", "unfinished")):
        run.left_out[reason] = round(scaled(dig(totals, status)) or len(_listed(benchmark, status)))
    listed = _listed(benchmark, "successful")
    begin_ns = as_ns(benchmark.get("start_time"), 10**9)
    end_ns = as_ns(benchmark.get("end_time"), 10**9)
    for record in listed:
        request = _request(record if isinstance(record, dict) else {}, next(numbers), keeps_records)
        is_early = request.end_ns and begin_ns and request.end_ns < begin_ns
        is_late = request.start_ns and end_ns and request.start_ns > end_ns
        if is_early or is_late:
            run.warm_up += 1
        else:
            run.requests.append(request)

    succeeded = round(scaled(dig(totals, "successful")) or 0)
    if succeeded > len(listed):  # it kept only a sample
        run.totals = _totals(benchmark.get("metrics"), succeeded, rate)
    return run


def _listed(benchmark: Document, status: str) -> list[Any]:
    requests = benchmark["requests"].get(status)
    return requests if isinstance(requests, list) else []


def _request(record: Document, number: int, keeps_records: bool) -> Sent:
    """Its `time_per_output_token_ms` includes the first token, so our TPOT is its inter-token latency."""
    conversation = dig(record, "info", "conversation_id")
    agent = dig(record, "info", "agent_id")
    if conversation is not None and agent not in (None, "default"):  # a sub-agent has a history of its own
        conversation = f"{conversation} {agent}"
    return Sent(
        number=number,
        record={plain(name): value for name, value in flat(record).items()} if keeps_records else {},
        input_len=record.get("prompt_tokens"),
        output_len=record.get("output_tokens"),
        start_ns=as_ns(first_of(record, "request_start_time", "start_time"), 10**9),
        end_ns=as_ns(first_of(record, "request_end_time", "end_time"), 10**9),
        ttft_ms=scaled(record.get("time_to_first_token_ms")),
        tpot_ms=scaled(record.get("inter_token_latency_ms")),
        e2e_ms=scaled(record.get("request_latency"), 1e3),
        session=None if conversation is None else str(conversation),
    )


def _totals(metrics: Any, requests: int, rate: float | None) -> Totals | None:
    def mean(name: str, factor: float = 1) -> float | None:
        return scaled(dig(metrics, name, "successful", "mean"), factor)

    inputs = mean("prompt_token_count")
    outputs = mean("output_token_count")
    if inputs is None or outputs is None:
        return None
    figures = {
        "mean_ttft_ms": mean("time_to_first_token_ms"),
        "p99_ttft_ms": scaled(dig(metrics, "time_to_first_token_ms", "successful", "percentiles", "p99")),
        "mean_tpot_ms": mean("inter_token_latency_ms"),
        "mean_e2el_ms": mean("request_latency", 1e3),
    }
    given = {name: value for name, value in figures.items() if value}
    return Totals(requests, inputs, outputs, rate or mean("requests_per_second"), given)
