"""Checks the types in what a user's scheduler returns, and copies it into immutable records."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from sim.core.errors import brief
from sim.core.records import Batch, Chunk, Image, Limit
from sim.core.violations import Halt, guarded_call

T = TypeVar("T")


def _malformed(what: str, expected: str, found: object) -> Halt:
    return Halt("invalid_batch", None, f"{what} should be {expected}, and is {brief(found)}")


def _whole_number(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise _malformed(what, "a whole number", value) from None
    return int(number)


def _listed(values: object, what: str, expected: str) -> list[Any]:
    if isinstance(values, Image | str) or not isinstance(values, Iterable):
        raise _malformed(what, f"a list of {expected}", values)
    return guarded_call(what, list, values)


def whole_numbers(values: object, what: str) -> tuple[int, ...]:
    return tuple(_whole_number(value, f"each entry of {what}") for value in _listed(values, what, "whole numbers"))


def _records(values: object, kind: type[T], what: str) -> list[T]:
    records = _listed(values, what, f"sim.{kind.__name__}")
    for record in records:
        if not isinstance(record, kind):
            raise _malformed(f"each entry of {what}", f"a sim.{kind.__name__}", record)
    return records


def _well_formed_chunk(chunk: Chunk) -> Chunk:
    tables = _listed(chunk.block_tables, "Chunk.block_tables", "block tables")
    if len(tables) != 1 or not isinstance(tables[0], Iterable):
        raise _malformed("Chunk.block_tables", "one table in a list, such as [[0, 1]]", chunk.block_tables)
    table = tables[0]
    if type(table) is not tuple or not set(map(type, table)) <= {int}:
        table = whole_numbers(table, "a block table")
    return Chunk(
        request=_whole_number(chunk.request, "Chunk.request, a request's index,"),
        slot=_whole_number(chunk.slot, "Chunk.slot"),
        start=_whole_number(chunk.start, "Chunk.start"),
        rows=_whole_number(chunk.rows, "Chunk.rows"),
        block_tables=(table,),
        samples=bool(chunk.samples),
        draft_rows=_whole_number(chunk.draft_rows, "Chunk.draft_rows"),
        unverified_drafts=_whole_number(chunk.unverified_drafts, "Chunk.unverified_drafts"),
    )


def well_formed_batch(batch: object) -> Batch:
    if not isinstance(batch, Batch):
        raise _malformed("what schedule returns", "a sim.Batch or None", batch)
    if not isinstance(batch.limit, Limit):
        raise _malformed("Batch.limit", "a sim.Limit", batch.limit)
    if batch.received or batch.cohort or batch.copies:
        raise Halt("invalid_batch", None, "Batch.received, cohort and copies are for the built-in scheduler alone")
    return Batch(
        prefills=tuple(map(_well_formed_chunk, _records(batch.prefills, Chunk, "Batch.prefills"))),
        decodes=tuple(map(_well_formed_chunk, _records(batch.decodes, Chunk, "Batch.decodes"))),
        images=tuple(_records(batch.images, Image, "Batch.images")),
        preempted=whole_numbers(batch.preempted, "Batch.preempted"),
        limit=batch.limit,
        evicted_images=whole_numbers(batch.evicted_images, "Batch.evicted_images"),
    )
