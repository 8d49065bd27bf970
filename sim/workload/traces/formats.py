"""Tells a trace's format, and reads it."""

import itertools
from pathlib import Path

from sim.core import limits
from sim.core.errors import InputError
from sim.io import files
from sim.io.bad_rows import BadRows
from sim.io.documents import Document
from sim.io.table import Table, read_table
from sim.io.values import DAY_NS
from sim.scenario.schema import Workload
from sim.workload.fastdeploy_log import is_fastdeploy_log, logged_requests
from sim.workload.traces import exports
from sim.workload.traces.columns import LENGTHS, find_columns
from sim.workload.traces.reader import Reader
from sim.workload.traces.trace import Trace


def bad_rows_of(path: Path, workload: Workload) -> BadRows:
    return BadRows(path, workload.skip_bad_rows, "workload.skip_bad_rows")


def read_trace(path: Path, workload: Workload) -> Trace:
    def is_header(names: set[str]) -> bool:
        return find_columns(names, workload).keys() >= LENGTHS or exports.is_export_header(names)

    bad_rows = bad_rows_of(path, workload)
    if runs := exports.yaml_runs(path, bool(workload.columns)):
        bad_rows.unit = "request"
        return exports.trace_of_runs(runs, workload, bad_rows)
    if is_fastdeploy_log(path):
        return _fastdeploy_trace(path, workload.limit, bad_rows)
    with files.open_text(path) as stream:
        table = read_table(path, stream, is_header, bad_rows)
        if runs := exports.runs_in(table, bad_rows, bool(workload.columns)):
            return exports.trace_of_runs(runs, workload, bad_rows)
        concurrency = None
        if table.document and "output_lens" in table.document:
            concurrency = _closed_loop(table.document)
            table = _benchmark_table(path, table.document)
        trace = Reader(table, workload, bad_rows).read()
    trace.max_concurrency = concurrency
    return trace


def _fastdeploy_trace(path: Path, limit: int | None, bad_rows: BadRows) -> Trace:
    requests = list(itertools.islice(logged_requests(path, bad_rows), limits.REQUESTS + 1))
    if len(requests) > limits.REQUESTS and not limit:
        raise InputError(f"{path}: over the limit of {limits.REQUESTS:,} requests. Set workload.limit.")
    requests = sorted(requests, key=lambda request: request.arrival_s)[:limit]
    return Trace(
        input_len=[request.input_len for request in requests],
        output_len=[request.output_len for request in requests],
        arrival_ns=[10**6 * round(1e3 * (request.arrival_s - requests[0].arrival_s)) for request in requests],
        cached_tokens=[request.cached_tokens for request in requests],
        clock_ns=round(1e3 * requests[0].arrival_s) * 10**6 % DAY_NS,
        lines=[request.line for request in requests],
    )


def _closed_loop(result: Document) -> int | None:
    clients = result.get("max_concurrency")
    return clients if type(clients) is int and clients > 0 and not result.get("start_times") else None


def _benchmark_table(path: Path, result: Document) -> Table:
    """The requests of a detailed benchmark result. FastDeploy's `input_lens` holds cached tokens instead."""
    columns = {
        "inputlen": result.get("infer_input_lens") or result.get("input_lens"),
        "outputlen": result["output_lens"],
    }
    if result.get("start_times"):
        columns["arrivals"] = result["start_times"]
    lists = [column for column in columns.values() if isinstance(column, list)]
    if len(lists) < len(columns) or len(set(map(len, lists))) != 1:
        raise InputError(f"{path}: input_lens, output_lens and start_times should be lists of one length.")
    return Table(list(columns), enumerate((dict(zip(columns, row)) for row in zip(*lists)), 1))
