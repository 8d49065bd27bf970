"""The time of collectives and of hops between pipeline stages, in nanoseconds."""

import math

from sim.cost.deployment import Deployment
from sim.cost.hardware import Coefficients
from sim.cost.shape import Experts


class Links:
    """GPUs fill nodes in order: tensor ranks first, then pipeline stages, then data-parallel engines."""

    def __init__(self, deployment: Deployment, coefficients: Coefficients) -> None:
        self._layout = deployment.layout
        self._card = deployment.hardware
        self._latency_ns = coefficients.all_reduce_us * 1e3
        self._efficiency = coefficients.link_efficiency
        self._value_bytes = deployment.plain.weight_bytes
        self._hidden = deployment.model.hidden
        self._network_per_card = min(self._card.link_gb_s, self._card.network_gb_s / self._card.cards_per_node)

    def all_reduce_ns(self, size: float, ranks: int) -> float:
        """Between nodes, a ring uses the whole node's network."""
        card = self._card
        link = card.link_gb_s if ranks <= card.cards_per_node else min(card.link_gb_s, card.network_gb_s)
        return self._latency_ns * math.log2(ranks) + 2 * (ranks - 1) / ranks * size / link / self._efficiency

    def block_ns(self, tokens: int) -> float:
        """The all-reduce that ends attention, or an MLP."""
        return self.all_reduce_ns(tokens * self._hidden * self._value_bytes, self._layout.tp)

    def exchange_ns(self, tokens: float, experts: Experts) -> float:
        """Each engine sends `tokens` to the GPUs that hold their experts, and gets the results back."""
        layout = self._layout
        ranks = layout.expert_ranks
        if ranks == layout.tp:
            return 0
        size = tokens * experts.width * self._value_bytes
        if layout.ep <= experts.active:  # nearly every GPU needs every token, so all are gathered
            return self.all_reduce_ns(size * layout.dp, ranks) + self.all_reduce_ns(0, ranks)
        sent = size / layout.tp * experts.active * ranks / layout.ep
        in_node = min(ranks, max(1, self._card.cards_per_node // layout.pp))
        ns_per_byte = max((in_node - 1) / self._card.link_gb_s, (ranks - in_node) / self._network_per_card) / ranks
        return 2 * (self._latency_ns * math.log2(ranks) + sent * ns_per_byte / self._efficiency)

    def hops_ns(self, tokens: int) -> float:
        """Each GPU sends its part of the hidden states and the residual to the next stage."""
        tp = self._layout.tp
        size = 2 * tokens * self._hidden * self._value_bytes / tp
        per_node = self._card.cards_per_node
        total = 0.0
        for stage in range(1, self._layout.pp):
            in_one_node = (stage - 1) * tp // per_node == ((stage + 1) * tp - 1) // per_node
            link = self._card.link_gb_s if in_one_node else self._network_per_card
            total += self._latency_ns + size / link / self._efficiency
        return total
