"""The cost of whole processes. A shared machine's speed swings, so those to be compared are run in turn."""

import os
import subprocess
import time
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


def in_turn(commands: list[list], folder: Path, repeats: int) -> list[Cost]:
    """Each command's quickest run. Other load only ever adds time."""
    rounds = [[_once(command, folder) for command in commands] for _ in range(repeats)]
    return [min(costs) for costs in zip(*rounds)]
