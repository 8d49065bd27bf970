"""A pasted command that starts an engine, as settings."""

import re
import shlex
from typing import Any

from sim.core.errors import InputError
from sim.io import files
from sim.io.documents import Document

_PROGRAM = re.compile(
    r"(?:.*/)?(vllm|fastdeploy|sglang|trtllm)(\.entrypoints.*|(_router)?\.launch_server|-serve|-openai.*|-(cuda|xpu).*|:.*|)"
)
_MODEL_FOLLOWS = re.compile(r"^serve$|-openai|trtllm-serve$")


def is_launch_line(text: str) -> bool:
    return bool(re.search(r"(^|\s)--|\b(vllm|sglang)\s+serve\b|\btrtllm-serve\s|\bpython[\d.]*\s+-m\s", text))


def parse_launch_line(line: str, source: str) -> Document:
    """Flags and environment variables as they are spelt, with `scheduler` and `model` if the command shows them."""
    try:
        words = shlex.split(re.sub(r"\\\s", " ", line), comments=True)
    except ValueError as error:
        raise InputError(f"{source}: the launch line cannot be split ({error}). Close its quotes.") from None
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    settings: Document = {}
    for before, word in zip(["", *words], words):
        trtllm = settings.get("scheduler") == "trtllm"
        if trtllm and (word == "--set" or (word, before.rpartition("/")[2]) == ("serve", "trtllm-serve")):
            continue
        if trtllm and (before == "--set" or word.startswith("--set=")):  # PATH=VALUE, which is like a flag
            word = "--" + word.removeprefix("--set=")
        if re.match(r"--?[a-zA-Z]|[A-Z][A-Z0-9_]*=", word):
            name, equals, value = word.partition("=")
            flags[name] = [value] if equals else []
            values = [] if equals else flags[name]
        elif re.fullmatch(r"[|&;]+|\d?>.*", word):
            values = []
        elif "scheduler" in settings and "model" not in settings and _MODEL_FOLLOWS.search(before):
            settings["model"] = word
        elif (program := _PROGRAM.fullmatch(word)) and _names_program(before, program, "scheduler" in settings):
            # Flags so far were Python's or Docker's. Variables stay.
            flags = {name: given for name, given in flags.items() if name[0] != "-"}
            settings["scheduler"], values = program[1], []
        elif trtllm and values and "model" not in settings:  # its options take one value, and may come first
            settings["model"] = word
        else:
            values.append(word)
    for name, given in flags.items():
        parsed = [_value(word, f"{source}: {name}") for word in given]
        setting = parsed[0] if len(parsed) == 1 else parsed or True
        parent, dot, child = name.partition(".")
        earlier = settings.get(parent)
        settings[parent] = (earlier if isinstance(earlier, dict) else {}) | {child: setting} if dot else setting
    return settings


def _names_program(before: str, program: re.Match[str], found: bool) -> bool:
    """A bare name may be a flag's value instead, as in `--name vllm`."""
    return bool(program[2]) or not (found or (before.startswith("-") and "=" not in before))


def _value(word: str, source: str) -> Any:
    return files.parse(word, source) if re.fullmatch(r"[\w.+-]+|[{\[].*", word, re.S) else word
