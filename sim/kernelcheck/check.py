"""Runs the cases until one fails, shrinks it, and writes it out."""

import contextlib
import inspect
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sim.kernelcheck import harness
from sim.kernelcheck.case import Case, smaller
from sim.kernelcheck.child import Child, Failure
from sim.kernelcheck.data import Options, arrays

_SHRINK_SECONDS = 12
_TEST = """

def test_kernel():
    source, name = {source!r}, {name!r}
    if source.endswith(".py") and (nearby := pathlib.Path(__file__).parent / {relative!r}).is_file():
        source = str(nearby)  # the two were moved together
    sys.path.append(str(pathlib.Path(source).parent) if source.endswith(".py") else {folder!r})
    kernel = runpy.run_path(source)[name] if source.endswith(".py") else getattr(importlib.import_module(source), name)
    batch = dict(np.load(pathlib.Path(__file__).with_name("batch.npz")))
    faulthandler.dump_traceback_later({seconds:g}, exit=True, file=sys.__stderr__)  # in case it hangs
    try:
        assert judge(kernel, batch, {tensors!r}, {device!r}, {dtype!r}) is None
    finally:
        faulthandler.cancel_dump_traceback_later()
"""


def first_failure(
    target: str, options: Options, cases: list[Case], seconds: float, progress: Callable[[int, int], None] | None
) -> tuple[int, Case | None, Failure | None]:
    """How many cases passed, and the smallest failing one that was found."""
    child = Child(target, options)
    with contextlib.ExitStack() as stack:
        stack.callback(child.stop)
        for passed, case in enumerate(cases):
            if failure := child.call(arrays(case, options), seconds):
                return passed, *_shrink(child, options, case, failure, seconds)
            if progress:
                progress(passed + 1, len(cases))
    return len(cases), None, None


def _shrink(child: Child, options: Options, case: Case, failure: Failure, seconds: float) -> tuple[Case, Failure]:
    deadline, candidates = time.monotonic() + _SHRINK_SECONDS, smaller(case)
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        if (again := child.call(arrays(candidate, options), seconds)) and again[0] == failure[0]:
            case, failure, candidates = candidate, again, smaller(candidate)
    return case, failure


def write_reproducer(folder: Path, home: Path, target: str, options: Options, case: Case, seconds: float) -> None:
    """The files are written in `folder`, and will be run from `home`."""
    np.savez_compressed(folder / "batch.npz", **arrays(case, options))  # type: ignore[arg-type]
    source, _, name = target.rpartition(":")
    source = os.path.abspath(source) if source.endswith(".py") else source
    imports = "import faulthandler\nimport importlib\nimport pathlib\nimport runpy\nimport sys\n"
    body = inspect.getsource(harness).partition("import importlib\n")[2]
    places = {"source": source, "relative": os.path.relpath(source, home), "folder": os.getcwd()}
    test = _TEST.format(name=name, seconds=seconds, **places, **options._asdict())
    header = f'"""A failing batch, shrunk from the case {case.id}. Run it with pytest."""\n\n'
    (folder / "test_reproducer.py").write_text(header + imports + body + test, "utf-8")
