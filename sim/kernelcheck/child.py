"""The kernel's own process, so that a crash or a hang is a result like any other."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import numpy as np
from threadpoolctl import ThreadpoolController

from sim.core.errors import InputError
from sim.io.usercode import check_signature
from sim.kernelcheck import harness
from sim.kernelcheck.adapters.calling import AdapterError
from sim.kernelcheck.case import Case
from sim.kernelcheck.causes import Failure
from sim.kernelcheck.conventions import Array
from sim.kernelcheck.data import Batch, as_arrays, attention_batch, batch_of
from sim.kernelcheck.keys_seen import KeysSeen, keys_seen
from sim.kernelcheck.loading import Kernel, load
from sim.kernelcheck.options import Abilities, Options
from sim.kernelcheck.reference import Problem
from sim.kernelcheck.slips import diagnose

Detail = Literal["verdict", "slips", "keys"]
"""How far a failure is explained. Each includes those before it."""
COPIES_THE_POOL = Failure("skipped", "it copies the whole cache, or this machine cannot map so much memory")
_IMPORT_SECONDS = 180
_BIG_POOL_SPARE_BYTES = 2**30
_FIX = "Fix it, or set --op, --convention or --features keywords."


def _serve(pipe: Connection, options: Options) -> None:
    """Sends its abilities. Then for each case it sends a mark before and after the call, and what `_run_case` gives."""
    os.dup2(2, 1)  # the kernel's prints must not spoil --json
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        kernel, abilities = load(options)
        pools = ThreadpoolController()
        pipe.send(abilities)
        while True:
            case, detail, threads = pipe.recv()
            with np.errstate(all="ignore"), pools.limit(limits=threads):
                pipe.send(_run_case(pipe, kernel, abilities.options, case, detail))
    except AdapterError as error:
        pipe.send(InputError(f"{options.target}: {error}"))
    except InputError as error:
        pipe.send(error)
    except (EOFError, BrokenPipeError):
        return


def _run_case(pipe: Connection, kernel: Kernel, options: Options, case: Case, detail: Detail) -> Failure | float:
    """The failure, or else the largest error as a share of what is allowed."""
    batch, problem = batch_of(case, options)
    _check_signature(kernel, options, batch)
    pipe.send("calling")
    try:
        given = harness.arguments(batch, options.tensors, options.device, options.dtype)
        with _spare_memory_limited(case.big_pool and options.tensors == "numpy"):
            out = harness.call(kernel, given)
        wrong = harness.judge(batch, given, out)
        has_wrong_values = wrong and wrong[0] in ("mismatch", "nan")
        keys = _keys(kernel, options, case, problem, batch, out) if has_wrong_values and detail == "keys" else None
    except AdapterError:
        raise
    except Exception as error:
        is_memory = isinstance(error, MemoryError) or "allocate" in str(error)
        return COPIES_THE_POOL if case.big_pool and is_memory else _raised(error)
    finally:
        pipe.send("returned")
    if wrong and not (has_wrong_values and detail != "verdict"):
        return Failure(*wrong)
    values = harness.real_rows(out, batch).astype(np.float64)
    if not wrong:
        return float((abs(values - batch["expected"]) / batch["allowed"]).max())
    diagnosis = diagnose(None if options.op == "cache_write" else problem, batch, values, options.dtype)
    return Failure(*wrong, diagnosis._replace(keys=keys))


def _keys(kernel: Kernel, options: Options, case: Case, problem: Problem, batch: Batch, out: Any) -> KeysSeen | None:
    """For the row and head with the largest error."""
    if options.op != "attention" or case.is_latent:
        return None

    def run(changed: Problem) -> Array:
        arrays = as_arrays(attention_batch(case, changed, options))
        given = harness.arguments(arrays, options.tensors, options.device, options.dtype)
        return np.asarray(harness.to_numpy(harness.call(kernel, given)), np.float64)

    excess = abs(harness.real_rows(out, batch).astype(np.float64) - batch["expected"]) / batch["allowed"]
    row, head, _ = np.unravel_index(excess.argmax(), excess.shape)  # NaN counts as the largest
    return keys_seen(case, problem, int(row), int(head), run)


def _check_signature(kernel: Kernel, options: Options, batch: Batch) -> None:
    keywords = [name.removeprefix("kw_") for name in batch if name.startswith("kw_")]
    check_signature(kernel, options.target, sum(name.startswith("arg") for name in batch), keywords, _FIX)


def _raised(error: BaseException) -> Failure:
    while error.__cause__ and type(error).__name__ == "InterpreterError":  # Triton wraps it for each function
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if f"{os.sep}triton{os.sep}" not in frame.filename] or frames
    place = f"{os.path.basename(own[-1].filename)}, line {own[-1].lineno}"
    return Failure("raised", f"it raised {type(error).__name__}: {error} ({place})", place=place)


@contextmanager
def _spare_memory_limited(wanted: bool) -> Iterator[None]:
    """A kernel that converts the whole of a large pool then gets an error, and does not fill the machine."""
    if not wanted or sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (mapped + _BIG_POOL_SPARE_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


class Child:
    """It starts when first used, and again after a crash or a hang."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._process: Any = None
        self._is_closed = False
        self.tolerance_used = (0.0, "")  # the largest share of it in a case that passed, and that case

    def start(self) -> Abilities:
        context = multiprocessing.get_context("spawn")  # devices do not survive a fork
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._options))
        process.start()
        self._process = process
        theirs.close()
        target = self._options.target
        try:
            if self._is_closed or not self._pipe.poll(_IMPORT_SECONDS):
                self.stop()
                raise InputError(f"{target}: importing it hangs. Check that it imports on its own.")
            abilities: Abilities = self._receive()
        except EOFError:
            raise InputError(
                f"{target}: the process died while importing it. Check that it imports on its own."
            ) from None
        return abilities

    def _receive(self) -> Any:
        if isinstance(message := self._pipe.recv(), InputError):
            raise message
        return message

    def call(self, case: Case, seconds: float, detail: Detail = "slips", threads: int | None = None) -> Failure | None:
        """Only the kernel's own time counts. `threads` limits those of BLAS and OpenMP."""
        if self._process is None:
            self.start()
        process = self._process
        try:
            self._pipe.send((case, detail, threads))
            self._receive()
            if self._pipe.poll(seconds):
                self._receive()
                if isinstance(result := self._receive(), Failure):
                    return result
                self.tolerance_used = max(self.tolerance_used, (result, case.id))
                return None
            failure = Failure("hang", f"it did not return within {seconds:g} s (--timeout)")
        except (EOFError, OSError):
            process.join(5)
            code = process.exitcode or 0
            named = f" ({signal.strsignal(-code)})" if -code in signal.valid_signals() else ""
            failure = Failure("crash", f"its process died with exit code {code}{named}")
        self.stop()
        return failure

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.join()

    def close(self) -> None:
        """From any thread."""
        self._is_closed = True
        self.stop()
