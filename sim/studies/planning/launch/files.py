"""How to start a planned deployment, with notes on what the real engine cannot be told."""

import os
from pathlib import Path
from typing import NamedTuple, TypedDict

from sim.assembly.setup import Setup
from sim.core.settings import Role
from sim.io.documents import Document
from sim.scenario.dialects.table import table_of
from sim.scenario.engine_file import read_engine
from sim.scenario.loading import given_keys
from sim.scenario.schema import ENGINE_NAMES, Engine
from sim.scenario.servers import servers_in, the_server
from sim.scenario.to_engine import engine_config, left_out
from sim.studies.planning.launch.commands import Command, Replicas, more_settings, replica_commands, router_command
from sim.studies.planning.launch.names import PLACEHOLDER, served

_VARIABLES = {
    "$HOST_IP": "HOST_IP is the address of the host that runs the line",
    "$HEAD_IP": "HEAD_IP is the address of the replica's host 0",
    "$HOSTFILE": "HOSTFILE lists the replica's hosts for MPI",
    "$REPLICA_IPS": "REPLICA_IPS lists the addresses of the replica's hosts, with commas",
    "$ROUTER_IP": "ROUTER_IP is the router's address",
    "$PREFILL_1": "PREFILL_1, DECODE_1 and so on are each replica's HOST:PORT",
}


class Launch(TypedDict):
    scheduler: str
    engine_config: Document  # of the decode replicas, in a split
    prefill_engine_config: Document | None
    launch: str  # the first command for those replicas
    commands: list[Command]  # all that there are


class Launching(NamedTuple):
    launch: Launch
    model: str  # as the server knows it
    port: int  # where clients send
    notes: list[str]


def launching(setup: Setup, given: Engine) -> Launching:
    """`given` is the engine before its file was read."""
    cluster = setup.scenario.cluster
    file = read_engine(given)
    counts: dict[Role, int] = {"both": cluster.replicas}
    if cluster.prefill_replicas:
        counts = {"prefill": cluster.prefill_replicas, "decode": cluster.replicas}
    roles = []
    notes = []
    for role, count in counts.items():
        own = setup.for_role(role)
        model, engine, model_notes = served(own, file.model)
        draft_model = _draft_model(own, given, model)
        if own.classes.vllm:
            engine = engine.model_copy(update={"scheduler_cls": None})
        roles.append(Replicas(role, count, model, engine, own.deployment, draft_model, _scheduler_cls(own)))
        notes += [*model_notes, *_notes(roles[-1])]
    main = roles[-1]
    commands = [command for replicas in roles for command in replica_commands(replicas)]
    if main.has_router:
        router = router_command(main.engine.scheduler, cluster)
        commands.insert(0 if main.engine.scheduler == "fastdeploy" else len(commands), router)
        notes.append("Replicas that share a host each need their own GPUs and ports.")
    elif main.number > 1:
        notes.append(f"No launch line starts a load balancer. Put one that routes as {cluster.router} before them.")
    if used := [meaning for name, meaning in _VARIABLES.items() if any(name in each["line"] for each in commands)]:
        notes.append(f"In the launch lines, {'; '.join(used)}.")
    if file.unused:
        unused = ", ".join(file.unused)
        notes.append(f"Add to the launch line what engine.file has and the plan leaves alone: {unused}.")
    configs = [engine_config(replicas.engine, more_settings(replicas)) for replicas in roles]
    launch = Launch(
        scheduler=main.engine.scheduler,
        engine_config=configs[-1],
        prefill_engine_config=configs[0] if cluster.prefill_replicas else None,
        launch=replica_commands(main)[0]["line"],
        commands=commands,
    )
    return Launching(launch, main.model, main.entry_port, notes)


def _notes(replicas: Replicas) -> list[str]:
    name = ENGINE_NAMES[replicas.engine.scheduler]
    deployment = replicas.deployment
    notes = []
    if left := left_out(replicas.engine):
        notes.append(f"The launch line leaves out {', '.join(left)}: {name} has no flag for that alone.")
    if replicas.scheduler_cls:
        notes.append(f"{name} must be able to import {replicas.scheduler_cls}. Put its folder on PYTHONPATH.")
    if replicas.draft_model and replicas.draft_model.startswith(PLACEHOLDER):
        notes.append(f"Replace {replicas.draft_model} in the launch line with your draft model.")
    if deployment.draft_method == "mtp" and not deployment.model.has_mtp and not replicas.draft_model:
        notes.append(f"{name} needs a checkpoint with an MTP layer, and {deployment.model.name}'s config has none.")
    return notes


def _scheduler_cls(setup: Setup) -> str | None:
    """None for vLLM's own classes, between which the flag for asynchronous scheduling chooses."""
    target = setup.scenario.engine.scheduler_cls
    if target is None or setup.classes.vllm is None or target.startswith("vllm."):
        return None
    module, _, name = target.rpartition(":")
    return f"{Path(module).stem if module.endswith('.py') else module}.{name}"


def _draft_model(setup: Setup, given: Engine, model: str) -> str | None:
    """The draft's own checkpoint, if the engine must be told of one."""
    engine = setup.scenario.engine
    method = setup.deployment.draft_method
    if method in (None, "ngram"):
        return None
    if named := _draft_model_in_file(given):
        return named
    if method == "eagle3":
        return f"{PLACEHOLDER}eagle3-draft"
    if engine.scheduler != "fastdeploy" or not setup.deployment.model.name.startswith("ERNIE"):
        return None
    is_folder = os.path.isabs(model) or model.startswith(("$", "~", "."))
    folder = model if is_folder else f"{PLACEHOLDER}{model.rpartition('/')[2]}"
    return f"{_with_home(folder).rstrip('/')}/mtp"


def _draft_model_in_file(given: Engine) -> str | None:
    if given.file is None:
        return None
    server, _ = the_server(servers_in(given.file, given_keys(given) | {"file": None}))
    for name, value in server.settings.items():
        spelling = table_of(server.dialect).find(name.lower())
        if spelling and spelling.flag.key == "speculative_config.model" and value:
            return _with_home(str(value))
    return None


def _with_home(path: str) -> str:
    """A shell expands no ~ inside a JSON value."""
    return f"$HOME{path[1:]}" if path.startswith("~/") else path
