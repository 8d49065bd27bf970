"""Writes a failing batch, and a test of it that needs no part of mixstep."""

import inspect
import os
import re
from pathlib import Path
from types import ModuleType

import numpy as np

from sim.kernelcheck import harness
from sim.kernelcheck.adapters import calling, flashinfer, sglang, triton_engine, vllm
from sim.kernelcheck.case import Case
from sim.kernelcheck.data import batch_of
from sim.kernelcheck.options import Abilities

_IMPORTS = "import faulthandler\nimport functools\nimport pathlib\nimport runpy\nimport sys\n"
_USERS_KERNEL = """
def load_kernel():
    source, name = {source!r}, {name!r}
    if source.endswith(".py") and (nearby := pathlib.Path(__file__).parent / {relative!r}).is_file():
        source = str(nearby)  # the two were moved together
    sys.path.append(str(pathlib.Path(source).parent) if source.endswith(".py") else {folder!r})
    kernel = runpy.run_path(source)[name] if source.endswith(".py") else getattr(importlib.import_module(source), name)
    return {adapted}
"""
_PRESET = """
def load_kernel():
    preset = PRESETS[{target!r}]
    function = import_kernel(preset, {checkout!r}, choose_device({device!r}))
    return preset.kernel(Callee(function, {arguments!r}))
"""
_TEST = """

def test_kernel():
    kernel = load_kernel()
    batch = dict(np.load(pathlib.Path(__file__).with_name({batch!r})))
    given = arguments(batch, {tensors!r}, {device!r}, {dtype!r})
    faulthandler.dump_traceback_later({seconds:g}, exit=True, file=sys.__stderr__)  # in case it hangs
    try:
        with np.errstate(all="ignore"):
            wrong = judge(batch, given, call(kernel, given))
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert wrong is None
"""


def file_names(number: int) -> tuple[str, str]:
    """Of the batch and the test, for the causes from 1 on."""
    ending = f"_{number}" if number > 1 else ""
    return f"batch{ending}.npz", f"test_reproducer{ending}.py"


def write_reproducer(folder: Path, home: Path, number: int, abilities: Abilities, case: Case, seconds: float) -> None:
    """The files are written in `folder`, and will be run from `home`."""
    options = abilities.options
    batch_name, test_name = file_names(number)
    np.savez_compressed(folder / batch_name, **batch_of(case, options)[0])  # type: ignore[arg-type]
    modules, loader = _preset_loader(abilities) if abilities.is_preset else _users_loader(abilities, home)
    header = f'"""A failing batch, shrunk from the case {case.id}. Run it with pytest."""\n\n'
    copies = "\n".join(map(_copy_of, [harness, *modules]))
    test = _TEST.format(batch=batch_name, seconds=seconds, **options._asdict())
    (folder / test_name).write_text(f"{header}{_IMPORTS}\n{copies}\n{loader}{test}", "utf-8")


def _copy_of(module: ModuleType) -> str:
    """All the copies share one file, so `engine` is that file too."""
    source = re.sub(r"(?m)^from sim\..*\n", "", inspect.getsource(module))
    return re.sub(r"\bengine\.(?=\w)", "", source)


def _preset_loader(abilities: Abilities) -> tuple[list[ModuleType], str]:
    options = abilities.options
    adapter = vllm if options.target in vllm.PRESETS else sglang
    return [calling, triton_engine, adapter], _PRESET.format(**options._asdict())


def _users_loader(abilities: Abilities, home: Path) -> tuple[list[ModuleType], str]:
    options = abilities.options
    source, _, name = options.target.rpartition(":")
    source = os.path.abspath(source) if source.endswith(".py") else source
    modules = []
    adapted = f"functools.partial(kernel, **{dict(abilities.bound)!r})"
    if abilities.plans_then_runs:
        modules = [calling, flashinfer]
        adapted = f"plan_then_run(kernel, {options.convention == 'flashinfer-hnd'}, {dict(options.arguments)!r})"
    places = {"source": source, "relative": os.path.relpath(source, home), "folder": os.getcwd()}
    return modules, _USERS_KERNEL.format(name=name, adapted=adapted, **places)
