"""Follows a shell script, a `docker run` or a container's command as far as the engines that it starts."""

import os
import posixpath
import re
from dataclasses import replace
from itertools import dropwhile

from sim.core.errors import InputError
from sim.scenario.launches import docker, shell
from sim.scenario.launches.programs import engine_of_image, mentions_program, program_at
from sim.scenario.launches.records import Launch, Place

_DEEPEST = 4
_IN_A_LOOP = "a loop starts the engine, and it is counted once. If it starts several, set cluster.replicas."
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_OPENERS = ("if", "while", "until", "for", "case", "select")
_CLOSERS = ("fi", "done", "esac")
_OTHER_KEYWORDS = ("then", "do", "else", "elif", "{", "}", "!")
_TESTS = ("[", "[[", "test")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# Commands that may name an engine, and never start one.
_ONLY_MENTION = ("echo", "printf", "pip", "pip3", "which", "grep", "pgrep", "pkill", "ls", "sed", "chmod", *_TESTS)


class Script:
    """Reads commands in order. What a branch or a loop assigns is unknown after it."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.with_flags: list[Launch] = []
        """Every command that has flags, with its program's name, whether or not it starts an engine."""
        self._launches: list[Launch] = []
        self._before_branches: list[Place] = []
        self._after_test = False
        self._loops = 0

    def read(self, text: str) -> list[Launch]:
        if self.place.depth > _DEEPEST:
            raise InputError(f"{self.place.source}: scripts are nested over {_DEEPEST} deep. Give the launch line.")
        self.place.arrays.setdefault("@", [])
        for command in shell.commands(text, self.place.source):
            words = self._past_keywords(command)
            guarded = command.after == "||" or (command.after == "&&" and self._after_test)
            self._after_test = guarded or (bool(words) and words[0] in _TESTS)
            if guarded:
                self._before_branches.append(self.place.copy())
            if words:
                self._follow(words, command)
            if guarded:
                self._leave_branch()
                self._before_branches.pop()
        return self._launches

    def _past_keywords(self, command: shell.Command) -> list[str]:
        words = list(command.words)
        if command.after == ";;":
            self._leave_branch()
        while words and words[0] in (*_OPENERS, *_CLOSERS, *_OTHER_KEYWORDS):
            keyword = words.pop(0)
            if keyword in ("else", "elif", *_CLOSERS):
                self._leave_branch()
            if keyword in _CLOSERS and self._before_branches:
                self._before_branches.pop()
            if keyword in _OPENERS:
                self._before_branches.append(self.place.copy())
            if keyword == "do":
                self._loops += 1
            elif keyword == "done":
                self._loops -= 1
            if keyword in ("for", "select") and words:
                self.place.variables[words[0]] = f"${words[0]}"
                return []
        return words

    def _leave_branch(self) -> None:
        """Of a variable or an array that the branch added to, the start is still known."""
        if not self._before_branches:
            return
        before = self._before_branches[-1]
        for name, value in self.place.variables.items():
            old = before.variables.get(name)
            if old is not None and re.fullmatch(r"\$\{?\d\}?", value):  # from an argument, and the script has none
                self.place.variables[name] = old
            elif value != old:
                known = f"{old} " if old and value.startswith(f"{old} ") else ""
                self.place.variables[name] = f"{known}${name}"
        for name, items in self.place.arrays.items():
            old_items = before.arrays.get(name, [])
            if items != old_items:
                self.place.arrays[name] = [*(old_items if items[: len(old_items)] == old_items else []), f"${name}"]

    def _follow(self, raw: list[str], command: shell.Command) -> None:
        if raw[0].endswith("=("):
            name = raw[0].removesuffix("=(").removesuffix("+")
            earlier = self.place.arrays.get(name, []) if raw[0].endswith("+=(") else []
            self.place.arrays[name] = earlier + _expanded(raw[1:], self.place)
            return
        if raw[0] in _DECLARATIONS or all(map(_ASSIGNMENT.fullmatch, raw)):
            for word in raw:
                _assign(word, self.place)
            return
        place = self.place.copy() if _ASSIGNMENT.fullmatch(raw[0]) else self.place
        while _assign(raw[0], place):
            raw = raw[1:]
        words = _expanded(raw, place)
        if not words or self._run_built_in(words, command):
            return
        if any(word.startswith("--") for word in words):
            self.with_flags.append(Launch(engine=None, words=words, place=place.copy()))
        for launch in in_command(words, place.copy()):
            if self._loops > 0:
                launch = replace(launch, doubts=(*launch.doubts, _IN_A_LOOP))
            self._launches.append(replace(launch, conditional=True) if self._before_branches else launch)

    def _run_built_in(self, words: list[str], command: shell.Command) -> bool:
        """Follows a command that changes the folder, variables or files that later ones see. False for any other."""
        place = self.place
        if words[0] == "cd":
            if os.path.isdir(place.local(words[-1])):
                place.folder = place.local(words[-1])
        elif words[0] == "unset":
            for name in words[1:]:
                place.variables.pop(name, None)
                if name in place.arrays:
                    place.arrays[name] = []
        elif words[0] in ("source", ".") and len(words) > 1:
            if place.has(words[1]) and not words[1].endswith("activate"):
                place.depth += 1
                self._launches += Script(place).read(place.read(words[1]))
                place.depth -= 1
        elif words[0] in ("cat", "tee", "echo", "printf"):
            self._write(words, command)
        else:
            return False
        return True

    def _write(self, words: list[str], command: shell.Command) -> None:
        if command.here_document is None and words[0] in ("cat", "tee"):
            return
        if command.here_document is None:
            text = " ".join(word for word in words[1:] if word != "-e").replace("\\n", "\n") + "\n"
        elif command.redirects["<<"][0] in "'\"\\":
            text = command.here_document
        else:
            text = shell.substitute(command.here_document, self.place)
        if words[0] == "tee":
            self._save(words[-1], text, appends="-a" in words or "--append" in words)
        elif target := command.redirects.get(">") or command.redirects.get(">>"):
            self._save(shell.expand_whole(target, self.place), text, appends=">>" in command.redirects)

    def _save(self, path: str, text: str, appends: bool) -> None:
        path = posixpath.normpath(path)
        earlier = self.place.texts.get(path, "") if appends else ""
        self.place.texts[path] = earlier + text


def _expanded(raw: list[str], place: Place) -> list[str]:
    return [text for word in raw for text in shell.expand(word, place)]


def _assign(word: str, place: Place) -> bool:
    """Sets the variable, if `word` is an assignment."""
    assignment = _ASSIGNMENT.fullmatch(word)
    if assignment:
        name, appends, value = assignment.groups()
        earlier = place.variables.get(name, "") if appends else ""
        place.variables[name] = earlier + shell.expand_whole(value, place)
    return assignment is not None


def in_command(words: list[str], place: Place) -> list[Launch]:
    """Looks past whatever starts the engine: `env`, `mpirun`, `nohup`, `sh -c`, `docker run` and the like."""
    if not words or words[0] in _ONLY_MENTION:
        return []
    for index, word in enumerate(words):
        rest = words[index + 1 :]
        if program := program_at(words, index):
            return [Launch(engine=program[0], words=program[1], place=place)]
        if docker.is_run(words, index):
            run = docker.read_run(rest, place)
            found = in_container(run.image, run.entrypoint, run.args, run.place)
            return [replace(launch, name=run.name, gpus=run.gpus) for launch in found]
        if _is_script(word):
            is_given_arguments = index > 0 and bool(re.fullmatch(r"-\w*c", words[index - 1]))
            return _in_script(word, rest[1:] if is_given_arguments else [], place)
        is_run = index == 0 or words[index - 1] in ("-c", "exec", "nohup") or posixpath.basename(words[0]) in _SHELLS
        if is_run and word.endswith(".sh") and place.has(word):
            return _in_script(place.read(word), rest, place)
        if assignment := _ASSIGNMENT.fullmatch(word):
            place.variables[assignment[1]] = assignment[3]
    return []


def _is_script(word: str) -> bool:
    return len(word.split()) > 1 and (mentions_program(word) or bool(re.search(r"\.sh\b|\bdocker run\b", word)))


def _in_script(text: str, arguments: list[str], place: Place) -> list[Launch]:
    inner = place.copy()
    inner.depth += 1
    inner.arrays = {"@": arguments}
    inner.variables |= {str(number): word for number, word in enumerate(arguments, start=1)}
    return Script(inner).read(text)


def in_container(image: str, entrypoint: list[str], args: list[str], place: Place) -> list[Launch]:
    """With no entrypoint given, an engine's image starts its server."""
    words: list[str] = []
    for word in [*entrypoint, *args]:
        if _is_script(word):
            words.append(word)
        elif re.match(r"--?[A-Za-z][\w.-]*\s", word):  # a flag and its value, written as one item
            words += shell.split(shell.substitute_variables(word, place), place.source)
        elif expanded := shell.substitute_variables(word, place):
            words.append(expanded)
    if found := in_command(words, place.copy()):
        return found
    engine = engine_of_image(shell.substitute_variables(image, place))
    if engine is None or entrypoint:
        return _passed_on(words, place)
    if len(words) == 1 and " -" in words[0]:  # all the arguments, written as one item
        words = shell.split(words[0], place.source)
    if words[:1] == ["serve"]:
        return [Launch(engine=engine, words=words[1:], place=place)]
    takes_model = "-openai" in image and not (words and words[0] in _SHELLS)
    if takes_model or (words and (words[0].startswith("-") or re.fullmatch(r"[\w.-]+/[\w.-]+(?<!\.sh)", words[0]))):
        return [Launch(engine=engine, words=words, place=place)]
    return []


def _passed_on(words: list[str], place: Place) -> list[Launch]:
    """The flags of a program that we do not know, if they name a model and the scenario names the engine."""
    flags = list(dropwhile(lambda word: not word.startswith("--"), words))
    if place.assumed and any(word.partition("=")[0] in ("--model", "--model-path") for word in flags):
        return [Launch(engine=place.assumed, words=flags, place=place)]
    return []
