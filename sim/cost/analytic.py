"""Step time from a model's shape and a card's peaks.

A step is the sum of three parts that are each priced once and remembered (by its tokens, its sampled rows and its
sampling sequences), of attention, and of the vision tower. Times are integer nanoseconds.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.core.protocols import Length
from sim.core.records import Chunk
from sim.cost.attention import AttentionTimes
from sim.cost.deployment import EAGLE3_VOCAB, Deployment, PlacedLayer, Weights, weight_bytes
from sim.cost.hardware import Coefficients
from sim.cost.links import Links
from sim.cost.precision import FLOAT32, Format

# Reading weights and multiplying overlap, but not perfectly. The operator tables follow a 3-norm of the two.
_OVERLAP_NORM = 3
_FLOAT32_SHARE = 1 / 16  # of the 16-bit peak, since float32 products do not use the tensor cores
Times = NDArray[np.float64]
"""Nanoseconds of weights, compute, communication and overhead."""


class Price(NamedTuple):
    total: int
    weights: int
    compute: int
    communication: int
    overhead: int
    draft: int


def times(weights: float = 0, compute: float = 0, communication: float = 0, overhead: float = 0) -> Times:
    return np.array([weights, compute, communication, overhead])


def _price(base: Times, draft: float = 0) -> Price:
    parts = [round(part) for part in (*base.tolist(), float(draft))]
    return Price(sum(parts), *parts)


class AnalyticCost:
    def __init__(
        self, deployment: Deployment, coefficients: Coefficients, padding: Sequence[int], query_tile: int, skew: float
    ) -> None:
        self.deployment = deployment
        self.coefficients = coefficients
        self.model = deployment.model
        self.skew = skew  # how far decode attention moves from the mean context towards the longest
        self._padding = sorted(padding)
        self._links = Links(deployment, coefficients)

        # In bytes and operations a nanosecond.
        card = deployment.hardware
        self._bandwidth = card.bandwidth_gb_s * coefficients.bandwidth_efficiency
        plain_peak = card.tflops * 1e3 * (_FLOAT32_SHARE if deployment.plain == FLOAT32 else 1)
        self._plain_flops = plain_peak * coefficients.compute_efficiency
        self._attention_flops = plain_peak * coefficients.attention_efficiency

        self._attention = AttentionTimes(deployment, coefficients, self._attention_flops, query_tile)
        self.windowed = self._attention.decode_reach.is_limited
        self.draft_attention_share = self._attention.draft_share

        self.by_tokens = functools.cache(self._by_tokens)
        self.by_rows = functools.cache(self._by_rows)
        self.by_seqs = functools.cache(self._by_seqs)
        self.shared_experts_ns = functools.cache(self._shared_experts_ns)

    def notes(self, decoders: int, context: int) -> list[str]:
        """Warnings for a run whose decode steps had up to this many decoders and this long a context."""
        return []

    def _padded(self, tokens: int) -> int:
        return next((size for size in self._padding if size >= tokens), tokens)

    def _by_tokens(self, tokens: int) -> Price:
        tokens = self._padded(tokens)
        base = self.embedding(tokens)
        base += times(communication=self._links.hops_ns(tokens), overhead=1 + self.coefficients.step_us * 1e3)
        for placed, count in self.deployment.layers.items():
            base += count * (self.layer(tokens, placed) + self._collectives(tokens, placed))
        return _price(base, self._draft_layer(tokens) if self.deployment.has_draft_layer else 0)

    def _shared_experts_ns(self, group_tokens: int) -> int:
        """The part of a step that engines with shared experts do together, given the tokens of them all.

        `by_tokens(n)` includes `shared_experts_ns(n * dp)`: it assumes that each engine has as many tokens.
        """
        tokens = group_tokens / self.deployment.dp
        if self._padding and tokens:
            tokens = self._padded(math.ceil(tokens))
        total = 0.0
        for placed, count in self.deployment.layers.items():
            if tokens and (experts := placed.layer.experts):
                total += count * (self.experts(tokens, placed).sum() + self._links.exchange_ns(tokens, experts))
        return round(total)

    def _by_rows(self, rows: int) -> Price:
        return _price(self.head(rows, self.model.vocab) if rows else times())

    def _by_seqs(self, seqs: int) -> Price:
        draft = 0.0
        if seqs and (forwards := self.deployment.draft_forwards):
            vocab = min(self.model.vocab, EAGLE3_VOCAB if self.deployment.draft_method == "eagle3" else math.inf)
            draft = forwards * self.head(seqs, int(vocab)).sum() + (forwards - 1) * self._draft_layer(seqs)
        return _price(times(overhead=seqs * self.coefficients.sequence_us * 1e3), draft)

    def _draft_layer(self, tokens: int) -> float:
        placed = self.deployment.draft_layer
        joined = self._product(self.deployment.draft_input, 1, tokens)
        layer = self.layer(tokens, placed) + self._collectives(tokens, placed) + joined
        return float(layer.sum()) + self.coefficients.draft_us * 1e3

    def _flops(self, format_: Format) -> float:
        peak = self.deployment.hardware.peak_tflops(format_.arithmetic)
        return peak * 1e3 * self.coefficients.compute_8bit_efficiency if peak else self._plain_flops

    def _product(self, weights: Weights, copies: float, rows: float) -> Times:
        """`copies` of the weights are read, and `rows` in all are multiplied by one of them."""
        read = (copies * weight_bytes(weights) / self._bandwidth) ** _OVERLAP_NORM
        compute = sum(2 * params * rows / self._flops(format_) for format_, params in weights) ** _OVERLAP_NORM
        scale = (read + compute) ** (1 / _OVERLAP_NORM - 1)
        return times(read * scale, compute * scale)

    def embedding(self, tokens: int) -> Times:
        return times(compute=8 * tokens * self.model.hidden / self._bandwidth)

    def layer(self, tokens: int, placed: PlacedLayer) -> Times:
        """One layer without attention or collectives."""
        layer, tp = placed.layer, self.deployment.tp
        total = self._product(placed.dense, 1, tokens)
        ffn = layer.mlp.ffn if layer.mlp else 0
        if experts := layer.experts:
            total += self.experts(tokens, placed)
            ffn += experts.active * experts.ffn
        # Norms and residuals are not split among cards; the activation and RoPE are.
        mixed_values = sum(2 * mixer.heads * mixer.head_dim for mixer in layer.mixers)
        values = 3 * layer.blocks * self.model.hidden + (3 * ffn + mixed_values) / tp
        compute_ns = self.deployment.plain.weight_bytes * tokens * values / self._bandwidth
        # A recurrence decays its state, updates it and reads it for each token.
        compute_ns += sum(6 * state.recurrent_values for state in layer.states) * tokens / tp / self._attention_flops
        return total + times(compute=compute_ns, overhead=self.coefficients.layer_us * 1e3 * layer.blocks / 2)

    def experts(self, tokens: float, placed: PlacedLayer) -> Times:
        """The routed experts of one layer, when each engine that shares them has `tokens`."""
        experts = placed.layer.experts
        assert experts is not None
        return self._product(placed.expert, self.experts_read(tokens), experts.active * tokens / self.deployment.tp)

    def experts_read(self, tokens: float) -> float:
        """Experts' worth of weights that the busiest card reads, if tokens choose experts evenly."""
        layout, experts = self.deployment.layout, self.model.experts
        assert experts is not None
        chosen = 1 - (1 - experts.active / experts.count) ** (tokens * layout.expert_ranks / layout.tp)
        held = -(-experts.count // layout.ep)
        imbalance = math.sqrt(math.log(layout.ep) * held * chosen * (1 - chosen))
        return float(min(held, held * chosen + imbalance)) * layout.ep / layout.expert_ranks

    def _collectives(self, tokens: int, placed: PlacedLayer) -> Times:
        total = placed.layer.blocks * self._links.block_ns(tokens)
        if experts := placed.layer.experts:
            total += self._links.exchange_ns(tokens, experts)
        return times(communication=total)

    def head(self, rows: int, vocab: int) -> Times:
        """The output projection, and sampling from its logits."""
        weights = ((self.deployment.plain, vocab * self.model.hidden / self.deployment.tp),)
        return self._product(weights, 1, rows) + times(compute=8 * rows * vocab / self._bandwidth)

    def reach(self, context: Length) -> Length:
        """Keys that a query at `context` reads, averaged over layers. Takes a number or an array."""
        return self._attention.decode_reach.at(context)

    def decode_ns(self, fixed_ns: int, decoders: int, contexts: Sequence[int]) -> list[int]:
        """Durations of steps in which `decoders` read `contexts` keys in all, and nothing else runs."""
        return self._attention.steady_ns(fixed_ns, decoders, contexts)

    def attention_ns(self, decoders: int, rows: int, context: int, prefills: Sequence[Chunk]) -> tuple[int, int]:
        """Attention for decoders, and for prefill chunks."""
        return self._attention.step_ns(decoders, rows, context, prefills)

    def vision_ns(self, image_tokens: Sequence[int]) -> int:
        """One call of the tower on images of these sizes."""
        tower, tp = self.model.vision, self.deployment.tp
        assert tower is not None
        sizes = [tokens * tower.patches_per_token for tokens in image_tokens]
        full, windowed = tower.full_attention_layers, tower.layers - tower.full_attention_layers
        pairs = sum(n * (full * n + windowed * min(n, tower.window_patches)) for n in sizes)
        total = self._product(((self.deployment.plain, tower.params / tp),), 1, sum(sizes)).sum()
        total += 4 * pairs * tower.width / tp / self._attention_flops
        per_layer = self.coefficients.layer_us * 1e3 + 2 * self._links.all_reduce_ns(2 * sum(sizes) * tower.width, tp)
        return 1 + int(total + tower.layers * per_layer)
