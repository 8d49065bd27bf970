"""Runs cases until one fails, and shrinks that one."""

import functools
import random
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, TypedDict

from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation, build_workload
from sim.checks.findings import ListedFinding
from sim.core.errors import InputError, log
from sim.io.documents import Document
from sim.results.result import Result
from sim.results.summary import FORMAT_VERSION, findings_of
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.studies.debugging.shrink import Shrinker
from sim.studies.fuzz.cases import draw_case
from sim.studies.fuzz.known_bugs import bugs_to_avoid
from sim.studies.fuzz.needs import NEEDS
from sim.studies.fuzz.situations import Situation, Situations, reached_elsewhere
from sim.studies.fuzz.space import Space
from sim.studies.parallel.tasks import Outcome, Task, captured_log
from sim.studies.parallel.workers import Workers

_MOST_RUNS = 1_000_000
_RUNS_OF_A_TASK = 20  # on a cluster
_TASKS_AT_A_TIME = 1000
_DRAWS = 200  # for one case that can run with the user's keys
# Shrinking is bounded by runs and not by time, so that its result does not depend on the machine.
_SHRINK_RUNS = 400
_SHRINK_RUNS_OF_A_HANG = 4


class Report(TypedDict):
    format_version: int
    kind: str
    passed: bool
    seed: int
    runs: int  # up to the first that failed
    reached: dict[str, int]  # by situation: the runs that reached it
    never_reached: list[str]
    needs: dict[str, str]  # by situation, for those of them that cannot occur in every engine
    longest_request: int  # in tokens, of all runs
    most_requests: int  # in one run
    avoided: list[str]  # settings that were not drawn, as vLLM's own class fails with them
    finding: ListedFinding | None  # of the shrunk case
    requests_before: int | None
    requests: int | None
    replay: str | None  # the command


class Trial(NamedTuple):
    case: Document
    reached: set[Situation]
    finding: ListedFinding | None
    lengths: list[int]  # of its requests, with their outputs


class _Trials(Outcome, total=False):
    trials: list[Trial]


def run_case(case: Document) -> tuple[Result, set[Situation]]:
    simulation = Simulation(resolve(loading.build(case, {}, "scenario")), stepwise=True)
    if all(request.reason for request in simulation.requests):
        raise InputError(f"workload: no request can run, as for the first {simulation.requests[0].reason}.")
    reached: set[Situation] = set()
    for replica in (engine.replica for engine in simulation.engines):
        observer = Situations(replica.settings, simulation.workload.specs, reached)
        parts = replica.parts
        replica.parts = replace(
            parts, observers=[*parts.observers, observer], batch_observers=[*parts.batch_observers, observer]
        )
    result = Result(simulation.run())
    return result, reached.union(reached_elsewhere(simulation, reached))


def _known_bugs_in(space: Space, case: Document) -> set[str]:
    if not (bugs := bugs_to_avoid(space)):
        return set()
    scenario = loading.build(case, {}, "scenario")
    with captured_log():
        engine = read_engine(scenario.engine).engine
        largest = max((image.tokens for spec in build_workload(scenario).specs for image in spec.images), default=0)
    return {bug.settings for bug in bugs if bug.may_show(engine, largest)}


def _trial(space: Space, seed: int, number: int) -> Trial:
    """A case that does not go with the user's keys is drawn again. If none does, the last refusal is the error."""
    rng = random.Random(f"{seed} {number}")
    for draws_left in reversed(range(_DRAWS)):
        try:
            with captured_log():
                case = draw_case(rng, space)
                if draws_left < _DRAWS // 4 or not _known_bugs_in(space, case):  # the user's keys may leave no choice
                    result, reached = run_case(case)
                    lengths = [spec.input_len + spec.output_len for spec in result.simulation.workload.specs]
                    return Trial(case, reached, next(iter(findings_of(result.summary)), None), lengths)
        except InputError as error:
            refusal = error
    raise refusal


def _shrunk(space: Space, case: Document, finding: ListedFinding) -> Document:
    sizes = case["engine"].keys() & {"block_size", "num_gpu_blocks_override"}  # a card's whole pool is slow to make
    known = _known_bugs_in(space, case)

    def allowed(small: Document) -> bool:
        return sizes <= small.get("engine", {}).keys() and _known_bugs_in(space, small) <= known

    shrinker = Shrinker(
        loading.build(case, {}, "scenario"),
        finding,
        most_runs=_SHRINK_RUNS_OF_A_HANG if finding["check"] == "hang" else _SHRINK_RUNS,
        fixed=space.given,
        allowed=allowed,
    )
    try:
        small = shrinker.shrink([])
    except InputError:
        log.warning("The case failed once and then passed. Does the scheduler keep state between runs, or use a clock?")
        return case
    if small.get("engine", {}).get("speculative_config") == {}:  # which looks as if it were off
        small["engine"]["speculative_config"] = {"method": "mtp"}
    return small


def check_runs(runs: int) -> None:
    if not 1 <= runs <= _MOST_RUNS:
        raise InputError(f"--runs {runs}: give a number from 1 to {_MOST_RUNS:,}.")


def _trials_elsewhere(seed: int, task: Task) -> _Trials:
    """On a worker of a cluster, up to the first that fails."""
    trials = []
    try:
        with captured_log():
            space = Space(loading.build(task.scenario, {}, "scenario"))
        for number in task.overrides["numbers"]:
            trials.append(_trial(space, seed, number))
            if trials[-1].finding:
                break
    except InputError as error:
        return {"reason": str(error)}
    return {"trials": trials}


def _on_cluster(space: Space, seed: int, runs: int, address: str) -> Generator[Trial, None, None]:
    """A failing trial is made again here, since the worker's case names the worker's copies of the user's files."""
    parts = [range(first, min(first + _RUNS_OF_A_TASK, runs)) for first in range(0, runs, _RUNS_OF_A_TASK)]
    with Workers(cluster=address, files=space.files) as workers:
        for first in range(0, len(parts), _TASKS_AT_A_TIME):
            tasks = [Task(space.given, {"numbers": numbers}) for numbers in parts[first : first + _TASKS_AT_A_TIME]]
            outcomes = workers.as_finished(tasks, functools.partial(_trials_elsewhere, seed))
            for task, outcome in zip(tasks, _in_order(outcomes)):
                if "reason" in outcome:
                    raise InputError(f"--cluster: {outcome['reason']}")
                for number, trial in zip(task.overrides["numbers"], outcome["trials"]):
                    yield trial._replace(case=_trial(space, seed, number).case) if trial.finding else trial


def _in_order(outcomes: Iterator[tuple[int, _Trials]]) -> Iterator[_Trials]:
    early: dict[int, _Trials] = {}
    wanted = 0
    for index, outcome in outcomes:
        early[index] = outcome
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1


def fuzz(
    space: Space,
    runs: int,
    seed: int,
    jobs: int | None,
    progress: Callable[[int, int], None] | None = None,
    cluster: str | None = None,
) -> tuple[Report, Document | None]:
    """Returns the shrunk case too, if one failed. Neither depends on `jobs` or `cluster`."""
    counts: Counter[Situation] = Counter()
    longest_request = most_requests = 0
    if cluster:
        trials = _on_cluster(space, seed, runs, cluster)
    else:
        trials = Workers(jobs).in_order(functools.partial(_trial, space, seed), runs)
    with closing(trials):
        for done, trial in enumerate(trials, 1):
            counts.update(trial.reached)
            longest_request = max(longest_request, *trial.lengths)
            most_requests = max(most_requests, len(trial.lengths))
            if progress:
                progress(done, runs)
            if trial.finding:
                break
    small = _shrunk(space, trial.case, trial.finding) if trial.finding else None
    never_reached = [situation.value for situation in Situation if not counts[situation]]
    report = Report(
        format_version=FORMAT_VERSION,
        kind="fuzz",
        passed=small is None,
        seed=seed,
        runs=done,
        reached={situation.value: counts[situation] for situation in Situation if counts[situation]},
        never_reached=never_reached,
        needs={name: NEEDS[name] for name in never_reached if name in NEEDS},
        longest_request=longest_request,
        most_requests=most_requests,
        avoided=[bug.settings for bug in bugs_to_avoid(space)],
        finding=trial.finding,
        requests_before=len(space.requests or trial.case["workload"]["requests"]) if small else None,
        requests=len(small["workload"]["requests"]) if small else None,
        replay=None,
    )
    return report, small
