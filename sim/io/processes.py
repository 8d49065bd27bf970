"""Local worker processes that leave Ctrl-C to their parent, and never outlive it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor


def cores() -> int:
    return (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()) or 1


def has_spare_core() -> bool:
    """Whether a helper can be forked without crowding a sweep's other workers."""
    is_main = multiprocessing.parent_process() is None and threading.current_thread() is threading.main_thread()
    return sys.platform == "linux" and cores() > 1 and is_main


def start_pool(workers: int) -> ProcessPoolExecutor:
    # A forked worker starts at once, and does not run the caller's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    return ProcessPoolExecutor(workers, context, _start_worker, (os.getpid(),))


def stop_pool(pool: ProcessPoolExecutor, abandon: bool) -> None:
    for worker in list(pool._processes.values()) if abandon else []:
        worker.terminate()
    pool.shutdown(cancel_futures=True)


def _start_worker(parent: int) -> None:
    def die_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()
