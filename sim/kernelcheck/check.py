"""Runs the cases on several processes, and shrinks those that fail."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import takewhile
from typing import NamedTuple, Self

from sim.io import processes
from sim.kernelcheck.case import Case, smaller, wider
from sim.kernelcheck.causes import Cause, Failure, causes_of, merged
from sim.kernelcheck.child import COPIES_THE_POOL, Child
from sim.kernelcheck.options import Options
from sim.kernelcheck.traits import count_having, shared_by

_SECONDS = 10  # for one call
_PRESET_SECONDS = 300  # includes compiling or interpreting
_SHRINK_SECONDS = 12
_WIDEN_SECONDS = 4
_MOST_SHRUNK = 6  # causes
_CASES_PER_PROCESS = 12  # fewer would not repay its start


class Outcome(NamedTuple):
    passed: list[Case]
    not_run: list[Case]  # for want of memory
    causes: list[Cause]
    tolerance_used: float
    closest_case: str  # the one that used it
    wrong_rows: dict[str, int]  # by the id of a case that failed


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
        tolerance_used, closest_case = max(child.tolerance_used for child in self._children)
        wrong_rows = {case.id: len(failure.diagnosis.rows) for case, failure in failures}
        causes = causes_of(failures, self._pass_when_plain([case for case, _ in failures]))
        for cause in causes[:_MOST_SHRUNK]:
            self._shrink(cause)
            self._widen(cause)
        causes = merged(causes)
        for cause in causes:
            cause.shared = shared_by(cause.cases + cause.failing_nearby, passed + cause.passing_nearby)
            cause.passing_alike = count_having(cause.shared, passed)
        return Outcome(passed, not_run, causes, tolerance_used, closest_case, wrong_rows)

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

    def _shrink(self, cause: Cause) -> None:
        """Makes the cause's case as small as it can."""
        child = self._children[0]
        deadline = time.monotonic() + _SHRINK_SECONDS
        candidates = smaller(cause.case)
        while time.monotonic() < deadline and (candidate := next(candidates, None)):
            again = child.call(candidate, self.seconds, "verdict")
            if again is None:
                cause.passing_nearby.append(candidate)
            elif again.kind == cause.failure.kind:
                cause.failing_nearby.append(candidate)
                cause.case = candidate
                cause.failure = again
                candidates = smaller(candidate)
        if cause.failure.kind in ("mismatch", "nan"):
            explained = child.call(cause.case, self.seconds, "keys")
            if not explained or explained.kind != cause.failure.kind:  # it could not take the other values
                explained = child.call(cause.case, self.seconds)
            cause.failure = explained or cause.failure

    def _widen(self, cause: Cause) -> None:
        keys = cause.failure.diagnosis.keys
        if keys is None or not keys.wrong:
            return
        most_wrong = keys.wrong
        deadline = time.monotonic() + _WIDEN_SECONDS
        for case in takewhile(lambda _: time.monotonic() < deadline, wider(cause.case)):
            failure = self._children[0].call(case, self.seconds, "keys")
            (cause.failing_nearby if failure else cause.passing_nearby).append(case)
            if failure and (keys := failure.diagnosis.keys) and keys.wrong > most_wrong:
                most_wrong = keys.wrong
                cause.wider = case, keys
