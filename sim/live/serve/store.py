"""What a server keeps of ended requests. It is on disk, so that memory does not grow with their number."""

import pickle
import sqlite3
from collections import deque
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, TypeVar

from sim.workload.progress import RequestProgress

T = TypeVar("T")
_RECENT = 1024  # ended requests that stay in memory, as a step in flight may still change them


class DiskMap(MutableMapping[int, T]):
    """In a temporary file that SQLite removes."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("create table items (key integer primary key, value blob)")

    def __setitem__(self, key: int, value: T) -> None:
        self._db.execute("replace into items values (?, ?)", (key, pickle.dumps(value)))

    def __getitem__(self, key: int) -> T:
        for (pickled,) in self._db.execute("select value from items where key = ?", (key,)):
            value: T = pickle.loads(pickled)
            return value
        raise KeyError(key)

    def __delitem__(self, key: int) -> None:
        self._db.execute("delete from items where key = ?", (key,))

    def __iter__(self) -> Iterator[int]:
        return (key for (key,) in self._db.execute("select key from items order by key"))

    def __len__(self) -> int:
        return int(self._db.execute("select count(*) from items").fetchone()[0])


class RequestStore(Sequence[RequestProgress]):
    def __init__(self) -> None:
        self._count = 0
        self._in_memory: dict[int, RequestProgress] = {}
        self._ended: deque[int] = deque()
        self._on_disk: DiskMap[RequestProgress] = DiskMap()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if index >= self._count:
            raise IndexError(index)
        return self._in_memory.get(index) or self._on_disk[index]

    def append(self, request: RequestProgress) -> None:
        self._in_memory[self._count] = request
        self._count += 1

    def retire(self, index: int) -> None:
        self._ended.append(index)
        if len(self._ended) > _RECENT:
            oldest = self._ended.popleft()
            self._on_disk[oldest] = self._in_memory.pop(oldest)
