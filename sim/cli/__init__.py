"""The command line. Commands are imported only when they run, so that `--help` is quick."""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from sim.cli import streams
from sim.cli.parser import parse
from sim.core.errors import InputError, log

_INTERRUPTED = 130


class _ToStandardError(logging.Handler):
    """Prints each message once. It looks up `sys.stderr` every time, since a progress bar redirects it."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._printed:
            self._printed.add(message)
            print(f"{'warning' if record.levelno >= logging.WARNING else 'note'}: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if done and correct, 1 if a correctness check failed, and 2 on bad input."""
    args = parse(list(sys.argv[1:] if argv is None else argv))
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # idle BLAS threads sleep instead of spinning
    handler = _ToStandardError()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        module, name = args.handler.split(":")
        with ExitStack() as args.until_exit:
            status: int = getattr(importlib.import_module(f"sim.cli.{module}"), name)(args)
        sys.stdout.flush()
        return status
    except InputError as error:
        return _fail(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(
            f"{place}{error.strerror or error}. Earlier results are intact. Free some space or choose another --out."
        )
    except MemoryError:
        return _fail("out of memory. Set workload.limit to run fewer requests.")
    except KeyboardInterrupt:
        kept = " Finished runs are stored: the same command resumes." if args.command == "sweep" else ""
        print(f"interrupted: no unfinished result was written.{kept}", file=sys.stderr)
        return _INTERRUPTED
    finally:
        log.removeHandler(handler)


def console() -> int:
    """The entry point of the process: `main`, with fewer garbage collections and none at exit."""
    gc.set_threshold(200_000)
    streams.ignore_closed_pipes()
    status = main()
    if "triton" not in sys.modules:  # it would report every object that is left as a leak
        gc.freeze()
    return status


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2
