"""`check-kernel`."""

from argparse import Namespace
from collections.abc import Sequence

from sim.cli.kernel_flags import options_from, selection_from
from sim.cli.output import out_folder, progress_bar, say, show, table
from sim.core.errors import InputError, log
from sim.kernelcheck.catalogue import choose
from sim.kernelcheck.check import Checker
from sim.kernelcheck.child import COPIES_THE_POOL
from sim.kernelcheck.report import FailureReport, KernelReport, kernel_report
from sim.kernelcheck.reproducer import write_reproducer
from sim.results import folder
from sim_dashboards import words

_LISTED_CASES, _LISTED_SEQUENCES = 4, 12


def check_kernel(args: Namespace) -> int:
    options = options_from(args)
    path = out_folder(args, "kernel-failure")
    with Checker(options, args.timeout, args.jobs) as checker, progress_bar("Cases", lines=True) as progress:
        cases, skipped = choose(selection_from(args), checker.abilities)
        outcome = checker.run(cases, args.keep_going, progress)
    if len(outcome.not_run) == len(cases):
        raise InputError(f"{args.kernel}: nothing was checked, since {COPIES_THE_POOL.message}. Choose other cases.")
    if outcome.not_run:
        log.warning(f"{args.kernel}: big-pool was not tested, since {COPIES_THE_POOL.message}.")
    if outcome.causes:
        with folder.writing(path, args.force) as staging:
            for number, cause in enumerate(outcome.causes, 1):
                write_reproducer(staging, path, number, checker.abilities, cause.case, checker.seconds)
    report = kernel_report(checker.abilities, cases, skipped, args.quick, outcome, path)
    show(args, report, _report)
    return int(not report["passed"])


def _report(report: KernelReport) -> None:
    skipped = f"{report['skipped']} skipped for their sizes"
    skipped += ", whose patterns ran at the nearest allowed" if report["skipped"] else ""
    what = f"{report['cases']} {'quick ' * report['quick']}cases of {report['op']} in {report['dtype']}"
    causes = report["causes"]
    if not causes:
        say(f"PASSED: {what}; {skipped}", "bold green")
        say(f"Block ids were tried up to {report['largest_pool'] - 1:,}.")
    for number, cause in enumerate(causes, 1):
        which = f", cause {number} of {len(causes)}" if len(causes) > 1 else ""
        say(f"FAILED [{cause['kind']}]{which}: {cause['message']}", "bold red")
        _describe(cause)
    if causes:
        say(f"Of {what}, {report['cases_passed']} had passed; {skipped}.")
    elif report["covered"]:
        say(f"Covered: {', '.join(report['covered'])}.")
    if report["not_covered"]:
        say(f"Not covered, as this kernel cannot be tested on them: {', '.join(report['not_covered'])}.", "yellow")
    say(f"Kernel: {report['source']}, on {report['device']}", "dim", wrap=False)


def _describe(cause: FailureReport) -> None:
    ids = cause["cases"]
    more = f" and {len(ids) - _LISTED_CASES} more" if len(ids) > _LISTED_CASES else ""
    say(f"Case{'s' * (len(ids) > 1)} {', '.join(ids[:_LISTED_CASES])}{more}.")
    if cause["slips"]:
        say(f"The output is what it would be if {', or if '.join(cause['slips'])}.", "bold")
    if cause["shared"]:
        say(f"Every failing batch has {'; '.join(cause['shared'])}.", "bold")
    settings = "".join(f", {name} {value}" for name, value in cause["settings"].items())
    say(
        f"The smallest has {cause['q_heads']} query and {cause['kv_heads']} KV heads of size {cause['head_dim']}, "
        f"block size {cause['block_size']}, a pool of {cause['blocks']}{settings}. "
        f"Unused slots hold {cause['unused_slots_hold']}."
    )
    if cause["wrong_rows"]:
        say(f"Wrong: heads {words.spans(cause['wrong_heads'])}; dims {_few_spans(cause['wrong_dims'])}.")
    rows, first = [], 0
    for seq in cause["sequences"][:_LISTED_SEQUENCES]:
        wrong = [row - first for row in cause["wrong_rows"] if 0 <= row - first < seq["rows"]]
        rows.append(
            [seq["kind"], seq["slot"], seq["cached"], seq["rows"], _few_spans(wrong), words.spans(seq["blocks"])]
        )
        first += seq["rows"]
    table(["Kind", "Slot", "Cached", "Rows", "Wrong rows", "Blocks"], rows)
    say(f"Reproduce: pytest {cause['test']}", wrap=False)


def _few_spans(numbers: Sequence[int]) -> str:
    spans = words.spans(numbers)
    return spans if len(spans) < 40 else f"{len(numbers)} from {numbers[0]} to {numbers[-1]}"
