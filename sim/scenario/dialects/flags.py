"""A command's words or a YAML file's keys, as settings under the names in an engine's table.

Argparse cannot do this for us: a file from another release has flags that no table lists, and must still be read.
"""

import json
import re
from typing import Any

from sim.core.errors import InputError, brief
from sim.io import markup
from sim.io.documents import Document
from sim.scenario.dialects.table import Flag, Spelling, Table

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.S)
_MODEL_NAME = re.compile(r"[\w.~-]*/[\w./-]+")
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def normalised(spelling: object) -> str:
    return str(spelling).lstrip("-").replace("-", "_").lower()


def scalar(word: str) -> Any:
    if re.fullmatch(r"\s*[-+]?\d{1,30}(_\d{1,3}){0,9}\s*", word):
        return int(word)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word):
        return float(word)
    return _CONSTANTS.get(word.lower(), word)


def from_words(words: list[str], table: Table, source: str) -> Document:
    """The last of a repeated flag holds. As in vLLM, dotted flags replace the whole value of their flag."""
    settings: Document = {}
    dotted: dict[str, Document] = {}
    overrides: Document = {}
    positional: list[str] = []
    waiting = list(reversed(words))
    while waiting:
        word = waiting.pop()
        if not _FLAG.fullmatch(word):
            positional.append(word)
            continue
        written, equals, attached = _with_equals(word, table).partition("=")
        head, dot, path = written.partition(".")
        spelling = table.find(normalised(head)) or table.unabbreviated(normalised(head))
        name = spelling.flag.name if spelling else normalised(head)
        takes: str = spelling.flag.takes if spelling else "unknown"
        if dot:
            takes = "value"
        given = [attached] if equals else _take(waiting, takes, model_is_known=bool(positional) or "model" in settings)
        if not given and takes != "switch" and spelling and spelling.flag.treatment == "modelled":
            raise InputError(f"{source}: {written} has no value. Give one after it.")
        first = given[0] if given else True  # a flag alone is switched on
        if dot:
            _set_dotted(dotted.setdefault(name, {}), path, given[0] if given else "true")
        elif spelling is None:
            settings[name] = first
        elif name == "set":  # TensorRT-LLM's PATH=VALUE
            key, _, text = given[0].partition("=")
            overrides[key] = markup.parse(text, f"{source}: --set {key}")
        else:
            settings.pop(name, None)  # so that the last of two names for one key holds
            settings[name] = _value(spelling, given if takes == "list" else first, source)
    positional = [word for word in positional if word not in ("", "--")]
    if positional and "model" not in settings and "model_path" not in settings:
        settings[table.spellings["model"].flag.name] = positional.pop(0)
    return settings | dotted | from_mapping(overrides, table, source) | dict.fromkeys(positional, True)


def _with_equals(word: str, table: Table) -> str:
    """A flag of one letter may be joined to its value, as in -O3."""
    name = normalised(re.split(r"[=.]", word)[0])
    is_joined = word[1] != "-" and name not in table.spellings and word[1].lower() in table.spellings
    return f"{word[:2]}={word[2:]}" if is_joined and not table.unabbreviated(name) else word


def _take(waiting: list[str], takes: str, model_is_known: bool) -> list[str]:
    """Removes a flag's values from the words, which are in reverse order."""
    taken: list[str] = []
    while waiting and not _FLAG.fullmatch(waiting[-1]):
        if takes == "switch" and waiting[-1].lower() not in ("true", "false"):
            break
        if takes == "unknown" and not model_is_known and _MODEL_NAME.fullmatch(waiting[-1]):
            break
        taken.append(waiting.pop())
        if takes not in ("list", "unknown"):
            break
    return taken


def _set_dotted(section: Document, path: str, text: str) -> None:
    """A path that ends in + adds to a list."""
    *parents, last = path.removesuffix("+").split(".")
    for name in parents:
        if not isinstance(section.get(name), dict):
            section[name] = {}
        section = section[name]
    if path.endswith("+"):
        earlier = section.get(last)
        section[last] = [*(earlier if isinstance(earlier, list) else []), *map(scalar, text.split(","))]
    else:
        section[last] = _json_or_scalar(text)


def _json_or_scalar(text: str) -> Any:
    if text.lstrip().startswith(("{", "[", '"')):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text
    return scalar(text)


def _value(spelling: Spelling, given: Any, source: str) -> Any:
    flag = spelling.flag
    value = _parsed(flag, given, source) if isinstance(given, str) else given
    if flag.takes == "list" and isinstance(given, list):
        value = [_parsed(flag, item, source) if isinstance(item, str) else item for item in given]
        if len(value) == 1 and isinstance(value[0], list):
            value = value[0]
    if spelling.negated:
        if value not in (True, False):
            raise InputError(f"{source}: {flag.name} is {brief(value)}. Give true or false, or the flag alone.")
        return not value
    return value


def _parsed(flag: Flag, text: str, source: str) -> Any:
    if flag.key in ("model", "config"):
        return text
    value = _json_or_scalar(text)
    if flag.treatment == "modelled" and isinstance(value, str) and re.match(r"\s*(\{(?!\{)|\[(?!ngram))", value):
        return markup.parse(text, f"{source}: {flag.name}")  # YAML is looser than JSON, and says where it fails
    return value


def from_mapping(mapping: dict[Any, Any], table: Table, source: str, abbreviations: bool = False) -> Document:
    settings = {}
    for key, value in mapping.items():
        name = normalised(key)
        spelling = table.find(name) or (table.unabbreviated(name) if abbreviations else None)
        if spelling:
            settings[spelling.flag.name] = _value(spelling, value, source)
        else:
            settings[name] = value
    return settings


def flattened(settings: Document, table: Table, source: str) -> Document:
    """With a dotted name for each key of the sections that we read."""
    result: Document = {}
    for name, value in settings.items():
        if name in table.sections and isinstance(value, dict):
            result |= from_mapping({f"{name}.{key}": inner for key, inner in value.items()}, table, source)
        else:
            result[name] = value
    return result
