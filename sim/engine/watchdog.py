"""Stops a scheduler that never returns. It watches from a thread of its own, so a healthy step pays nothing."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType

from sim.core import limits
from sim.core.protocols import Scheduler
from sim.core.violations import SchedulerOverdue

_POLL_SECONDS = 0.25


def _scheduler_call(thread: int, entry_points: set[CodeType]) -> FrameType | None:
    """The frame of the scheduler call that the thread is in, unless a debugger holds it there."""
    frame = sys._current_frames().get(thread)
    call = None
    while frame:
        if frame.f_globals.get("__name__", "").startswith(("bdb", "pydevd", "_pydevd")):
            return None
        if frame.f_code in entry_points:
            call = frame
        frame = frame.f_back
    return call


@contextmanager
def watching(schedulers: Iterable[Scheduler]) -> Iterator[None]:
    """Within this, a call of a scheduler that outlasts the limit gets `SchedulerOverdue` raised inside it."""
    entry_points: set[CodeType] = set()
    for scheduler in schedulers:
        methods = scheduler.add, scheduler.abort, scheduler.schedule, scheduler.update
        entry_points.update(method.__code__ for method in methods)
    thread = threading.get_ident()
    can_signal = sys.platform != "win32" and threading.current_thread() is threading.main_thread()
    done = threading.Event()

    def watch() -> None:
        last_call = None
        polls = 0  # in a row that found the same call
        while not done.wait(_POLL_SECONDS):  # polls are counted, so time while suspended does not count
            call = _scheduler_call(thread, entry_points)
            polls = polls + 1 if call and call is last_call else 0
            last_call = call
            if polls * _POLL_SECONDS >= limits.SCHEDULER_SECONDS:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SchedulerOverdue))
                if can_signal:  # ends a sleep or a wait for a lock, which the exception alone would not
                    signal.pthread_kill(thread, signal.SIGURG)

    with ExitStack() as cleanup:
        if can_signal:
            handler = signal.signal(signal.SIGURG, lambda *_: None)
            cleanup.callback(signal.signal, signal.SIGURG, handler or signal.SIG_DFL)
        watcher = threading.Thread(target=watch, name="scheduler watchdog", daemon=True)
        watcher.start()
        cleanup.callback(watcher.join)
        cleanup.callback(done.set)
        yield
