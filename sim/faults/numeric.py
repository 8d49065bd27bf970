"""Wrong parts for the numeric executor. `sim/executors/parts.py` has the healthy ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sim.core.evidence import Piece
from sim.core.records import KvCopy
from sim.executors.caches import KvMover, Move
from sim.executors.row import Row
from sim.models.weights import Layer
from sim_kernels.arrays import Floats, Ints, KvFormat, cumulative
from sim_kernels.cache_write import NO_SLOT, slot_mapping
from sim_kernels.device import KvCache
from sim_kernels.quantise import Quantiser
from sim_kernels.regroup import regroup_order
from sim_kernels.window import window_attention


def resize_base_only(base: KvCache, draft: KvCache, blocks: int) -> None:
    base.blocks = blocks


def one_feature_buffer(by_prefill: list[Floats]) -> Floats:
    buffer = np.zeros_like(np.concatenate(by_prefill))
    for features in by_prefill:
        buffer[: len(features)] = features
    return buffer


def regroup_by_row_count(seq_lens_encoder: Ints, seq_lens_this_time: Ints) -> Ints:
    return regroup_order(np.where(seq_lens_this_time == 1, 0, seq_lens_encoder), seq_lens_this_time)


def slots_with_doubled_blocks(block_table: Ints, sequence: Ints, index: Ints, block_size: int) -> Ints:
    return slot_mapping(block_table, sequence, index, 2 * block_size)


def wrapped_padding_slots(columns: Ints, rows: int, cache: KvCache) -> Ints:
    return np.full(rows, NO_SLOT % (cache.blocks * cache.block_size))


def owners_of_the_verify_layout(requests: int, k: int) -> Ints:
    return np.arange(requests).repeat(k + 1)[:requests]


def slots_without_the_last_draft(slots: Ints, pieces: list[Piece], k: int) -> Ints:
    """Takes the last draft's KV as written by the round that proposed it, which never fed that token back."""
    slots = slots.copy()
    for first, piece in zip(cumulative(np.array([piece.rows for piece in pieces])), pieces):
        if not piece.prefill and piece.rows == k + 1:
            slots[first + k - 1] = NO_SLOT
    return slots


def positions_from_the_start(row: Row, piece: Piece) -> Ints:
    start = 0 if piece.prefill and row.spec.images else piece.start
    return row.positions[start : start + piece.rows]


def index_from_the_time_axis(index: Ints, positions: Ints) -> Ints:
    return positions[:, 0]


def positions_of_the_prompt_only(row: Row, piece: Piece) -> Ints:
    positions = row.positions[piece.start : piece.start + piece.rows].copy()
    if piece.prefill and row.spec.images:
        positions[max(0, row.spec.input_len - piece.start) :] = 0
    return positions


def last_token_past_the_prompt(row: Row, piece: Piece) -> Ints:
    """A decoder's input is its latest token, so recomputed rows that are taken for decodes all get that one."""
    tokens = row.tokens[piece.start : piece.start + piece.rows].copy()
    if piece.prefill:
        tokens[max(0, row.spec.input_len - piece.start) :] = row.tokens[row.known - 1]
    return tokens


def state_after_the_last_row(states: Floats, tokens: int) -> Floats:
    last: Floats = states[-1]
    return last


def attention_without_the_window(*arrays: Floats, window: int, **lengths: Any) -> Floats:
    return window_attention(*arrays, **lengths)


def one_scale_for_both(layer: Layer, format_: KvFormat) -> Quantiser:
    return Quantiser(format_, layer.k_scale, layer.k_scale)


class MoverThatStoresLate(KvMover):
    """The last block of a store waits for the next step, and nothing keeps this step from writing over it."""

    _deferred: Sequence[Move] = ()

    def run(self, moves: Sequence[Move]) -> Sequence[Move]:
        now = list(self._deferred)
        later = []
        for move in moves:
            if isinstance(move, KvCopy) and move.to_host:
                now.append(KvCopy(True, move.blocks[:-1], move.host_blocks[:-1]))
                later.append(KvCopy(True, move.blocks[-1:], move.host_blocks[-1:]))
            else:
                now.append(move)
        self._deferred = later
        return super().run(now)
