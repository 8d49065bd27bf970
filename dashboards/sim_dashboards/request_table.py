"""The table of a run's requests."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from sim_dashboards.charts import compact
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block
from sim_dashboards.request_columns import Requests
from sim_dashboards.words import LATENCIES

_MOST_ROWS = 30_000
_OF_EACH_KIND = 3000
_MOST_PAUSES = 50_000
_WORD_CHARACTERS = 120
_LABELS = {
    "request": "Request",
    "arrival_s": "Sent (s)",
    "clock": "Clock",
    "line": "Line in trace",
    "input_len": "Input",
    "output_len": "Output",
    "queue_ms": "Queue (ms)",
    "ttft_ms": "TTFT (ms)",
    "tpot_ms": "TPOT (ms)",
    "e2el_ms": "End-to-end (ms)",
    "check": "Check",
    "meets_slo": "SLO",
    "status": "Status",
    "cached_tokens": "Cached",
    "preemptions": "Preemptions",
    "replica": "Replica",
    "session": "Session",
    "turn": "Turn",
}
_ONLY_IF_THEY_VARY = ("status", "cached_tokens", "preemptions", "replica", "session", "turn")
_CHECK_WORDS = ["", "✗ wrong logits", "✗ wrong text"]
_SLO_WORDS = {"True": "met", "False": "missed"}


def block(run: Folder, has_every_step: bool) -> Block | None:
    if (requests := run.requests) is None:
        return None
    followed = run.record.get("followed_requests", [])
    diverged = np.isin(requests.columns["request"], list(run.diverged))
    if diverged.any():
        garbled = np.isin(requests.columns["request"], [request for request, text in run.diverged.items() if text])
        check = diverged.astype(int) + garbled  # an index into its words
        requests = Requests(requests.columns | {"check": check}, requests.words | {"check": _CHECK_WORDS})
    if len(set(lines := run.trace.get("lines", []))) > 1:
        requests = Requests(requests.columns | {"line": np.array(lines, float)}, requests.words)
    kinds = {
        "wrong": diverged,
        "missed the SLO": requests.where("meets_slo", "False"),
        "preempted": requests.columns["preemptions"] > 0,
        **{status: requests.where("status", status) for status in ("rejected", "aborted")},
    }
    rows = _rows(requests, list(kinds.values()), followed)
    columns = {name: column[rows] for name, column in requests.columns.items()}
    words = {}
    for name, all_words in requests.words.items():
        used, places = np.unique(columns[name], return_inverse=True)
        columns[name] = places.astype(float)
        words[name] = [all_words[place][:_WORD_CHARACTERS] for place in used.tolist()]
    words["meets_slo"] = [_SLO_WORDS.get(word, "") for word in words["meets_slo"]]
    hidden = [name for name in _ONLY_IF_THEY_VARY if name not in columns or len(np.unique(columns[name])) == 1]
    if words["meets_slo"] == [""]:
        hidden.append("meets_slo")
    hidden += [name for name in ("check", "line") if name not in columns]
    if (clock_s := run.trace.get("clock_s")) is None:
        hidden.append("clock")
    note = "Choose a request to see its life. Zooming a time chart filters this table."
    if len(rows) < (total := len(requests.columns["request"])):
        note += f" Of {total:,} requests, it holds the slowest and a sample. requests.csv has them all."
    numbers = {name: compact(column, 5 if name == "arrival_s" else 2) for name, column in columns.items()}
    data = {
        "labels": [[name, label] for name, label in _LABELS.items() if name not in hidden],
        "columns": msgspec.json.encode(numbers).decode(),  # far faster than the template's own JSON
        "words": words,
        "clock_s": clock_s,
        "kinds": ["all", *(kind for kind, chosen in kinds.items() if chosen.any())],
        "followed": None if has_every_step else followed,
        "pauses": _pauses(run, requests, rows),
        "bounds": [[key, LATENCIES[key], ms] for key, ms in run.bounds.items()],
        "order": "check" if diverged.any() else next(iter(run.misses_by_bound), "e2el_ms"),
        "first": run.wanted_request,
    }
    title = "Which requests were wrong, or slow" if diverged.any() else "Which requests were slow"
    return {"kind": "requests", "title": title, "note": note, "data": data}


def _rows(requests: Requests, kinds: list[NDArray[np.bool_]], followed: list[int]) -> NDArray[np.intp]:
    total = len(requests.columns["request"])
    if total <= _MOST_ROWS:
        return np.arange(total)
    slowest = [np.argsort(-requests.columns[name])[:_OF_EACH_KIND] for name in ("ttft_ms", "tpot_ms", "e2el_ms")]
    groups = [np.flatnonzero(chosen) for chosen in kinds]
    samples = [group[:: len(group) // _OF_EACH_KIND + 1] for group in groups]
    spread = np.arange(0, total, total // (3 * _OF_EACH_KIND) + 1)
    return np.unique(np.concatenate([*slowest, *samples, spread, np.array(followed, int)]))


def _pauses(run: Folder, requests: Requests, rows: NDArray[np.intp]) -> dict[int, list[list[float]]]:
    """In ms after the request was sent."""
    sent_s = dict(zip(rows.tolist(), requests.columns["arrival_s"][rows].tolist()))
    pauses: dict[int, list[list[float]]] = {}
    for request, *ends_ns in [pause for pause in run.record.get("pauses", []) if pause[0] in sent_s][:_MOST_PAUSES]:
        pauses.setdefault(request, []).append([round(ns / 1e6 - 1e3 * sent_s[request], 2) for ns in ends_ns])
    return pauses
