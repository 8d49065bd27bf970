"""`dashboard` and `perfetto`: views of a stored result."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from sim.cli.output import progress_bar, say, show
from sim.cli.shared_flags import out_file
from sim.core.errors import InputError
from sim.io import files
from sim.results import folder
from sim_dashboards import FolderError, build_page

if TYPE_CHECKING:
    from sim.studies.debugging.tracing import Trace


def dashboard(args: Namespace) -> int:
    runs = [Path(run) for run in args.runs]
    page = Path(args.out or (runs[0] if len(runs) == 1 else next(folder.default_paths("comparison"))))
    page = page if page.suffix == ".html" else page / "dashboard.html"
    folder.check_usable(page.parent)
    try:
        html = build_page(runs, args.runs)
    except FolderError as error:
        raise InputError(str(error)) from None
    if page.exists() and not args.force:
        with page.open("rb") as stream:
            if b'content="mixstep"' not in stream.read(400):
                raise InputError(f"--out {page}: is not a mixstep page. Choose another file, or add --force.")
    files.write_whole(page, html)
    if len(runs) == 1 and page.resolve() == (runs[0] / "dashboard.html").resolve():
        folder.add_to_marker(runs[0], page.name)
    show(args, {"page": str(page)}, lambda _: None, page)
    return 0


def perfetto(args: Namespace) -> int:
    from sim.studies.debugging.tracing import write_trace

    run = Path(args.run)
    path = out_file(args) if args.out else run / "perfetto.json"
    with progress_bar("Requests") as progress:
        trace = write_trace(run, path, args.allow_code, progress)
    if not args.out:
        folder.add_to_marker(run, path.name)
    show(args, trace, _report, path)
    return 0


def _report(trace: "Trace") -> None:
    say(f"{trace['slices']:,} slices of steps, with {trace['busy_s']:,.3f} s of busy time. Open it in Perfetto's UI.")
