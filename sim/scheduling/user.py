"""The base class of a user's scheduler, and the guard that turns its mistakes into findings."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from sim.core.records import Batch, Limit, Request, StepOutput, Usage
from sim.core.settings import SchedulerConfig
from sim.core.violations import Halt, guarded_call
from sim.kv.block_pool import BlockPool
from sim.kv.pool import KvPool
from sim.scheduling.inferred_limit import inferred_limit
from sim.scheduling.user_batches import well_formed_batch, whole_numbers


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


class UserScheduler:
    """Hands the engine only well-formed, immutable batches. Whether they are right is for the checks to say."""

    def __init__(self, cls: type[Scheduler], config: SchedulerConfig, pool: KvPool) -> None:
        self._cls = cls
        self._config = config
        self._pool = pool
        self._scheduler: Scheduler | None = None
        self._as_given: list[Batch] = []  # the batches in flight, as the user's code made them
        self._unfinished: OrderedDict[int, int] = OrderedDict()  # the length of each prompt
        self._running: set[int] = set()

    def _call(self, method: str, *arguments: object) -> Any:
        name = self._cls.__name__
        if self._scheduler is None:  # made during the run, so that a mistake in `__init__` is a finding too
            self._scheduler = guarded_call(f"{name}(config, pool)", self._cls, self._config, BlockPool(self._pool))
        return guarded_call(f"{name}.{method}", getattr(self._scheduler, method), *arguments)

    def add(self, request: Request) -> None:
        self._unfinished[request.index] = request.input_len
        self._call("add", request)

    def abort(self, request: int) -> bool:
        if request not in self._unfinished or not can_abort(self._cls):
            return False
        del self._unfinished[request]
        self._running.discard(request)
        self._call("abort", request)
        return True

    def schedule(self) -> Batch | None:
        given = self._call("schedule")
        if given is None:
            return None
        batch = well_formed_batch(given)
        self._as_given.append(given)
        self._running.difference_update(batch.preempted)
        self._running.update(c.request for c in batch.prefills + batch.decodes if c.request in self._unfinished)
        return batch if batch.limit else replace(batch, limit=self._limit(batch))

    def _limit(self, batch: Batch) -> Limit:
        usage = self.usage()
        next_prompt = next((tokens for index, tokens in self._unfinished.items() if index not in self._running), 0)
        has_room = next_prompt < self._pool.available * self._config.block_size
        otherwise = Limit.PREFILL_LIMIT if has_room else Limit.KV
        return inferred_limit(batch, self._config, usage.slots, usage.waiting, otherwise)

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        own_copy = StepOutput(dict(output.tokens), dict(output.drafts), dict(output.unused_draft_rows))
        returned = self._call("update", self._as_given.pop(0), own_copy)
        if isinstance(returned, Iterable):  # a generator runs only now
            returned = guarded_call(f"{self._cls.__name__}.update", list, returned)
        finished = whole_numbers(() if returned is None else returned, "what update returns")
        for index in finished:
            if index not in self._unfinished:
                raise Halt(
                    "invalid_batch", None, f"update finished request {index}, which this scheduler does not hold"
                )
            del self._unfinished[index]
            self._running.discard(index)
        return finished

    def usage(self) -> Usage:
        running = len(self._running)
        return Usage(slots=running, waiting=len(self._unfinished) - running, blocks=self._pool.used)
