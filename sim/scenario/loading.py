"""From a file and overrides to a checked `Scenario` whose paths are absolute."""

import os
import typing
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from sim.core.errors import InputError, brief, log, suggest
from sim.io import markup
from sim.io.documents import Document, Overrides, UserMapping
from sim.scenario.launches.finding import anchored_line
from sim.scenario.launches.programs import is_launch_line
from sim.scenario.schema import Cluster, Engine, Prefill, Scenario
from sim.scenario.servers import files_read

M = TypeVar("M", bound=BaseModel)

PATH_KEYS = ("profile", "engine.file", "workload.trace", "workload.prompts")
NAME_OR_PATH_KEYS = ("model", "hardware", "numerics.model")
CODE_KEYS = ("numerics.attention", "engine.scheduler_cls", "engine.policy")
_PREFILL = "cluster.prefill."


def load(path: str | os.PathLike[str] | None = None, overrides: UserMapping | None = None) -> Scenario:
    """Read a YAML, JSON or TOML scenario. `overrides` maps dotted keys to values, each of which replaces the old."""
    data: Document = {}
    if path is not None:
        file = Path(path)
        file = file / "scenario.yaml" if (file / "scenario.yaml").is_file() else file
        data = _anchored("", markup.read_mapping(file), file.parent)
        if not data:
            log.warning(f"{path}: sets no key, so every default applies.")
        elif len(data.keys() & Engine.model_fields.keys()) > 1 and data.keys() & Scenario.model_fields.keys() <= {
            "model",
            "seed",
        }:
            raise InputError(f"{path}: holds engine settings, not a scenario. Give it as --set engine.file={path}.")
    return build(data, overrides or {}, str(path or "scenario"))


def from_mapping(data: UserMapping) -> Scenario:
    return build(_anchored("", dict(data), Path()), {}, "scenario")


def override(scenario: Scenario, overrides: UserMapping) -> Scenario:
    """A copy of `scenario` with dotted keys set. Relative paths start at the working folder."""
    return build(given_keys(scenario), overrides, "scenario")


def given_keys(section: BaseModel) -> Document:
    """The keys that were set, at any depth. Unset ones must stay so: they follow the engine or its file."""
    given = {}
    for name, value in section:
        if isinstance(value, BaseModel):
            if (inner := given_keys(value)) or name in section.model_fields_set:
                given[name] = inner
        elif name in section.model_fields_set:
            given[name] = section.model_dump(include={name})[name]
    return given


def leaves(section: Document, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for name, value in section.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def parse_assignments(assignments: list[str]) -> Overrides:
    """The arguments of `--set`, with values read as YAML. A launch line is taken as it is."""
    overrides = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set engine.max_num_seqs=64.")
        is_line = _key_meant(name.strip()) == "engine.file" and is_launch_line(value) and value[0] not in "'\""
        overrides[name.strip()] = value if is_line else markup.parse(value, f"--set {name}")
    return overrides


def files_named(scenario: Scenario) -> list[Path]:
    """Every file that the scenario, or any point of its sweep or plan, reads."""
    given = given_keys(scenario)
    settings = list(leaves(given))
    for dotted, values in [*scenario.sweep.grid.items(), *scenario.plan.search.items()]:
        for value in values:
            settings += leaves({dotted: value})
    paths: list[Path] = []
    for dotted, value in settings:
        if isinstance(value, str):
            paths += _files_of(_key_meant(dotted), value, given.get("engine", {}))
    return sorted({path for path in paths if os.path.isfile(path)})


def _files_of(dotted: str, value: str, engine: Document) -> list[Path]:
    if dotted == "engine.file":
        paths = [file for path in files_read(value, engine) for file in _files_of("model", str(path), engine)]
        return [*paths, Path(value)] if os.path.isabs(value) else paths
    if dotted not in (*PATH_KEYS, *NAME_OR_PATH_KEYS, *CODE_KEYS) or not os.path.isabs(value):
        return []
    path = Path(value.rpartition(":")[0] if dotted in CODE_KEYS else value)
    if dotted != "model":
        return [path, *path.glob("*")]
    if os.path.isdir(path):  # its weights are never read
        return [path / "config.json", path / "hf_quant_config.json"]
    return [path, path.with_name("hf_quant_config.json")] if path.name == "config.json" else [path]


def _key_meant(dotted: str) -> str:
    """A key of `cluster.prefill` is read as the key that it replaces."""
    if not dotted.startswith(_PREFILL):
        return dotted
    name = dotted.removeprefix(_PREFILL)
    return name if name == "hardware" else f"engine.{name}"


def code_named(scenario: Scenario) -> list[str]:
    """The Python code that running this scenario would load."""
    targets = [attrgetter(dotted)(scenario) for dotted in CODE_KEYS]
    targets += [value for name, value in scenario.cluster.prefill.items() if f"engine.{name}" in CODE_KEYS]
    return [target for target in targets if target]


def check_key(dotted: str, where: str) -> None:
    """Refuse a dotted key that no scenario has."""
    known = list(all_keys(Prefill, _PREFILL) if dotted.startswith(_PREFILL) else all_keys(Scenario))
    if dotted not in known and not dotted.startswith("workload.columns."):
        raise InputError(f"{where}: unknown key '{dotted}'. {suggest(dotted, known)}")


def all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if inner := inner_model(field.annotation):
            yield from all_keys(inner, f"{prefix}{name}.")


def inner_model(annotation: Any) -> type[BaseModel] | None:
    if typing.get_origin(annotation) is None:
        return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
    return next(filter(None, map(inner_model, typing.get_args(annotation))), None)


def build(data: Document, overrides: UserMapping, source: str, setter: str = "--set") -> Scenario:
    """`source` and `setter` say, in messages, where `data` and `overrides` came from."""
    if not isinstance(overrides, Mapping):
        raise InputError(
            f"overrides: should map dotted keys to values, as in {{'seed': 1}} (found {brief(overrides)})."
        )
    data = dict(data)
    for dotted, value in overrides.items():
        _assign(data, dotted, _anchored(dotted, value, Path()))
    return validated(Scenario, data, source, dict.fromkeys(overrides, setter))


def _assign(data: Document, dotted: str, value: Any) -> None:
    """Each section on the way is copied, so the caller's stay as they were."""
    *parents, last = _split(dotted)
    for name in parents:
        if isinstance(text := data.get(name), str) and name == "speculative_config":
            data[name] = markup.parse(text, name)
        data[name] = dict(data[name]) if isinstance(data.get(name), dict) else {}
        data = data[name]
    data[last] = value


def _split(dotted: str) -> list[str]:
    """The keys of a grid hold dots of their own."""
    return dotted.split(".", 2 if dotted.startswith(("sweep.grid.", "plan.search.")) else -1)


def _anchored(dotted: str, value: Any, folder: Path) -> Any:
    """`value` with every path in it made absolute."""
    if dotted.startswith(("sweep.grid.", "plan.search.")):
        values = value if isinstance(value, list) else [value]
        return [_anchored(_split(dotted)[2], item, folder) for item in values]
    if isinstance(value, dict):
        return {k: _anchored(f"{dotted}.{k}".lstrip("."), v, folder) for k, v in value.items()}
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value or "\0" in value:
        return value
    dotted = _key_meant(dotted)
    absolute = os.path.abspath(folder / os.path.expanduser(value))
    if dotted == "engine.file" and is_launch_line(value):
        return anchored_line(value, folder)
    if dotted in PATH_KEYS or (dotted in CODE_KEYS and value.rpartition(":")[0].endswith(".py")):
        return absolute
    if dotted in NAME_OR_PATH_KEYS and _is_path(value, absolute):
        return absolute
    return value


def _is_path(value: str, absolute: str) -> bool:
    """A folder that shares a preset's name, such as a run called h100, is not meant."""
    written_as_path = value.endswith((".json", ".yaml", ".yml", ".toml")) or value.startswith((".", "~"))
    return written_as_path or os.path.isfile(absolute) or os.path.isfile(os.path.join(absolute, "config.json"))


def validated(model: type[M], data: Any, source: str, setters: Mapping[str, str] | None = None) -> M:
    """`data` as `model`, or an `InputError` with a line for each bad key."""
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        problems: dict[str, str] = {}
        for error in failure.errors():
            dotted, problem = _describe(model, error)
            origins = (by for name, by in (setters or {}).items() if f"{name}.".startswith(f"{dotted}."))
            problems.setdefault(dotted, f"{next(origins, source)}: {problem}")
        raise InputError("\n".join(list(problems.values())[:5])) from None


def _describe(root: type[BaseModel], error: UserMapping) -> tuple[str, str]:
    names: list[str] = []
    model: type[BaseModel] | None = root
    siblings: list[str] = []
    for part in error["loc"]:
        if model is not None and isinstance(part, str):
            siblings = list(model.model_fields)
            field = model.model_fields.get(part)
            if model is Cluster and part == "prefill":
                model = Prefill
            else:
                model = inner_model(field.annotation) if field else None
        elif isinstance(part, str) and ("[" in part or part.startswith("constrained")):
            continue  # pydantic's name for a branch of a union
        names.append(str(part))
    dotted = ".".join(names)
    if error["type"] == "extra_forbidden":
        elsewhere = [name for name in all_keys(root) if name.endswith(f".{names[-1]}") or name == names[-1]]
        hint = suggest(names[-1], siblings)
        if elsewhere and not dotted.startswith(_PREFILL):
            hint = f"Did you mean '{elsewhere[0]}'? Nest it under its heading."
        return dotted, f"unknown key '{dotted}'. {hint}"
    if error["type"] == "missing":
        return dotted, f"{dotted} is missing. Add it."
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        message = "should be keys and values"
    found = "" if isinstance(error["input"], dict) else f" (found {brief(error['input'])})"
    return dotted, f"{dotted}: {message}{found}."
