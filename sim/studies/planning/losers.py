"""Why each setting of a search was not chosen. It reads the runs that the search made."""

from sim.io.documents import Overrides
from sim.results.slowdown import Slowdown
from sim.studies.planning.cheapest import Search
from sim.studies.planning.choices import Choice, Ladder
from sim.studies.planning.describing import why_it_misses
from sim.studies.planning.judging import Judge
from sim.studies.planning.summary import Candidate
from sim.studies.planning.trials import Trial, Trials
from sim.studies.search.points import plain
from sim_dashboards.words import figure


def losers(
    trials: Trials, search: Search, ladders: list[Ladder], best: Choice | None, chosen: Overrides
) -> list[Candidate]:
    others = [ladder for ladder in ladders if all(plain(choice.overrides) != chosen for choice in ladder)]
    fates = sorted((_why_lost(trials, search, ladder, best) for ladder in others), key=lambda fate: fate[0].cost)
    return [
        Candidate(settings=plain(c.overrides), layout=c.layout, cards=c.gpus, price_per_hour=c.price, why_lost=why)
        for c, why in fates
    ]


def _why_lost(trials: Trials, search: Search, ladder: Ladder, best: Choice | None) -> tuple[Choice, str]:
    """Its largest size that is cheaper than the winner decides, since more replicas never do worse."""
    first = ladder[0]
    if problem := first.setting.started.problem:
        return first, f"It cannot run: {problem}"
    if first.setting in search.hopeless:
        return first, _why_hopeless(trials, first)
    cheaper = [choice for choice in ladder if best is None or choice.cost < best.cost]
    if not cheaper:
        return first, "Even at its smallest, it is no cheaper than the chosen one."
    larger = " With more replicas it is no cheaper than the chosen one." if len(cheaper) < len(ladder) else ""
    for choice in ladder[len(cheaper) - 1 :]:
        if why := _why_rejected(trials, search, choice):
            return choice, why + (larger if choice in cheaper else " Fewer replicas can only do worse.")
    return cheaper[-1], f"The search stopped before it ran this size.{larger}"


def _why_hopeless(trials: Trials, choice: Choice) -> str:
    tokens = trials.traffic(choice.setting).deciding_prompt(trials.target)
    ms = Judge(trials).prompt_ms(choice)
    fate = "cannot run" if ms == float("inf") else f"takes {figure(ms)} ms to its first token"
    return f"Even alone, a prompt of {tokens:,} tokens {fate}. More replicas cannot help."


def _why_rejected(trials: Trials, search: Search, choice: Choice) -> str | None:
    if choice in search.unconfirmed:
        if Judge(trials).sustains(choice):
            return "It met the SLO once, and missed it on fresh seeds."
        return "It meets the SLO only because the workload ends: its queue keeps growing."
    outcome = trials.known(Trial(choice, stop_at=Slowdown()))
    if outcome is None or trials.meets(outcome):
        return None
    if "reason" in outcome:
        return f"It cannot run: {outcome['reason']}"
    if "stopped_at" in outcome:
        return f"Too many requests {outcome['stopped_by']}, so its run was stopped early."
    return why_it_misses(outcome, trials.target, None)
