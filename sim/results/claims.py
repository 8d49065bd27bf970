"""Keeps two commands from writing one folder. A claim ends with its process, however that ends."""

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fasteners import InterProcessLock

from sim.core.errors import InputError

_owners: dict[Path, int] = {}  # the thread that has each lock of this process


class InUse(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"--out {path}: is in use by another mixstep command. Wait for it, or choose another folder.")


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Raises `InUse`, unless the folder is free or this thread has claimed it already."""
    lock_file = _lock_file(path)
    if lock_file in _owners:
        if _owners[lock_file] != threading.get_ident():
            raise InUse(path)
        yield
        return
    new_folders = [parent for parent in lock_file.parents if not parent.exists()]
    lock = InterProcessLock(lock_file)
    if not lock.acquire(blocking=False):
        raise InUse(path)
    _owners[lock_file] = threading.get_ident()
    try:
        yield
    finally:
        del _owners[lock_file]
        lock.release()
        with suppress(OSError):  # a folder that holds results stays
            lock_file.unlink()
            for new_folder in new_folders:
                new_folder.rmdir()


def _lock_file(path: Path) -> Path:
    """Beside the folder if possible, so that the folder itself appears only once it is complete."""
    path = path.resolve()
    is_parent_read_only = path.is_dir() and not os.access(path.parent, os.W_OK)
    return (
        path if is_parent_read_only else path.parent
    ) / f".mixstep.{zlib.crc32(os.fsencode(path.name))}.lock.partial"
