"""A choice's figures, and why it misses if it does."""

from sim.studies.parallel.replays import Alone
from sim.studies.parallel.tasks import Outcome
from sim.studies.planning.choices import Choice
from sim.studies.planning.judging import Judge
from sim.studies.planning.load import capacity
from sim.studies.planning.summary import Answer, ChoiceSummary, MissedAlone, Verdict
from sim.studies.planning.trials import Trial, Trials, attainment
from sim.studies.search.points import plain
from sim_dashboards.run_words import LIMITS
from sim_dashboards.words import percent


def describe(trials: Trials, choice: Choice) -> ChoiceSummary:
    outcome = trials.one(Trial(choice))
    described = ChoiceSummary(
        settings=plain(choice.overrides),
        layout=choice.layout,
        cards=choice.gpus,
        price_per_hour=choice.price,
        answer="misses",
        verdict="misses",
        why=outcome.get("reason"),
    )
    if "reason" in outcome:
        return described
    summary = outcome["summary"]
    slo = outcome["slo"]
    described["answer"], described["verdict"] = _answers(trials, choice, outcome)
    alone = None
    blocking = None
    if not trials.meets(outcome):
        alone = _missed_alone(trials, choice, slo["missed"])
        blocking = min(slo["by_bound"], key=slo["by_bound"].__getitem__)
        described["why"] = why_it_misses(outcome, trials.target, alone)
    elif described["answer"] == "misses":
        served = capacity(trials, choice)
        described["why"] = (
            f"the SLO is met only because the workload ends: its queue grows above {served:.3g} requests/s."
        )
    return described | {
        "cost_per_million_output_tokens": per_million_tokens(choice.price, summary["output_throughput"]),
        "cost_per_million_tokens": per_million_tokens(choice.price, summary["total_token_throughput"]),
        "gpu_hours_per_million_output_tokens": per_million_tokens(choice.gpus, summary["output_throughput"]),
        "hardware": summary["hardware"],
        "mean_ttft_ms": summary["mean_ttft_ms"],
        "mean_tpot_ms": summary["mean_tpot_ms"],
        "prediction_interval": summary["prediction_interval"],
        "p99_ttft_ms": summary["p99_ttft_ms"],
        "p99_tpot_ms": summary["p99_tpot_ms"],
        "p99_e2el_ms": summary["p99_e2el_ms"],
        "output_throughput": summary["output_throughput"],
        "slo_attainment": summary["slo_attainment"],
        "slo_attainment_interval": [slo["if_slower"], slo["if_faster"]],
        "precision": summary["precision"],
        "limited_by": summary["limited_by"],
        "rejections": summary["rejections"],
        "standing": summary["standing"],
        "notes": summary["notes"],
        "worst_minute": slo["worst_minute"],
        "blocking_bound": blocking,
        "missed_alone": alone,
    }


def per_million_tokens(per_hour: float | None, tokens_per_s: float) -> float | None:
    return 1e6 * per_hour / (3600 * tokens_per_s) if per_hour and tokens_per_s else None


def _answers(trials: Trials, choice: Choice, outcome: Outcome) -> tuple[Answer, Verdict]:
    slo = outcome["slo"]
    if not trials.meets(outcome):
        return "misses", "within the model's error" if slo["if_faster"] >= trials.target else "misses"
    if not Judge(trials).sustains(choice):
        return "misses", "misses"
    if slo["if_slower"] >= trials.target and Judge(trials, slo["bad_end"]).sustains(choice):
        return "meets", "meets"
    return "may meet", "within the model's error"


def _missed_alone(trials: Trials, choice: Choice, missed: list[int]) -> MissedAlone | None:
    """Sends the requests that missed again, one at a time, with every earlier prompt in one replica's cache."""
    slo = choice.setting.scenario.slo
    needs_outputs = slo.tpot_ms or slo.e2el_ms
    outcome = trials.one(Trial(choice.smallest(), workload=Alone(frozenset(missed if needs_outputs else ()))))
    if "slo" not in outcome:
        return None
    again = set(missed) & set(outcome["slo"]["late"])
    if not again:
        return None
    specs = trials.traffic(choice.setting).specs
    lengths = [specs[index].input_len for index in again]
    by_bound = outcome["slo"]["by_bound"]
    return MissedAlone(
        requests=len(lengths),
        shortest_prompt=min(lengths),
        longest_prompt=max(lengths),
        bound=min(by_bound, key=by_bound.__getitem__),
    )


def too_many_miss_alone(alone: MissedAlone | None, requests: int, target: float) -> bool:
    """If so, neither more replicas nor less load can meet the target."""
    return alone is not None and (requests - alone["requests"]) / requests < target


def why_it_misses(outcome: Outcome, target: float, alone: MissedAlone | None) -> str:
    summary = outcome["summary"]
    requests = outcome["slo"]["requests"]
    ran = summary["completed"] / requests
    causes = [f"{count:,} were rejected because {reason}" for reason, count in summary["rejections"].items()]
    missed = sorted((share, name) for name, share in outcome["slo"]["by_bound"].items() if share < ran)
    causes += [f"{percent(ran - share)} miss slo.{name}" for share, name in missed]
    is_beyond_replicas = too_many_miss_alone(alone, requests, target)
    if missed and summary["limited_by"] != "none" and not is_beyond_replicas:
        causes.append(f"the engine is held back by {LIMITS.get(summary['limited_by'], 'a stall')}")
    met = percent(attainment(outcome), target)
    why = f"{met} of requests meet the SLO, against {percent(target)}: {'; '.join(causes)}."
    if alone is None:
        return why
    lengths = " to ".join(f"{tokens:,}" for tokens in sorted({alone["shortest_prompt"], alone["longest_prompt"]}))
    why += (
        f" Of the {requests:,} requests, {alone['requests']:,} miss slo.{alone['bound']} even alone on an idle "
        f"replica, with prompts of {lengths} tokens."
    )
    return f"{why} More replicas cannot help: only a faster layout or GPU can." if is_beyond_replicas else why
