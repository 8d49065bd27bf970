"""Keeps a closed pipe or an unprintable character from changing a command's result or its exit status."""

import io
import os
import sys
from typing import Any, TextIO


class _UntilClosed(io.FileIO):
    """Drops what is written after the reader, such as `head`, has closed the pipe."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _tolerant(stream: TextIO | None) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper):  # None, if it was closed before the command began
        return stream or open(os.devnull, "w", encoding="utf-8", errors="replace")
    if stream.isatty():
        stream.reconfigure(errors="backslashreplace")
        return stream
    buffer = io.BufferedWriter(_UntilClosed(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)


def ignore_closed_pipes() -> None:
    sys.stdout = _tolerant(sys.stdout)
    sys.stderr = _tolerant(sys.stderr)
