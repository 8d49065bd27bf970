"""Loading a function or a class that the user names as FILE.py:NAME or module:NAME."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from sim.core.errors import InputError, log, suggest

T = TypeVar("T")


def check_signature(function: Callable[..., Any], target: str, arrays: int, keywords: Sequence[str], fix: str) -> None:
    """Refuse a function that cannot take this many arrays and then these keywords."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # compiled code may not have one
        return
    try:
        signature.bind(*range(arrays), **dict.fromkeys(keywords))
    except TypeError as error:
        wanted = f"{arrays} arrays and the keywords {', '.join(keywords)}"
        raise InputError(f"{target}: must take {wanted} ({error}). {fix}") from None


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """By that name, and not only through `**`."""
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def load_class(target: str, key: str, example: str) -> type:
    """`key` is the scenario key that names it."""
    log.warning(f"{key}: loading and running Python code from {target}.")
    found = _load(target, "class", f"mine.py:{example}")
    if not isinstance(found, type):
        raise InputError(f"{key}: {target} is not a class. Name one, as in mine.py:{example}.")
    return found


def as_subclass(found: type, base: type[T], key: str) -> type[T]:
    """Refuse a class that is not derived from `base`, or lacks one of its abstract methods."""
    if not issubclass(found, base):
        raise InputError(f"{key}: {found.__name__} is not a subclass of sim.{base.__name__}. Derive it from that.")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError(f"{key}: {found.__name__} lacks {' and '.join(missing)}. Define it in the class.")
    return found


def load_function(target: str) -> Callable[..., Any]:
    return _load(target, "function", "kernel.py:attention")


def _load(target: str, kind: str, example: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise InputError(f"{target}: name the {kind} too, as in {example}.")
    if source.endswith(".py") and not os.path.isfile(source):
        raise InputError(f"{source}: no such file. Check the path.")
    # Its neighbours are importable, as if it were run as a script.
    if (folder := str(Path(source).resolve().parent) if source.endswith(".py") else os.getcwd()) not in sys.path:
        sys.path.append(folder)
    try:
        with redirect_stdout(sys.stderr):
            if source.endswith(".py"):
                spec = importlib.util.spec_from_file_location(f"mixstep_user_{Path(source).stem}", source)
                assert spec and spec.loader
                module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
            else:
                module = importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{source}: importing it raised {type(error).__name__}: {error}. Fix that first.") from error
    if not callable(function := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{source}: has no {kind} '{name}'. {suggest(name, functions)}")
    return function  # type: ignore[no-any-return]
