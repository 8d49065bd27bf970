"""The cost of whole processes. A shared machine's speed swings, so those that are compared run in turn."""

import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    megabytes: float  # of the largest process

    def __str__(self) -> str:
        return f"{self.cpu_s:6.2f} s of CPU, {self.wall_s:6.2f} s elapsed, {self.megabytes:5.0f} MB"


def once(command: list, folder: Path) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024)


def in_turn(commands: dict[str, list], folder: Path, rounds: int) -> dict[str, list[Cost]]:
    costs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            costs[name].append(once(command, folder))
    return costs


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs)))


def ratio(ours: list[Cost], theirs: list[Cost]) -> Cost:
    """The median over the rounds."""
    return median([Cost(*(a / b for a, b in zip(our, their))) for our, their in zip(ours, theirs)])
