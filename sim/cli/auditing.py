"""`audit`."""

import functools
from argparse import Namespace
from pathlib import Path

from sim.cli.output import out_folder, progress_bar, say, show
from sim.io.documents import Document
from sim.scenario import loading
from sim.studies.audit import report
from sim.studies.audit.audit import run_audit
from sim_dashboards import run_words


def audit(args: Namespace) -> int:
    steps = Path(args.steps)
    path = out_folder(args, f"audit-{steps.name.partition('.')[0]}")
    with progress_bar("Steps") as progress:
        result = run_audit(steps, loading.parse_assignments(args.set), progress)
    summary = report.summarise(result)
    report.save(result, summary, path, force=args.force, dashboard=not args.no_dashboard)
    show(args, summary, functools.partial(_report, path), path)
    return 1 if result.findings else 0


def _report(path: Path, summary: Document) -> None:
    state, verdict = run_words.verdict(summary)
    checks = summary["correctness"]
    say(verdict, "bold red" if state == "bad" else "bold green")
    for finding in checks["findings"][:3]:
        say(f"  {run_words.finding(finding)}", wrap=False)
    if state == "bad":
        say(f"  Next: mixstep explain {path}", wrap=False)
    say(
        f"{summary['steps']:,} steps, {summary['mixed_steps']:,} mixed; {summary['preemptions']:,} preemptions; "
        f"prefix hits {summary['prefix_cache_hit_rate']:.1%}; {checks['checked_rows']:,} rows compared on the numeric "
        f"model '{summary['numeric_model']}'"
    )
    say(f"Not covered: {', '.join(checks['not_covered'])}")
    for note in summary["notes"]:
        say(f"Note: {note}", "yellow")
