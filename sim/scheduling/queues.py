"""The queues of waiting requests."""

import heapq
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

from sim.scheduling.policy import QueueKey
from sim.scheduling.state import RequestState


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


class QueueWithGaps:
    """A queue with removal in constant time: an entry is only marked, and skipped when it reaches the head."""

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self._removed: set[RequestState] = set()

    def __len__(self) -> int:
        return len(self._queue) - len(self._removed)

    def __getitem__(self, place: int) -> RequestState:
        while self._queue[0] in self._removed:
            self._removed.remove(self._queue.popleft())
        return self._queue[place]

    def __iter__(self) -> Iterator[RequestState]:
        return (state for state in self._queue if state not in self._removed)

    def append(self, state: RequestState) -> None:
        self._queue.append(state)

    def appendleft(self, state: RequestState) -> None:
        self._queue.appendleft(state)

    def popleft(self) -> RequestState:
        state = self[0]
        self._queue.popleft()
        return state

    def remove(self, state: RequestState) -> None:
        self._removed.add(state)


Queue = deque[RequestState] | KeyedQueue | QueueWithGaps


def new_queue(key: QueueKey | None) -> Queue:
    """Without a key, first come is first served."""
    return KeyedQueue(key) if key else deque()


def without(queue: Queue, state: RequestState) -> Queue:
    """The queue without a request that will never rejoin it. A plain queue is faster, so it is wrapped only now."""
    if not isinstance(queue, QueueWithGaps):
        queue = QueueWithGaps(queue)
    queue.remove(state)
    return queue
