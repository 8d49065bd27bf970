"""`explain`, `shrink` and `diagnose`."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from sim.checks.findings import ListedFinding
from sim.cli.output import progress_bar, say, show, table
from sim.cli.shared_flags import out_file, scenario_from
from sim.core.errors import InputError
from sim.io import files, markup
from sim.results import folder
from sim.results.summary import FORMAT_VERSION, Summary, findings_of
from sim.scenario import loading
from sim_dashboards import blame_words, run_words, words

if TYPE_CHECKING:
    from sim.checks.blame import Blame
    from sim.studies.debugging.diagnose import Diagnosis

_LISTED_SEQUENCES = 12


def _read_run(path: Path) -> tuple[list[ListedFinding], "Blame | None"]:
    """A run's findings and its blame. Its scenario, which names the faults, is not read."""
    if not (path / "record.json").exists() and (inner := sorted(path.glob("*/record.json"))):
        raise InputError(f"{path}: is not a run, but holds some. Give one, such as {inner[-1].parent}.")
    document = folder.read_json(path / "summary.json", FORMAT_VERSION)
    if (kind := document.get("kind", "run")) != "run":
        what = "that fuzz found nothing, so it saved no run" if kind == "fuzz" else f"holds a {kind}, and no run"
        raise InputError(f"{path}: {what}. Give the folder of a run that failed.")
    summary = cast(Summary, document)
    record = folder.read_json(path / "record.json", FORMAT_VERSION)
    try:
        findings = findings_of(summary)
        blame = record["blame"]
        if blame:  # a damaged record should fail here, not halfway through the report
            for describe in (blame_words.first_wrong, blame_words.layout_rows, blame_words.chain, blame_words.pattern):
                describe(blame)
        run_words.verdict(summary)
    except (KeyError, TypeError, AttributeError, IndexError):
        raise InputError(f"{path}: is not a whole run folder. Make the run again.") from None
    if summary["correctness"] is None and not summary["engine_findings"]:
        raise InputError(f"{path}: ran in timing mode, which checks no values. Run it with --set mode=numeric.")
    return findings, blame


def explain(args: Namespace) -> int:
    findings, blame = _read_run(Path(args.run))
    first = blame or (findings[0] if findings else None)
    show(args, {"passed": not findings, **(first or {})}, lambda _: _explanation(first if findings else None))
    return 0


def _explanation(blame: "Blame | ListedFinding | None") -> None:
    """A timing run has a first finding and no blame. A run that passed has neither."""
    if blame is None:
        return say("The run passed every check, so there is nothing to explain.")
    say(blame_words.first_wrong(blame), "bold")
    say(f"  [{blame['check']}] {blame['message']}")
    if layout := blame_words.layout_rows(blame):
        say()
        if len(layout) > _LISTED_SEQUENCES:  # keep the first few, and the one that is marked as wrong
            layout = [row for n, row in enumerate(layout) if n < _LISTED_SEQUENCES // 2 or row[-1]]
        table(blame_words.LAYOUT_COLUMNS, layout)
    for title, lines in (("The chain", blame_words.chain(blame)), ("In common", blame_words.pattern(blame))):
        if lines:
            say()
            say(title, "bold")
        for line in lines:
            say(f"  {line}")


def shrink(args: Namespace) -> int:
    from sim.studies.debugging.shrink import Shrinker

    run, path = Path(args.run), out_file(args)
    findings, blame = _read_run(run)
    if not findings:
        raise InputError(f"{run}: passed every check, so there is nothing to shrink. Give a failed run.")
    if "recording" in folder.read_json(run / "summary.json", FORMAT_VERSION):
        raise InputError(
            f"{run}: is an audit of recorded steps, which have no scenario to shrink. Cut the recording after the "
            "line of the first finding, or run `mixstep fuzz` on the scheduler."
        )
    scenario = loading.load(run / "scenario.yaml")
    if (code := loading.code_named(scenario)) and not args.allow_code:
        raise InputError(
            f"{run}: its scenario runs Python code from {' and '.join(code)}. If you trust it, add --allow-code."
        )
    with progress_bar("Shrinking"):
        shrinker = Shrinker(scenario, findings[0], args.seconds)
        small = shrinker.shrink([piece["request"] for piece in blame.get("layout", [])] if blame else [])
    text = f"# Fails the '{findings[0]['check']}' check in the {findings[0]['stage']} stage.\n{markup.to_yaml(small)}"
    files.write_whole(path, text)
    count = len(small["workload"]["requests"])

    def report(_: object) -> None:
        say(f"From {shrinker.requests_before} requests to {count}, in {shrinker.runs} runs.", "bold")
        print(text)

    document = {"requests_before": shrinker.requests_before, "requests": count, "finding": shrinker.finding}
    show(args, document | {"runs": shrinker.runs, "scenario": str(path)}, report, path)
    return 0


def diagnose(args: Namespace) -> int:
    from sim.studies.debugging import diagnose as diagnosis

    scenario = scenario_from(args)
    with progress_bar("Trying each fault"):
        document = diagnosis.diagnose(scenario, args.symptom, args.jobs)
    show(args, document, _diagnosis)
    return 0


def _diagnosis(document: "Diagnosis") -> None:
    say(document["answer"], "bold")
    say(f"Simulated {document['simulated']}. Expect the direction of each effect, not its size.", "dim")
    for fault in document["candidates"]:
        say()
        say(f"{fault['name']}: {fault['description']}", "bold")
        for line in (fault["source"], *fault["evidence"]):
            say(f"  {line}")
        others = fault["test_also_clears"]
        if not fault["test_clears_it"]:
            effect = "It did not wholly clear the fault here, so it cannot settle it."
        elif others:
            effect = f"It clears this fault, and also {', '.join(others)}."
        else:
            effect = "It clears this fault alone."
        change = ", ".join(f"{key}={words.value_text(value)}" for key, value in fault["test"].items())
        say(f"  To tell: set {change}. {effect}")
    if triggered := document["triggered_without_the_symptom"]:
        say()
        say(f"Also triggered, without this symptom: {', '.join(triggered)}.", "dim")
    for name, needs in document["not_triggered"].items():
        say(f"Not triggered by these requests: {name}. It needs {needs}.", "dim")
