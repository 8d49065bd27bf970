"""Simulated time, and the hand-off between SimPy processes.

Time is in integer nanoseconds. Each nanosecond is split into SimPy ticks, one for each phase, so that what happens
within an instant has a fixed order. That order makes fast-forwarding equal to stepping.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from itertools import count
from typing import Any

from simpy import Environment, Event, Timeout

from sim.core import limits

# The phases of an instant: steps end, then requests arrive, then each replica schedules, in order of its index.
STEP, ARRIVAL, ADMISSION = 0, 1, 2
_PHASE_BITS = (ADMISSION + limits.ENGINES).bit_length()
Process = Generator[Event, Any, None]


def now_ns(env: Environment) -> int:
    return int(env.now) >> _PHASE_BITS


def peek_ns(env: Environment) -> int | None:
    """When the next event is, if there is one."""
    return None if (time := env.peek()) == math.inf else int(time) >> _PHASE_BITS


def at(env: Environment, time_ns: int, phase: int) -> Event:
    """An event at that time and phase, or now if they have passed."""
    delay = (time_ns << _PHASE_BITS) + phase - env.now
    return Timeout(env, delay if delay > 0 else 0)


def is_next(env: Environment, phase: int) -> bool:
    """If true, nothing else happens before that phase of this instant, so waiting for it would change nothing."""
    return env.peek() > env.now + phase


class Agenda:
    """Clients' future actions. Actions at the same instant run in the order of their requests' indexes."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._heap: list[tuple[int, int, int, Callable[[], None]]] = []
        self._added = count()

    def add(self, time_ns: int, request: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (time_ns, request, next(self._added), action))
        at(self._env, time_ns, ARRIVAL).callbacks.append(self._do_next)

    def _do_next(self, event: Event) -> None:
        *_, action = heapq.heappop(self._heap)
        action()


class Mailbox:
    """Where one process waits for its messages. A message and its delay together cost a single event."""

    def __init__(self, env: Environment, phase: int = STEP, then: Sequence["Mailbox"] = ()) -> None:
        """The processes that wait at `then` get each message too, in that order and from the same event."""
        self._env = env
        self._phase = phase
        self.message = env.event()  # to be yielded; the process must wait for nothing else when a message arrives
        self.message.callbacks = deque(maxlen=1)  # type: ignore[assignment]  # it is never triggered, and reused
        self._then = then
        self._receivers: list[Callable[[Any], None]] = []

    def put(self, message: object, time_ns: int) -> Event:
        """Deliver to the waiting process at `time_ns`, or now if that has passed. Returns an event for `cancel`."""
        if not self._receivers:
            self._receivers = [resume for box in (self, *self._then) for resume in box.message.callbacks]
        delay = (time_ns << _PHASE_BITS) + self._phase - self._env.now
        delivery = Timeout(self._env, delay if delay > 0 else 0, message)
        delivery.callbacks += self._receivers
        return delivery

    @staticmethod
    def cancel(delivery: Event) -> None:
        delivery.callbacks.clear()
