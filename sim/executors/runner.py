"""One forward pass of a packed batch through decoder layers on a paged cache."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sim.core.evidence import EvidenceObserver, Forward, ForwardId, fingerprints, meant_slots, misreads
from sim.executors.layout import Layout, Pass, Recurrence
from sim.executors.parts import NumericParts
from sim.executors.window_cache import WindowCache
from sim.models.weights import Layer, Model, RecurrentLayer
from sim_kernels.arrays import Floats, Ints
from sim_kernels.cache_write import NO_SLOT, Group, WritePath, slot_mapping
from sim_kernels.dense import rms_norm, silu
from sim_kernels.device import KvCache
from sim_kernels.recurrence import sigmoid
from sim_kernels.rope import RopeCache


class _Access(NamedTuple):
    """How the attention layers of one kind reach their cache in a forward."""

    caches: Iterator[Floats]  # of each layer in turn
    groups: list[tuple[WritePath, Group]]
    written: tuple[slice, Ints, slice, Ints]  # where the rows were meant to go
    attend: Callable[..., Floats]  # takes q, the caches and a scale


def _among_zeros(x: Floats, at: Ints | slice, rows: int) -> Floats:
    spread = np.zeros((rows, *x.shape[1:]), x.dtype)
    spread[at] = x
    return spread


class Runner:
    def __init__(
        self, model: Model, parts: NumericParts, replica: int, observer: EvidenceObserver, order: Iterator[int]
    ) -> None:
        self._model, self._parts, self._replica, self._observer, self._order = model, parts, replica, observer, order
        self._rope = RopeCache(model.inv_freq, model.rope_axes)

    def write_slots(self, layout: Layout, block_size: int) -> Ints:
        """The prefill and decode paths each work out their own."""
        split = layout.firsts[layout.prefills]
        decodes = self._parts.decode_slots(layout.table, layout.owner[split:], layout.index[split:], block_size)
        if not split:
            return decodes
        prefills = slot_mapping(layout.table, layout.owner[:split], layout.index[:split], block_size)
        return np.concatenate([prefills, decodes])

    def forward(
        self, layers: Sequence[Layer | RecurrentLayer], cache: KvCache, given: Pass
    ) -> tuple[Floats, Floats, ForwardId]:
        """Hidden states and fingerprints of the rows that are not padding, and the name of the pass."""
        layout = given.layout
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
        cos, sin = self._rope.tables(positions)
        groups = self._parts.write_paths.plan(layout.rows, layout.prefills, cos, sin, slots)
        # Of a draft's rows, only each request's last is ever used. The others just fill its cache.
        queried = layout.offsets[1:] - 1 if given.depth else slice(rows)
        offsets = np.arange(len(layout.offsets), dtype=np.int32) if given.depth else layout.offsets
        attend = functools.partial(
            self._parts.attention, cu_seqlens_q=offsets, seq_lens=given.lengths, block_table=table
        )
        meant = meant_slots(layout.pieces, cache.block_size)
        full = _Access(iter(cache.data), groups, cache.locate(meant), attend)
        windowed = self._window_access(given.window, layout, cos, sin) if given.window else full
        seen, taps = [given.embedded, x, np.concatenate([cos, sin], 1)], []
        recurrent_layers = 0
        for layer in layers:
            if isinstance(layer, RecurrentLayer):
                assert given.recurrence
                mixed, outputs = self._recur(recurrent_layers, layer, x[:rows], given.recurrence)
                recurrent_layers += 1
            else:
                mixed, outputs = self._attend(layer, x, queried, windowed if layer.window else full)
            x = residual[queried] + mixed.reshape(len(mixed), -1).dot(layer.out)
            x += self._parts.gated_mlp(self._norm(x, layer.mlp_norm), layer.gate_up, layer.down)
            if len(x) < len(slots):
                mixed, x = _among_zeros(mixed, queried, len(slots)), _among_zeros(x, queried, len(slots))
            taps.append(fingerprints([*seen, *outputs, mixed, x], rows))
            residual, seen = x, []
        name = (next(self._order), self._replica, given.step, given.depth)
        misread = misreads(layout.pieces, given.table, given.lengths, cache.block_size)
        evidence = Forward(
            *name, layout.pieces, meant, given.slots, dropped, stray, cache.blocks, misread, given.prelude
        )
        self._observer.on_forward(evidence)
        return x[:rows], np.concatenate(taps, 1), ForwardId(*name)

    def _attend(self, layer: Layer, x: Floats, queried: Ints | slice, access: _Access) -> tuple[Floats, list[Floats]]:
        """Attention's output for the queried rows, and the outputs of the kernels before it."""
        model = self._model
        kv = next(access.caches)
        k_cache, v_cache = kv[0], kv[1]
        groups = access.groups
        if model.kv_format:
            quantiser = self._parts.quantiser(layer, model.kv_format)
            groups = [(path, group._replace(quantiser=quantiser)) for path, group in groups]
        normed = self._norm(x, layer.attention_norm)
        qkv = self._project(layer, normed)
        rotated = [path(qkv, group, k_cache, v_cache) for path, group in groups]
        q = np.concatenate(rotated) if len(rotated) > 1 else rotated[0]
        mixed = access.attend(q[queried], k_cache, v_cache, scale=layer.k_scale * model.head_dim**-0.5)
        if model.kv_format:
            mixed = mixed * layer.v_scale
        # The cache is read back where the rows were meant to go, so a write that went astray shows here.
        return mixed, [normed, qkv, q, kv[access.written]]

    def _window_access(self, window: WindowCache, layout: Layout, cos: Floats, sin: Floats) -> _Access:
        """The kernels see only the blocks in each window. As in FlashInfer, prefills and decodes have a call each."""
        cache = window.cache
        table, skipped = window.tables(layout.pieces)
        lengths = (layout.lengths - skipped).astype(np.int32)
        meant = slot_mapping(table, layout.owner, layout.index - skipped[layout.owner], cache.block_size)
        slots, _ = cache.writable(np.concatenate([meant, np.full(len(cos) - len(meant), NO_SLOT)]))
        table, _ = cache.readable(table, lengths)
        paths = (
            (self._parts.prefill_window_attention, 0, layout.prefills),
            (self._parts.decode_window_attention, layout.prefills, len(layout.pieces)),
        )

        def attend(q: Floats, k_cache: Floats, v_cache: Floats, scale: float) -> Floats:
            outputs = []
            for kernel, first, end in paths:
                if first < end:
                    offsets = layout.offsets[first : end + 1]
                    own = {"cu_seqlens_q": offsets - offsets[0], "seq_lens": lengths[first:end]}
                    rows = q[offsets[0] : offsets[-1]]
                    own["block_table"] = table[first:end]
                    outputs.append(kernel(rows, k_cache, v_cache, **own, scale=scale, window=window.tokens))
            return np.concatenate(outputs)

        groups = self._parts.write_paths.plan(layout.rows, layout.prefills, cos, sin, slots)
        return _Access(iter(cache.data), groups, cache.locate(meant), attend)

    def _recur(self, number: int, layer: RecurrentLayer, x: Floats, given: Recurrence) -> tuple[Floats, list[Floats]]:
        """The output of the recurrent layer of that number, and the outputs of the kernels before it."""
        normed = self._norm(x, layer.input_norm)
        projected = normed @ layer.value_keep_gate
        value, keep, gate = np.split(projected, 3, 1)
        keep = sigmoid(keep + layer.keep_bias)
        before, after = given.states.run(number, layer, keep, value, given.members, given.dummies)
        return after * silu(gate), [normed, projected, before]

    def _project(self, layer: Layer, x: Floats) -> Floats:
        qkv: Floats = x.dot(layer.qkv)
        if layer.qkv_bias is not None:
            qkv += layer.qkv_bias
        qkv = qkv.reshape(len(x), -1, self._model.head_dim)
        if layer.qk_norm is not None:
            heads = len(layer.qk_norm)
            qkv[:, :heads] = rms_norm(qkv[:, :heads], layer.qk_norm, self._model.eps)
        return qkv

    def logits(self, hidden: Floats) -> Floats:
        logits: Floats = self._norm(hidden, self._model.final_norm).dot(self._model.head)
        return logits

    def _norm(self, x: Floats, weight: Floats) -> Floats:
        return self._parts.rms_norm(x, weight, self._model.eps)
