"""Makes the replicas of each role, and joins them with routers and links."""

from simpy import Environment

from sim.assembly.engines import EngineFactory
from sim.assembly.setup import Setup
from sim.cluster.network import Network
from sim.cluster.parts import ClusterParts
from sim.cluster.placement import Footprint, topology
from sim.cluster.routers import Router
from sim.cluster.split import Split, Together
from sim.core import limits
from sim.core.errors import InputError
from sim.core.settings import Role
from sim.engine.clock import now_ns
from sim.scheduling.engines import rules_for


def connect(env: Environment, setup: Setup, factory: EngineFactory, parts: ClusterParts) -> Together | Split:
    """Makes the replicas. Returns the object that delivers requests to them."""
    cluster = setup.scenario.cluster
    prefill_engines = cluster.prefill_replicas * setup.for_role("prefill").deployment.dp
    if (engines := cluster.replicas * setup.deployment.dp + prefill_engines) > limits.ENGINES:
        raise InputError(f"cluster: {engines:,} engines are over the limit of {limits.ENGINES:,}. Simulate fewer.")

    def router(name: str, role: Role, replicas: int) -> Router:
        _check_layout(setup, role)
        groups = factory.add_replicas(setup.for_role(role), role, replicas)
        return Router(name, groups, rules_for(setup.settings(role)).pool_rules.key_lookahead)

    if not cluster.prefill_replicas:
        return Together(router(cluster.router, "both", cluster.replicas))
    # Only a prefill replica has a prefix to find.
    decode = router("round_robin" if cluster.router == "round_robin" else "least_loaded", "decode", cluster.replicas)
    prefill = router(cluster.router, "prefill", cluster.prefill_replicas)
    links = topology([_footprint(setup, engine.replica.settings.role) for engine in factory.engines])
    return parts.split(
        prefill, decode, factory.transferring, Network(env, links), setup.deployment.transfer_bytes, lambda: now_ns(env)
    )


def _footprint(setup: Setup, role: Role) -> Footprint:
    cluster = setup.scenario.cluster
    deployment = setup.for_role(role).deployment
    card = deployment.hardware
    return Footprint(
        role=role,
        cards=deployment.cards_per_engine,
        card=card.name,
        cards_per_node=cluster.cards_per_node or card.cards_per_node,
        link_gb_s=card.link_gb_s,
        network_gb_s=cluster.network_gb_s or card.network_gb_s,
    )


def _check_layout(setup: Setup, role: Role) -> None:
    own = setup.for_role(role)
    deployment = own.deployment
    if deployment.pp == 1:
        return
    key = f"{'engine' if own is setup else 'cluster.prefill'}.pipeline_parallel_size"
    if deployment.pp > (layers := sum(deployment.layers_by_stage)):
        raise InputError(f"{key}: {deployment.model.name} has only {layers} layers to divide. Use at most {layers}.")
    if deployment.steps_together:
        raise InputError(
            f"{key}: a pipeline of data-parallel engines that share their experts is not modelled. "
            "Set it or data_parallel_size to 1."
        )
    if (cls := own.classes.scheduler) and not cls.asynchronous:
        raise InputError(
            f"{key}: a pipeline has a batch in flight on each stage, and {cls.__name__} is synchronous. Set "
            "asynchronous = True in the class, if it can schedule while earlier batches run, or use one stage."
        )
