"""Step time from a model's shape and a card's peaks.

A step is the sum of three parts that are each priced once and remembered (by its tokens, its sampled rows and its
sampling sequences), of attention, and of the vision tower. Times are integer nanoseconds.
"""

import functools
import math
from collections.abc import Sequence
from math import floor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.core.protocols import Length
from sim.core.records import Chunk
from sim.cost.deployment import EAGLE3_VOCAB, Deployment
from sim.cost.hardware import Coefficients

# Reading weights and multiplying overlap, but not perfectly. The operator tables follow a 3-norm of the two.
_OVERLAP_NORM = 3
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
        self.deployment, self.coefficients, self._padding = deployment, coefficients, sorted(padding)
        model, card, c, tp = deployment.model, deployment.hardware, coefficients, deployment.tp
        self.model = model
        self.skew = skew  # how far decode attention moves from the mean context towards the longest
        self.windowed = model.window_layers > 0

        # In bytes and operations a nanosecond.
        self._bandwidth = card.bandwidth_gb_s * c.bandwidth_efficiency
        self._flops_16 = card.tflops * 1e3 * c.compute_efficiency
        peak_8 = {"fp8": card.tflops_fp8, "int8": card.tflops_int8}.get(deployment.precision.arithmetic)
        self._flops = peak_8 * 1e3 * c.compute_8bit_efficiency if peak_8 else self._flops_16
        self._attention_flops = card.tflops * 1e3 * c.attention_efficiency

        self._draft_forwards = deployment.draft_tokens * deployment.has_draft_layer
        self._decode_layers = model.layers + self._draft_forwards
        self._prefill_layers = model.layers + deployment.has_draft_layer
        self.draft_attention_share = self._draft_forwards / self._decode_layers
        self._query_tile, self._full_rows = query_tile, 1 + deployment.draft_tokens

        # For one query and one key, in one layer. MLA decodes in the latent space and prefills outside it.
        decode_width = prefill_width = 2 * model.head_dim
        if mla := model.latent:
            decode_width = 2 * mla.kv_rank + mla.rope_dim
            prefill_width = mla.nope_dim + mla.rope_dim + mla.value_dim
        ns_per_width = 2 * model.q_heads / tp / self._attention_flops
        self._decode_pair_ns, self._prefill_pair_ns = decode_width * ns_per_width, prefill_width * ns_per_width
        kv_efficiency = c.kv_efficiency if deployment.kv_bytes == 2 else c.kv_8bit_efficiency
        self._kv_read_ns = model.kv_values(tp) * deployment.kv_bytes / (card.bandwidth_gb_s * kv_efficiency)
        self._steady_ns = self._context_ns(self._full_rows, mixed=False)
        self._mixed_ns = self._context_ns(self._full_rows, mixed=True)

        self.by_tokens = functools.cache(self._by_tokens)
        self.by_rows = functools.cache(self._by_rows)
        self.by_seqs = functools.cache(self._by_seqs)

    def notes(self, decoders: int, context: int) -> list[str]:
        """Warnings for a run whose decode steps had up to this many decoders and this long a context."""
        return []

    def _by_tokens(self, tokens: int) -> Price:
        tokens = next((size for size in self._padding if size >= tokens), tokens)
        model = self.model
        base = self.embedding(tokens) + times(overhead=1 + self.coefficients.step_us * 1e3)
        for moe, layers in ((False, model.layers - model.moe_layers), (True, model.moe_layers)):
            if layers:
                base += layers * (self.layer(tokens, moe) + self.collectives(tokens, moe))
        return _price(base, self._draft_layer(tokens) if self._draft_forwards else 0)

    def shared_experts_ns(self, group_tokens: int) -> int:
        """The part of a step that engines with shared experts do together, given the tokens of them all.

        `by_tokens(n)` includes `shared_experts_ns(n * dp)`: it assumes that each engine has as many tokens.
        """
        tokens = -(-group_tokens // self.deployment.dp)
        routed = (
            self.layer(tokens, True).sum()
            - self._product(self.model.dense_params(True, self.deployment.tp), tokens).sum()
        )
        return round(routed * self.model.moe_layers)

    def _by_rows(self, rows: int) -> Price:
        return _price(self.head(rows, self.model.vocab) if rows else times())

    def _by_seqs(self, seqs: int) -> Price:
        draft = 0.0
        if seqs and (forwards := self._draft_forwards):
            vocab = min(self.model.vocab, EAGLE3_VOCAB if self.deployment.draft_method == "eagle3" else math.inf)
            draft = forwards * self.head(seqs, int(vocab)).sum() + (forwards - 1) * self._draft_layer(seqs)
        return _price(times(overhead=seqs * self.coefficients.sequence_us * 1e3), draft)

    def _draft_layer(self, tokens: int) -> float:
        moe = self.deployment.draft_is_moe
        joined = self._product(self.deployment.draft_extra_params, tokens)
        layer = self.layer(tokens, moe) + self.collectives(tokens, moe) + joined
        return float(layer.sum()) + self.coefficients.draft_us * 1e3

    def _roofline(self, read_ns: float, compute_ns: float) -> Times:
        read, compute = read_ns**_OVERLAP_NORM, compute_ns**_OVERLAP_NORM
        scale = (read + compute) ** (1 / _OVERLAP_NORM - 1)
        return times(read * scale, compute * scale)

    def _product(self, params: float, tokens: int) -> Times:
        read_ns = params * self.deployment.precision.weight_bytes / self._bandwidth
        return self._roofline(read_ns, 2 * params * tokens / self._flops)

    def embedding(self, tokens: int) -> Times:
        return times(compute=8 * tokens * self.model.hidden / self._bandwidth)

    def layer(self, tokens: int, moe: bool) -> Times:
        """One layer without attention or collectives."""
        model, tp = self.model, self.deployment.tp
        total, ffn = self._product(model.dense_params(moe, tp), tokens), model.ffn
        if moe and (experts := model.experts):
            expert, ffn = 3 * model.hidden * experts.ffn, experts.shared_ffn + experts.active * experts.ffn
            read_ns = self.experts_read(tokens) * expert * self.deployment.precision.weight_bytes / self._bandwidth
            total += self._roofline(read_ns, 2 * expert * experts.active * tokens / tp / self._flops)
        # Norms and residuals are not split among cards; the activation and RoPE are.
        values = 6 * model.hidden + (3 * ffn + 2 * model.q_heads * model.head_dim) / tp
        return total + times(0, 2 * tokens * values / self._bandwidth, 0, self.coefficients.layer_us * 1e3)

    def experts_read(self, tokens: int) -> float:
        """Experts' worth of weights that the busiest card reads, if tokens choose experts evenly."""
        deployment, experts = self.deployment, self.model.experts
        assert experts is not None
        ranks = deployment.expert_ranks
        chosen = 1 - (1 - experts.active / experts.count) ** (tokens * ranks // deployment.tp)
        held = experts.count / ranks
        imbalance = math.sqrt(math.log(ranks) * held * chosen * (1 - chosen)) * deployment.expert_parallel
        return float(min(held, held * chosen + imbalance))

    def collectives(self, tokens: int, moe: bool) -> Times:
        """Two all-reduces a layer. Experts spread over data-parallel engines add a gather and a scatter."""
        deployment, size = self.deployment, 2 * tokens * self.model.hidden
        total = 2 * self._all_reduce_ns(size, deployment.tp)
        if moe and self.model.experts and deployment.expert_parallel and deployment.dp > 1:
            copies = min(self.model.experts.active, deployment.expert_ranks)
            total += self._all_reduce_ns(size * copies / deployment.tp, deployment.expert_ranks)
            total += self._all_reduce_ns(0, deployment.expert_ranks)
        return times(communication=total)

    def _all_reduce_ns(self, size: float, ranks: int) -> float:
        card, c = self.deployment.hardware, self.coefficients
        link = card.link_gb_s if ranks <= card.cards_per_node else min(card.link_gb_s, card.network_gb_s)
        return c.all_reduce_us * 1e3 * math.log2(ranks) + 2 * (ranks - 1) / ranks * size / link / c.link_efficiency

    def head(self, rows: int, vocab: int) -> Times:
        """The output projection, and sampling from its logits."""
        params = vocab * self.model.hidden / self.deployment.tp
        total = self._roofline(2 * params / self._bandwidth, 2 * params * rows / self._flops_16)
        return total + times(compute=8 * rows * vocab / self._bandwidth)

    def reach(self, context: Length) -> Length:
        """Keys that a query at `context` reads, averaged over layers. Takes a number or an array."""
        model = self.model
        beyond = (context - model.window) * (context > model.window)
        return context - beyond * model.window_layers // model.layers

    def _context_ns(self, rows: float, mixed: bool) -> float:
        if mixed or rows > 1:
            rows = max(rows, self._query_tile)
        return self._decode_layers * max(self._kv_read_ns, rows * self._decode_pair_ns)

    def decode_ns(self, fixed_ns: int, decoders: int, contexts: Sequence[int]) -> list[int]:
        """Durations of steps in which `decoders` read `contexts` keys in all, and nothing else runs."""
        slope = self._steady_ns
        return [fixed_ns + floor(slope * context) for context in contexts]

    def attention_ns(self, decoders: int, rows: int, context: int, prefills: Sequence[Chunk]) -> tuple[int, int]:
        """Attention for decoders, and for prefill chunks."""
        if rows == decoders * self._full_rows:
            slope = self._mixed_ns if prefills else self._steady_ns
        else:
            slope = self._context_ns(rows / decoders, bool(prefills))
        prefill_ns = 0.0
        for chunk in prefills:
            keys = chunk.start + (chunk.rows + 1) // 2
            if self.windowed:
                keys = self.reach(keys)
            prefill_ns += keys * (chunk.rows * self._prefill_pair_ns + self._kv_read_ns)
        return floor(slope * context), floor(prefill_ns * self._prefill_layers)

    def vision_ns(self, image_tokens: Sequence[int]) -> int:
        """One call of the tower on images of these sizes."""
        tower, tp = self.model.vision, self.deployment.tp
        assert tower is not None
        sizes = [tokens * tower.patches_per_token for tokens in image_tokens]
        full, windowed = tower.full_attention_layers, tower.layers - tower.full_attention_layers
        pairs = sum(n * (full * n + windowed * min(n, tower.window_patches)) for n in sizes)
        params = tower.params / tp
        total = self._roofline(2 * params / self._bandwidth, 2 * params * sum(sizes) / self._flops_16).sum()
        total += 4 * pairs * tower.width / tp / self._attention_flops
        per_layer = self.coefficients.layer_us * 1e3 + 2 * self._all_reduce_ns(2 * sum(sizes) * tower.width, tp)
        return 1 + int(total + tower.layers * per_layer)
