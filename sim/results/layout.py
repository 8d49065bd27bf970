"""How a run's GPUs were divided into replicas, and each replica's among the parallel dimensions."""

from typing import TypedDict

from sim.assembly.setup import Setup
from sim.core.settings import Role


class RoleLayout(TypedDict):
    role: Role
    replicas: int
    hardware: str
    tp: int
    pp: int
    dp: int
    ep: int  # 1 for a dense model, whatever the scenario asks for


class ClusterLayout(TypedDict):
    roles: list[RoleLayout]  # prefill first
    router: str | None  # None if it had only one engine to choose from


def cluster_layout(setup: Setup) -> ClusterLayout:
    cluster = setup.scenario.cluster
    if cluster.prefill_replicas:
        roles = [_role(setup, "prefill", cluster.prefill_replicas), _role(setup, "decode", cluster.replicas)]
    else:
        roles = [_role(setup, "both", cluster.replicas)]
    has_choice = any(role["replicas"] * role["dp"] > 1 for role in roles)
    return ClusterLayout(roles=roles, router=cluster.router if has_choice else None)


def _role(setup: Setup, role: Role, replicas: int) -> RoleLayout:
    deployment = setup.for_role(role).deployment
    layout = deployment.layout
    return RoleLayout(
        role=role,
        replicas=replicas,
        hardware=deployment.hardware.name,
        tp=layout.tp,
        pp=layout.pp,
        dp=layout.dp,
        ep=layout.ep,
    )
