"""An audit as a run folder. A recording has no times, so every figure that needs them is null."""

import json
from collections.abc import Iterator
from pathlib import Path

from sim.checks.findings import LISTED_FINDINGS
from sim.engine.step_log import PEAKS, SUMMED
from sim.io import files, markup
from sim.io.documents import Document
from sim.results import folder
from sim.results.summary import FORMAT_VERSION, Summary
from sim.scenario.schema import Scenario
from sim.studies.audit.replay import Found, Replay

_NO_TIMES = "A recording has no times, so latencies and throughput are absent."
_NOT_COVERED = ["the engine's own kernels", "sampling and verification", "the draft model's cache", "image features"]
_COLUMNS = "request status input_len cached_tokens preemptions first_step last_step max_logit_error passed"


def _listed(found: Found) -> Document:
    """A run's finding, with the request's recorded id and the file's line."""
    return {
        "check": found.mistake.check,
        "stage": found.stage,
        "step": found.step,
        "line": found.line,
        "request": found.request.id,
        "message": f"at line {found.line}, {found.request.label} {found.mistake.message}",
        "replica": 0,
    }


def summarise(replay: Replay, notes: list[str]) -> Document:
    """It has every key of a run's summary."""
    requests = replay.requests.all
    findings = replay.findings
    prompt_tokens = sum(request.input_len for request in requests)
    cached_tokens = sum(min(request.cached_tokens, request.input_len) for request in requests)
    errors = [request.max_logit_error for request in requests if request.max_logit_error is not None]
    return dict.fromkeys(Summary.__annotations__) | {
        "format_version": FORMAT_VERSION,
        "kind": "run",
        "mode": "numeric",
        "recording": replay.recording.path.name,
        "served_model": "An unrecorded model",
        "numeric_model": "embedded",
        "hardware": "unrecorded hardware",
        "scheduler": "recorded",
        "cards": 1,
        "completed": len(requests),
        "rejected": 0,
        "total_input_tokens": prompt_tokens,
        "steps": replay.survey.steps,
        "mixed_steps": replay.log.mixed_steps,
        "peak_prefills_per_step": replay.log.peak_prefills,
        "preemptions": sum(len(request.preempted_at) for request in requests),
        "num_gpu_blocks": replay.recording.pool.num_blocks,
        "peak_used_blocks": replay.log.peak_blocks,
        "prefix_cache_hit_rate": cached_tokens / prompt_tokens,
        "limited_by": "none",
        "overloaded": False,
        "limit_shares": {},
        "time_shares": {},
        "standing": {"calibrated": False, "basis": "none, as a recording has no times or limits"},
        "rejections": {},
        "notes": [*notes, _NO_TIMES],
        "replicas": [],
        "engine_findings": [],
        "correctness": {
            "passed": not findings,
            "checked_requests": len(errors),
            "checked_rows": replay.compared_rows,
            "diverged_requests": len(replay.divergences),
            "max_logit_error": max(errors, default=0.0),
            "max_draft_logit_error": 0.0,
            "near_ties": 0,
            "output_digest": "",
            "distribution": None,
            "not_covered": _NOT_COVERED,
            "finding_count": len(findings),
            "findings": [_listed(found) for found in findings[:LISTED_FINDINGS]],
        },
    }


def _blame(replay: Replay) -> Document | None:
    if not (findings := replay.findings):
        return None
    pieces = replay.log.sample.get(findings[0].step, {}).get("pieces", [])
    layout = [
        {"request": request, "prefill": bool(prefill), "start": start, "rows": rows}
        for request, prefill, start, rows, _ in pieces
    ]
    return _listed(findings[0]) | {"layout": layout}


def _record(replay: Replay) -> Document:
    return {
        "format_version": FORMAT_VERSION,
        "series": [dict.fromkeys(SUMMED + PEAKS, ())],
        "series_thinned": False,
        "acceptance_by_batch": [],
        "steps": list(replay.log.sample.values()),
        "block_tables": list(replay.log.tables),
        "checks": [],
        "blame": _blame(replay),
    }


def _request_rows(replay: Replay) -> Iterator[list[object]]:
    for request in replay.requests.all:
        yield [
            folder.as_text(request.id),
            "unfinished" if request.finished_at is None else "finished",
            request.input_len,
            request.cached_tokens,
            len(request.preempted_at),
            request.first_step,
            request.last_step,
            request.max_logit_error,
            request not in replay.mistakes and request not in replay.divergences,
        ]


def save(replay: Replay, scenario: Scenario, summary: Document, path: Path, force: bool, dashboard: bool) -> None:
    heading = "# From an audit: only the pool and the numerics section apply. It does not repeat the recording.\n"
    with folder.writing(path, force) as staging:
        files.write_whole(staging / "summary.json", markup.to_json(summary))
        files.write_whole(staging / "scenario.yaml", heading + markup.to_yaml(scenario.model_dump()))
        files.write_whole(staging / "record.json", json.dumps(_record(replay), separators=(",", ":")))
        with (staging / "requests.csv").open("w", encoding="utf-8", errors="replace", newline="") as stream:
            folder.write_csv(stream, _COLUMNS.split(), _request_rows(replay))
        if dashboard:
            folder.add_dashboard(staging, path)
