"""The dense reference: one request at a time, with no pages, no batch and no cache.

It shares weights with the engine, and none of its attention, RoPE, position or cache code.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sim.executors.evidence import fingerprint
from sim.models import corpus
from sim.models.weights import Layer, Model
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Floats, Ints

_ROWS = 96  # queries at a time, which bounds memory
Attend = Callable[[Floats, Floats, Floats], Floats]


class Trace(NamedTuple):
    hidden: Floats
    taps: Floats | None  # [rows, taps, 2], in the order of `tap_names`


def _positions(spec: RequestSpec, length: int) -> Ints:
    triples: list[tuple[int, int, int]] = []
    upcoming = 0
    for start, tokens, columns, _ in [*spec.images, (length, 0, 1, 0)]:
        text = range(upcoming, upcoming + start - len(triples))
        cells = [(text.stop, text.stop + cell // columns, text.stop + cell % columns) for cell in range(tokens)]
        triples += [*zip(text, text, text), *cells]
        upcoming = max(map(max, cells), default=0) + 1
    return np.array(triples)


def _swish(x: Floats) -> Floats:
    result: Floats = x / (1 + np.exp(np.minimum(-x, 80)))
    return result


def _causal(q: Floats, k: Floats, v: Floats, first: int = 0) -> Floats:
    """q is [q_heads, rows, head_dim]; k and v are [kv_heads, rows, head_dim]. Rows before `first` are left 0."""
    out, ones = np.zeros_like(q), np.ones(q.shape[1], np.float32)
    floor = -70 * ones  # keeps exp from underflowing, which is slow
    hidden_from = np.triu(np.full((_ROWS, _ROWS), -np.inf, np.float32), 1)
    for head, queries in enumerate(q):
        keys, values = k[head * len(k) // len(q)].T.copy(), v[head * len(k) // len(q)]
        for start in range(first, len(queries), _ROWS):
            end = min(start + _ROWS, len(queries))
            weights = queries[start:end] @ keys[:, :end]
            weights[:, start:] += hidden_from[: end - start, : end - start]
            weights -= weights.max(1)[:, None]
            np.exp(np.maximum(weights, floor[:end], out=weights), out=weights)
            out[head, start:end] = weights @ values[:end] / (weights @ ones[:end])[:, None]
    return out


class DenseReference:
    """Teacher-forced on one request's `tokens`."""

    def __init__(self, model: Model, spec: RequestSpec, tokens: Ints, spare: int, tapped: bool) -> None:
        self._model, self._spec, self._tokens, self._tapped = model, spec, tokens, tapped
        self._positions = _positions(spec, len(tokens) + spare)
        self._draft_kv: list[tuple[Floats, Floats]] = []  # by depth

    def _norm(self, x: Floats, weight: Floats) -> Floats:
        result: Floats = weight * x * (np.mean(x * x, -1, keepdims=True) + self._model.eps) ** -0.5
        return result

    def logits(self, hidden: Floats) -> Floats:
        return self._norm(hidden, self._model.final_norm) @ self._model.head

    def base(self) -> Trace:
        """Every token but the last, which was emitted and never fed back."""
        x = self._model.embedding[self._tokens[:-1]]
        for image in self._spec.images:
            tower = self._model.tower
            assert tower is not None
            cells = _swish(corpus.pixels(image.digest, image.tokens) @ tower.patch)
            x[image.start : image.end] = _swish(cells + cells.mean(0) @ tower.pool) @ tower.out
        return self._run(self._model.layers, x, x, np.arange(len(x)), _causal)

    def first_draft(self, base_hidden: Floats) -> Trace:
        def attend(q: Floats, k: Floats, v: Floats) -> Floats:
            self._draft_kv = [(k, v)]
            # Within the prompt, only its keys and values bear on any draft.
            return _causal(q, k, v, 0 if self._tapped else self._spec.input_len - 1)

        return self._draft(self._tokens[1:], base_hidden, np.arange(len(base_hidden)), attend)

    def later_draft(self, anchors: Ints, proposals: Ints, hidden: Floats) -> Trace:
        """The next depth of every round at once. A round sees the text up to its anchor, then its own drafts."""

        def attend(q: Floats, k: Floats, v: Floats) -> Floats:
            self._draft_kv.append((k, v))
            (text_k, text_v), *chain = [[x.repeat(len(q) // len(k), 0) for x in kv] for kv in self._draft_kv]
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
            return out

        return self._draft(proposals, hidden, anchors + len(self._draft_kv), attend)

    def _draft(self, tokens: Ints, hidden: Floats, at: Ints, attend: Attend) -> Trace:
        head, embedded = self._model.draft, self._model.embedding[tokens]
        assert head is not None
        x = np.hstack([self._norm(embedded, head.embedding_norm), self._norm(hidden, head.hidden_norm)]) @ head.join
        return self._run([head.layer], x, embedded, at, attend)

    def _run(self, layers: list[Layer], x: Floats, residual: Floats, at: Ints, attend: Attend) -> Trace:
        model, half = self._model, self._model.head_dim // 2
        turn = np.exp(1j * self._positions[at][:, model.rope_axes] * model.inv_freq).astype(np.complex64)
        taps: list[Floats] = []

        def tap(*arrays: Floats) -> None:
            if self._tapped:
                taps.extend(map(fingerprint, arrays))

        tap(x, x, np.hstack([turn.real, turn.imag]))
        for layer in layers:
            normed = self._norm(x, layer.attention_norm)
            qkv = normed @ layer.qkv + (0 if layer.qkv_bias is None else layer.qkv_bias)
            qkv = qkv.reshape(len(x), -1, model.head_dim)
            qk, v = np.split(qkv, [model.q_heads + model.kv_heads], 1)
            if layer.qk_norm is not None:
                qk[:] = self._norm(qk, layer.qk_norm)
            turned = (qk[..., :half] + 1j * qk[..., half:]) * turn[:, None]
            q, k = np.split(np.concatenate([turned.real, turned.imag], -1), [model.q_heads], 1)
            by_head = [np.ascontiguousarray(part.swapaxes(0, 1)) for part in (q / model.head_dim**0.5, k, v)]
            mixed = attend(*by_head).swapaxes(0, 1).reshape(len(x), -1)
            x = residual + mixed @ layer.out
            gate, up = np.split(self._norm(x, layer.mlp_norm) @ layer.gate_up, 2, 1)
            x = residual = x + (_swish(gate) * up) @ layer.down
            tap(normed, qkv, q, np.hstack([k, v]), mixed, x)
        return Trace(x, np.stack(taps, 1) if taps else None)
