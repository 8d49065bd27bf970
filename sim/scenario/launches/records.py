"""A command that starts an engine, and what that command can see."""

import os
import posixpath
from dataclasses import dataclass, field, replace
from pathlib import Path

from sim.io import files
from sim.io.documents import Document


@dataclass
class Place:
    """The variables and files that a command sees. Our own process's variables are never among them."""

    source: str  # how messages name the user's file
    folder: Path  # where relative paths start
    variables: dict[str, str] = field(default_factory=dict)  # a value that cannot be known is "$NAME"
    arrays: dict[str, list[str]] = field(default_factory=dict)  # a shell's; "@" holds its arguments
    texts: dict[str, str] = field(default_factory=dict)  # files that ConfigMaps and here-documents give, by path
    volumes: dict[str, str] = field(default_factory=dict)  # a path in the container, and what is mounted there
    opened: list[Path] = field(default_factory=list)  # the files read so far; copies share this list
    assumed: str | None = None  # the engine to which an image that we do not know passes its flags
    depth: int = 0  # scripts within scripts

    def copy(self) -> "Place":
        return replace(self, variables=dict(self.variables), arrays=dict(self.arrays), texts=dict(self.texts))

    def container(self, variables: dict[str, str], volumes: dict[str, str]) -> "Place":
        """What a container that starts from here sees."""
        return replace(self, variables=variables, arrays={}, texts=dict(self.texts), volumes=volumes)

    def outside(self, path: str) -> str:
        """What a path in the container is called outside it."""
        for inner in sorted(self.volumes, key=len, reverse=True):
            if f"{path}/".startswith(f"{inner.rstrip('/')}/"):
                return self.volumes[inner].rstrip("/") + path.removeprefix(inner.rstrip("/")).rstrip("/")
        return path

    def local(self, path: str) -> Path:
        return Path(os.path.abspath(self.folder / os.path.expanduser(self.outside(path).replace("\0", ""))))

    def given_text(self, path: str) -> str | None:
        """The text of a file that the user's file itself holds."""
        return self.texts.get(posixpath.normpath(path), self.texts.get(posixpath.normpath(self.outside(path))))

    def read(self, path: str) -> str:
        text = self.given_text(path)
        if text is None:
            text = files.read_text(self.local(path))
            self.opened.append(self.local(path))
        return text

    def has(self, path: str) -> bool:
        """Whether the file comes with the user's. A file at an absolute path may be another machine's."""
        if self.given_text(path) is not None:
            return True
        is_elsewhere = os.path.isabs(path) and self.outside(path) == path
        return not is_elsewhere and os.path.isfile(self.local(path))


@dataclass(frozen=True)
class Launch:
    engine: str | None  # None: only the settings can show whose they are
    words: list[str]  # what follows the program's name
    place: Place
    mapping: Document | None = None  # the engine's own YAML file, in place of words
    name: str = ""  # of the workload or service
    copies: int | None = None  # pods, containers, or groups of them
    group_size: int = 1  # pods in each copy
    gpus: int | None = None  # that one container is given
    cards: tuple[str, ...] = ()  # that its nodes may have, as their labels name them
    conditional: bool = False  # in a branch or a loop of a script
    doubts: tuple[str, ...] = ()  # what the file leaves open, as sentences for the user
    referred_to: frozenset[str] = frozenset()  # variables that the file itself uses, so not the engine's
