"""The time from sending a request to the engine's queue. It also stands for the first token's way back."""

from sim.cost.analytic import AnalyticCost
from sim.cost.terms import Times, charge


def frontend_times(cost: AnalyticCost, is_split: bool) -> Times:
    coefficients = cost.coefficients
    decode_step_ns = cost.by_tokens(1).total + cost.by_rows(1).total
    total = charge("frontend_ms", coefficients.frontend_ms * 1e6)
    total += charge("frontend_steps", coefficients.frontend_steps * decode_step_ns)
    if is_split:
        total += charge("handover_ms", coefficients.handover_ms * 1e6)
    return total
