"""`pytest --check-kernel 'KERNEL FLAGS'`: each case of `check-kernel` as a test.

pytest loads this wherever mixstep is installed, so it imports the rest only when it is asked to.
"""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from sim.kernelcheck.case import Case
    from sim.kernelcheck.check import Checker

_HELP = "a kernel and the flags of `mixstep check-kernel`, in one string; each case becomes a test"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--check-kernel", action="append", default=[], metavar="'KERNEL FLAGS'", help=_HELP)
    parser.addini("check_kernel", _HELP, type="linelist")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    for line in config.getoption("check_kernel") or config.getini("check_kernel"):
        kernel = KernelCases.from_parent(session, name=line, nodeid=line)
        items += kernel.collect()


class KernelCases(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        from sim.cli.kernel_flags import options_from, selection_from
        from sim.cli.parser import parse
        from sim.core.errors import InputError
        from sim.kernelcheck.catalogue import choose
        from sim.kernelcheck.check import Checker

        try:
            args = parse(["check-kernel", *shlex.split(self.name)])
            checker = Checker(options_from(args), args.timeout, jobs=1)
            self.config.add_cleanup(checker.__exit__)
            cases, _ = choose(selection_from(args), checker.abilities)
        except (InputError, ValueError) as error:
            raise pytest.UsageError(f"--check-kernel: {error}") from None
        except SystemExit:  # argparse has said why
            raise pytest.UsageError(f"--check-kernel {self.name!r}: see mixstep check-kernel --help.") from None
        return (KernelCase.from_parent(self, name=case.id, checker=checker, case=case) for case in cases)


class KernelCase(pytest.Item):
    def __init__(self, *, checker: "Checker", case: "Case", **keywords: Any) -> None:
        super().__init__(**keywords)
        self._checker = checker
        self._case = case

    def runtest(self) -> None:
        from sim.core.errors import InputError

        try:
            failure = self._checker.call(self._case)
        except InputError as error:
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
        if failure is None:
            return
        if failure.kind == "skipped":
            pytest.skip(failure.message)
        assert self.parent
        lines = [f"[{failure.kind}] {failure.message}"]
        lines += [f"The output is what it would be if {slip}." for slip in failure.diagnosis.slips]
        lines.append(f"For the smallest batch: mixstep check-kernel {self.parent.name} --case {self.name}")
        pytest.fail("\n".join(lines), pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name
