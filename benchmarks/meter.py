"""The cost of whole processes. A shared machine's speed swings, so two that are compared run at the same time."""

import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu_s:6.2f} s of CPU, {self.wall_s:6.2f} s elapsed, {self.megabytes:5.0f} MB"


def _once(command: list, folder: Path) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024)


def quickest(command: list, folder: Path, repeats: int) -> Cost:
    """Other load only ever adds time."""
    return min(_once(command, folder) for _ in range(repeats))


def side_by_side(ours: list, theirs: list, folder: Path, repeats: int) -> tuple[float, float]:
    """The median ratios of CPU time and of memory."""
    with ThreadPoolExecutor(2) as pool:
        pairs = [list(pool.map(_once, [ours, theirs], [folder, folder])) for _ in range(repeats)]
    cpu = statistics.median(our.cpu_s / their.cpu_s for our, their in pairs)
    memory = statistics.median(our.megabytes / their.megabytes for our, their in pairs)
    return cpu, memory
