"""`check-kernel`."""

from argparse import Namespace
from typing import Any

from sim.cli.output import out_folder, progress_bar, say, show, table
from sim.errors import InputError, suggest
from sim.kernelcheck import check
from sim.kernelcheck.data import Options
from sim.kernelcheck.patterns import BLOCK_SIZES, HEAD_SIZES, catalogue
from sim.results import folder
from sim_dashboards import words


def check_kernel(args: Namespace) -> int:
    options = Options(*(getattr(args, name) for name in Options._fields))
    if options.op != "attention" and options.convention != "paddle":
        raise InputError(f"--convention {options.convention} is for attention alone. Drop it, or drop --op.")
    if options.tensors == "numpy" and options.device != "cpu":
        raise InputError(f"--device {options.device} needs --tensors torch or --tensors paddle.")
    if not 0 < args.timeout < 1e6:
        raise InputError(f"--timeout {args.timeout}: give a number of seconds above 0.")
    cases, skipped = catalogue(args.head_sizes, args.block_sizes)
    if not cases:
        raise InputError(
            f"--head-sizes and --block-sizes skip all {skipped} cases, so nothing was checked. "
            f"Cases exist for head sizes {HEAD_SIZES} and block sizes {BLOCK_SIZES}."
        )
    by_id = {case.id: case for case in cases}
    if unknown := [name for name in args.case or [] if name not in by_id]:
        raise InputError(f"--case {unknown[0]}: there is none of that id. {suggest(unknown[0], by_id)}")
    cases = [by_id[name] for name in args.case or by_id]
    path = out_folder(args, "kernel-failure")
    with progress_bar("Cases") as progress:
        passed, case, failure = check.first_failure(args.kernel, options, cases, args.timeout, progress)
    report: dict[str, Any] = {"passed": not failure, "cases": len(cases), "cases_passed": passed, "skipped": skipped}
    report |= options._asdict() | {"failure": None}
    if case and failure:
        with folder.writing(path, args.force) as staging:
            check.write_reproducer(staging, args.kernel, options, case, args.timeout)
        files = {"batch": str(path / "batch.npz"), "test": str(path / "test_reproducer.py")}
        report["failure"] = {"kind": failure[0], "message": failure[1], **check.describe(case), **files}
    show(args, report, _report)
    return int(not report["passed"])


def _report(report: dict[str, Any]) -> None:
    skipped = f"{report['skipped']} skipped for their sizes"
    if not (failure := report["failure"]):
        return say(f"PASSED: {report['cases']} cases of {report['op']} in {report['dtype']}; {skipped}", "bold green")
    say(f"FAILED [{failure['kind']}]: {failure['message']}", "bold red")
    say(f"Case {failure['case']}, after {report['cases_passed']} of {report['cases']} had passed; {skipped}.")
    say(
        f"The smallest failing batch has {failure['q_heads']} query and {failure['kv_heads']} "
        f"KV heads of size {failure['head_dim']}, "
        f"and {failure['blocks']} blocks of {failure['block_size']}. Unused slots hold {failure['unused_slots_hold']}."
    )
    rows = ([s["kind"], s["slot"], s["cached"], s["rows"], words.spans(s["blocks"])] for s in failure["sequences"][:12])
    table(["Kind", "Slot", "Cached", "Rows", "Blocks"], rows)
    say(f"Reproduce: pytest {failure['test']}", wrap=False)
