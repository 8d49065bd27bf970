"""The cost of a whole process, in millions of events of a bare SimPy loop.

A shared machine's speed swings by half within seconds. So the command is paused often, and the loop is timed in
each pause. Pauses count in neither its CPU time nor its elapsed time.
"""

import os
import signal
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import simpy

_SAMPLE_EVENTS, _SAMPLE_EVERY_S = 20_000, 0.25


class Cost(NamedTuple):
    events: float  # millions, of CPU time
    cpu_s: float
    wall_s: float
    megabytes: float

    def __str__(self) -> str:
        elapsed = f"{self.events * self.wall_s / self.cpu_s:6.2f} M elapsed ({self.wall_s:6.2f} s)"
        return f"{self.events:6.2f} M events of CPU ({self.cpu_s:6.2f} s), {elapsed}, {self.megabytes:5.0f} MB"


def _events_a_second() -> float:
    env = simpy.Environment()
    env.process(env.timeout(1) for _ in range(_SAMPLE_EVENTS))
    start = time.process_time()
    env.run()
    return _SAMPLE_EVENTS / (time.process_time() - start)


def meter(command: list, folder: Path) -> Cost:
    rates, wall, quiet = [_events_a_second()], 0.0, subprocess.DEVNULL
    process = subprocess.Popen(command, stdout=quiet, stderr=quiet, cwd=folder, process_group=0)
    try:
        resumed = time.perf_counter()
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.005)
            if (ran := time.perf_counter() - resumed) > _SAMPLE_EVERY_S:
                os.killpg(process.pid, signal.SIGSTOP)
                rates.append(_events_a_second())
                os.killpg(process.pid, signal.SIGCONT)
                wall, resumed = wall + ran, time.perf_counter()
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    wall += time.perf_counter() - resumed
    _, status, usage = ended
    if status:
        raise SystemExit(f"failed: {command}")
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(cpu * statistics.fmean(rates) / 1e6, cpu, wall, usage.ru_maxrss / 1024)
