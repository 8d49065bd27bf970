"""Runs the cases on several processes, and shrinks those that fail."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import takewhile
from typing import NamedTuple, Self

from sim.io import processes
from sim.kernelcheck.case import Case, smaller
from sim.kernelcheck.causes import Cause, Failure, causes_of
from sim.kernelcheck.child import COPIES_THE_POOL, Child
from sim.kernelcheck.options import Options
from sim.kernelcheck.traits import shared_by

_SECONDS = 10  # for one call
_PRESET_SECONDS = 300  # includes compiling or interpreting
_SHRINK_SECONDS = 12
_MOST_SHRUNK = 6  # causes
_CASES_PER_PROCESS = 12  # fewer would not repay its start


class Outcome(NamedTuple):
    passed: list[Case]
    not_run: list[Case]  # for want of memory
    causes: list[Cause]
    tolerance_used: float


class Checker:
    def __init__(self, options: Options, seconds: float | None, jobs: int | None) -> None:
        self._children = [Child(options)]
        try:
            self.abilities = self._children[0].start()
        except BaseException:
            self._children[0].close()
            raise
        self.seconds = seconds or (_PRESET_SECONDS if self.abilities.is_preset else _SECONDS)
        self._jobs = jobs or (processes.cores() if self.abilities.options.device == "cpu" else 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.close()

    def call(self, case: Case) -> Failure | None:
        return self._children[0].call(case, self.seconds)

    def run(self, cases: Sequence[Case], keep_going: bool, progress: Callable[[int, int], None] | None) -> Outcome:
        results = self._results(cases, keep_going, progress)
        not_run = [case for case, result in zip(cases, results) if result == COPIES_THE_POOL]
        passed = [case for case, result in zip(cases, results) if result is None]
        failures = [(case, result) for case, result in zip(cases, results) if result and case not in not_run]
        causes = causes_of(failures, self._pass_when_plain([case for case, _ in failures]))
        for n, cause in enumerate(causes):
            failing, passing = self._shrink(cause) if n < _MOST_SHRUNK else ([], [])
            cause.shared = shared_by(cause.cases + failing, passed + passing)
        return Outcome(passed, not_run, causes, max(child.tolerance_used for child in self._children))

    def _pass_when_plain(self, failing: Sequence[Case]) -> list[Case]:
        """Tells a mistake in a feature from a plain one, when there are failures of both kinds."""
        if all(case.needs for case in failing):
            return []
        deadline = time.monotonic() + _SHRINK_SECONDS
        with_features = sorted((case for case in failing if case.plain() != case), key=lambda case: case.size)
        in_time = takewhile(lambda _: time.monotonic() < deadline, with_features)
        return [case for case in in_time if self._children[0].call(case.plain(), self.seconds, "verdict") is None]

    def _results(
        self, cases: Sequence[Case], keep_going: bool, progress: Callable[[int, int], None] | None
    ) -> list[Failure | None]:
        """In the cases' order, up to the first failure unless `keep_going`."""
        jobs = min(self._jobs, 1 + len(cases) // _CASES_PER_PROCESS)
        self._children += [Child(self.abilities.options) for _ in range(jobs - len(self._children))]
        idle = self._children[::-1]
        running: dict[Future[Failure | None], tuple[int, Child]] = {}
        results: dict[int, Failure | None] = {}
        started = 0
        end = len(cases)  # no case from here on is needed
        threads = ThreadPoolExecutor(jobs)
        try:
            while started < end or any(n < end for n, _ in running.values()):
                while idle and started < end:
                    child = idle.pop()
                    future = threads.submit(child.call, cases[started], self.seconds, threads=1 if jobs > 1 else None)
                    running[future] = (started, child)
                    started += 1
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    n, child = running.pop(future)
                    result = future.result()
                    if result and result.kind == "hang" and jobs > 1:  # it may only have lacked the other cores
                        wait(running)
                        result = child.call(cases[n], self.seconds)
                    results[n] = result
                    idle.append(child)
                    if result not in (None, COPIES_THE_POOL) and not keep_going:
                        end = min(end, n + 1)
                    if progress:
                        progress(len(results), len(cases))
        finally:
            threads.shutdown(wait=False)
        for _, child in running.values():
            child.close()
        self._children.sort(key=lambda child: child not in idle)
        return [results[n] for n in range(end)]

    def _shrink(self, cause: Cause) -> tuple[list[Case], list[Case]]:
        """Makes the cause's case as small as it can. Returns the cases on the way that failed, and that passed."""
        child = self._children[0]
        failing, passing = [], []
        deadline = time.monotonic() + _SHRINK_SECONDS
        candidates = smaller(cause.case)
        while time.monotonic() < deadline and (candidate := next(candidates, None)):
            again = child.call(candidate, self.seconds, "verdict")
            if again is None:
                passing.append(candidate)
            elif again.kind == cause.failure.kind:
                failing.append(candidate)
                cause.case = candidate
                cause.failure = again
                candidates = smaller(candidate)
        if cause.failure.kind in ("mismatch", "nan"):
            explained = child.call(cause.case, self.seconds, "keys")
            if not explained or explained.kind != cause.failure.kind:  # it could not take the other values
                explained = child.call(cause.case, self.seconds)
            cause.failure = explained or cause.failure
        return failing, passing
