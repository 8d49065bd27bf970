"""Simulated time, and the hand-off between SimPy processes.

Time is in integer nanoseconds. Each nanosecond is split into SimPy ticks, one for each phase, so that what happens
within an instant has a fixed order. That order makes fast-forwarding equal to stepping.
"""

from collections.abc import Generator
from typing import Any

from simpy import Environment, Event

from sim.core import limits

# The phases of an instant: steps end, then requests arrive, then each replica schedules, in order of its index.
STEP, ARRIVAL, ADMISSION = 0, 1, 2
_PHASE_BITS = (ADMISSION + limits.ENGINES).bit_length()
Process = Generator[Event, Any, None]


def now_ns(env: Environment) -> int:
    return int(env.now) >> _PHASE_BITS


def at(env: Environment, time_ns: int, phase: int) -> Event:
    """An event at that time and phase, or now if they have passed."""
    return env.timeout(max(0, (time_ns << _PHASE_BITS) + phase - env.now))


class Mailbox:
    """Where one process waits for its messages. A message and its delay together cost a single event."""

    def __init__(self, env: Environment, phase: int = STEP) -> None:
        self._env = env
        self._phase = phase
        self._waiting = env.event()

    def get(self) -> Event:
        """To be yielded. The process must not wait for anything else while a message is on its way."""
        self._waiting.callbacks.clear()
        return self._waiting

    def put(self, message: object, time_ns: int) -> Event:
        """Deliver to the waiting process at `time_ns`, or now if that has passed. Returns an event for `cancel`."""
        delay = (time_ns << _PHASE_BITS) + self._phase - self._env.now
        delivery = self._env.timeout(delay if delay > 0 else 0, message)
        delivery.callbacks = self._waiting.callbacks.copy()
        return delivery

    @staticmethod
    def cancel(delivery: Event) -> None:
        delivery.callbacks.clear()
