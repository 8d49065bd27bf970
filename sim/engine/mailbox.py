"""The hand-off between SimPy processes."""

from heapq import heappush
from typing import Any

from simpy import Environment, Event
from simpy.events import EventPriority

# Within one instant: steps end, then requests arrive, then schedulers look. A fixed order is what makes a run
# of skipped steps equal to the same steps taken one by one.
STEP, ARRIVAL, ADMISSION = 0, 1, 2


class _Delivery(Event):
    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self._ok = True


class Mailbox:
    """One process waits here for one message at a time. A hand-off and its delay cost a single event."""

    def __init__(self, env: Environment, priority: int = STEP) -> None:
        self._env, self._priority = env, EventPriority(priority)
        self._event = _Delivery(env)

    def get(self) -> Event:
        self._event.callbacks = []
        return self._event

    def put(self, message: Any, delay_ns: int = 0) -> None:
        self._event._value = message
        env = self._env  # `env.schedule`, without the call: hand-offs are a tenth of a timing run
        heappush(env._queue, (env._now + delay_ns, self._priority, next(env._eid), self._event))

    def redeliver(self, delay_ns: int) -> None:
        """Deliver the message that is on its way at another time. The old event then wakes nobody."""
        old, self._event = self._event, _Delivery(self._env)
        self._event.callbacks, old.callbacks = old.callbacks, []
        self.put(old._value, delay_ns)
