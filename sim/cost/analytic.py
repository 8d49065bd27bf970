"""Step time from a model's shape and a card's peaks.

Three parts of a step are cached by size: one depends on its tokens, one on its sampled rows, and one on the sequences
that sample. Attention, the vision tower and any wait for the CPU to launch kernels are added to them.
"""

import functools
import math
from collections.abc import Sequence

from sim.core.protocols import Length
from sim.core.records import Chunk
from sim.cost.attention import AttentionTimes, Slopes
from sim.cost.coefficients import Coefficients
from sim.cost.deployment import EAGLE3_VOCAB, Deployment, PlacedLayer
from sim.cost.graphs import Graphs
from sim.cost.links import Links
from sim.cost.products import Products, plain_peak
from sim.cost.shape import Layer
from sim.cost.terms import Meter, Price, Times, charge, no_time, price

_MIXER_OVERHEADS = {
    "latent": ("latent_layer_us",),
    "sparse": ("latent_layer_us", "sparse_layer_us"),
    "compressed": ("latent_layer_us", "sparse_layer_us"),
    "linear": ("recurrent_layer_us",),
    "mamba": ("recurrent_layer_us",),
}


class AnalyticCost:
    def __init__(
        self, deployment: Deployment, coefficients: Coefficients, graphs: Graphs, query_tile: int, skew: float
    ) -> None:
        self.deployment = deployment
        self.coefficients = coefficients
        self.model = deployment.model
        self.skew = skew  # how far decode attention moves from the mean context towards the longest
        self.graphs = graphs
        self.products = Products(deployment, coefficients)
        self.attention = AttentionTimes(deployment, coefficients, query_tile)
        self.windowed = self.attention.decode_reach.is_limited
        self.draft_attention_share = self.attention.draft_share
        self._links = Links(deployment, coefficients)
        self._has_links = deployment.tp > 1 or deployment.layout.expert_ranks > 1
        self._meter = Meter(coefficients)
        self._activation_byte = self._meter.slowed("activation_efficiency") / deployment.hardware.bandwidth_gb_s
        self._layer_terms = functools.cache(self._new_layer_terms)
        self._layers = list(deployment.layers.items())
        self.launch = sum((count * self._launch(placed) for placed, count in self._layers), no_time())
        self._launch_ns: int = round(self.launch.sum())

        self._step_overhead = self.step_overhead()
        self.by_tokens = functools.cache(self._by_tokens)
        self.by_rows = functools.cache(self._by_rows)
        self.by_seqs = functools.cache(self._by_seqs)
        self.shared_experts_ns = functools.cache(self._shared_experts_ns)

    def notes(self, decoders: int, context: int) -> list[str]:
        """Warnings for a run whose decode steps had up to this many decoders and this long a context."""
        return []

    def _by_tokens(self, tokens: int) -> Price:
        draft = self.first_draft(tokens) if self.deployment.has_draft_layer else None
        return price(self.forward(tokens) + self._step_overhead, draft)

    def _by_rows(self, rows: int) -> Price:
        return price(self.head(rows, self.model.vocab) if rows else no_time())

    def _by_seqs(self, seqs: int) -> Price:
        return price(self.sequence_overhead(seqs), self.other_drafts(seqs))

    def _shared_experts_ns(self, group_tokens: int) -> int:
        return round(float(self.shared_experts(group_tokens).sum()))

    def launch_wait_ns(self, tokens: int, has_prefill: bool) -> int:
        """Outside a graph, the layers run no faster than the CPU launches their kernels."""
        if self.graphs.replays(tokens, has_prefill):
            return 0
        step = self.by_tokens(tokens)
        layers_ns: int = step.total - step.draft - round(1e3 * (self.coefficients.step_us + self.coefficients.gap_us))
        return max(0, self._launch_ns - layers_ns)

    def _launch(self, placed: PlacedLayer) -> Times:
        """The CPU's time to launch one layer's kernels."""
        layer = placed.layer
        each = self._meter.each
        special_mixers = sum(mixer.kind in _MIXER_OVERHEADS for mixer in layer.mixers)
        total = layer.blocks / 2 * each("eager_layer_us")
        if layer.experts:
            total += each("eager_experts_us")
        return total + special_mixers * each("eager_mixer_us")

    def step_overhead(self) -> Times:
        at_least = charge("gap_us", 1)  # time must pass
        return self._meter.each("step_us") + self._meter.each("gap_us") + at_least

    def sequence_overhead(self, seqs: int) -> Times:
        each = self._meter.each
        verifying = each("verify_us") if self.deployment.draft_tokens else no_time()
        return seqs * (each("sequence_us") + each("sample_us") + verifying)

    def forward(self, tokens: int) -> Times:
        """The base model without attention or the head."""
        tokens = self.graphs.padded(tokens)
        total = self.embedding(tokens)
        if self.deployment.pp > 1:
            total += self._links.hops(tokens)
        for placed, count in self._layers:
            each = self.layer(tokens, placed)
            if self._has_links:
                each += self._collectives(tokens, placed)
            total += count * each
        return total

    def shared_experts(self, group_tokens: int) -> Times:
        """The part of a step that engines with shared experts do together, given the tokens of them all.

        `forward(n)` includes `shared_experts(n * dp)`: it assumes that each engine has as many tokens.
        """
        tokens = group_tokens / self.deployment.dp
        if self.graphs.sizes and tokens:
            tokens = self.graphs.padded(math.ceil(tokens))
        total = no_time()
        for placed, count in self._layers:
            if tokens and (experts := placed.layer.experts):
                total += count * (self.products.experts(tokens, placed) + self._links.exchange(tokens, experts))
        return total

    def first_draft(self, tokens: int) -> Times:
        """The first draft forward takes all of a step's tokens."""
        return self._draft_layer(self.graphs.padded(tokens)) if self.deployment.has_draft_layer else no_time()

    def other_drafts(self, seqs: int) -> Times:
        """The later forwards, and the sampling of every draft."""
        deployment = self.deployment
        forwards = deployment.draft_forwards
        if not (seqs and deployment.draft_tokens):
            return no_time()
        if not forwards:
            return seqs * self._meter.each("ngram_us")
        vocab = min(self.model.vocab, EAGLE3_VOCAB) if deployment.draft_method == "eagle3" else self.model.vocab
        sampling = self.head(seqs, vocab) + seqs * self._meter.each("draft_sequence_us")
        return forwards * sampling + (forwards - 1) * self._draft_layer(seqs)

    def _draft_layer(self, tokens: int) -> Times:
        placed = self.deployment.draft_layer
        joined = self.products.dense(self.deployment.draft_input, tokens)
        return self.layer(tokens, placed) + self._collectives(tokens, placed) + joined + self._meter.each("draft_us")

    def embedding(self, tokens: int) -> Times:
        return 8 * tokens * self.model.hidden * self._activation_byte

    def layer(self, tokens: int, placed: PlacedLayer) -> Times:
        """One layer without attention or collectives."""
        fixed, per_token = self._layer_terms(placed)
        total = self.products.dense(placed.dense, tokens) + fixed + tokens * per_token
        return total + self.products.experts(tokens, placed) if placed.layer.experts else total

    def _new_layer_terms(self, placed: PlacedLayer) -> tuple[Times, Times]:
        """What a layer does beside its products: once, and for each token."""
        return self._layer_overhead(placed), self._layer_per_token(placed.layer)

    def _layer_overhead(self, placed: PlacedLayer) -> Times:
        layer = placed.layer
        each = self._meter.each
        fixed = layer.blocks / 2 * each("layer_us")
        fixed += layer.blocks / 2 * self.products.share_in(8, placed.dense) * each("quantise_8bit_us")
        fixed += layer.blocks / 2 * self.products.share_in(4, placed.dense) * each("quantise_4bit_us")
        for mixer in layer.mixers:
            if mixer.has_qk_norm:
                fixed += each("qk_norm_us")
            fixed += sum(map(each, _MIXER_OVERHEADS.get(mixer.kind, ())))
        if layer.experts:
            fixed += each("expert_layer_us") + self.products.share_in(8, placed.expert) * each("expert_8bit_us")
            if self.products.widens(placed.expert):
                fixed += each("expert_weight_only_us")
            fixed += self.products.share_in(4, placed.expert) * each("expert_4bit_us")
            if layer.mlp and layer.mlp.ffn:
                fixed += each("shared_expert_us")
        return fixed

    def _layer_per_token(self, layer: Layer) -> Times:
        tp = self.deployment.tp
        ffn = layer.mlp.ffn if layer.mlp else 0
        if experts := layer.experts:
            ffn += experts.active * experts.ffn

        # Norms and residuals are not split among cards; the activation and RoPE are.
        mixed_values = sum(2 * mixer.heads * mixer.head_dim for mixer in layer.mixers)
        values = 3 * layer.blocks * self.model.hidden + (3 * ffn + mixed_values) / tp
        per_token = self.deployment.plain.weight_bytes * values * self._activation_byte
        # A recurrence decays its state, updates it and reads it for each token.
        recurrence_ns = sum(6 * state.recurrent_values for state in layer.states) / tp / plain_peak(self.deployment)
        return per_token + recurrence_ns * self._meter.slowed("recurrent_efficiency", "attention_efficiency")

    def _collectives(self, tokens: int, placed: PlacedLayer) -> Times:
        total = placed.layer.blocks * self._links.block(tokens)
        if experts := placed.layer.experts:
            total += self._links.exchange(tokens, experts)
        return total

    def head(self, rows: int, vocab: int) -> Times:
        """The output projection, and sampling from its logits."""
        weights = ((self.deployment.plain, vocab * self.model.hidden / self.deployment.tp),)
        return self.products.dense(weights, rows) + 8 * rows * vocab * self._activation_byte

    def reach(self, context: Length) -> Length:
        """Keys that a query at `context` reads, averaged over layers. Takes a number or an array."""
        return self.attention.decode_reach.at(context)

    def slopes(self) -> Slopes | None:
        """None unless attention's time is a straight line in the keys."""
        return None if self.skew else self.attention.slopes()

    def decode_ns(self, fixed_ns: int, decoders: int, contexts: Sequence[int]) -> list[int]:
        """Durations of steps in which `decoders` read `contexts` keys in all, and nothing else runs."""
        return self.attention.steady_ns(fixed_ns, decoders, contexts)

    def attention_ns(self, decoders: int, rows: int, context: int, prefills: Sequence[Chunk]) -> tuple[int, int]:
        """Attention for decoders, and for prefill chunks."""
        return self.attention.step_ns(decoders, rows, context, prefills)

    def vision(self, image_tokens: Sequence[int]) -> Times:
        """One call of the tower on images of these sizes."""
        tower = self.model.vision
        tp = self.deployment.tp
        assert tower is not None
        sizes = [tokens * tower.patches_per_token for tokens in image_tokens]
        full = tower.full_attention_layers
        windowed = tower.layers - full
        pairs = sum(n * (full * n + windowed * min(n, tower.window_patches)) for n in sizes)
        total = self.products.dense(((self.deployment.plain, tower.params / tp),), sum(sizes))
        total += 4 * pairs * tower.width / tp / plain_peak(self.deployment) * self._meter.slowed("attention_efficiency")
        per_layer = self._meter.each("layer_us") + 2 * self._links.all_reduce(2 * sum(sizes) * tower.width, tp)
        return total + tower.layers * per_layer
