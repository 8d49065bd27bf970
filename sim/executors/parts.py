"""The parts of the numeric executor that can be replaced, each in its healthy form."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sim.core.evidence import Piece
from sim.executors.caches import KvMover
from sim.executors.input_batch import InputBatch
from sim.executors.row import Row
from sim.executors.state_cache import state_after_prefill
from sim.models.weights import Layer
from sim_kernels.arrays import Floats, Ints, KvFormat
from sim_kernels.attention import paged_attention
from sim_kernels.cache_write import NO_SLOT, WritePaths, slot_mapping
from sim_kernels.dense import gated_mlp, rms_norm
from sim_kernels.device import KvCache
from sim_kernels.noise import Stream
from sim_kernels.quantise import Quantiser
from sim_kernels.regroup import regroup_order
from sim_kernels.window import window_attention


def resize_caches(base: KvCache, draft: KvCache, blocks: int) -> None:
    base.blocks = draft.blocks = blocks


def chunk_tokens(row: Row, piece: Piece) -> Ints:
    return row.tokens[piece.start : piece.start + piece.rows]


def chunk_positions(row: Row, piece: Piece) -> Ints:
    return row.positions[piece.start : piece.start + piece.rows]


def join_features(by_prefill: list[Floats]) -> Floats:
    """The step's image features in packed order, from each prefill's own."""
    return np.concatenate(by_prefill)


def padding_slots(columns: Ints, rows: int, cache: KvCache) -> Ints:
    """Padding goes on through the last request's table, past its own blocks. Those columns hold no block."""
    slots = slot_mapping(columns[None], np.zeros(rows, np.int64), np.arange(rows), cache.block_size)
    return np.maximum(slots, NO_SLOT)


def quantiser(layer: Layer, format_: KvFormat) -> Quantiser:
    return Quantiser(format_, layer.k_scale, layer.v_scale)


def first_draft_slots(slots: Ints, pieces: list[Piece], k: int) -> Ints:
    """Every emitted token's draft KV is written again, now from the base's own hidden state."""
    return slots


def later_draft_owners(requests: int, k: int) -> Ints:
    """The request of each row, in draft forwards after the first. They have one row each."""
    return np.arange(requests)


def later_draft_index(index: Ints, positions: Ints) -> Ints:
    """Where those rows go in their requests' caches."""
    return index


@dataclass(frozen=True)
class NumericParts:
    resize_caches: Callable[[KvCache, KvCache, int], None] = resize_caches
    chunk_tokens: Callable[[Row, Piece], Ints] = chunk_tokens
    chunk_positions: Callable[[Row, Piece], Ints] = chunk_positions
    join_features: Callable[[list[Floats]], Floats] = join_features
    regroup_order: Callable[[Ints, Ints], Ints] = regroup_order
    decode_slots: Callable[[Ints, Ints, Ints, int], Ints] = slot_mapping
    padding_slots: Callable[[Ints, int, KvCache], Ints] = padding_slots
    rms_norm: Callable[[Floats, Floats, float], Floats] = rms_norm
    gated_mlp: Callable[[Floats, Floats, Floats], Floats] = gated_mlp
    write_paths: WritePaths = field(default_factory=WritePaths)
    attention: Callable[..., Floats] = paged_attention
    prefill_window_attention: Callable[..., Floats] = window_attention
    decode_window_attention: Callable[..., Floats] = window_attention
    quantiser: Callable[[Layer, KvFormat], Quantiser] = quantiser
    state_after_prefill: Callable[[Floats, int], Floats] = state_after_prefill
    input_batch: type[InputBatch] = InputBatch
    kv_mover: type[KvMover] = KvMover
    first_draft_slots: Callable[[Ints, list[Piece], int], Ints] = first_draft_slots
    later_draft_owners: Callable[[int, int], Ints] = later_draft_owners
    later_draft_index: Callable[[Ints, Ints], Ints] = later_draft_index
    resample_stream: Stream = Stream.RESAMPLE
