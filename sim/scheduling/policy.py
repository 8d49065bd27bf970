"""The order of the queue, and the choice of a victim."""

from collections.abc import Callable, Sequence
from typing import Any

from sim.core.records import Request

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
