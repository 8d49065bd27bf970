"""Reading users' files, and writing ours whole or not at all."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from sim.core import limits
from sim.core.errors import InputError


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open UTF-8 or UTF-16 text, gzipped or not. A failure to read it becomes an `InputError`."""
    try:
        if "\0" in str(path):
            raise FileNotFoundError
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="replace")
    except FileNotFoundError:
        example = configs_folder().parent / path
        is_example = path.parts[:1] == ("configs",) and example.is_file()
        cure = f"The shipped example is {example}." if is_example else "Check the path."
        raise InputError(f"{path}: no such file. {cure}") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read ({reason}). Give a whole, readable text file.") from None


def read_text(path: Path, limit: int = limits.CONFIG_BYTES) -> str:
    with open_text(path) as stream:
        text = stream.read(limit + 1)
    if len(text) > limit:
        raise InputError(f"{path}: larger than the limit of {limit // 2**20} MiB. Is it the right file?")
    return text


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text)


@contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """Replace `path` in one step, so a reader never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="replace", newline="") as stream:
            yield stream
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def configs_folder() -> Path:
    """The shipped scenarios: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
