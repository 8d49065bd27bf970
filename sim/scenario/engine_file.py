"""An engine's own settings, from its launch line, its YAML file or the deployment file that holds them."""

import math
from dataclasses import dataclass, field

from sim.core.errors import log
from sim.io.documents import Document
from sim.scenario.dialects.common import take_count
from sim.scenario.dialects.reading import NODE_KEYS
from sim.scenario.dialects.table import FILE_KEYS, table_of
from sim.scenario.loading import given_keys, validated
from sim.scenario.schema import BLOCK_SIZES, ENGINE_NAMES, Cluster, Engine
from sim.scenario.servers import Server, servers_in, the_server

__all__ = ["FILE_KEYS", "EngineFile", "read_engine"]

_LAYOUT = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
# The scenario's own key replaces the file's other way to say the same thing.
_ALTERNATIVES = (
    ("enable_expert_parallel", "expert_parallel_size"),
    ("num_gpu_blocks_override", "kv_cache_memory_bytes"),
    ("kv_offloading_size", "kv_offloading_ratio"),
)


@dataclass(frozen=True)
class EngineFile:
    engine: Engine  # the scenario's own keys, over the file's
    model: str | None = None  # as the file names it
    unused: list[str] = field(default_factory=list)  # every setting that changes nothing here
    not_modelled: list[str] = field(default_factory=list)  # those of them that may change the real engine
    replicas: int | None = None  # if the file counts them
    gpus_per_node: int | None = None  # if one replica spans nodes
    cards: tuple[str, ...] = ()  # that the file asks for, in its own words
    role: str | None = None  # "prefill" or "decode", if the flags say that the server does only that


def read_engine(engine: Engine) -> EngineFile:
    """Logs once what `engine.file` says that changes nothing here."""
    if engine.file is None:
        return EngineFile(engine)
    own: Document = given_keys(engine) | {"file": None}
    server, replicas = the_server(servers_in(engine.file, own))
    source = server.launch.place.source
    reading = server.reading
    keys = dict(reading.keys)
    copies = take_count(keys, "independent_copies", 1, source)
    result = _merged(keys, own, server)
    _report(server, own)
    _check_gpus(server, copies)
    if copies > 1:
        replicas = (replicas or 1) * copies
        log.info(f"{source}: dp_size makes {copies} engines that share no experts, so each is a replica.")
    if replicas is not None:
        validated(Cluster, {"replicas": replicas}, source)
    not_modelled = [*reading.not_modelled, *reading.unknown]
    return EngineFile(
        engine=result,
        model=server.model,
        unused=[*reading.irrelevant, *not_modelled],
        not_modelled=not_modelled,
        replicas=replicas,
        gpus_per_node=_gpus_per_node(server, copies),
        cards=server.launch.cards,
        role=server.role,
    )


def _merged(keys: Document, own: Document, server: Server) -> Engine:
    """The scenario's keys over the file's."""
    source = server.launch.place.source
    keys = {name: value for name, value in keys.items() if name not in ("model", *NODE_KEYS)}
    all_slots = keys.pop("FD_ENABLE_MAX_PREFILL", 0)
    pool_tokens = take_count(keys, "max_total_tokens", 0, source)
    if server.dialect != "fastdeploy" and (server.launch.engine or not own.get("scheduler_cls")):
        keys.setdefault("scheduler", server.dialect)
    elif server.launch.engine:
        keys.setdefault("scheduler", "fastdeploy")
    for names in _ALTERNATIVES:
        if any(own.get(name) is not None for name in names):
            keys = {name: value for name, value in keys.items() if name not in names}
    if keys.get("speculative_config") and own.get("speculative_config") is not None:
        own = own | {"speculative_config": keys["speculative_config"] | own["speculative_config"]}
    setters = {ours: f"{source}: {theirs}" for ours, theirs in server.reading.their_names.items() if ours not in own}
    result = validated(Engine, keys | own, source, setters)
    if all_slots and "max_prefill_batch" not in own:
        result.max_prefill_batch = result.max_num_seqs or 8
    if pool_tokens and "num_gpu_blocks_override" not in own and not own.get("kv_cache_memory_bytes"):
        blocks = pool_tokens // (result.block_size or BLOCK_SIZES[result.scheduler])
        result.num_gpu_blocks_override = min(max(1, blocks), 2**31 - 1)
    return result


def _report(server: Server, own: Document) -> None:
    source = server.launch.place.source
    reading = server.reading
    name = ENGINE_NAMES[server.dialect]
    if reading.irrelevant:
        log.info(f"{source}: ignored, as they cannot affect a simulation: {', '.join(reading.irrelevant)}.")
    if reading.not_modelled:
        log.warning(f"{source}: not modelled, so the real engine may differ: {', '.join(reading.not_modelled)}.")
    if unset := [word for word in reading.unknown if word.startswith(("$", "`"))]:
        log.warning(f"{source}: {', '.join(unset)} may hold more flags, and the file does not say which.")
    if unknown := [word for word in reading.unknown if word not in unset]:
        near = [match for word in unknown[:10] if (match := table_of(server.dialect).near(word))]
        hint = f" Did you mean {' and '.join(near)}?" if near else ""
        log.warning(f"{source}: unknown among {name}'s settings, and so not modelled: {', '.join(unknown)}.{hint}")
    for warning in (*server.launch.doubts, *reading.warnings):
        log.warning(f"{source}: {warning}")
    if server.dialect == "vllm" and any(word.startswith("--config=") for word in server.launch.words):
        log.info(f"{source}: --config=FILE is read here. vLLM 0.35.0 reads it only if written as --config FILE.")
    if server.rivals:
        rival = server.rivals[0]
        log.info(
            f"{source}: read as {name}'s, with its defaults. "
            f"If it is {ENGINE_NAMES[rival]}'s, set engine.scheduler: {rival}."
        )


def _gpus_used(server: Server, copies: int) -> int | None:
    """By the file's own layout, whatever the scenario makes of it."""
    sizes = [server.reading.keys.get(name, 1) for name in _LAYOUT]
    return math.prod(sizes) * copies if all(type(size) is int for size in sizes) else None


def _gpus_per_node(server: Server, copies: int) -> int | None:
    """Ranks that are started one by one may still share a node."""
    used = _gpus_used(server, copies)
    if used is None or server.nodes == 1 or "data_parallel_rank" in server.settings:
        return None
    return max(1, used // server.nodes)


def _check_gpus(server: Server, copies: int) -> None:
    used = _gpus_used(server, copies)
    if server.launch.gpus is None or used is None:
        return
    given = server.launch.gpus * server.nodes
    if given != used:
        log.warning(
            f"{server.launch.place.source}: a replica is given {given} GPUs, and its flags use {used}. "
            "The flags are simulated."
        )
