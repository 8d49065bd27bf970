"""Where the engines' time went."""

from collections import Counter

from sim.assembly.simulation import Simulation
from sim.cost.analytic import AnalyticCost
from sim.cost.terms import Price
from sim.engine.step_log import StepLog

_PARTS = ("weights", "kv_reads", "compute", "communication", "vision", "draft", "overhead")
_OF_EXPERTS = ("weights", "compute", "communication")


def time_shares(run: Simulation) -> dict[str, float]:
    """Shares of the busy time, or in a pipeline of all its stages' time. Waiting for other ranks is communication."""
    logs_by_cost: dict[AnalyticCost, list[StepLog]] = {}
    for replica, log, _ in run.engines:
        logs_by_cost.setdefault(run.setup.for_role(replica.settings.role).cost, []).append(log)
    ns = Counter[str]()
    for cost, logs in logs_by_cost.items():
        ns.update(_time_by_part(cost, logs))
    return {part: ns[part] / max(ns.total(), 1) for part in _PARTS}


def _time_by_part(cost: AnalyticCost, logs: list[StepLog]) -> Counter[str]:
    ns = Counter[str]()
    for log in logs:
        for price_of, steps in (
            (cost.by_tokens, log.by_tokens),
            (cost.by_rows, log.by_rows),
            (cost.by_seqs, log.by_seqs),
        ):
            for size, count in steps.items():
                for part, each in zip(Price._fields[1:], price_of(size)[1:]):
                    ns[part] += count * each
        for has_prefill, steps in ((True, log.with_prefill), (False, log.by_tokens - log.with_prefill)):
            ns["overhead"] += sum(count * cost.launch_wait_ns(size, has_prefill) for size, count in steps.items())
        ns.update(vision=log.vision_ns, overhead=-log.hidden_host_ns)
    _take_from_experts(ns, sum(log.spared_ns for log in logs))
    ns["compute"] += sum(log.prefill_attention_ns for log in logs)

    decode_attention = sum(_own_ns(log) for log in logs) - ns.total()
    by_draft = round(decode_attention * cost.draft_attention_share)
    ns.update(draft=by_draft, kv_reads=decode_attention - by_draft)
    if cost.deployment.steps_together:
        ns["communication"] += sum(log.busy_ns - _own_ns(log) for log in logs)
    return ns


def _own_ns(log: StepLog) -> int:
    """The time of an engine's own work, without host time that overlapped the GPU's."""
    return log.priced_ns - log.spared_ns - log.hidden_host_ns if log.priced_ns else log.busy_ns


def _take_from_experts(ns: Counter[str], spared_ns: int) -> None:
    """Subtracts the time saved by sharing experts from these parts, in proportion: the cost model gives no split."""
    left_ns = sum(ns[part] for part in _OF_EXPERTS)
    for part in _OF_EXPERTS:
        taken_ns = spared_ns * ns[part] // max(left_ns, 1)
        left_ns -= ns[part]
        spared_ns -= taken_ns
        ns[part] -= taken_ns
