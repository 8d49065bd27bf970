"""One forward pass of a packed batch through decoder layers on a paged cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from sim.core.evidence import EvidenceObserver, Forward, ForwardId, Piece, fingerprints, meant_slots, misreads
from sim.executors.parts import NumericParts
from sim.models.weights import Layer, Model
from sim_kernels.arrays import Floats, Ints
from sim_kernels.cache_write import slot_mapping
from sim_kernels.dense import gated_mlp, rms_norm
from sim_kernels.device import KvCache
from sim_kernels.rope import rope_tables


def block_table(pieces: list[Piece], block_size: int, spare: int) -> Ints:
    """[pieces, blocks], wide enough to look up `spare` slots past each piece."""
    width = max([max(len(p.table), -(-(p.start + p.rows + spare) // block_size)) for p in pieces])
    table = np.full((len(pieces), width), -1, np.int32)
    for n, piece in enumerate(pieces):
        table[n, : len(piece.table)] = piece.table
    return table


class Layout:
    """The arrays that kernels need for pieces in packed order."""

    def __init__(self, pieces: list[Piece], table: Ints) -> None:
        self.pieces, self.table = pieces, table
        _, starts, self.rows, prefill, _ = zip(*pieces)
        self.prefills = sum(prefill)
        self.firsts = [0, *accumulate(self.rows)]
        self.offsets = np.array(self.firsts, np.int32)
        self.lengths = np.array([start + rows for start, rows in zip(starts, self.rows)], np.int32)
        self.owner = np.arange(len(pieces)).repeat(self.rows)
        self.index = np.arange(self.firsts[-1]) + (self.lengths - self.offsets[1:])[self.owner]

    def rows_in_order(self, order: list[int]) -> list[slice]:
        """Where each piece's rows lie, if the pieces are laid end to end in this order."""
        places = [slice(0)] * len(order)
        first = 0
        for piece in order:
            places[piece] = slice(first, first + self.rows[piece])
            first += self.rows[piece]
        return places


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


def _among_zeros(x: Floats, at: Ints | slice, rows: int) -> Floats:
    spread = np.zeros((rows, *x.shape[1:]), np.float32)
    spread[at] = x
    return spread


class Runner:
    def __init__(
        self, model: Model, parts: NumericParts, replica: int, observer: EvidenceObserver, order: Iterator[int]
    ) -> None:
        self._model, self._parts, self._replica, self._observer, self._order = model, parts, replica, observer, order

    def write_slots(self, layout: Layout, block_size: int) -> Ints:
        """The prefill and decode paths each work out their own."""
        split = layout.firsts[layout.prefills]
        decodes = self._parts.decode_slots(layout.table, layout.owner[split:], layout.index[split:], block_size)
        if not split:
            return decodes
        prefills = slot_mapping(layout.table, layout.owner[:split], layout.index[:split], block_size)
        return np.concatenate([prefills, decodes])

    def forward(self, layers: list[Layer], cache: KvCache, given: Pass) -> tuple[Floats, Floats, ForwardId]:
        """Hidden states and fingerprints of the rows that are not padding, and the name of the pass."""
        model, layout = self._model, given.layout
        rows = len(layout.index)
        cache.hold(int(layout.table.max()) + 1)
        if given.table is not layout.table:
            cache.hold(int(given.table.max()) + 1)
        slots, dropped = cache.writable(given.slots)
        table, stray = cache.readable(given.table, given.lengths)
        x, residual, positions = given.x, given.residual, given.positions
        if padding := len(slots) - rows:
            below = ((0, padding), (0, 0))
            x, residual, positions = np.pad(x, below), np.pad(residual, below), np.pad(positions, below)
        cos, sin = rope_tables(positions, model.inv_freq, model.rope_axes)
        groups = self._parts.write_paths.plan(layout.rows, layout.prefills, cos, sin, slots)
        # Of a draft's rows, only each request's last is ever used. The others just fill its cache.
        queried = layout.offsets[1:] - 1 if given.depth else slice(rows)
        offsets = np.arange(len(layout.offsets), dtype=np.int32) if given.depth else layout.offsets
        lengths = {"cu_seqlens_q": offsets, "seq_lens": given.lengths, "block_table": table}
        meant = meant_slots(layout.pieces, cache.block_size)
        written = cache.locate(meant)
        seen, taps = [given.embedded, x, np.concatenate([cos, sin], 1)], []
        for layer, kv in zip(layers, cache.data):
            k_cache, v_cache = kv[0], kv[1]
            normed = rms_norm(x, layer.attention_norm, model.eps)
            qkv = self._project(layer, normed)
            rotated = [path(qkv, group, k_cache, v_cache) for path, group in groups]
            q = np.concatenate(rotated) if len(rotated) > 1 else rotated[0]
            mixed = self._parts.attention(q[queried], k_cache, v_cache, **lengths, scale=model.head_dim**-0.5)
            x = residual[queried] + mixed.reshape(len(mixed), -1) @ layer.out
            x += gated_mlp(rms_norm(x, layer.mlp_norm, model.eps), layer.gate_up, layer.down)
            if len(x) < len(q):
                mixed, x = _among_zeros(mixed, queried, len(q)), _among_zeros(x, queried, len(q))
            # The cache is read back where the rows were meant to go, so a write that went astray shows here.
            taps.append(fingerprints([*seen, normed, qkv, q, kv[written], mixed, x], rows))
            residual, seen = x, []
        name = (next(self._order), self._replica, given.step, given.depth)
        misread = misreads(layout.pieces, given.table, given.lengths, cache.block_size)
        evidence = Forward(*name, layout.pieces, meant, given.slots, dropped, stray, cache.blocks, misread)
        self._observer.on_forward(evidence)
        return x[:rows], np.concatenate(taps, 1), ForwardId(*name)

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
