"""The time of collectives and of hops between pipeline stages."""

import math

from sim.cost.coefficients import Coefficients
from sim.cost.deployment import Deployment
from sim.cost.shape import Experts
from sim.cost.terms import Meter, Times, no_time

_ONE_SHOT_BYTES = 4e6  # about here, engines stop sending all of a card's data to each of its peers


class Links:
    """GPUs fill nodes in order: tensor ranks first, then pipeline stages, then data-parallel engines."""

    def __init__(self, deployment: Deployment, coefficients: Coefficients) -> None:
        self._layout = deployment.layout
        self._card = deployment.hardware
        self._value_bytes = deployment.plain.weight_bytes
        self._hidden = deployment.model.hidden
        self._network_per_card = min(self._card.link_gb_s, self._card.network_gb_s / self._card.cards_per_node)

        meter = Meter(coefficients)
        self._latency_per_doubling = meter.each("all_reduce_us")
        self._fixed_latency = meter.each("collective_us")
        self._large_latency = meter.each("large_collective_us")
        self._all_to_all_latency = meter.each("all_to_all_us")
        self._reduce_slowdown = meter.slowed("link_efficiency")
        self._exchange_slowdown = meter.slowed("all_to_all_efficiency", "link_efficiency")

    def _latency(self, ranks: int) -> Times:
        return self._fixed_latency + math.log2(ranks) * self._latency_per_doubling

    def _ring_ns(self, size: float, ranks: int) -> float:
        """At the link's peak. Between nodes, a ring uses the whole node's network."""
        card = self._card
        link = card.link_gb_s if ranks <= card.cards_per_node else min(card.link_gb_s, card.network_gb_s)
        return 2 * (ranks - 1) / ranks * size / link

    def all_reduce(self, size: float, ranks: int) -> Times:
        if ranks == 1:
            return no_time()
        one_shot_bytes = (ranks - 1) * size
        rounds = math.log2(ranks) * one_shot_bytes / (one_shot_bytes + _ONE_SHOT_BYTES) * self._large_latency
        return self._latency(ranks) + rounds + self._ring_ns(size, ranks) * self._reduce_slowdown

    def block(self, tokens: int) -> Times:
        """The all-reduce that ends attention, or an MLP."""
        return self.all_reduce(tokens * self._hidden * self._value_bytes, self._layout.tp)

    def exchange(self, tokens: float, experts: Experts) -> Times:
        """Each engine sends `tokens` to the GPUs that hold their experts, and gets the results back."""
        layout = self._layout
        ranks = layout.expert_ranks
        if ranks == layout.tp:
            return no_time()
        size = tokens * experts.width * self._value_bytes
        if layout.ep <= experts.active:  # nearly every GPU needs every token, so all are gathered
            at_peak_ns = self._ring_ns(size * layout.dp, ranks)
        else:
            sent = size / layout.tp * experts.active * ranks / layout.ep
            in_node = min(ranks, max(1, self._card.cards_per_node // layout.pp))
            ns_per_byte = max((in_node - 1) / self._card.link_gb_s, (ranks - in_node) / self._network_per_card) / ranks
            at_peak_ns = 2 * sent * ns_per_byte
        return 2 * self._latency(ranks) + self._all_to_all_latency + at_peak_ns * self._exchange_slowdown

    def hops(self, tokens: int) -> Times:
        """Each GPU sends its part of the hidden states and the residual to the next stage."""
        tp = self._layout.tp
        size = 2 * tokens * self._hidden * self._value_bytes / tp
        per_node = self._card.cards_per_node
        total = no_time()
        for stage in range(1, self._layout.pp):
            in_one_node = (stage - 1) * tp // per_node == ((stage + 1) * tp - 1) // per_node
            link = self._card.link_gb_s if in_one_node else self._network_per_card
            total += self._latency(2) + size / link * self._reduce_slowdown
        return total
