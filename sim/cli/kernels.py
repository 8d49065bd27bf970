"""`check-kernel`."""

from argparse import Namespace

from sim.cli.kernel_flags import options_from, selection_from
from sim.cli.output import progress_bar, say, say_command, show, table
from sim.cli.shared_flags import out_folder
from sim.core.errors import InputError, log
from sim.io import files, markup
from sim.kernelcheck.catalogue import choose
from sim.kernelcheck.check import Checker
from sim.kernelcheck.child import COPIES_THE_POOL
from sim.kernelcheck.options import KEYWORDS
from sim.kernelcheck.report import FailureReport, KernelReport, case_reports, kernel_report, trait_reports
from sim.kernelcheck.reproducer import write_reproducer
from sim.results import folder
from sim.results.summary import FORMAT_VERSION
from sim_dashboards import kernel_words as words

_LISTED_SEQUENCES = 12


def check_kernel(args: Namespace) -> int:
    options = options_from(args)
    for name, value in options.arguments.items():
        if name in KEYWORDS and value != KEYWORDS[name]:
            log.warning(f"--arg {name}: the reference ignores it. To test {name}, use --features keywords instead.")
    path = out_folder(args, "kernel-failure")
    with Checker(options, args.timeout, args.jobs) as checker, progress_bar("Cases", lines=True) as progress:
        cases, skipped = choose(selection_from(args), checker.abilities)
        outcome = checker.run(cases, args.keep_going, progress)
    if len(outcome.not_run) == len(cases):
        raise InputError(f"{args.kernel}: nothing was checked, since {COPIES_THE_POOL.message}. Choose other cases.")
    if outcome.not_run:
        log.warning(f"{args.kernel}: big-pool was not tested, since {COPIES_THE_POOL.message}.")
    report = kernel_report(checker.abilities, cases, skipped, args.quick, outcome, path)
    is_saved = bool(outcome.causes or args.out or args.open)
    if is_saved:
        with folder.writing(path, args.force) as staging:
            for number, cause in enumerate(outcome.causes, 1):
                write_reproducer(staging, path, number, checker.abilities, cause.case, checker.seconds)
            summary = {"format_version": FORMAT_VERSION, "kind": "kernel check", **report}
            summary |= {"cases_run": case_reports(outcome), "traits": trait_reports(outcome)}
            files.write_whole(staging / "summary.json", markup.to_json(summary))
            if not args.no_dashboard:
                folder.add_dashboard(staging, path)
    show(args, report, _report, path if is_saved else None)
    return int(not report["passed"])


def _report(report: KernelReport) -> None:
    if report["passed"]:
        say(words.passed(report), "bold green")
    for place, cause in enumerate(report["causes"]):
        say(words.failed(report, place), "bold red")
        _describe(cause)
    for line in words.coverage(report):
        say(line)
    for line in words.gaps(report):
        say(line, "yellow")
    say(words.kernel(report), "dim", wrap=False)


def _describe(cause: FailureReport) -> None:
    say(words.cases(cause))
    for line in words.clues(cause):
        say(line, "bold")
    for line in words.smallest(cause):
        say(line)
    header, rows = words.sequences(cause)
    table(header, rows[:_LISTED_SEQUENCES])
    say_command("Reproduce", "pytest", cause["test"])
