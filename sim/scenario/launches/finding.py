"""Tells what kind of file `engine.file` is, and finds the launches in it."""

import functools
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from sim.core.errors import InputError
from sim.io import files, markup
from sim.io.documents import Document
from sim.scenario.launches import compose, helm, kubernetes
from sim.scenario.launches.programs import is_launch_line
from sim.scenario.launches.records import Launch, Place
from sim.scenario.launches.scripts import Script, in_container
from sim.scenario.launches.values import mappings, text

_ENGINES = "vLLM, SGLang, TensorRT-LLM or FastDeploy"
_STARTS_AS_DATA = re.compile(r"""---|%YAML|- |\{|\[(?!\[? +[-"!$])|["']?[\w.-]+["']?\s*(:(\s|$)|=\s+\S)""")
_TEMPLATE = re.compile(r"\{\{[^{}\n]*+\}\}")
_NAMES_RELATIVE_PATH = re.compile(r"--(config|extra[_-]llm[_-]api[_-]options|env-file)\b|[\s=]\.\.?/")


def anchored_line(line: str, folder: Path) -> str:
    """A pasted line that finds its files from any working folder."""
    if not _NAMES_RELATIVE_PATH.search(line):
        return line
    start = re.match(r"cd '?(/.*?)'? && ", line)
    if start and os.path.isdir(start[1]):
        return line
    return f"cd {shlex.quote(os.path.abspath(folder))} && {line}"


def find_launches(file: str, assumed: str | None) -> list[Launch]:
    """At least one. `assumed` is the engine that the scenario names, for a program that we do not know."""
    if is_launch_line(file):
        return _in_script(file, Place("engine.file", Path()), assumed)
    path, wanted = file, None
    if "#" in file and not os.path.isfile(file):
        path, _, wanted = file.rpartition("#")
    place = Place(path, Path(path).parent, opened=[Path(path)])
    content = files.read_text(Path(path))
    code = re.sub(r"(?m)(^|\s)#.*$", "", content).strip()
    if not code:
        raise InputError(f"{path}: holds no settings. Give the engine's YAML or launch line, or remove engine.file.")
    is_script = content.startswith("#!") or (is_launch_line(code) and not _STARTS_AS_DATA.match(code))
    launches = _in_script(content, place, assumed) if is_script else _in_documents(content, code, place, assumed)
    launches = [replace(item, name=item.name or str(number)) for number, item in enumerate(launches, start=1)]
    referred_to = set(re.findall(r"\$[({]?(\w+)", content))
    launches = [replace(launch, referred_to=frozenset(referred_to)) for launch in launches]
    return launches if wanted is None else _named(launches, wanted, path)


def _named(launches: list[Launch], wanted: str, path: str) -> list[Launch]:
    if chosen := [launch for launch in launches if launch.name == wanted]:
        return chosen
    names = ", ".join(dict.fromkeys(launch.name for launch in launches))
    raise InputError(f"{path}: has no engine named '{wanted}'. After the #, give one of: {names}.")


def _in_script(content: str, place: Place, assumed: str | None) -> list[Launch]:
    script = Script(place)
    if launches := script.read(content):
        return launches
    if len(script.with_flags) == 1:
        command = script.with_flags[0]
        words = command.words
        if words[0].startswith("-"):
            return [command]
        if "/" in words[0] and (launches := in_container(words[0], [], words[1:], command.place)):
            return launches
        if assumed:
            first = next(index for index, word in enumerate(words) if word.startswith("--"))
            return [replace(command, engine=assumed, words=words[first:])]
    raise InputError(
        f"{place.source}: starts no server of {_ENGINES}. Give the line that starts one, as in 'vllm serve MODEL'. "
        "If a program of your own passes its flags on to one of them, set engine.scheduler."
    )


@functools.lru_cache(maxsize=8)
def _documents(content: str, source: str) -> list[Any]:
    """Callers must not change them."""
    suffix = Path(source).suffix.lower()
    if suffix in (".json", ".toml"):
        return [markup.parse(content, source, suffix)]
    documents = []
    lines_before = 0
    for part in re.split(r"(?m)^(?:---(?=\s|$)|\.\.\.$|%YAML.*)", content):
        if part.strip():
            try:
                documents.append(markup.parse(part, source))
            except InputError:
                markup.parse("\n" * lines_before + part, source)  # for a message with the file's own line number
                raise
        lines_before += part.count("\n")
    return [document for document in documents if document is not None]


def _in_documents(content: str, code: str, place: Place, assumed: str | None) -> list[Launch]:
    templates = _TEMPLATE.findall(code)
    unrendered = InputError(
        f"{place.source}: is a template that is not rendered yet ({next(iter(templates), '')}). "
        "Give its values file, or the output of `helm template`."
    )
    try:
        parsed = _documents(content, place.source)
    except InputError:
        if templates:
            raise unrendered from None
        raise
    if len(parsed) == 1 and isinstance(parsed[0], list):
        parsed = parsed[0]
        if parsed and not mappings(parsed):  # a command, word by word
            return _in_script(shlex.join(map(text, parsed)), place, None)
    documents = mappings(parsed)
    if len(documents) < len(parsed) or not documents:
        raise InputError(
            f"{place.source}: expected keys and values, such as 'key: value', or a launch line. Is it the right file?"
        )
    is_manifest = any(map(kubernetes.is_object, documents))
    if is_manifest and any(re.search(r"\.(Values|Release|Chart)\b", template) for template in templates):
        raise unrendered
    launches = _in_mappings(documents, place)
    if assumed and not launches:
        launches = _in_mappings(documents, replace(place, assumed=assumed))
    if not launches:
        raise InputError(
            f"{place.source}: no container in it starts {_ENGINES}. If an image of your own passes its flags on to "
            "one of them, set engine.scheduler. Or give the launch line, or the output of `helm template`."
        )
    return launches


def _in_mappings(documents: list[Document], place: Place) -> list[Launch]:
    if any(map(kubernetes.is_object, documents)):
        return kubernetes.Manifest(documents, place).launches()
    if len(documents) > 1:
        raise InputError(f"{place.source}: holds {len(documents)} YAML documents. Keep only the engine's.")
    if compose.is_compose(documents[0]):
        return compose.in_compose(documents[0], place)
    if helm.is_values(documents[0]):
        return helm.in_values(documents[0], place)
    return [Launch(engine=None, words=[], place=place, mapping=documents[0])]
