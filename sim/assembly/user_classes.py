"""The scheduler or the policy that a scenario names."""

import os
from pathlib import Path
from typing import NamedTuple

from sim.core.errors import InputError
from sim.io.usercode import as_subclass, load_class
from sim.scenario.schema import Scenario
from sim.scheduling import vllm_setup
from sim.scheduling.policy import Policy
from sim.scheduling.user import Scheduler

# As in vLLM, a file runs once in a process: it may patch vLLM's modules, and a second run would patch them again.
_vllm_classes: dict[tuple[str, bytes], type] = {}


class UserClasses(NamedTuple):
    """At most one is set."""

    scheduler: type[Scheduler] | None = None
    vllm: type | None = None
    policy: type[Policy] | None = None

    @property
    def any_scheduler(self) -> type | None:
        return self.scheduler or self.vllm


def load_user_classes(scenario: Scenario, notes: list[str]) -> UserClasses:
    """A scheduler's class decides whether scheduling is asynchronous, and one of vLLM's sets `engine.scheduler`."""
    engine = scenario.engine
    if engine.scheduler_cls is None:
        if engine.policy is None:
            return UserClasses()
        found = load_class(engine.policy, "engine.policy", "MyPolicy")
        return UserClasses(policy=as_subclass(found, Policy, "engine.policy"))
    if scenario.cluster.prefill_replicas:
        raise InputError(
            "cluster.prefill_replicas: only the built-in scheduler can hand KV to another replica. "
            "Set it to 0, or remove engine.scheduler_cls."
        )

    cls = _load_scheduler(engine.scheduler_cls)
    if vllm_setup.is_vllm_class(cls):
        vllm_setup.warn_of_another_version()
        if engine.scheduler != "vllm" and "scheduler" in engine.model_fields_set:
            notes.append(f"Not modelled with one of vLLM's classes: scheduler: {engine.scheduler}.")
        engine.scheduler = "vllm"
        classes = UserClasses(vllm=cls)
        asynchronous = vllm_setup.is_asynchronous(cls)
    else:
        scheduler = as_subclass(cls, Scheduler, "engine.scheduler_cls")  # type: ignore[type-abstract]
        classes = UserClasses(scheduler=scheduler)
        asynchronous = bool(scheduler.asynchronous)
    if engine.async_scheduling not in (None, asynchronous):
        kind = "asynchronous" if asynchronous else "synchronous"
        notes.append(f"Not modelled: async_scheduling, since {cls.__name__} is {kind}.")
    engine.async_scheduling = asynchronous
    return classes


def _load_scheduler(target: str) -> type:
    vllm_setup.before_import()
    file = Path(target.rpartition(":")[0])
    version = target, file.read_bytes() if file.suffix == ".py" and os.path.isfile(file) else b""
    if version in _vllm_classes:
        return _vllm_classes[version]
    try:
        cls = load_class(target, "engine.scheduler_cls", "MyScheduler")
    except InputError as error:
        if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "vllm":
            message = f"engine.scheduler_cls: {target} needs vLLM, which is not installed. {vllm_setup.INSTALL}"
            raise InputError(message) from None
        raise
    if vllm_setup.is_vllm_class(cls):
        _vllm_classes[version] = cls
    return cls
