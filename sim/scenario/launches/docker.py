"""The options of `docker run`."""

import posixpath
import re
from typing import NamedTuple

from sim.scenario.launches import shell
from sim.scenario.launches.programs import engine_of_image
from sim.scenario.launches.records import Place

_PROGRAMS = ("docker", "podman", "nerdctl", "nvidia-docker")
_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|replace|no-healthcheck"
    r"|oom-kill-disable|sig-proxy)"
)
_JOINED_TO_VALUE = re.compile(r"(-[acehlmpuvw])=?(.+)", re.S)  # as in -p8000:8000


class Run(NamedTuple):
    image: str
    entrypoint: list[str]
    args: list[str]
    place: Place
    name: str
    gpus: int | None


def is_run(words: list[str], index: int) -> bool:
    """Whether the word at `index` is the "run" of `docker run`."""
    before = [word for word in words[max(0, index - 2) : index] if word != "container"]
    return words[index] == "run" and bool(before) and posixpath.basename(before[-1]) in _PROGRAMS


def read_run(words: list[str], outer: Place) -> Run:
    """`words` follow "run"."""
    options, words = _split_options(words)
    variables: dict[str, str] = {}
    volumes: dict[str, str] = {}
    for name, value in options:
        if name == "--env-file":
            variables |= env_file(value, outer)
        elif name in ("-e", "--env"):
            variable, equals, text = value.partition("=")
            if equals or variable in outer.variables:
                variables[variable] = text if equals else outer.variables[variable]
        elif name in ("-v", "--volume"):
            volumes |= volume(value)
    last = dict(options)
    return Run(
        image=words[0] if words else "",
        entrypoint=last.get("--entrypoint", "").split(),
        args=words[1:],
        place=outer.container(variables, volumes),
        name=last.get("--name", ""),
        gpus=_gpu_count(last.get("--gpus", "")),
    )


def _split_options(words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The name and value of each of Docker's options, and the words from the image on."""
    words = list(words)
    options: list[tuple[str, str]] = []
    while words and (words[0].startswith("-") or _stands_for_options(words)):
        word = words.pop(0)
        name, equals, value = word.partition("=")
        if joined := _JOINED_TO_VALUE.fullmatch(word):
            name, value = joined.groups()
        elif name.startswith("-") and not equals and not _SWITCHES.fullmatch(name) and words:
            value = words.pop(0)
        options.append((name, value))
    return options, words


def _stands_for_options(words: list[str]) -> bool:
    """A variable that the script does not set, with the image still to come."""
    return words[0].startswith("$") and any("/" in word and engine_of_image(word) for word in words[1:])


def env_file(path: str, place: Place) -> dict[str, str]:
    """The variables in a file such as .env, if it comes with the user's."""
    if not place.has(path):
        return {}
    seen = place.container({}, {})
    for name, value in shell.assignments(place.read(path), str(place.local(path))):
        seen.variables[name] = shell.expand_whole(value, seen)
    return seen.variables


def volume(text: str) -> dict[str, str]:
    """OUTER:INNER[:ro], unless OUTER names a volume, whose files we cannot see."""
    outer, _, rest = text.partition(":")
    inner = rest.partition(":")[0]
    return {inner: outer} if inner and outer.startswith(("/", ".", "~", "$")) else {}


def _gpu_count(option: str) -> int | None:
    option = option.strip("\"'")
    if re.fullmatch(r"device=\d+(,\d+)*", option):
        return option.count(",") + 1
    return int(option) if re.fullmatch(r"\d{1,4}", option) else None
