"""The time of matrix products: dense ones, and those of routed experts."""

import functools
import math

from sim.cost.coefficients import Coefficients
from sim.cost.deployment import Deployment, PlacedLayer, Weights
from sim.cost.precision import FLOAT32, Format
from sim.cost.terms import Meter, Times, charge, no_time

_FLOAT32_SHARE = 1 / 16  # of the 16-bit peak, since float32 products do not use the tensor cores
# By the bits of the arithmetic. The first that is set applies, and the first of all is only for routed experts.
_COMPUTE_EFFICIENCIES = {
    16: ("expert_compute_efficiency", "compute_efficiency"),
    8: ("expert_8bit_efficiency", "compute_8bit_efficiency"),
    4: ("expert_4bit_efficiency", "compute_4bit_efficiency", "compute_8bit_efficiency"),
}


def plain_peak(deployment: Deployment) -> float:
    """Operations a nanosecond on what is not quantised."""
    return deployment.hardware.tflops * 1e3 * (_FLOAT32_SHARE if deployment.plain == FLOAT32 else 1)


class Products:
    def __init__(self, deployment: Deployment, coefficients: Coefficients) -> None:
        self._deployment = deployment
        self._coefficients = coefficients
        self._meter = Meter(coefficients)
        self._each_expert = self._meter.each("expert_us")
        self._unit_times = functools.cache(self._new_unit_times)

    def share_in(self, bits: int, weights: Weights) -> float:
        """Of the weights, those that are stored and multiplied in so many bits."""
        chosen = sum(params for format_, params in weights if format_.bits == self._bits(format_) == bits)
        return chosen / sum(params for _, params in weights) if chosen else 0.0

    def widens(self, weights: Weights) -> bool:
        """Whether some weights are stored quantised, and multiplied in 16 bits."""
        return any(format_.bits < self._bits(format_) == 16 for format_, _ in weights)

    def _bits(self, format_: Format) -> int:
        """Of the arithmetic on this card."""
        if not self._deployment.hardware.peak_tflops(format_.arithmetic):
            return 16
        return 4 if format_.arithmetic == "fp4" else 8

    def _new_unit_times(self, weights: Weights, routed: bool) -> tuple[Times, float, Times, float]:
        """Reading the weights once, and multiplying one row by them; each with its sum."""
        card = self._deployment.hardware
        read, compute = no_time(), no_time()
        for format_, params in weights:
            bits = self._bits(format_)
            reading = ["weight_only_efficiency"] if format_.bits < bits == 16 else []
            if routed:
                reading.append("expert_bandwidth_efficiency")
            read_ns = params * format_.weight_bytes / card.bandwidth_gb_s
            read += read_ns * self._meter.slowed(*reading, "bandwidth_efficiency")
            peak = card.peak_tflops(format_.arithmetic)
            compute_ns = 2 * params / (peak * 1e3 if peak else plain_peak(self._deployment))
            computing = _COMPUTE_EFFICIENCIES[bits] if routed else _COMPUTE_EFFICIENCIES[bits][1:]
            compute += compute_ns * self._meter.slowed(*computing)
        return read, float(read.sum()), compute, float(compute.sum())

    def _product(self, weights: Weights, routed: bool, copies: float, rows: float) -> Times:
        """`copies` of the weights are read, and `rows` in all are multiplied by one of them. The two partly overlap."""
        read, read_ns, compute, compute_ns = self._unit_times(weights, routed)
        norm = self._coefficients.overlap_norm
        total_ns = ((copies * read_ns) ** norm + (rows * compute_ns) ** norm) ** (1 / norm)
        if not total_ns:  # a layer that was pruned away
            return no_time()
        read_share: float = (copies * read_ns / total_ns) ** (norm - 1)
        compute_share: float = (rows * compute_ns / total_ns) ** (norm - 1)
        return copies * read_share * read + rows * compute_share * compute

    def dense(self, weights: Weights, rows: float) -> Times:
        return self._product(weights, False, 1, rows)

    def experts(self, tokens: float, placed: PlacedLayer) -> Times:
        """The routed experts of one layer on the busiest card, when each engine that shares them has `tokens`."""
        deployment = self._deployment
        layout = deployment.layout
        experts = placed.layer.experts
        assert experts is not None
        held = -(-experts.count // layout.ep)
        imbalance = 1 + math.sqrt(math.log(layout.ep) * self._coefficients.routing_skew / held)
        rows = experts.active * tokens / layout.tp * min(imbalance, layout.ep)
        # Where experts are split by tensor, every part needs the whole row.
        row_bytes = rows * layout.expert_ranks / layout.ep * experts.width * deployment.plain.weight_bytes
        moving_ns = self._coefficients.expert_row_passes * row_bytes / deployment.hardware.bandwidth_gb_s
        read = self.experts_read(tokens)
        parts = read * layout.expert_ranks / layout.ep * self._each_expert
        return self._product(placed.expert, True, read, rows) + parts + charge("expert_row_passes", moving_ns)

    def experts_read(self, tokens: float) -> float:
        """Experts' worth of weights that the busiest card reads."""
        layout = self._deployment.layout
        experts = self._deployment.model.experts
        assert experts is not None
        chosen = 1 - self._missed(experts.active / experts.count, tokens * layout.expert_ranks / layout.tp)
        held = -(-experts.count // layout.ep)
        imbalance = math.sqrt(math.log(layout.ep) * held * chosen * (1 - chosen))
        return min(held, held * chosen + imbalance) * layout.ep / layout.expert_ranks

    def _missed(self, share: float, tokens: float) -> float:
        """The share of experts that no token chooses, if their popularity has a gamma distribution."""
        skew = self._coefficients.routing_skew
        if not skew or share == 1:
            return math.pow(1 - share, tokens)
        rate = math.pow(1 - share, -skew) - 1  # so that one token chooses exactly its share
        return math.pow(1 + rate * tokens, -1 / skew)
