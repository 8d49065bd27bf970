"""A user's policy, behind guards that turn its mistakes into findings."""

from collections.abc import Sequence
from typing import Any

from sim.core.errors import brief
from sim.core.records import Request
from sim.core.violations import Halt, guarded_call
from sim.scheduling.builtin import Ordering
from sim.scheduling.policy import Policy, Priority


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
