"""An audit as a run folder. A recording has no times, so every figure that needs them is null."""

import json
from pathlib import Path
from typing import TypedDict

from sim.checks.findings import LISTED_FINDINGS
from sim.engine.step_log import PEAKS, SUMMED
from sim.io import files
from sim.io.documents import Document
from sim.results import folder
from sim.results.summary import FORMAT_VERSION, Summary
from sim.studies.audit.audit import Audit
from sim.studies.audit.recording import RequestId
from sim.studies.audit.replay import Found

_NO_TIMES = "A recording has no times, so latencies and throughput are absent, and steps show 0 ms."
_NOT_COVERED = ["the engine's own kernels", "sampling and verification", "the draft model's cache", "images"]
_COLUMNS = (
    *("request", "status", "input_len", "cached_tokens", "preemptions"),
    *("rows", "first_step", "last_step", "max_logit_error", "passed"),
)


class AuditFinding(TypedDict):
    """A run's finding, with the request's recorded id and the file's line."""

    check: str
    stage: str
    step: int
    line: int
    request: RequestId
    message: str
    replica: int


def _listed(found: Found) -> AuditFinding:
    return AuditFinding(
        check=found.mistake.check,
        stage=found.stage,
        step=found.step,
        line=found.line,
        request=found.request.id,
        message=f"at line {found.line}, {found.request.label} {found.mistake.message}",
        replica=0,
    )


def summarise(audit: Audit) -> Document:
    """It has every key of a run's summary."""
    requests = [request for request in audit.replay.requests.all if request.rows]
    prompt_tokens = sum(request.input_len for request in requests)
    cached_tokens = sum(min(request.cached_tokens, request.input_len) for request in requests)
    errors = [request.max_logit_error for request in requests if request.max_logit_error is not None]
    return dict.fromkeys(Summary.__annotations__) | {
        "format_version": FORMAT_VERSION,
        "kind": "run",
        "mode": "numeric",
        "recording": audit.recording.path.name,
        "served_model": "An unrecorded model",
        "numeric_model": audit.scenario.numerics.model,
        "hardware": "unrecorded hardware",
        "scheduler": "recorded",
        "cards": 1,
        "completed": len(requests),
        "rejected": 0,
        "aborted": 0,
        "total_input_tokens": prompt_tokens,
        "steps": audit.survey.steps,
        "mixed_steps": audit.steps.mixed_steps,
        "peak_prefills_per_step": audit.steps.peak_prefills,
        "preemptions": sum(len(request.preempted_at) for request in requests),
        "num_gpu_blocks": audit.recording.pool.num_blocks,
        "peak_used_blocks": audit.steps.peak_blocks,
        "prefix_cache_hit_rate": cached_tokens / max(prompt_tokens, 1),
        "limited_by": "none",
        "overloaded": False,
        "limit_shares": {},
        "time_shares": {},
        "standing": {"calibrated": False, "basis": "none, as a recording has no times or limits"},
        "rejections": {},
        "notes": _notes(audit),
        "replicas": [],
        "engine_findings": [],
        "correctness": {
            "passed": not audit.findings,
            "checked_requests": len(errors),
            "checked_rows": audit.replay.compared_rows,
            "diverged_requests": len(audit.replay.divergences),
            "max_logit_error": max(errors, default=0.0),
            "max_draft_logit_error": 0.0,
            "near_ties": 0,
            "output_digest": "",
            "distribution": None,
            "not_covered": _NOT_COVERED,
            "finding_count": len(audit.findings),
            "findings": [_listed(found) for found in audit.findings[:LISTED_FINDINGS]],
        },
    }


def _notes(audit: Audit) -> list[str]:
    notes = [_NO_TIMES]
    if unfinished := sum(request.finished_at is None for request in audit.replay.requests.all):
        notes.append(f"Requests not listed as finished: {unfinished:,}. They are checked as far as they ran.")
    if inexact := len(audit.replay.inexact):
        notes.append(
            f"Requests whose cache hits join blocks computed with and without placeholder ids: {inexact:,}. From there "
            "on their slots are checked, and their logits are not."
        )
    return notes


def _blame(audit: Audit) -> Document | None:
    if not audit.findings:
        return None
    first = audit.findings[0]
    step = audit.steps.kept.get(first.step)
    layout = [
        {"request": request, "prefill": bool(prefill), "start": start, "rows": rows}
        for request, prefill, start, rows, _ in (step["pieces"] if step else [])
    ]
    return {**_listed(first), "layout": layout}


def _record(audit: Audit) -> Document:
    return {
        "format_version": FORMAT_VERSION,
        "series": [dict.fromkeys(SUMMED + PEAKS, ())],
        "series_thinned": False,
        "acceptance_by_batch": [],
        "steps": list(audit.steps.kept.values()),
        "block_tables": list(audit.steps.tables),
        "checks": [],
        "blame": _blame(audit),
    }


def _write_requests(audit: Audit, path: Path) -> None:
    failed = {found.request for found in audit.findings}
    rows = (
        (
            folder.as_text(request.id),
            "unfinished" if request.finished_at is None else "finished",
            request.input_len,
            request.cached_tokens,
            len(request.preempted_at),
            request.rows,
            request.first_step,
            request.last_step,
            request.max_logit_error,
            request not in failed,
        )
        for request in audit.replay.requests.all
    )
    with path.open("w", encoding="utf-8", errors="replace", newline="") as stream:
        folder.write_csv(stream, _COLUMNS, rows)


def save(audit: Audit, summary: Document, path: Path, force: bool, dashboard: bool) -> None:
    heading = "# From an audit: only the pool and the numerics section apply. It does not repeat the recording.\n"
    with folder.writing(path, force) as staging:
        files.write_whole(staging / "summary.json", files.to_json(summary))
        files.write_whole(staging / "scenario.yaml", heading + files.to_yaml(audit.scenario.model_dump()))
        files.write_whole(staging / "record.json", json.dumps(_record(audit), separators=(",", ":")))
        _write_requests(audit, staging / "requests.csv")
        if dashboard:
            folder.add_dashboard(staging, path)
