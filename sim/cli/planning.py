"""`plan`."""

import io
from argparse import Namespace
from pathlib import Path

from sim.cli.output import progress_bar, say, show, table
from sim.cli.shared_flags import out_folder, scenario_from
from sim.io import markup
from sim.results import folder
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.parallel.workers import Workers
from sim.studies.planning.plan import Planner
from sim.studies.planning.summary import FrontierPoint, PlanSummary, Proposal
from sim_dashboards import plan_words


def plan(args: Namespace) -> int:
    scenario = scenario_from(args)
    path = out_folder(args, f"{Path(args.scenario).stem}-plan")
    inputs = loading.files_named(scenario)
    with progress_bar("Planning", lines=True) as progress, Workers(args.jobs, args.cluster, inputs) as workers:
        planner = Planner(scenario, workers, progress)
        summary = planner.plan()
    texts = {"frontier.csv": _frontier_csv(summary["frontier"])}
    if summary["proposed"] is not None:
        texts |= _deployment_files(planner.scenario, summary)
    folder.save_report(path, args.force, summary, texts, not args.no_dashboard)
    show(args, summary, _report, path)
    return 0


def _frontier_csv(points: list[FrontierPoint]) -> str:
    text = io.StringIO()
    rows = ([folder.as_text(dict(point)[name]) for name in FrontierPoint.__annotations__] for point in points)
    folder.write_csv(text, list(FrontierPoint.__annotations__), rows)
    return text.getvalue()


def _deployment_files(scenario: Scenario, summary: Proposal) -> dict[str, str]:
    chosen = loading.override(scenario, summary["proposed"]["settings"])
    benchmarked = loading.given_keys(loading.override(chosen, summary["benchmark_settings"]))
    benchmarked.pop("plan", None)
    texts = {
        "engine.yaml": f"# For {summary['scheduler']}.\n{markup.to_yaml(summary['engine_config'])}",
        "launch.sh": "".join(f"# On {each['where']}:\n{each['line']}\n" for each in summary["commands"]),
        "benchmark.sh": "".join(f"# {note}\n{line}\n" for note, line in plan_words.benchmarks(summary)),
        "benchmark.yaml": markup.to_yaml(benchmarked),
        "scenario.yaml": markup.to_yaml(loading.given_keys(chosen)),
    }
    if prefill := summary["prefill_engine_config"]:
        texts["prefill_engine.yaml"] = f"# For {summary['scheduler']}.\n{markup.to_yaml(prefill)}"
    return texts


def _report(summary: PlanSummary) -> None:
    say(plan_words.verdict(summary)[1], "bold")
    table(*plan_words.choices_table(summary))
    for line in plan_words.facts(summary):
        say(line)
    header, rows = plan_words.frontier_table(summary)
    if rows:
        say()
        table(header, rows)
        say()
    for assumption in summary["assumptions"]:
        say(f"Assumed: {assumption}", "yellow")
    if summary["proposed"] is not None:
        for command in summary["commands"]:
            where = f" on {command['where']}" if len(summary["commands"]) > 1 else ""
            say(f"Launch{where}: {command['line']}", wrap=False)
        for note, line in plan_words.benchmarks(summary):
            say(f"Confirm: {line}", wrap=False)
            say(f"  {note}", "dim")
