"""`check-kernel`."""

import re
from argparse import Namespace
from collections.abc import Iterable

from sim.cli.output import out_folder, progress_bar, say, show, table
from sim.core.errors import InputError, suggest
from sim.kernelcheck import check
from sim.kernelcheck.case import Case
from sim.kernelcheck.data import Options
from sim.kernelcheck.patterns import BLOCK_SIZES, HEAD_SIZES, catalogue
from sim.kernelcheck.report import KernelReport, failure_report, kernel_report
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
    if args.case:
        cases, skipped = [by_id.get(name) or _case_at_its_sizes(name, by_id) for name in args.case], 0
    path = out_folder(args, "kernel-failure")
    with progress_bar("Cases", lines=True) as progress:
        passed, case, failure = check.first_failure(args.kernel, options, cases, args.timeout, progress)
    found = None
    if case and failure:
        with folder.writing(path, args.force) as staging:
            check.write_reproducer(staging, path, args.kernel, options, case, args.timeout)
        found = failure_report(case, failure, path)
    report = kernel_report(options, cases, passed, skipped, found)
    show(args, report, _report)
    return int(not report["passed"])


def _case_at_its_sizes(name: str, known: Iterable[str]) -> Case:
    sizes = re.search(r"-d(\d{1,4})-b(\d{1,4})$", name)
    for case in catalogue([int(sizes[1])], [int(sizes[2])])[0] if sizes else ():
        if case.id == name:
            return case
    raise InputError(f"--case {name}: there is none of that id. {suggest(name, known)}")


def _report(report: KernelReport) -> None:
    skipped = f"{report['skipped']} skipped for their sizes"
    skipped += ", whose patterns ran at yours" if report["skipped"] else ""
    if not (failure := report["failure"]):
        say(f"PASSED: {report['cases']} cases of {report['op']} in {report['dtype']}; {skipped}", "bold green")
        return say(f"Block ids were tried up to {report['largest_pool'] - 1:,}.")
    say(f"FAILED [{failure['kind']}]: {failure['message']}", "bold red")
    say(f"Case {failure['case']}, after {report['cases_passed']} of {report['cases']} had passed; {skipped}.")
    say(
        f"The smallest failing batch has {failure['q_heads']} query and {failure['kv_heads']} "
        f"KV heads of size {failure['head_dim']}, "
        f"block size {failure['block_size']} and a pool of {failure['blocks']}. "
        f"Unused slots hold {failure['unused_slots_hold']}."
    )
    rows = ([s["kind"], s["slot"], s["cached"], s["rows"], words.spans(s["blocks"])] for s in failure["sequences"][:12])
    table(["Kind", "Slot", "Cached", "Rows", "Blocks"], rows)
    say(f"Reproduce: pytest {failure['test']}", wrap=False)
