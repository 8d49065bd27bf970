"""From the launches in an engine file to the one server that it deploys, and its number of replicas."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from sim.core.errors import InputError
from sim.io import markup
from sim.io.documents import Document, dig
from sim.scenario.dialects import flags, reading
from sim.scenario.dialects.reading import DIALECTS, Reading
from sim.scenario.dialects.table import Table, table_of
from sim.scenario.launches.finding import find_launches
from sim.scenario.launches.records import Launch
from sim.scenario.launches.values import whole_number
from sim.scenario.schema import ENGINE_NAMES

_ROLE_FLAGS = ("disaggregation_mode", "splitwise_role", "server_role")
_ROLES = {"prefill": "prefill", "context": "prefill", "kv_producer": "prefill"}
_ROLES |= {"decode": "decode", "generation": "decode", "kv_consumer": "decode"}
_RANK_FLAGS = ("node_rank", "data_parallel_rank", "data_parallel_start_rank")
_FASTDEPLOY_PRECISIONS = ("wint2", "wint4", "wint8", "block_wise_fp8", "wfp8afp8", "w4a8", "w4afp8")
_NEARLY_THE_SAME = 0.92


@dataclass(frozen=True)
class Server:
    launch: Launch
    dialect: str
    rivals: list[str]  # other engines that have the same settings, if the file does not show whose they are
    settings: Document  # flat, under the names in the dialect's table
    reading: Reading

    @property
    def model(self) -> str | None:
        """As the file names it outside the container. A folder beside the file is given by its absolute path."""
        named = self.reading.keys.get("model")
        if not named:
            return None
        place = self.launch.place
        outside = place.outside(str(named))
        is_beside = not outside.startswith("~") and os.path.isfile(place.local(str(named)) / "config.json")
        return str(place.local(str(named))) if is_beside and not os.path.isabs(outside) else outside

    @property
    def role(self) -> str | None:
        """Prefill or decode, if the flags say that the server does only that."""
        given = [dig(self.settings, "kv_transfer_config", "kv_role"), *map(self.settings.get, _ROLE_FLAGS)]
        return next(filter(None, (_ROLES.get(str(word).lower()) for word in given)), None)

    @property
    def is_prefill_server(self) -> bool:
        """Both sides may have the same flags, and differ only in their names."""
        return self.role == "prefill" or "prefill" in self.launch.name.lower()

    @property
    def is_follower(self) -> bool:
        """One of the later nodes of an engine that spans several."""
        return self.settings.get("headless") is True or any(whole_number(self.settings.get(n)) for n in _RANK_FLAGS)

    @property
    def nodes(self) -> int:
        """How many nodes one replica spans."""
        ranks = whole_number(self.settings.get("data_parallel_size")) or 1
        local_ranks = whole_number(self.settings.get("data_parallel_size_local")) or ranks
        if "data_parallel_rank" in self.settings:
            local_ranks = 1
        return max(self.launch.group_size, whole_number(self.settings.get("nnodes")) or 1, ranks // local_ranks)

    def __str__(self) -> str:
        details = ", ".join(filter(None, [ENGINE_NAMES[self.dialect], self.model]))
        return f"{self.launch.name} ({details})" if self.launch.name else details


def servers_in(file: str, own: Document) -> list[Server]:
    """`own` are the scenario's engine keys."""
    assumed = own.get("scheduler") or ("vllm" if own.get("scheduler_cls") else None)
    return [_server(launch, assumed, own) for launch in find_launches(file, own.get("scheduler"))]


def files_read(file: str, own: Document) -> list[Path]:
    """The file, those that it names, and the model's folder. Its mistakes are left for the run to report."""
    try:
        servers = servers_in(file, own)
    except InputError:
        return []
    models = [Path(server.model) for server in servers if server.model and os.path.isabs(server.model)]
    return [*servers[0].launch.place.opened, *models]


def the_server(servers: list[Server]) -> tuple[Server, int | None]:
    """The one server that these are copies of, and its replicas if the file counts them."""
    running = [server for server in servers if server.launch.copies != 0] or servers
    leaders = [server for server in running if not server.is_follower] or running[:1]
    different: list[Server] = []
    for server in leaders:
        if not any(_is_same(server, other) for other in different):
            different.append(server)
    if len(different) > 1:
        raise InputError(_several_engines_message(different))
    counted = [server for server in leaders if not server.launch.conditional] or leaders[:1]
    if len(counted) == 1 and not counted[0].launch.copies:
        return counted[0], None
    return counted[0], sum(map(_replicas, counted))


def _is_same(one: Server, other: Server) -> bool:
    def identity(server: Server) -> tuple[object, ...]:
        keys = server.reading.keys | dict.fromkeys(("model", *reading.NODE_KEYS))
        return server.dialect, server.model, server.is_prefill_server, server.launch.cards, keys

    return identity(one) == identity(other)


def _replicas(server: Server) -> int:
    """Outside a LeaderWorkerSet, the pods of an engine that spans nodes are counted one by one."""
    pods_each = server.nodes if server.launch.group_size == 1 else 1
    return max(1, (server.launch.copies or 1) // pods_each)


def _several_engines_message(servers: list[Server]) -> str:
    source = servers[0].launch.place.source
    found = f"{source}: starts {len(servers)} different engines: {'; '.join(map(str, servers))}."
    prefill = [server for server in servers if server.is_prefill_server]
    if len({server.launch.name for server in servers}) < len(servers) or not servers[0].launch.name:
        return f"{found} Give only one's launch line. A prefill server's goes in cluster.prefill.file."
    name = os.path.basename(source)
    if len(servers) == 2 and len(prefill) == 1:
        decode = next(server for server in servers if server is not prefill[0])
        return (
            f"{found} They are a prefill and decode pair, so set engine.file: {name}#{decode.launch.name}, "
            f"cluster.prefill.file: {name}#{prefill[0].launch.name}, "
            f"and cluster.prefill_replicas: {_replicas(prefill[0])}."
        )
    return f"{found} Choose one, as in engine.file: {name}#{servers[0].launch.name}."


def _server(launch: Launch, assumed: str | None, own: Document) -> Server:
    named = str(dig(launch.mapping, "scheduler")).lower()
    if launch.engine:
        dialects = [launch.engine]
    elif named in DIALECTS:
        dialects = [named]
    else:
        dialects = _likeliest_dialects(launch, assumed)
    table = table_of(dialects[0])
    settings = _variables(launch, table) | _settings(launch, dialects[0])
    source = launch.place.source
    sorted_out = reading.read(settings, dialects[0], len(dialects) == 1, own, source)
    if launch.mapping and sorted_out.unknown and not sorted_out.keys and not sorted_out.not_modelled:
        _refuse_unless_misspelt(sorted_out.unknown, table, source)
    if launch.engine is None and len(dialects) == 1 and dialects[0] != assumed:
        launch = replace(launch, engine=dialects[0])
    return Server(launch, dialects[0], dialects[1:], settings, sorted_out)


def _refuse_unless_misspelt(unknown: list[str], table: Table, source: str) -> None:
    if not any(table.near(name, _NEARLY_THE_SAME) for name in unknown):
        raise InputError(
            f"{source}: holds no engine's settings (found {', '.join(unknown[:5])}). "
            "Give an engine's YAML file or launch line, a Kubernetes manifest, a Compose file or Helm values."
        )


def _likeliest_dialects(launch: Launch, assumed: str | None) -> list[str]:
    """The engines whose tables have the most of these settings. Of equals, the scenario's is taken."""
    given = dict(launch.mapping or {})
    given |= {word.partition("=")[0]: None for word in launch.words if word.startswith("-")}
    given |= dict.fromkeys(launch.place.variables)
    names = [flags.normalised(name) for name in given]
    for name, value in given.items():
        if isinstance(value, dict):
            names += [flags.normalised(f"{name}.{key}") for key in value]
    if assumed and all(map(table_of(assumed).find, names)):
        return [assumed]
    scores = {dialect: sum(name in table_of(dialect).spellings for name in names) for dialect in DIALECTS}
    if given.get("quantization") in _FASTDEPLOY_PRECISIONS:
        scores["fastdeploy"] += 1
    best = [dialect for dialect, score in scores.items() if score == max(scores.values())]
    return [assumed] if assumed in best else best


def _variables(launch: Launch, table: Table) -> Document:
    """Those that the engine may read. The others are the script's or the container's own."""
    variables = {}
    for name, value in launch.place.variables.items():
        is_listed = name in table.flags and table.flags[name].takes == "variable"
        if is_listed or (name.startswith(table.prefixes) and name not in launch.referred_to):
            variables[name] = flags.scalar(value)
    return variables


def _settings(launch: Launch, dialect: str) -> Document:
    """A flag replaces the same key of the `--config` file."""
    table = table_of(dialect)
    source = launch.place.source
    abbreviations = dialect in ("vllm", "sglang")  # these pass their YAML files through argparse
    if launch.mapping is not None:
        return flags.flattened(flags.from_mapping(launch.mapping, table, source, abbreviations), table, source)
    given = flags.from_words(launch.words, table, source)
    if (path := given.pop("config", None)) is None:
        return flags.flattened(given, table, source)
    config = flags.from_mapping(_config(str(path), launch), table, f"{source}: {path}", abbreviations)
    config = {name: value for name, value in config.items() if name not in given}
    return flags.flattened(config, table, source) | flags.flattened(given, table, source)


def _config(path: str, launch: Launch) -> Document:
    place = launch.place
    if place.given_text(path) is None and not os.path.exists(place.local(path)):
        shown = path if "$" in path else place.local(path)
        raise InputError(
            f"{shown}: no such file, and {place.source} names it as the engine's config. "
            "Correct the path, or put the ConfigMap that holds it in the same manifest."
        )
    name = f"{place.source}: {path}"
    config = markup.parse(place.read(path), name, Path(path).suffix.lower())
    if not isinstance(config, dict | None):
        raise InputError(f"{name}: expected keys and values, such as 'key: value'. Is it the right file?")
    return config or {}
