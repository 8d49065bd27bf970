"""Users' schedulers and policies, behind guards that turn their mistakes into findings."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from sim.core.errors import brief
from sim.core.records import Batch, Chunk, Image, Limit, Request, StepOutput, Usage
from sim.core.settings import SchedulerConfig
from sim.core.violations import Halt, raised_at
from sim.kv.block_pool import BlockPool
from sim.kv.pool import KvPool
from sim.scheduling.builtin import Ordering
from sim.scheduling.policy import Policy, Priority

T = TypeVar("T")


class Scheduler(ABC):
    """Subclass this and name it in `engine.scheduler_cls`. Each replica makes one."""

    asynchronous: ClassVar[bool] = False
    """If true, `schedule` is called while the batch before is still in flight. A pipeline needs that."""

    def __init__(self, config: SchedulerConfig, pool: BlockPool) -> None:
        self.config = config
        self.pool = pool

    @abstractmethod
    def add(self, request: Request) -> None:
        """A request has arrived."""

    def abort(self, request: int) -> None:  # noqa: B027 - optional
        """The client has left. Drop the request with this index, and free its blocks.

        If asynchronous, `update` may still bring its tokens. Without this method, the request runs to its end.
        """

    @abstractmethod
    def schedule(self) -> Batch | None:
        """The next step, or None if nothing can run. It is called again after a step ends or a request arrives."""

    @abstractmethod
    def update(self, batch: Batch, output: StepOutput) -> Iterable[int] | None:
        """Apply the output of the oldest batch in flight. Return the index of each request that finishes."""


def can_abort(cls: type[Scheduler]) -> bool:
    return cls.abort is not Scheduler.abort


def guarded_call(what: str, function: Callable[..., T], *arguments: object) -> T:
    """Call a user's code. Whatever it raises becomes a finding, unless memory has run out."""
    try:
        return function(*arguments)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise Halt("crash", None, f"{what} raised {type(error).__name__}: {error} (at {raised_at(error)})") from None


class UserScheduler:
    """Hands the engine only well-formed, immutable batches. Whether they are right is for the checks to say."""

    def __init__(self, cls: type[Scheduler], config: SchedulerConfig, pool: KvPool) -> None:
        self._cls = cls
        self._config = config
        self._pool = pool
        self._scheduler: Scheduler | None = None
        self._as_given: list[Batch] = []  # the batches in flight, as the user's code made them
        self._unfinished: set[int] = set()
        self._running: set[int] = set()

    def _call(self, method: str, *arguments: object) -> Any:
        name = self._cls.__name__
        if self._scheduler is None:  # made during the run, so that a mistake in `__init__` is a finding too
            self._scheduler = guarded_call(f"{name}(config, pool)", self._cls, self._config, BlockPool(self._pool))
        return guarded_call(f"{name}.{method}", getattr(self._scheduler, method), *arguments)

    def add(self, request: Request) -> None:
        self._unfinished.add(request.index)
        self._call("add", request)

    def abort(self, request: int) -> bool:
        if request not in self._unfinished or not can_abort(self._cls):
            return False
        self._unfinished.remove(request)
        self._running.discard(request)
        self._call("abort", request)
        return True

    def schedule(self) -> Batch | None:
        given = self._call("schedule")
        if given is None:
            return None
        batch = _well_formed(given)
        self._as_given.append(given)
        self._running.difference_update(batch.preempted)
        self._running.update(self._unfinished.intersection(chunk.request for chunk in batch.prefills + batch.decodes))
        return batch

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        own_copy = StepOutput(dict(output.tokens), dict(output.drafts), dict(output.unused_draft_rows))
        returned = self._call("update", self._as_given.pop(0), own_copy)
        if isinstance(returned, Iterable):  # a generator runs only now
            returned = guarded_call(f"{self._cls.__name__}.update", list, returned)
        finished = _whole_numbers(() if returned is None else returned, "what update returns")
        for index in finished:
            if index not in self._unfinished:
                raise Halt(
                    "invalid_batch", None, f"update finished request {index}, which this scheduler does not hold"
                )
            self._unfinished.remove(index)
            self._running.discard(index)
        return finished

    def usage(self) -> Usage:
        running = len(self._running)
        return Usage(slots=running, waiting=len(self._unfinished) - running, blocks=self._pool.used)


def _malformed(what: str, expected: str, found: object) -> Halt:
    return Halt("invalid_batch", None, f"{what} should be {expected}, and is {brief(found)}")


def _whole_number(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise _malformed(what, "a whole number", value) from None
    return int(number)


def _listed(values: object, what: str, expected: str) -> list[Any]:
    if isinstance(values, Image | str) or not isinstance(values, Iterable):
        raise _malformed(what, f"a list of {expected}", values)
    return guarded_call(what, list, values)


def _whole_numbers(values: object, what: str) -> tuple[int, ...]:
    return tuple(_whole_number(value, f"each entry of {what}") for value in _listed(values, what, "whole numbers"))


def _records(values: object, kind: type[T], what: str) -> list[T]:
    records = _listed(values, what, f"sim.{kind.__name__}")
    for record in records:
        if not isinstance(record, kind):
            raise _malformed(f"each entry of {what}", f"a sim.{kind.__name__}", record)
    return records


def _well_formed_chunk(chunk: Chunk) -> Chunk:
    tables = _listed(chunk.block_tables, "Chunk.block_tables", "block tables")
    if len(tables) != 1 or not isinstance(tables[0], Iterable):
        raise _malformed("Chunk.block_tables", "one table in a list, such as [[0, 1]]", chunk.block_tables)
    table = tables[0]
    if type(table) is not tuple or not set(map(type, table)) <= {int}:
        table = _whole_numbers(table, "a block table")
    return Chunk(
        request=_whole_number(chunk.request, "Chunk.request, a request's index,"),
        slot=_whole_number(chunk.slot, "Chunk.slot"),
        start=_whole_number(chunk.start, "Chunk.start"),
        rows=_whole_number(chunk.rows, "Chunk.rows"),
        block_tables=(table,),
        samples=bool(chunk.samples),
        draft_rows=_whole_number(chunk.draft_rows, "Chunk.draft_rows"),
        unverified_drafts=_whole_number(chunk.unverified_drafts, "Chunk.unverified_drafts"),
    )


def _well_formed(batch: object) -> Batch:
    if not isinstance(batch, Batch):
        raise _malformed("what schedule returns", "a sim.Batch or None", batch)
    if not isinstance(batch.limit, Limit):
        raise _malformed("Batch.limit", "a sim.Limit", batch.limit)
    if batch.received or batch.cohort or batch.copies:
        raise Halt("invalid_batch", None, "Batch.received, cohort and copies are for the built-in scheduler alone")
    return Batch(
        prefills=tuple(map(_well_formed_chunk, _records(batch.prefills, Chunk, "Batch.prefills"))),
        decodes=tuple(map(_well_formed_chunk, _records(batch.decodes, Chunk, "Batch.decodes"))),
        images=tuple(_records(batch.images, Image, "Batch.images")),
        preempted=_whole_numbers(batch.preempted, "Batch.preempted"),
        limit=batch.limit,
        evicted_images=_whole_numbers(batch.evicted_images, "Batch.evicted_images"),
    )


class UserPolicy:
    def __init__(self, cls: type[Policy]) -> None:
        self._cls = cls
        self._policy: Policy | None = None
        self._earlier_key: Any = None

    def _call(self, method: str, argument: object) -> Any:
        name = self._cls.__name__
        if self._policy is None:
            self._policy = guarded_call(f"{name}()", self._cls)
        return guarded_call(f"{name}.{method}", getattr(self._policy, method), argument)

    def queue_key(self, request: Request) -> Any:
        key = self._call("queue_key", request)
        try:
            sorted([key, key if self._earlier_key is None else self._earlier_key])
            comparable = key == key  # NaN is not
        except (TypeError, ValueError):
            comparable = False
        if not comparable:
            message = f"{self._cls.__name__}.queue_key returned {brief(key)}, which cannot be ordered with other keys"
            raise Halt("invalid_policy", request.index, message)
        self._earlier_key = key
        return key

    def victim(self, running: Sequence[Request]) -> Request:
        chosen = self._call("victim", list(running))
        if not isinstance(chosen, Request) or chosen not in running:
            message = f"{self._cls.__name__}.victim returned {brief(chosen)}, which is not one of the running requests"
            raise Halt("invalid_policy", None, message)
        return chosen


def ordering_for(scheduling_policy: str, cls: type[Policy] | None) -> Ordering:
    """The methods that the user's policy defines, over those of the named one."""
    ordering = Ordering(Priority().queue_key, Priority().victim) if scheduling_policy == "priority" else Ordering()
    if cls is None:
        return ordering
    guarded = UserPolicy(cls)
    return Ordering(
        queue_key=ordering.queue_key if cls.queue_key is Policy.queue_key else guarded.queue_key,
        victim=ordering.victim if cls.victim is Policy.victim else guarded.victim,
    )
