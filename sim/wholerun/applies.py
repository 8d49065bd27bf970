"""Which runs can be fast-forwarded whole."""

import sys
from collections.abc import Sequence

from sim.core.settings import EngineSettings
from sim.scenario.schema import Scenario
from sim.workload.progress import RequestProgress


def to_deployment(scenario: Scenario, settings: EngineSettings) -> bool:
    """Engines that do not affect each other, with vLLM's or FastDeploy's rules and no speculation."""
    engine = scenario.engine
    cluster = scenario.cluster
    return (
        scenario.mode == "timing"
        and not (scenario.faults or engine.scheduler_cls or engine.policy or engine.speculation)
        and engine.scheduling_policy == "fcfs"
        and settings.rules in ("vllm", "fastdeploy")
        and settings.max_prefills_per_step == settings.long_prefill_token_threshold == sys.maxsize
        and not (settings.side_blocks or settings.host_blocks or cluster.prefill_replicas)
        and engine.data_parallel_size == engine.pipeline_parallel_size == 1
        and (cluster.replicas == 1 or cluster.router == "round_robin")
    )


def to_workload(
    requests: Sequence[RequestProgress], clients: int | None, replicas: int, settings: EngineSettings
) -> bool:
    """Requests that share nothing. In a closed loop they go to one engine, and none is rejected."""
    if clients and (replicas > 1 or any(request.reason for request in requests)):
        return False
    if settings.enable_prefix_caching:
        return not any(request.spec.may_share for request in requests)
    return not any(request.spec.images or request.spec.turn for request in requests)
