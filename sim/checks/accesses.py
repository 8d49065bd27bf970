"""Where a forward wrote and read."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from sim.checks.findings import Finding
from sim.core.evidence import Forward, Piece


def stray_accesses(forward: Forward) -> Iterator[Finding]:
    """Every row is written to its own slot and reads its own blocks, and nothing is touched outside the cache."""
    rows = len(forward.meant_slots)
    in_place = forward.slots.tolist() == forward.meant_slots.tolist()
    if in_place and not (forward.dropped_rows or forward.stray_reads or forward.misreads):
        return
    astray = np.flatnonzero(forward.slots[:rows] != forward.meant_slots).tolist()
    astray += (np.flatnonzero(forward.slots[rows:] >= 0) + rows).tolist()
    offsets = [0, *accumulate(piece.rows for piece in forward.pieces)]
    size = f"the {forward.stage} cache has {forward.cache_blocks} blocks"
    for n, piece in enumerate(forward.pieces):
        own = range(offsets[n], offsets[n + 1])
        outside = [block for reader, block in forward.stray_reads if reader == n]
        if wrong := [row for row in astray if row in own]:
            slot, meant = forward.slots[wrong[0]], forward.meant_slots[wrong[0]]
            sent = f"goes to slot {slot}" if slot >= 0 else "is never written"
            check, message = "slot_mapping", f"the KV of row {wrong[0]} belongs in slot {meant} and {sent}"
        elif wrong := [row for row in forward.dropped_rows if row in own]:
            block = f"block {outside[-1]}" if outside else f"slot {forward.slots[wrong[0]]}"
            check, message = "out_of_range", f"a write to {block} was dropped: {size}"
        elif outside:
            check, message = "out_of_range", f"a read of block {outside[0]} gave zeros: {size}"
        elif n in forward.misreads:
            check, message = "block_table", _misread(piece, *forward.misreads[n])
        else:
            continue
        yield Finding.in_forward(
            forward,
            check,
            piece.request,
            message,
            layer=0,
            kernel="cache_write" if wrong else "attention",
            rows=tuple(wrong or own),
            positions=tuple(piece.start + row - own.start for row in wrong or own),
        )
    if padding := [row for row in astray if row >= rows]:
        message = f"padding row {padding[0]} writes to slot {forward.slots[padding[0]]}"
        yield Finding.in_forward(
            forward, "slot_mapping", None, message, layer=0, kernel="cache_write", rows=tuple(padding)
        )


def _misread(piece: Piece, table: tuple[int, ...], length: int) -> str:
    if length != piece.start + piece.rows:
        return f"attention is given a length of {length}, and the request has {piece.start + piece.rows} positions"
    column = next(column for column, block in enumerate(piece.table) if block != table[column])
    return (
        f"attention is given block {table[column]} in column {column} of its table, where the scheduler put block "
        f"{piece.table[column]}"
    )
