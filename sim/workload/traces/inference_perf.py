"""inference-perf's reports: one that lists the requests, and those that sum up a stage or the whole run."""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from sim.core.errors import InputError, log
from sim.io.documents import Document
from sim.io.table import Row
from sim.workload.traces.runs import Run, Sent, Totals, as_ns, first_of, scaled

SUMMARY_MARK = "loadsummarycount"
_INPUTS = ("inforequestmetricstextinputtokens", "infoinputtokens", "computedmetricsinputtokens")
_OUTPUTS = ("inforesponsemetricsoutputtokens", "infooutputtokens", "computedmetricsoutputtokens")
_FIGURES = {
    "mean_ttft_ms": "successeslatencytimetofirsttokenmean",
    "p99_ttft_ms": "successeslatencytimetofirsttokenp99",
    "mean_tpot_ms": "successeslatencytimeperoutputtokenmean",
    "mean_e2el_ms": "successeslatencyrequestlatencymean",
}


def lists_requests(names: Collection[str]) -> bool:
    has_times = "starttime" in names and "endtime" in names
    begins_with_failure = all(name in names for name in ("info", "request", "errorerrortype"))
    return has_times and (begins_with_failure or any(name in names for name in _INPUTS))


def read_requests(rows: Iterable[Row], keeps_records: bool) -> Run:
    run = Run()
    for number, record in rows:
        if first_of(record, "error", "errorerrortype") is not None:
            run.left_out["failed"] += 1
            continue
        run.model = run.model or _model(record.get("request"))
        start_ns = as_ns(record.get("starttime"), 10**9)
        end_ns = as_ns(record.get("endtime"), 10**9)
        outputs = first_of(record, *_OUTPUTS)
        first_ns, last_ns = _token_times_ns(record)
        gaps = (scaled(outputs) or 1) - 1
        decode_ms = _ms_between(first_ns, last_ns)
        tpot_ms = decode_ms / gaps if decode_ms and gaps > 0 else None
        request = Sent(
            number=number,
            record=record if keeps_records else {},
            input_len=first_of(record, *_INPUTS),
            output_len=outputs,
            start_ns=start_ns,
            end_ns=end_ns,
            ttft_ms=scaled(record.get("computedmetricstimetofirsttoken"), 1e3) or _ms_between(start_ns, first_ns),
            tpot_ms=scaled(record.get("computedmetricstimeperoutputtoken"), 1e3) or tpot_ms,
            e2e_ms=_ms_between(start_ns, end_ns),
        )
        run.requests.append(request)
    return run


def _token_times_ns(record: Document) -> tuple[int | None, int | None]:
    """Of the first token and the last."""
    for name in ("inforesponsemetricsoutputtokentimes", "infooutputtokentimes", "inforesponsemetricschunktimes"):
        times = record.get(name)
        if isinstance(times, list) and times:
            return as_ns(times[0], 10**9), as_ns(times[-1], 10**9)
    return None, None


def _ms_between(start_ns: int | None, end_ns: int | None) -> float | None:
    return None if start_ns is None or end_ns is None else scaled(end_ns - start_ns, 1e-6)


def _model(body: Any) -> str | None:
    try:
        model = json.loads(body)["model"]
    except (TypeError, ValueError, KeyError, RecursionError):
        return None
    return model if isinstance(model, str) else None


def read_summary(path: Path, report: Document) -> Run:
    count = scaled(report.get("successescount"))
    if count is None:
        raise InputError(f"{path}: none of its requests succeeded. Run the benchmark again.")
    inputs = scaled(first_of(report, "successesprompttokensmean", "successespromptlenmean"))
    outputs = scaled(first_of(report, "successesoutputlenmean", "successesoutputtokensmean"))
    if inputs is None or outputs is None:
        raise InputError(f"{path}: has no mean lengths under successes. Give the report as inference-perf wrote it.")
    clients = scaled(report.get("loadsummaryconcurrency"))
    rate = scaled(first_of(report, "loadsummaryachievedrate", "loadsummaryrequestedrate"))
    if not clients and not rate:
        rate = scaled(report.get("successesthroughputrequestspersec"))
        log.warning(f"{path}: does not say its load, so its throughput is taken as one rate. Prefer a stage's report.")
    figures = {ours: ms for ours, theirs in _FIGURES.items() if (ms := scaled(report.get(theirs), 1e3))}
    return Run(
        left_out=Counter(failed=round(scaled(report.get("failurescount")) or 0)),
        clients=round(clients) if clients else None,
        totals=Totals(round(count), inputs, outputs, rate, figures),
    )
