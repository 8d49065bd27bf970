"""`audit`."""

import functools
from argparse import Namespace
from pathlib import Path

from sim.cli.output import progress_bar, say, say_command, say_verdict, show
from sim.cli.shared_flags import out_folder
from sim.core.errors import log
from sim.io.documents import Document
from sim.scenario import loading
from sim.studies.audit import report
from sim.studies.audit.recording import Recording
from sim.studies.audit.replay import Replay
from sim_dashboards import run_words

_USED_KEYS = ("numerics.logit_tolerance", "numerics.max_minutes")


def audit(args: Namespace) -> int:
    overrides = loading.parse_assignments(args.set)
    numerics = loading.load(None, overrides).numerics
    notes = []
    if ignored := [key for key in overrides if key not in _USED_KEYS]:
        notes.append(f"Ignored, since an audit uses only {' and '.join(_USED_KEYS)}: {', '.join(ignored)}.")
        log.warning(notes[0])
    recording = Recording(Path(args.steps))
    used = {
        "mode": "numeric",
        "engine.block_size": recording.pool.block_size,
        "engine.num_gpu_blocks_override": recording.pool.num_blocks,
        "numerics.logit_tolerance": numerics.logit_tolerance,
        "numerics.max_minutes": numerics.max_minutes,
    }
    scenario = loading.load(None, used)
    path = out_folder(args, f"audit-{recording.path.name.partition('.')[0]}")
    with progress_bar("Steps") as progress:
        replay = Replay(recording, scenario.numerics)
        replay.run(progress)
    summary = report.summarise(replay, notes)
    report.save(replay, scenario, summary, path, force=args.force, dashboard=not args.no_dashboard)
    show(args, summary, functools.partial(_report, path), path)
    return 1 if replay.findings else 0


def _report(path: Path, summary: Document) -> None:
    state, verdict = run_words.verdict(summary)
    checks = summary["correctness"]
    say_verdict(state, verdict)
    for finding in checks["findings"][:3]:
        say(f"  {run_words.finding(finding)}", wrap=False)
    if state == "bad":
        say_command("  Next", "mixstep", "explain", path)
    say(
        f"{summary['steps']:,} steps, {summary['mixed_steps']:,} mixed; {summary['preemptions']:,} preemptions; "
        f"prefix hits {summary['prefix_cache_hit_rate']:.1%}; {checks['checked_rows']:,} rows compared on the numeric "
        f"model '{summary['numeric_model']}'"
    )
    say(f"Not covered: {', '.join(checks['not_covered'])}")
