"""One forward pass of a packed batch through decoder layers on a paged cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sim.executors.evidence import INPUT_KERNELS, LAYER_KERNELS, Forward, Piece, Witness, fingerprint
from sim.executors.parts import NumericParts
from sim.models.weights import Layer, Model
from sim_kernels.arrays import Floats, Ints, cumulative, ragged_range
from sim_kernels.cache_write import slot_mapping
from sim_kernels.dense import gated_mlp, rms_norm
from sim_kernels.device import KvCache
from sim_kernels.rope import rope_tables


class Layout:
    """The arrays that kernels need for pieces in packed order."""

    def __init__(self, pieces: list[Piece], block_size: int) -> None:
        self.pieces = pieces
        self.prefills = sum(piece.prefill for piece in pieces)
        self.starts, self.rows = np.array([(piece.start, piece.rows) for piece in pieces], np.int32).T
        self.offsets = cumulative(self.rows)
        width = max(max(len(p.table), -(-(p.start + p.rows) // block_size)) for p in pieces)
        self.table = np.full((len(pieces), width), -1, np.int32)
        for row, piece in zip(self.table, pieces):
            row[: len(piece.table)] = piece.table
        self.owner = np.arange(len(pieces)).repeat(self.rows)
        self.index = ragged_range(self.starts, self.rows)
        self.slots = slot_mapping(self.table, self.owner, self.index, block_size)

    def queried(self, draft: bool) -> tuple[Ints | slice, Ints]:
        """The rows that attend, and their offsets. Of a draft's prefill, only the last row's output is ever used."""
        if not draft or not self.prefills:
            return slice(None), self.offsets
        rows = np.where(np.arange(len(self.rows)) < self.prefills, 1, self.rows)
        return ragged_range(self.offsets[1:] - rows, rows), cumulative(rows)


@dataclass
class Pass:
    """What a forward is given. `table`, `lengths` and `slots` are what its kernels will use."""

    step: int
    depth: int
    layout: Layout
    x: Floats  # [rows, hidden]
    residual: Floats
    positions: Ints
    table: Ints
    lengths: Ints
    slots: Ints
    embedded: Floats  # `x` as it was before regrouping, for the evidence


class Runner:
    def __init__(self, model: Model, parts: NumericParts, replica: int, witness: Witness, order: Iterator[int]) -> None:
        self._model, self._parts, self._replica, self._witness, self._order = (model, parts, replica, witness, order)

    def write_slots(self, layout: Layout, block_size: int) -> Ints:
        """The prefill and decode paths each work out their own."""
        split = layout.offsets[layout.prefills]
        decodes = self._parts.decode_slots(layout.table, layout.owner[split:], layout.index[split:], block_size)
        return np.concatenate([layout.slots[:split], decodes])

    def forward(self, layers: list[Layer], cache: KvCache, given: Pass) -> tuple[Floats, Floats, Forward]:
        """Hidden states and fingerprints of the rows that are not padding, and the record of the pass."""
        model, layout = self._model, given.layout
        rows = len(layout.index)
        cache.hold(int(layout.table.max()) + 1)
        slots, dropped = cache.writable(given.slots)
        table, outside = cache.readable(given.table, given.lengths)
        x, residual, positions = given.x, given.residual, given.positions
        if padding := len(slots) - rows:
            below = ((0, padding), (0, 0))
            x, residual, positions = np.pad(x, below), np.pad(residual, below), np.pad(positions, below)
        cos, sin = rope_tables(positions, model.inv_freq, model.rope_axes)
        groups = self._parts.write_paths.plan(layout.rows, layout.prefills, cos, sin, slots)
        queried, offsets = layout.queried(draft=given.depth > 0)
        lengths = {"cu_seqlens_q": offsets, "seq_lens": given.lengths, "block_table": table}
        taps = [fingerprint(array[:rows]) for array in (given.embedded, x, np.concatenate([cos, sin], 1))]
        for layer, (k_cache, v_cache) in zip(layers, cache.data):
            normed = rms_norm(x, layer.attention_norm, model.eps)
            qkv = self._project(layer, normed)
            q = np.concatenate([path(qkv, group, k_cache, v_cache) for path, group in groups])[:rows]
            mixed = np.zeros_like(q)
            mixed[queried] = self._parts.attention(q[queried], k_cache, v_cache, **lengths, scale=model.head_dim**-0.5)
            x = residual.copy()
            x[:rows] += mixed.reshape(rows, -1) @ layer.out
            x += gated_mlp(rms_norm(x, layer.mlp_norm, model.eps), layer.gate_up, layer.down)
            residual = x
            taps += [fingerprint(array[:rows]) for array in (normed, qkv, q, q, mixed, x)]
        stacked = np.concatenate(taps, 1).reshape(rows, -1, 2)
        # The cache is read back where the rows were meant to go, so a write that went astray shows here.
        written = fingerprint(cache.peek(layout.slots).reshape(rows * len(layers), -1)).reshape(rows, -1, 2)
        stacked[:, len(INPUT_KERNELS) + LAYER_KERNELS.index("cache_write") :: len(LAYER_KERNELS)] = written
        stray = list(zip(outside.nonzero()[0].tolist(), given.table[outside].tolist()))
        record = Forward(
            next(self._order),
            self._replica,
            given.step,
            "draft" if given.depth else "base",
            given.depth,
            layout.pieces,
            layout.slots,
            given.slots,
            dropped.nonzero()[0].tolist(),
            stray,
            cache.blocks,
        )
        self._witness.forward(record)
        return x[:rows], stacked, record

    def _project(self, layer: Layer, x: Floats) -> Floats:
        qkv = x @ layer.qkv
        if layer.qkv_bias is not None:
            qkv += layer.qkv_bias
        qkv = qkv.reshape(len(x), -1, self._model.head_dim)
        if layer.qk_norm is not None:
            heads = len(layer.qk_norm)
            qkv[:, :heads] = rms_norm(qkv[:, :heads], layer.qk_norm, self._model.eps)
        return qkv

    def logits(self, hidden: Floats) -> Floats:
        return rms_norm(hidden, self._model.final_norm, self._model.eps) @ self._model.head
