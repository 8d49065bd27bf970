"""The incidents, each run before and after its fix."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypedDict

from sim.core.errors import InputError, suggest
from sim.io import files, markup
from sim.io.documents import Document, Overrides
from sim.results import folder
from sim.results.summary import FORMAT_VERSION, Summary
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.parallel.tasks import Task, run_here
from sim.studies.parallel.workers import Workers


class CurvePoint(TypedDict):
    run: str
    x: int
    spec_decode_acceptance_rate: float | None
    peak_used_blocks: int
    output_throughput: float
    mean_ttft_ms: float | None
    p99_itl_ms: float | None


class IncidentResult(NamedTuple):
    name: str
    seen: str
    cause: str
    runs: dict[str, Summary]  # "before" first and "after" last
    curve: list[CurvePoint]

    def document(self) -> Document:
        """The incident's `summary.json`, in which each run's label is a key."""
        return {
            "format_version": FORMAT_VERSION,
            "kind": "incident",
            "name": self.name,
            "seen": self.seen,
            "cause": self.cause,
            "runs": list(self.runs),
            **self.runs,
            "curve": self.curve,
        }


def _prefill_limit(limit: int) -> Overrides:
    return {"engine.max_prefill_batch": limit, "engine.max_prefills_per_step": limit}


def _by_concurrency(scenario: Scenario) -> list[tuple[str, int, Overrides]]:
    sizes = [size for size in (2, 4, 8, 12, 20, 32, 64) if size <= (scenario.engine.max_num_seqs or 8)]
    fixes: dict[str, Overrides] = {"before": {}, "after": {"faults": []}}
    return [
        (name, size, fix | {"workload.max_concurrency": size, "workload.limit": max(size, 12)})
        for name, fix in fixes.items()
        for size in sizes
    ]


def _by_prefill_limit(scenario: Scenario) -> list[tuple[str, int, Overrides]]:
    return [("after", limit, _prefill_limit(limit) | {"mode": "timing", "faults": []}) for limit in (1, 2, 4, 8, 16)]


class Incident(NamedTuple):
    aliases: tuple[str, ...]
    seen: str
    cause: str
    runs: dict[str, Overrides]  # besides "before", which is the scenario as it stands
    curve: Callable[[Scenario], list[tuple[str, int, Overrides]]]


INCIDENTS = {
    "stale_draft_cache": Incident(
        ("5521",),
        "With MTP, acceptance was low, and fell as the batch grew.",
        "The base cache was resized after profiling and the draft cache was not. Fix: resize both.",
        {"after": {"faults": []}},
        _by_concurrency,
    ),
    "missing_qkv_offset": Incident(
        ("5384",),
        "With MTP, text was garbled at high batch.",
        "In a mixed step, multi-token decode read qkv from row 0. Fix: start behind the prefill rows.",
        {"after": {"faults": []}},
        lambda scenario: [],
    ),
    "one_prefill_per_step": Incident(
        ("6072", "image_features_overwritten"),
        "Only one request could prefill in a step.",
        "Two limits hid a feature buffer that each prefill overwrote. Fix: join the features, and lift both.",
        {"limits lifted only": _prefill_limit(8), "after": _prefill_limit(8) | {"faults": []}},
        _by_prefill_limit,
    ),
    "priority_preemption_stale_cache": Incident(
        (),
        "With the priority policy, a preempted request came back with other text.",
        "A chunk's blocks were cached when it was scheduled. The same pass then preempted its request, so no step "
        "computed them. Fix: evict the victim's blocks past its computed tokens.",
        {"after": {"faults": []}},
        lambda scenario: [],
    ),
}


def find_incident(name: str) -> str:
    wanted = name.lower().replace("-", "_")
    for known, incident in INCIDENTS.items():
        if wanted in (known, *incident.aliases):
            return known
    raise InputError(f"incident: none is called '{name}'. {suggest(name, INCIDENTS)}")


def _curve_point(run: str, x: int, summary: Summary) -> CurvePoint:
    return CurvePoint(
        run=run,
        x=x,
        spec_decode_acceptance_rate=summary["spec_decode_acceptance_rate"],
        peak_used_blocks=summary["peak_used_blocks"],
        output_throughput=summary["output_throughput"],
        mean_ttft_ms=summary["mean_ttft_ms"],
        p99_itl_ms=summary["p99_itl_ms"],
    )


def run_incident(name: str, overrides: Overrides, out: Path, force: bool, dashboard: bool) -> IncidentResult:
    incident = INCIDENTS[name]
    scenario = loading.load(files.configs_folder() / "incidents" / f"{name}.yaml", overrides)
    folder.check_free(out, force)
    curve = incident.curve(scenario)
    results = {
        label: run_here(scenario, changes) for label, changes in {"before": Overrides(), **incident.runs}.items()
    }
    with Workers() as workers:
        outcomes = workers.run([Task(loading.given_keys(scenario), changes) for _, _, changes in curve])
    points = [
        _curve_point(label, x, outcome["summary"])
        for (label, x, _), outcome in zip(curve, outcomes)
        if "summary" in outcome
    ]
    summaries = {label: result.summary for label, result in results.items()}
    found = IncidentResult(name=name, seen=incident.seen, cause=incident.cause, runs=summaries, curve=points)
    with folder.writing(out, force) as staging:
        files.write_whole(staging / "summary.json", markup.to_json(found.document()))
        for label in ("before", "after"):
            results[label].save(staging / label, dashboard=False)
        if dashboard:
            folder.add_dashboard(staging, out)
    return found
