"""YAML, JSON and TOML, to and from plain data."""

import json
import re
import tomllib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from sim.core import limits
from sim.core.errors import InputError
from sim.io.documents import Document
from sim.io.files import read_text


class _Loader(yaml.CSafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last, and reads 1e3 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse(text: str, source: str, syntax: str = ".yaml") -> Any:
    """Parse YAML, or JSON or TOML if `syntax` is that suffix."""
    try:
        if syntax == ".json":
            document = json.loads(text)
        elif syntax == ".toml":
            document = tomllib.loads(text)
        else:
            _check_yaml_size(text, source)
            document = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        before, space, _ = text.partition(":\N{NO-BREAK SPACE}")
        if space:  # as in text that was copied from a web page
            number = before.count("\n") + 1
            raise InputError(f"{source}: line {number} has a no-break space. Replace it with a plain one.") from None
        last = text.rstrip().count("\n")  # the parser puts the end of a file on a line of its own
        line = f", line {min(error.problem_mark.line, last) + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}. Fix the YAML on that line.") from None
    except RecursionError:
        raise InputError(_too_deep(source)) from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise InputError(f"{source}: {' '.join(str(error).split())}. Fix the syntax there.") from None
    _check_size(document, source)
    return document


def _too_deep(source: str) -> str:
    return f"{source}: nested deeper than the limit of {limits.CONFIG_DEPTH} levels. Flatten it."


def _too_many(source: str) -> str:
    return (
        f"{source}: holds more than the limit of {limits.CONFIG_VALUES:,} values. "
        "Give a long list of requests as workload.trace."
    )


def _check_yaml_size(text: str, source: str) -> None:
    """Checks the limits on the parser's events, since building the document takes ten times as long."""
    weights = [1.0]  # per open level; in a mapping, a key and its value count half each
    values = -1.0  # the document itself does not count
    for event in iter(yaml.CSafeLoader(text).get_event, None):
        if isinstance(event, yaml.NodeEvent):
            values += weights[-1]
            if isinstance(event, yaml.CollectionStartEvent):
                weights.append(0.5 if isinstance(event, yaml.MappingStartEvent) else 1.0)
            if values > limits.CONFIG_VALUES:
                raise InputError(_too_many(source))
            if len(weights) > 2 * limits.CONFIG_DEPTH:
                raise InputError(_too_deep(source))
        elif isinstance(event, yaml.CollectionEndEvent):
            weights.pop()


def _check_size(document: Any, source: str) -> None:
    """YAML aliases can make a short file endless, so count what it expands to."""
    level, count = [document], 0
    for _ in range(limits.CONFIG_DEPTH):
        groups = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)]
        count += sum(map(len, groups))
        if count > limits.CONFIG_VALUES:
            raise InputError(_too_many(source))
        if not (level := [value for group in groups for value in group]):
            return
    raise InputError(_too_deep(source))


def read_mapping(path: Path) -> Document:
    """A YAML, JSON or TOML file that holds keys and values. An empty file is an empty mapping."""
    document = parse(read_text(path), str(path), path.suffix.lower())
    if not isinstance(document, dict | None):
        raise InputError(f"{path}: expected keys and values, such as 'key: value'. Is it the right file?")
    return document or {}


def read_packaged(path: Path) -> Any:
    """A YAML file that ships with the package."""
    return yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)


def to_yaml(document: Any) -> str:
    return yaml.dump(
        document, None, yaml.CSafeDumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110
    )


def to_json(document: Any) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def check_version(path: Path, found: object, supported: int) -> None:
    if not isinstance(found, int):
        raise InputError(f"{path}: has no format_version, so mixstep did not write it. Check the path.")
    if found > supported:
        raise InputError(f"{path}: format_version {found} is newer than {supported}. Upgrade mixstep.")
