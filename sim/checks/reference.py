"""The dense reference: one request at a time, with no pages, no batch and no cache.

It shares weights with the engine, and none of its attention, RoPE, position, recurrence, rounding or cache code.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.core.evidence import fingerprints
from sim.models import corpus
from sim.models.weights import Layer, Model, RecurrentLayer
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Floats, Ints

_ROWS = 64  # queries at a time, which bounds memory
_MLP_ROWS = 256  # few enough to stay in the processor's cache
Attend = Callable[[Floats, Floats, Floats], Floats]

# The numbers from 0 up that each format of a KV cache has. e4m3's last code is NaN.
_E4M3 = [m / 512 for m in range(8)] + [(8 + m) * 2.0 ** (e - 10) for e in range(1, 16) for m in range(8)][:-1]
_NUMBERS = {"fp8": np.array(_E4M3), "int8": np.arange(128.0)}


class Activations(NamedTuple):
    hidden: Floats
    taps: Floats | None  # [rows, taps, 2], in the order of `tap_names`


def _positions(spec: RequestSpec, length: int) -> Ints:
    runs: list[Ints] = []
    upcoming = 0
    for start, tokens, columns, _ in [*spec.images, (length, 0, 1, 0)]:
        stop = upcoming + start - sum(map(len, runs))
        cells = [(stop, stop + cell // columns, stop + cell % columns) for cell in range(tokens)]
        runs += [np.column_stack([np.arange(upcoming, stop)] * 3), np.array(cells, np.int64).reshape(-1, 3)]
        upcoming = max(map(max, cells), default=0) + 1
    return np.vstack(runs)


def _swish(x: Floats) -> Floats:
    result: Floats = np.exp(-x)
    result += 1
    return np.divide(x, result, out=result)


def _turned(heads: Floats, turn: NDArray[np.complex64]) -> Floats:
    """RoPE. A head's two halves are the real and imaginary parts of numbers that `turn` [rows, half] multiplies."""
    half = turn.shape[1]
    numbers = np.empty((*heads.shape[:2], half), np.result_type(heads, turn))
    numbers.real, numbers.imag = heads[..., :half], heads[..., half:]
    numbers *= turn[:, None]
    turned = np.empty(heads.shape, heads.dtype)
    turned[..., :half], turned[..., half:] = numbers.real, numbers.imag
    return turned


def _causal(q: Floats, k: Floats, v: Floats, at: Ints) -> Floats:
    """q [rows, q_heads, head_dim] holds the queries at rising indices `at` of k and v [tokens, kv_heads, head_dim]."""
    group = q.shape[1] // k.shape[1]
    out = np.empty(q.shape, q.dtype)
    for kv_head in range(k.shape[1]):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        queries = q[:, heads].reshape(-1, q.shape[2])
        mixed = _one_head(queries, k[:, kv_head].T.copy(), v[:, kv_head].copy(), at.repeat(group))
        out[:, heads] = mixed.reshape(len(q), group, -1)
    return out


def _one_head(queries: Floats, keys: Floats, values: Floats, at: Ints, careful: bool = False) -> Floats:
    """keys are [head_dim, tokens]. Only if `careful` is each query's largest score subtracted before exp."""
    indices = np.arange(len(values))
    ones = np.ones(len(values), np.float32)
    out = np.empty(queries.shape, queries.dtype)
    totals = np.empty(len(queries), queries.dtype)
    for start in range(0, len(queries), _ROWS):
        rows = slice(start, start + _ROWS)
        own = at[rows]
        first, end = int(own[0]), int(own[-1]) + 1
        weights = queries[rows] @ keys[:, :end]
        is_future = indices[first:end] > own[:, None]
        if careful:
            np.copyto(weights[:, first:], -np.inf, where=is_future)
            np.maximum(weights - weights.max(1, keepdims=True), -70, out=weights)
        np.exp(weights, out=weights)
        np.copyto(weights[:, first:], 0, where=is_future)
        out[rows] = weights.dot(values[:end])
        totals[rows] = weights.dot(ones[:end])
    if not careful and not np.abs(np.log(totals)).max() < 55:  # exp overflowed, or came close to underflow
        return _one_head(queries, keys, values, at, careful=True)
    out /= totals[:, None]
    return out


def _windowed(q: Floats, k: Floats, v: Floats, window: int) -> Floats:
    """Every row has a query. It looks back one distance at a time."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    distances = range(min(window, len(q)))
    scores = np.full((len(distances), *q.shape[:2]), -np.inf, q.dtype)
    for back in distances:
        scores[back, back:] = (q[back:] * k[: len(k) - back]).sum(-1)
    weights = np.exp(scores - scores.max(0))
    out = np.zeros_like(q)
    for back in distances:
        out[back:] += weights[back, back:, :, None] * v[: len(v) - back]
    out /= weights.sum(0)[..., None]
    return out


def _states(keep: Floats, value: Floats) -> Floats:
    """The recurrence for the whole text at once. Each round doubles how far back a row's sum reaches."""
    state, keep = (1 - keep) * value, keep.copy()
    for bits in range((len(state) - 1).bit_length()):
        back = 1 << bits
        state[back:] += keep[back:] * state[:-back]
        keep[back:] *= keep[:-back].copy()
    return state


def _nearest(x: Floats, numbers: Floats) -> Floats:
    result: Floats = np.sign(x) * numbers[np.searchsorted((numbers[1:] + numbers[:-1]) / 2, np.abs(x))]
    return result


def ngram_continuation(text: str, longest: int) -> str:
    """What follows the first earlier occurrence of the longest suffix that has one. A character is a token."""
    for size in range(min(longest, len(text)), 0, -1):
        if (found := text.find(text[-size:], 0, len(text) - 1)) >= 0:
            return text[found + size :]
    return ""


class DenseReference:
    """Teacher-forced on one request's `tokens`."""

    def __init__(self, model: Model, spec: RequestSpec, tokens: Ints, spare: int, tapped: bool) -> None:
        self._model, self._spec, self._tokens, self._tapped = model, spec, tokens, tapped
        angles = _positions(spec, len(tokens) + spare)[:, model.rope_axes] * model.inv_freq
        self._turns = np.exp(1j * angles).astype(np.complex64, order="C")
        self._draft_kv: list[tuple[Floats, Floats]] = []  # by depth

    def _norm(self, x: Floats, weight: Floats) -> Floats:
        mean_square = np.einsum("...i,...i", x, x) / x.shape[-1]
        result: Floats = x * ((mean_square + self._model.eps) ** -0.5)[..., None]
        result *= weight
        return result

    def logits(self, hidden: Floats) -> Floats:
        return self._norm(hidden, self._model.final_norm) @ self._model.head

    def base(self) -> Activations:
        """Every token but the last, which was emitted and never fed back."""
        x = self._model.embedding[self._tokens[:-1]]
        for image in self._spec.images:
            tower = self._model.tower
            assert tower is not None
            cells = _swish(corpus.pixels(image.digest, image.tokens) @ tower.patch)
            x[image.start : image.end] = _swish(cells + cells.mean(0) @ tower.pool) @ tower.out
        at = np.arange(len(x))
        return self._run(self._model.layers, x, x, at, lambda q, k, v: _causal(q, k, v, at), slice(None))

    def first_draft(self, base_hidden: Floats, anchors: Ints) -> Activations:
        """Rounds propose from their `anchors`. Other rows bear on drafts by their keys and values alone."""
        at = np.arange(len(base_hidden))
        wanted = at if self._tapped else np.unique(anchors)

        def attend(q: Floats, k: Floats, v: Floats) -> Floats:
            self._draft_kv = [(k, v)]
            return _causal(q, k, v, wanted)

        trace = self._draft(self._tokens[1:], base_hidden, at, attend, wanted)
        hidden = np.zeros_like(base_hidden)
        hidden[wanted] = trace.hidden
        return Activations(hidden, trace.taps)

    def later_draft(self, anchors: Ints, proposals: Ints, hidden: Floats) -> Activations:
        """The next depth of every round at once. A round sees the text up to its anchor, then its own drafts."""

        def attend(q: Floats, k: Floats, v: Floats) -> Floats:
            self._draft_kv.append((k, v))
            q = q.swapaxes(0, 1)
            group = len(q) // k.shape[1]
            (text_k, text_v), *chain = [[x.swapaxes(0, 1).repeat(group, 0) for x in kv] for kv in self._draft_kv]
            out = np.empty_like(q)
            for start in range(0, len(anchors), _ROWS):
                at = slice(start, start + _ROWS)
                beyond = np.arange(text_k.shape[1]) > anchors[at, None]
                text = np.where(beyond, -np.inf, q[:, at] @ text_k.swapaxes(1, 2))
                own = np.stack([(q[:, at] * keys[:, at]).sum(-1) for keys, _ in chain], -1)
                top = np.maximum(text.max(-1), own.max(-1))[..., None]
                text, own = np.exp(text - top), np.exp(own - top)
                mixed = text @ text_v + sum(own[..., n, None] * values[:, at] for n, (_, values) in enumerate(chain))
                out[:, at] = mixed / (text.sum(-1) + own.sum(-1))[..., None]
            return out.swapaxes(0, 1)

        return self._draft(proposals, hidden, anchors + len(self._draft_kv), attend, slice(None))

    def _draft(self, tokens: Ints, hidden: Floats, at: Ints, attend: Attend, wanted: Ints | slice) -> Activations:
        head, embedded = self._model.draft, self._model.embedding[tokens]
        assert head is not None
        x = np.hstack([self._norm(embedded, head.embedding_norm), self._norm(hidden, head.hidden_norm)]) @ head.join
        return self._run([head.layer], x, embedded, at, attend, wanted)

    def _run(
        self,
        layers: Sequence[Layer | RecurrentLayer],
        x: Floats,
        residual: Floats,
        at: Ints,
        attend: Attend,
        wanted: Ints | slice,
    ) -> Activations:
        """A single layer may be asked for the output of some rows only."""
        turn = self._turns[at]
        taps: list[Floats] = []

        def tap(*arrays: Floats) -> None:
            if self._tapped:
                taps.append(fingerprints(list(arrays), len(at)))

        tap(x, x, np.hstack([turn.real, turn.imag]))
        for layer in layers:
            if isinstance(layer, RecurrentLayer):
                mixed, outputs = self._recurrence(layer, x)
            else:
                mixed, outputs = self._attention(layer, x, turn, attend, wanted)
            x = residual = residual[wanted] + mixed.reshape(len(mixed), -1) @ layer.out
            gate, up = np.split(layer.gate_up, 2, 1)
            for start in range(0, len(x), _MLP_ROWS):
                rows = self._norm(x[start : start + _MLP_ROWS], layer.mlp_norm)
                x[start : start + _MLP_ROWS] += (_swish(rows @ gate) * (rows @ up)) @ layer.down
            tap(*outputs, mixed, x)
        return Activations(x, np.hstack(taps) if taps else None)

    def _attention(
        self, layer: Layer, x: Floats, turn: NDArray[np.complex64], attend: Attend, wanted: Ints | slice
    ) -> tuple[Floats, list[Floats]]:
        model = self._model
        normed = self._norm(x, layer.attention_norm)
        qkv = normed @ layer.qkv if layer.qkv_bias is None else normed @ layer.qkv + layer.qkv_bias
        qkv = qkv.reshape(len(x), -1, model.head_dim)
        qk, v = np.split(qkv, [-model.kv_heads(layer)], 1)
        if layer.qk_norm is not None:
            qk[:] = self._norm(qk, layer.qk_norm)
        q, k = np.split(_turned(qk, turn), [-model.kv_heads(layer)], 1)
        stored = k, v
        if model.kv_format:
            stored = (
                _nearest(k / layer.k_scale, _NUMBERS[model.kv_format]),
                _nearest(v / layer.v_scale, _NUMBERS[model.kv_format]),
            )
            k, v = stored[0] * layer.k_scale, stored[1] * layer.v_scale
        scaled = q[wanted] / model.head_dim**0.5
        mixed = _windowed(scaled, k, v, layer.window) if layer.window else attend(scaled, k, v)
        return mixed, [normed, qkv, q, np.hstack(stored)] if self._tapped else []

    def _recurrence(self, layer: RecurrentLayer, x: Floats) -> tuple[Floats, list[Floats]]:
        normed = self._norm(x, layer.input_norm)
        projected = normed @ layer.value_keep_gate
        value, keep, gate = np.split(projected, 3, 1)
        states = _states(0.5 + 0.5 * np.tanh((keep + layer.keep_bias) / 2), value)
        return states * _swish(gate), [normed, projected, np.vstack([0 * states[:1], states[:-1]])]
