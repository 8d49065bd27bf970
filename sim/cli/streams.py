"""Standard output and error that cannot change a command's result or its exit status."""

import io
import os
import sys
from typing import Any, TextIO


class _UntilClosed(io.FileIO):
    """Drops what is written after the reader has left, as `head` does."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _harmless(stream: TextIO | None) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper):  # None, if it was closed before the command began
        return stream or open(os.devnull, "w", encoding="utf-8", errors="replace")
    if stream.isatty():
        stream.reconfigure(errors="backslashreplace")
        return stream
    buffer = io.BufferedWriter(_UntilClosed(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)


def make_harmless() -> None:
    sys.stdout = _harmless(sys.stdout)
    sys.stderr = _harmless(sys.stderr)
