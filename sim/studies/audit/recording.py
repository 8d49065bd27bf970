"""Reads a recording: JSON Lines that give the pool, and then one forward pass each."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from sim.core import limits
from sim.core.errors import InputError
from sim.io import files
from sim.io.documents import Document

T = TypeVar("T")
RequestId = str | int
Id = Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)]

_HEADER = 'Begin the file with the pool, as in {"block_size": 16, "num_blocks": 400}.'
_CURES = {
    "block_size": _HEADER,
    "num_blocks": _HEADER,
    "seqs": "Give a list with an object for each request that runs, or [] if none does.",
    "request": "Give the request's id, as text or a whole number.",
    "start": "Give the number of tokens that the engine takes as cached, 0 or more.",
    "token_ids": "Give a list with the input token id of each row.",
    "block_table": "Give one flat list of the request's block ids.",
    "prompt_token_ids": "Give a list of the prompt's token ids with the request's first step.",
    "slot_mapping": "Give one slot for each row (block id * block_size + offset), or leave the key out.",
    "rejected": "Give how many of the last rows were rejected drafts, or leave the key out.",
    "finished": "Give a list of request ids.",
    "preempted": "Give a list of request ids.",
}


class Pool(Struct):
    block_size: Annotated[int, Meta(ge=1, le=65_536)]
    num_blocks: Annotated[int, Meta(ge=1, lt=2**31)]


class Seq(Struct):
    """One request's rows in a step."""

    request: RequestId
    start: Annotated[int, Meta(ge=0, lt=2**62)]
    token_ids: Annotated[list[Id], Meta(min_length=1)]
    block_table: list[Id]
    prompt_token_ids: list[Id] | None = None
    slot_mapping: list[Id] | None = None
    rejected: Annotated[int, Meta(ge=0)] = 0

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def blocks(self, pool: Pool) -> list[int]:
        """The part of its table that its rows read."""
        return self.block_table[: -(-self.end // pool.block_size)]


class _Line(Struct):
    seqs: list[Seq]
    finished: list[RequestId] | None = None
    preempted: list[RequestId] | None = None
    slot_mapping: list[Id] | None = None


class Step(NamedTuple):
    number: int  # from 0
    line: int  # from 1
    seqs: list[Seq]
    finished: list[RequestId]
    preempted: list[RequestId]


class Recording:
    """A malformed line raises `InputError` when it is reached."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_file():  # it is read twice
            raise InputError(f"{path}: is not a regular file. Save the recording to a file, and give that.")
        first = next(self._documents(), None)
        if first is None:
            raise InputError(f"{path}: is empty. {_HEADER}")
        self.pool = self._convert(*first, Pool)

    def steps(self) -> Iterator[Step]:
        documents = self._documents()
        next(documents)
        admitted: set[str] = set()
        for number, (line, document) in enumerate(documents):
            if "block_size" in document and "seqs" not in document:
                raise InputError(f"{self.path}, line {line}: gives the pool again. Keep one recording in a file.")
            if document and document.keys() <= {"finished", "preempted"}:
                document["seqs"] = []
            given = self._convert(line, document, _Line)
            if given.slot_mapping is not None:
                self._share_out(line, given.slot_mapping, given.seqs)
            for place, seq in enumerate(given.seqs):
                self._check(line, f"seqs[{place}]", seq, str(seq.request) in admitted)
                admitted.add(str(seq.request))
            yield Step(number, line, given.seqs, given.finished or [], given.preempted or [])

    def _share_out(self, line: int, slots: list[int], seqs: list[Seq]) -> None:
        """Give each sequence its part of a slot mapping for the whole step."""
        rows = sum(len(seq.token_ids) for seq in seqs)
        if len(slots) != rows:
            raise self._malformed(line, "slot_mapping", f"has {len(slots)} slots for {rows} rows")
        remaining = iter(slots)
        for seq in seqs:
            seq.slot_mapping = [next(remaining) for _ in seq.token_ids]

    def _check(self, line: int, place: str, seq: Seq, admitted: bool) -> None:
        rows = len(seq.token_ids)
        if not (admitted or seq.prompt_token_ids):
            raise self._malformed(line, f"{place}.prompt_token_ids", "is missing")
        if seq.slot_mapping is not None and len(seq.slot_mapping) != rows:
            raise self._malformed(line, f"{place}.slot_mapping", f"has {len(seq.slot_mapping)} slots for {rows} rows")
        if seq.rejected >= rows:
            raise self._malformed(line, f"{place}.rejected", f"is {seq.rejected}, and the first row is never a draft")

    def _malformed(self, line: int, key: str, problem: str) -> InputError:
        name = re.findall(r"[a-z_]+", key)[-1]
        return InputError(f"{self.path}, line {line}: {key}: {problem}. {_CURES[name]}")

    def _convert(self, line: int, document: Document, kind: type[T]) -> T:
        try:
            return msgspec.convert(document, kind)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).replace("`", "").partition(" - at $.")
            if missing := re.search(r"missing required field (\w+)", problem):
                raise self._malformed(line, f"{place}.{missing[1]}".lstrip("."), "is missing") from None
            raise self._malformed(line, place, problem[0].lower() + problem[1:]) from None

    def _documents(self) -> Iterator[tuple[int, Document]]:
        with files.open_text(self.path) as stream:
            for line, text in enumerate(iter(lambda: stream.readline(limits.LINE_CHARS + 1), ""), 1):
                if text.strip():
                    yield line, _parse(text, f"{self.path}, line {line}")


def _parse(text: str, where: str) -> Document:
    if len(text) > limits.LINE_CHARS:
        raise InputError(f"{where}: is over the limit of {limits.LINE_CHARS >> 20} MiB. Write one step on each line.")
    try:
        document = json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        fix = "Write one whole object on each line. If the engine stopped while it wrote this one, delete it."
        raise InputError(f"{where}: is not valid JSON ({reason}). {fix}") from None
    if not isinstance(document, dict):
        raise InputError(f"{where}: is not a JSON object. Write one object, in braces, on each line.")
    return document
