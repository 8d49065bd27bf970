"""Which known faults would give a symptom under a user's scenario, found by running each."""

from typing import Any

from sim.assembly.setup import resolve
from sim.core.errors import log
from sim.faults.catalogue import FAULTS
from sim.results.summary import FORMAT_VERSION, findings_of
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.debugging.conditions import CHANGES, can_act
from sim.studies.debugging.cut_down import cut_down
from sim.studies.parallel.tasks import Outcome, Task
from sim.studies.parallel.workers import Workers

SYMPTOMS = ("low-acceptance", "garbled", "stall", "leak")
_ACCEPTANCE_POINTS = 3.0


def _symptoms(outcome: Outcome, healthy: dict[str, Any]) -> list[str]:
    if not (findings := findings_of(summary := outcome.get("summary", {}))):
        return []
    checks, rate = {finding["check"] for finding in findings}, "spec_decode_acceptance_rate"
    changed = summary["correctness"]["output_digest"] != healthy["correctness"]["output_digest"]
    shown = (
        (healthy[rate] or 0) - (summary[rate] or 0) >= _ACCEPTANCE_POINTS and summary[rate] is not None,
        (changed and summary["correctness"]["diverged_requests"] > 0) or "distribution" in checks,
        "progress" in checks,
        bool(checks & {"blocks_conserved", "encoder_references"}),
    )
    return [symptom for symptom, holds in zip(SYMPTOMS, shown) if holds]


def _evidence(summary: dict[str, Any], healthy: dict[str, Any]) -> list[str]:
    first, checks, rate = findings_of(summary)[0], summary["correctness"], "spec_decode_acceptance_rate"
    lines = [f"first at step {first['step']}, in the {first['stage']} stage: {first['message']}"]
    if summary[rate] is not None and healthy[rate] is not None:
        lines.append(f"acceptance is {summary[rate]:.1f}%, against {healthy[rate]:.1f}% without the fault")
    if checks["output_digest"] == healthy["correctness"]["output_digest"]:
        lines.append("the text is unchanged")
    else:
        lines.append(f"{checks['diverged_requests']} of {checks['checked_requests']} requests diverge")
    if first["check"] == "out_of_range" and (peak := summary["peak_used_blocks"]) > (size := summary["profile_blocks"]):
        lines.append(f"the profile size is {size} blocks, and {1 - size / peak:.0%} of the {peak} in use lie beyond it")
    return lines


def _trial(data: dict[str, Any], change: dict[str, Any], fault: str) -> Task:
    if length := change.get("workload.output_len"):  # listed requests carry their own
        change = {"workload.requests": [request | {"output_len": length} for request in data["workload"]["requests"]]}
    return Task(data, change | {"faults": [fault]})


def _why_not(name: str, healthy: dict[str, Any]) -> str:
    needs = FAULTS[name].needs
    if FAULTS[name].part == "resize_caches" and healthy:
        needs += f" ({healthy['profile_blocks']:,}; these requests reach {healthy['peak_used_blocks']:,})"
    return needs


def diagnose(scenario: Scenario, symptom: str, jobs: int | None) -> dict[str, Any]:
    setup = resolve(loading.override(scenario, {"mode": "timing", "faults": []}))
    data, how, longest = cut_down(setup)
    requests = data["workload"]["requests"]
    small, small_longest = (
        resolve(Scenario.model_validate(data)),
        max(r["input_len"] + r["output_len"] for r in requests),
    )
    images = any("image_tokens" in request for request in requests)
    names = [name for name, fault in FAULTS.items() if can_act(fault.part, small, images)]
    with Workers(jobs) as workers:
        log.info(f"Running {how}, healthy and with each of {len(names)} faults.")
        control, *outcomes = workers.run([Task(data, {"faults": faults}) for faults in [[], *([n] for n in names)]])
        healthy, runs = control.get("summary", {}), dict(zip(names, outcomes))
        symptoms = {name: _symptoms(outcome, healthy) for name, outcome in runs.items()}
        suspects = [name for name in names if symptom in symptoms[name]]
        # Each suspect's change is tried on every suspect, to see which of them it clears.
        pairs = [(changed, fault) for changed in suspects for fault in suspects]
        if suspects:
            log.info(f"Trying {len(suspects)} changes of settings on each suspect.")
        trials = [_trial(data, CHANGES[changed](small, small_longest), fault) for changed, fault in pairs]
        cleared = {
            pair: "summary" in o and not findings_of(o["summary"]) for pair, o in zip(pairs, workers.run(trials))
        }
    candidates = [
        {
            "name": name,
            "description": FAULTS[name].description,
            "source": FAULTS[name].source,
            "symptoms": symptoms[name],
            "evidence": _evidence(runs[name]["summary"], healthy),
            "test": CHANGES[name](setup, longest),
            "test_clears_it": cleared[name, name],
            "test_also_clears": [other for other in suspects if other != name and cleared[name, other]],
        }
        for name in suspects
    ]
    answer = f"{len(suspects)} known faults would give this symptom under this scenario."
    if not suspects:
        answer = f"Cannot tell: {control.get('reason', 'no known fault gives this symptom under this scenario.')}"
    return {
        "format_version": FORMAT_VERSION,
        "symptom": symptom,
        "answer": answer,
        "simulated": how,
        "candidates": sorted(candidates, key=lambda candidate: len(symptoms[str(candidate["name"])])),
        "not_triggered": {
            name: _why_not(name, healthy) for name in names if not findings_of(runs[name].get("summary", {}))
        },
        "triggered_without_the_symptom": {
            name: symptoms[name]
            for name in names
            if name not in suspects and findings_of(runs[name].get("summary", {}))
        },
    }
