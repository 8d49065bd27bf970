"""mixstep: a discrete-event simulator of an LLM serving engine whose tokens are real.

The names in `__all__` are the public API. Submodules may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sim.api import run, sweep
    from sim.core.errors import InputError
    from sim.results.result import Result
    from sim.scenario.loading import load
    from sim.scenario.schema import Scenario

__all__ = ["InputError", "Result", "Scenario", "load", "run", "sweep"]
__version__ = "0.1.0"

_HOMES = {
    "InputError": "core.errors",
    "Result": "results.result",
    "Scenario": "scenario.schema",
    "load": "scenario.loading",
    "run": "api",
    "sweep": "api",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` need not wait for numpy."""
    if name not in _HOMES:
        raise AttributeError(f"module 'sim' has no attribute '{name}'")
    return getattr(importlib.import_module(f"sim.{_HOMES[name]}"), name)
