"""The runs that AIPerf, GuideLLM and inference-perf exported, as measurements."""

from pathlib import Path

from sim.core.errors import InputError, log
from sim.io.bad_rows import BadRows
from sim.io.documents import Document
from sim.scenario.schema import Scenario, Workload
from sim.studies.calibration.benchmark_results import UNKNOWN_SPREAD, deployment_of
from sim.studies.calibration.measurement import Measurement, latency_figures
from sim.workload.build import specs_of
from sim.workload.listing import as_listed
from sim.workload.traces import Trace
from sim.workload.traces.exports import trace_of_requests
from sim.workload.traces.runs import Run, Totals


def exported_runs(scenario: Scenario, path: Path, runs: list[Run], bad_rows: BadRows) -> list[Measurement]:
    measurements = []
    for run in runs:
        where = f"{path} {run.label}".strip()
        ttfts_ms = []
        if run.totals:
            log.info(f"{where}: does not list all its requests, so ones of its mean lengths are simulated.")
            workload = _drawn(run.totals, run.clients)
            figures = run.totals.figures
        else:
            trace = trace_of_requests(run.requests, Workload(), bad_rows)
            by_number = {request.number: request for request in run.requests}
            requests = [by_number[number] for number in trace.lines]
            workload = {"requests": _listed(trace), "max_concurrency": run.clients}
            ttfts_ms = [request.ttft_ms for request in requests if request.ttft_ms]
            tpots_ms = [request.tpot_ms for request in requests if request.tpot_ms]
            e2es_ms = [request.e2e_ms for request in requests if request.e2e_ms]
            figures = latency_figures(ttfts_ms, tpots_ms, e2es_ms)
        if not figures:
            raise InputError(f"{where}: holds no latencies. Use it as workload.trace, or measure with streaming on.")
        overrides = {"workload": workload} | deployment_of(scenario, {"model_id": run.model}, where)
        measurements.append(Measurement(f"{path.stem} {run.label}".strip(), "", overrides, figures, ttfts_ms))
    return measurements


def _listed(trace: Trace) -> list[Document]:
    listed = as_listed(dict(enumerate(specs_of(trace))))
    return [
        entry.model_dump(exclude_defaults=True, exclude={"id"}) | {"arrival_s": entry.arrival_s} for entry in listed
    ]


def _drawn(totals: Totals, clients: int | None) -> Document:
    workload: Document = {"num_prompts": totals.requests, "max_concurrency": clients}
    if totals.rate and not clients:
        workload["request_rate"] = totals.rate
    for name, mean in (("input_len", totals.input_len), ("output_len", totals.output_len)):
        length = max(1, round(mean))
        spread = 0 if mean == length else int(UNKNOWN_SPREAD * length)
        workload[name] = [length - spread, length + spread] if spread else length
    return workload
