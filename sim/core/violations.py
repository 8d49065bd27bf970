"""How a check, or a guard around a user's code, says that the engine went wrong."""

import os
import traceback
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Violation(NamedTuple):
    check: str
    request: int | None
    message: str


Report = Callable[[int, Violation], None]
"""Told a step's number, and what is wrong in it."""


class Halt(Exception):
    """A violation after which the engine cannot go on."""

    def __init__(self, check: str, request: int | None, message: str) -> None:
        super().__init__(check, request, message)
        self.violation = Violation(check, request, message)


class SchedulerOverdue(BaseException):
    """Raised inside a scheduler that does not return. It is no `Exception`, so that the scheduler cannot catch it."""


class EngineStopped(Exception):
    """Ends the simulation, and says where."""

    def __init__(self, replica: int, step: int, stage: str, violation: Violation) -> None:
        super().__init__(replica, step, stage, violation)
        self.replica = replica
        self.step = step
        self.stage = stage
        self.violation = violation


def raised_at(error: BaseException) -> str:
    """The innermost calls that led to `error`: those in the user's code, if there are any."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    places = [f"{os.path.basename(frame.filename)} line {frame.lineno}" for frame in (outside or frames)[-3:]]
    return ", from ".join(reversed(places))


def guarded_call(what: str, function: Callable[..., T], *arguments: object) -> T:
    """Call a user's code. Whatever it raises becomes a finding, unless memory has run out."""
    try:
        return function(*arguments)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise Halt("crash", None, f"{what} raised {type(error).__name__}: {error} (at {raised_at(error)})") from None
