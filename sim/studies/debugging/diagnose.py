"""Which known faults would give a symptom under a user's scenario, found by running each."""

from typing import TypedDict

from sim.assembly.setup import resolve
from sim.checks.checker import Correctness
from sim.core.errors import log
from sim.faults.catalogue import FAULTS
from sim.io.documents import Document, Overrides
from sim.results.summary import FORMAT_VERSION, Summary, findings_of
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.debugging.conditions import CHANGES, can_act
from sim.studies.debugging.cut_down import cut_down
from sim.studies.parallel.tasks import Outcome, Task, findings_in
from sim.studies.parallel.workers import Workers

SYMPTOMS = ("low-acceptance", "garbled", "stall", "leak")
_ACCEPTANCE_POINTS = 3.0


class Candidate(TypedDict):
    name: str
    description: str
    source: str
    symptoms: list[str]
    evidence: list[str]
    test: Overrides  # settings under which the fault cannot act
    test_clears_it: bool
    test_also_clears: list[str]


class Diagnosis(TypedDict):
    format_version: int
    symptom: str
    answer: str
    simulated: str
    candidates: list[Candidate]
    not_triggered: dict[str, str]  # what each fault needs
    triggered_without_the_symptom: dict[str, list[str]]  # each fault's own symptoms


def _checks(summary: Summary) -> Correctness:
    checks = summary["correctness"]
    assert checks is not None  # the cut-down scenario is numeric
    return checks


def _text_changed(summary: Summary, healthy: Summary) -> bool:
    return _checks(summary)["output_digest"] != _checks(healthy)["output_digest"]


def _symptoms(outcome: Outcome, control: Outcome) -> list[str]:
    if not (findings := findings_in(outcome)):
        return []
    summary = outcome["summary"]
    healthy = control["summary"]
    checks = {finding["check"] for finding in findings}
    rate = summary["spec_decode_acceptance_rate"]
    healthy_rate = healthy["spec_decode_acceptance_rate"] or 0
    shown = (
        rate is not None and healthy_rate - rate >= _ACCEPTANCE_POINTS,
        (_text_changed(summary, healthy) and _checks(summary)["diverged_requests"] > 0) or "distribution" in checks,
        "progress" in checks,
        bool(checks & {"blocks_conserved", "encoder_references"}),
    )
    return [symptom for symptom, holds in zip(SYMPTOMS, shown) if holds]


def _evidence(summary: Summary, healthy: Summary) -> list[str]:
    first = findings_of(summary)[0]
    checks = _checks(summary)
    rate = summary["spec_decode_acceptance_rate"]
    healthy_rate = healthy["spec_decode_acceptance_rate"]
    lines = [f"first at step {first['step']}, in the {first['stage']} stage: {first['message']}"]
    if rate is not None and healthy_rate is not None:
        lines.append(f"acceptance is {rate:.1f}%, against {healthy_rate:.1f}% without the fault")
    if not _text_changed(summary, healthy):
        lines.append("the text is unchanged")
    else:
        lines.append(f"{checks['diverged_requests']} of {checks['checked_requests']} requests diverge")
    peak = summary["peak_used_blocks"]
    size = summary["profile_blocks"]
    if first["check"] == "out_of_range" and peak > size:
        lines.append(f"the profile size is {size} blocks, and {1 - size / peak:.0%} of the {peak} in use lie beyond it")
    return lines


def _trial(data: Document, change: Overrides, fault: str) -> Task:
    if length := change.get("workload.output_len"):  # listed requests carry their own
        change = {"workload.requests": [request | {"output_len": length} for request in data["workload"]["requests"]]}
    return Task(data, change | {"faults": [fault]})


def _why_not(name: str, healthy: Summary | None) -> str:
    needs = FAULTS[name].needs
    if FAULTS[name].part == "resize_caches" and healthy:
        needs += f" ({healthy['profile_blocks']:,}; these requests reach {healthy['peak_used_blocks']:,})"
    return needs


def diagnose(scenario: Scenario, symptom: str, jobs: int | None) -> Diagnosis:
    setup = resolve(loading.override(scenario, {"mode": "timing", "faults": []}))
    data, how, longest = cut_down(setup)
    requests = data["workload"]["requests"]
    small = resolve(Scenario.model_validate(data))
    small_longest = max(request["input_len"] + request["output_len"] for request in requests)
    images = any("image_tokens" in request for request in requests)
    names = [name for name, fault in FAULTS.items() if can_act(fault, small, images)]
    with Workers(jobs) as workers:
        log.info(f"Running {how}, healthy and with each of {len(names)} faults.")
        faulty = [Task(data, {"faults": [name]}) for name in names]
        control, *outcomes = workers.run([Task(data, {"faults": []}), *faulty])
        runs = dict(zip(names, outcomes))
        symptoms = {name: _symptoms(outcome, control) for name, outcome in runs.items()}
        suspects = [name for name in names if symptom in symptoms[name]]
        # Each suspect's change is tried on every suspect, to see which of them it clears.
        pairs = [(changed, fault) for changed in suspects for fault in suspects]
        if suspects:
            log.info(f"Trying {len(suspects)} changes of settings on each suspect.")
        trials = [_trial(data, CHANGES[changed](small, small_longest), fault) for changed, fault in pairs]
        cleared = {
            pair: "summary" in o and not findings_of(o["summary"]) for pair, o in zip(pairs, workers.run(trials))
        }
    candidates: list[Candidate] = [
        {
            "name": name,
            "description": FAULTS[name].description,
            "source": FAULTS[name].source,
            "symptoms": symptoms[name],
            "evidence": _evidence(runs[name]["summary"], control["summary"]),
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
        "candidates": sorted(candidates, key=lambda candidate: len(candidate["symptoms"])),
        "not_triggered": {
            name: _why_not(name, control.get("summary")) for name in names if not findings_in(runs[name])
        },
        "triggered_without_the_symptom": {
            name: symptoms[name] for name in names if name not in suspects and findings_in(runs[name])
        },
    }
