"""Runs tasks in this process, on local cores, or on a Dask cluster."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, Self, TypeVar

from sim.core.errors import InputError, log
from sim.io import processes
from sim.studies.parallel.tasks import OUT_OF_MEMORY, Outcome, Task, run_task

T = TypeVar("T")
OutcomeT = TypeVar("OutcomeT", bound=Outcome)

_CONNECT_SECONDS = 15
_KILLED = "A worker was killed, perhaps for memory. Run again with fewer --jobs."


class Workers:
    """`files` travel with the tasks to a cluster, so that its workers need no shared disk.

    With `isolate`, even one job runs in another process, so that this one survives if that is killed for memory.
    """

    def __init__(
        self, jobs: int | None = None, cluster: str | None = None, files: Sequence[Path] = (), isolate: bool = False
    ) -> None:
        if jobs is not None and not 1 <= jobs <= 1024:
            raise InputError(f"--jobs {jobs}: give a number from 1 to 1024.")
        self._jobs = jobs or processes.cores()
        self._isolate = isolate
        self._pool: ProcessPoolExecutor | None = None
        self._said: set[str] = set()
        self._client = _connect(cluster) if cluster else None
        if self._client:
            # A task's result, unlike scattered data, is made again if its worker is lost.
            self._bundle = self._client.submit(list, [(str(path), path.read_bytes()) for path in files])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._client:
            self._client.close()
        if self._pool:
            processes.stop_pool(self._pool, abandon=kind is not None)

    def run(self, tasks: Sequence[Task]) -> list[Outcome]:
        return [outcome for _, outcome in sorted(self.as_finished(tasks, run_task), key=lambda pair: pair[0])]

    def as_finished(self, tasks: Sequence[Task], run: Callable[[Task], OutcomeT]) -> Iterator[tuple[int, OutcomeT]]:
        for index, outcome in self._dispatch(tasks, run):
            self._warn_once(outcome)
            yield index, outcome

    def _warn_once(self, outcome: Outcome) -> None:
        for message in outcome.pop("warnings", []):
            if message not in self._said:
                self._said.add(message)
                log.warning(message)

    def in_order(self, function: Callable[[int], T], count: int) -> Generator[T, None, None]:
        """`function` of 0, 1 and so on, on local cores, for a caller that may stop early.

        The first call runs here, so that forked workers share whatever is slow to load.
        """
        here = count if self._jobs == 1 else 1
        yield from map(function, range(here))
        if here == count:
            return
        pool = processes.start_pool(min(self._jobs, count - here))
        ahead: deque[Future[T]] = deque()
        try:
            for number in range(here, count):
                ahead.append(pool.submit(function, number))
                if len(ahead) == 4 * self._jobs:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        except BrokenProcessPool:
            raise InputError(_KILLED) from None
        finally:
            processes.stop_pool(pool, abandon=bool(ahead))

    def _dispatch(self, tasks: Sequence[Task], run: Callable[[Task], OutcomeT]) -> Iterator[tuple[int, OutcomeT]]:
        if self._client:
            yield from self._on_cluster(self._client, [_Opaque(task, run) for task in tasks])
        elif self._isolate or (self._jobs > 1 and len(tasks) > 1):
            yield from self._on_cores(dict(enumerate(tasks)), run)
        else:
            yield from enumerate(map(run, tasks))

    def _on_cores(self, left: dict[int, Task], run: Callable[[Task], Outcome]) -> Iterator[tuple[int, Any]]:
        """A killed worker breaks the pool. The tasks that were running then run again, each one alone."""
        while left:
            for index, outcome in self._until_killed(left, run):
                del left[index]
                yield index, outcome
            for index in list(left)[: self._jobs]:  # tasks start in order
                alone = dict(self._until_killed({index: left.pop(index)}, run))
                yield index, alone.get(index, {"reason": OUT_OF_MEMORY})

    def _until_killed(self, tasks: dict[int, Task], run: Callable[[Task], Outcome]) -> Iterator[tuple[int, Outcome]]:
        self._pool = self._pool or processes.start_pool(self._jobs)
        try:
            futures = {self._pool.submit(run, task): index for index, task in tasks.items()}
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        except BrokenProcessPool:
            processes.stop_pool(self._pool, abandon=False)
            self._pool = None

    def _on_cluster(self, client: Any, tasks: Sequence["_Opaque"]) -> Iterator[tuple[int, Any]]:
        import distributed

        if not client.nthreads():
            log.warning("The Dask scheduler has no workers yet. Start some with `dask worker ADDRESS`.")
        futures = {client.submit(_run_remotely, t, self._bundle, pure=False): n for n, t in enumerate(tasks)}
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                yield futures[future], future.result()
            except distributed.KilledWorker:  # it has been tried on several
                yield futures[future], {"reason": OUT_OF_MEMORY}
            except Exception as error:  # whatever was raised on another machine
                raise InputError(
                    f"--cluster: a run failed there ({type(error).__name__}: {error}). Check that every worker "
                    "has this version of mixstep, then run the command again to resume."
                ) from None


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--cluster needs Dask. Run: pip install 'dask[distributed]'") from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError):
        raise InputError(f"--cluster {address}: no Dask scheduler answers there. Start `dask scheduler`.") from None


class _Opaque:
    """Keeps Dask from looking for task keys inside a scenario."""

    def __init__(self, task: Task, run: Callable[[Task], Outcome]) -> None:
        self.task = task
        self.run = run


_one_at_a_time = threading.Lock()  # runs hold the GIL and share a log, so a worker's threads take turns


def _run_remotely(wrapped: _Opaque, bundle: list[tuple[str, bytes]]) -> Outcome:
    with _one_at_a_time, tempfile.TemporaryDirectory() as root:
        homes: dict[str, str] = {}
        for name, data in bundle:
            copy = Path(root, *Path(name).parts[1:])
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
            homes |= {name: str(copy), str(Path(name).parent): str(copy.parent)}

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: moved(inner) for key, inner in value.items()}
            if isinstance(value, str) and (file := value.rpartition(":")[0]) in homes:
                return homes[file] + value[len(file) :]
            return homes.get(value, value) if isinstance(value, str) else value

        outcome = wrapped.run(Task(*map(moved, wrapped.task)))
        if "reason" in outcome:
            return {"reason": outcome["reason"].replace(root, "")}
        return outcome | {"warnings": [message.replace(root, "") for message in outcome.get("warnings", [])]}
