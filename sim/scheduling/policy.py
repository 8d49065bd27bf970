"""The order of the queue, and the choice of a victim."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from sim.core.records import Request
from sim.scheduling.state import RequestState

QueueKey = Callable[[Request], Any]
Victim = Callable[[Sequence[Request]], Request]


class Policy:
    """Subclass this and name it in `engine.policy`. A method that you leave out follows `engine.scheduling_policy`."""

    def queue_key(self, request: Request) -> Any:
        """The lowest key is admitted first. It is asked for each time that the request joins a queue."""
        return request.arrival_s

    def victim(self, running: Sequence[Request]) -> Request:
        """Whom to preempt when blocks run short. `running` is in order of admission."""
        return running[-1]


class Priority(Policy):
    """Lower numbers go first, as in vLLM."""

    def queue_key(self, request: Request) -> tuple[int, float, int]:
        return request.priority, request.arrival_s, request.index

    def victim(self, running: Sequence[Request]) -> Request:
        return max(running, key=self.queue_key)


class KeyedQueue:
    """The methods of a deque that the scheduler uses, in the order of a key. Equal keys keep a deque's order."""

    def __init__(self, key: QueueKey) -> None:
        self._key = key
        self._heap: list[tuple[Any, int, RequestState]] = []
        self._turns = count(1)

    def __len__(self) -> int:
        return len(self._heap)

    def __getitem__(self, place: int) -> RequestState:
        assert place == 0, "only the head of a heap is in order"
        return self._heap[0][-1]

    def __iter__(self) -> Iterator[RequestState]:
        """In no particular order."""
        return (entry[-1] for entry in self._heap)

    def append(self, state: RequestState) -> None:
        heapq.heappush(self._heap, (self._key(state.view()), next(self._turns), state))

    def appendleft(self, state: RequestState) -> None:
        heapq.heappush(self._heap, (self._key(state.view()), -next(self._turns), state))

    def popleft(self) -> RequestState:
        return heapq.heappop(self._heap)[-1]

    def remove(self, state: RequestState) -> None:
        self._heap = [entry for entry in self._heap if entry[-1] is not state]
        heapq.heapify(self._heap)


def new_queue(key: QueueKey | None) -> deque[RequestState] | KeyedQueue:
    """Without a key, first come is first served."""
    return KeyedQueue(key) if key else deque()
