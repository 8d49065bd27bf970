"""mixstep: a discrete-event simulator of an LLM serving engine whose tokens are real.

The names in `__all__` are the public API. Submodules may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sim.api import run, sweep
    from sim.core.errors import InputError
    from sim.core.records import Batch, Chunk, Image, Limit, Request, StepOutput
    from sim.core.settings import SchedulerConfig
    from sim.kv.block_pool import BlockPool
    from sim.results.result import Result
    from sim.scenario.loading import load
    from sim.scenario.schema import Scenario
    from sim.scheduling.policy import Policy
    from sim.scheduling.user import Scheduler

__all__ = [
    "Batch",
    "BlockPool",
    "Chunk",
    "Image",
    "InputError",
    "Limit",
    "Policy",
    "Request",
    "Result",
    "Scenario",
    "Scheduler",
    "SchedulerConfig",
    "StepOutput",
    "load",
    "run",
    "sweep",
]
__version__ = "0.2.0"

_HOMES = {
    **dict.fromkeys(("Batch", "Chunk", "Image", "Limit", "Request", "StepOutput"), "core.records"),
    "BlockPool": "kv.block_pool",
    "InputError": "core.errors",
    "Policy": "scheduling.policy",
    "Result": "results.result",
    "Scenario": "scenario.schema",
    "Scheduler": "scheduling.user",
    "SchedulerConfig": "core.settings",
    "load": "scenario.loading",
    "run": "api",
    "sweep": "api",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` need not wait for numpy."""
    if name not in _HOMES:
        raise AttributeError(f"module 'sim' has no attribute '{name}'")
    return getattr(importlib.import_module(f"sim.{_HOMES[name]}"), name)
