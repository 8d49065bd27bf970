"""`perfetto`."""

from argparse import Namespace
from pathlib import Path

from sim.cli.output import out_file, progress_bar, say, show
from sim.results import folder
from sim.studies.debugging.tracing import Trace, write_trace


def perfetto(args: Namespace) -> int:
    run = Path(args.run)
    path = out_file(args) if args.out else run / "perfetto.json"
    with progress_bar("Requests") as progress:
        trace = write_trace(run, path, args.allow_code, progress)
    if not args.out:
        folder.add_to_marker(run, path.name)
    show(args, trace, _report, path)
    return 0


def _report(trace: Trace) -> None:
    say(f"{trace['slices']:,} slices of steps, with {trace['busy_s']:,.3f} s of busy time. Open it in Perfetto's UI.")
