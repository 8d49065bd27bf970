"""The exports of AIPerf, GuideLLM and inference-perf: which one a file is, and its runs as a trace."""

import itertools
from decimal import Decimal
from pathlib import Path

import numpy as np

from sim.core import limits
from sim.core.errors import InputError, log
from sim.io import files, markup
from sim.io.bad_rows import BadRows
from sim.io.table import Row, Table, plain
from sim.scenario.schema import Workload
from sim.workload.traces import aiperf, guidellm, inference_perf
from sim.workload.traces.reader import Reader
from sim.workload.traces.runs import Run, Sent, settle_sessions
from sim.workload.traces.times import EXPORTED
from sim.workload.traces.trace import Trace

_COLUMNS = {
    "input_len": "the input length",
    "output_len": "the output length",
    "arrival": "the start time",
    "session": "the session",
    "delay": "the think time",
}


def is_export_header(names: set[str]) -> bool:
    """AIPerf's records, saved as CSV with dotted names."""
    return aiperf.MARK in names


def yaml_runs(path: Path, keeps_records: bool = False) -> list[Run] | None:
    """GuideLLM can write its report as YAML."""
    if not {".yaml", ".yml"} & {suffix.lower() for suffix in path.suffixes}:
        return None
    text = files.read_text(path, limits.JSON_BYTES)
    if "\nbenchmarks:" not in f"\n{text}":
        return None
    report = markup.parse(text, str(path))
    return _settled(path, guidellm.read(path, report, keeps_records)) if guidellm.is_report(report) else None


def runs_in(table: Table, bad_rows: BadRows, keeps_records: bool = False) -> list[Run] | None:
    """None if the table is not an export. Its rows are then left unread."""
    path = bad_rows.path
    names = {plain(name) for name in table.names}
    rows = itertools.islice(table.rows, limits.REQUESTS + 1)
    if aiperf.MARK in names:
        return _settled(path, [aiperf.read(rows, keeps_records)])
    if table.document is None:
        return None
    if guidellm.is_report(table.document):
        bad_rows.unit = "request"
        return _settled(path, guidellm.read(path, table.document, keeps_records))
    if inference_perf.lists_requests(names):
        bad_rows.unit = "line" if table.is_json_lines else "request"
        return _settled(path, [inference_perf.read_requests(rows, keeps_records)])
    if inference_perf.SUMMARY_MARK in names:
        return _settled(path, [inference_perf.read_summary(path, next(rows)[1])])
    if "aiperfversion" in names and "requestcount" in names:
        raise InputError(f"{path}: is AIPerf's summary, which lists no requests. Give profile_export.jsonl.")
    return None


def _settled(path: Path, runs: list[Run]) -> list[Run]:
    """Links each run's sessions, logs what it left out, and keeps the runs in which a request succeeded."""
    for run in runs:
        settle_sessions(run.requests)
        where = f"{path} {run.label}".strip()
        for reason, count in run.left_out.items():
            if count:
                log.warning(f"{where}: left out {_requests(count, reason)}, which may have taken the server's time.")
        if run.warm_up:
            log.info(f"{where}: left out {_requests(run.warm_up, 'warm-up or cool-down')}.")
    served = [run for run in runs if run.requests or run.totals]
    if not served:
        raise InputError(f"{path}: none of its measured requests succeeded. Run the benchmark again.")
    return served


def _requests(count: int, kind: str) -> str:
    return f"{count:,} {kind} request{'' if count == 1 else 's'}"


def trace_of_runs(runs: list[Run], workload: Workload, bad_rows: BadRows) -> Trace:
    path = bad_rows.path
    if len(runs) == 1 and runs[0].totals:
        return _trace_of_totals(path, runs[0], workload.limit)
    if any(run.totals for run in runs):
        raise InputError(
            f"{path}: lists only a sample of its requests, from {len(runs)} benchmarks. "
            "Save every request, or keep one benchmark in the file."
        )
    if len(runs) > 1:
        labels = ", ".join(run.label for run in runs)
        log.info(f"{path}: its {len(runs)} benchmarks are replayed one after another, as they ran: {labels}.")
    return trace_of_requests([request for run in runs for request in run.requests], workload, bad_rows)


def trace_of_requests(requests: list[Sent], workload: Workload, bad_rows: BadRows) -> Trace:
    """A trace's `lines` are the requests' numbers."""
    columns = {role: plain(name) for role, name in _COLUMNS.items()}

    def row(request: Sent) -> Row:
        own = {
            columns["input_len"]: request.input_len,
            columns["output_len"]: request.output_len,
            EXPORTED: request.start_ns,
            columns["session"]: request.session,
            columns["delay"]: None if request.think_ns is None else f"{Decimal(request.think_ns) / 10**6:f}",
        }
        return request.number, request.record | own

    theirs = dict.fromkeys(name for request in requests for name in request.record)
    ordered = sorted(requests, key=lambda request: request.start_ns or 0)
    table = Table([*theirs, *_COLUMNS.values()], map(row, ordered))
    return Reader(table, workload, bad_rows, columns).read()


def _trace_of_totals(path: Path, run: Run, limit: int | None) -> Trace:
    totals = run.totals
    assert totals
    count = min(totals.requests, limit or totals.requests)
    if count > limits.REQUESTS or max(totals.input_len, totals.output_len) > limits.TOKENS:
        raise InputError(f"{path}: its count of requests or their lengths are over the limits. Check the report.")
    log.warning(f"{path}: does not list its requests, so {count:,} of its mean lengths are sent at its load.")
    trace = Trace(
        input_len=[max(1, round(totals.input_len))] * count,
        output_len=[max(1, round(totals.output_len))] * count,
        max_concurrency=run.clients,
        lines=[1] * count,
    )
    if totals.rate and not run.clients:
        gaps_s = np.random.default_rng(0).exponential(1 / max(totals.rate, 1e-9), max(0, count - 1))
        trace.arrival_ns = [0, *(round(1e9 * seconds) for seconds in np.cumsum(gaps_s).tolist())]
    return trace
