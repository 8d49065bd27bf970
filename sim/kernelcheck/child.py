"""The kernel's own process, so that a crash or a hang is a result like any other."""

import importlib
import multiprocessing
import os
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from sim.core.errors import InputError
from sim.io.usercode import check_signature, load_function
from sim.kernelcheck.conventions import Array
from sim.kernelcheck.data import Options
from sim.kernelcheck.harness import judge, to_tensor

Failure = tuple[str, str]
_IMPORT_SECONDS = 180


def _serve(pipe: Connection, target: str, options: Options) -> None:
    os.dup2(2, 1)  # the kernel's prints must not spoil --json
    try:
        kernel = load_function(target)
        importlib.import_module(options.tensors)
        to_tensor(np.zeros(1, np.float32), options.tensors, options.device, options.dtype)
    except InputError as error:
        return pipe.send(str(error))
    except Exception as error:
        return pipe.send(
            f"--tensors {options.tensors} --device {options.device}: {error}. Install it, or choose another."
        )
    pipe.send(None)
    while True:
        try:
            batch = pipe.recv()
        except (EOFError, KeyboardInterrupt):
            return
        try:
            keywords = [name.removeprefix("kw_") for name in batch if name.startswith("kw_")]
            arrays = sum(name.startswith("arg") for name in batch)
            check_signature(kernel, target, arrays, keywords, "Fix it, or set --op or --convention.")
        except InputError as error:
            return pipe.send(str(error))
        try:
            with np.errstate(all="ignore"):
                pipe.send(judge(kernel, batch, options.tensors, options.device, options.dtype))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(frame.filename)}, line {frame.lineno}"
            pipe.send(("raised", f"it raised {type(error).__name__}: {error} ({place})"))


class Child:
    def __init__(self, target: str, options: Options) -> None:
        self._target, self._options = target, options
        self._process: Any = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # devices do not survive a fork
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._target, self._options))
        self._process.start()
        theirs.close()
        try:
            problem = self._pipe.recv() if self._pipe.poll(_IMPORT_SECONDS) else f"{self._target}: importing it hangs."
        except EOFError:
            problem = f"{self._target}: the process died while importing it. Check that it imports on its own."
        if problem:
            raise InputError(problem)

    def call(self, batch: dict[str, Array], seconds: float) -> Failure | None:
        if self._process is None:
            self._start()
        try:
            self._pipe.send(batch)
            if self._pipe.poll(seconds):
                result: Failure | str | None = self._pipe.recv()
                if isinstance(result, str):
                    raise InputError(result)
                return result
            failure = "hang", f"it did not return within {seconds:g} s (--timeout)"
        except (EOFError, OSError):
            self._process.join(5)
            failure = "crash", f"its process died with exit code {self._process.exitcode}"
        self.stop()
        return failure

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
