"""The cheapest deployment that meets an SLO, and the highest load that a deployment can take.

The search assumes one thing: more replicas never make attainment worse. So one failing run rules out every smaller
count of the same setting, and nothing is run that could not be cheaper than the best so far.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

from sim.assembly.setup import resolve
from sim.core.errors import InputError, suggest
from sim.cost.hardware import load_hardware
from sim.io.documents import Overrides
from sim.results.summary import FORMAT_VERSION, passed
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Scenario
from sim.studies.parallel.tasks import Outcome, SloDetail, Task
from sim.studies.parallel.workers import Workers
from sim.studies.search.launch import launch_files
from sim.studies.search.plan_summary import (
    ChoiceSummary,
    HighestLoad,
    NoProposal,
    PlanSummary,
    Proposal,
    Search,
    Verdict,
)
from sim.studies.search.points import plain
from sim.studies.search.sweep import DRAFT_LENGTH, acceptance_across_lengths, grid_points

_REPLICAS = "cluster.replicas"
_DEFAULT_SEARCH = {_REPLICAS: list(range(1, 65))}
_WAVE = 4  # settings probed at once; fixed, so that the answer does not depend on the workers
_FRESH_SEEDS = (1001, 1002, 1003)
_LOAD_PRECISION, _LOAD_RANGE = 1.04, 4096.0


@dataclass
class _Choice:
    settings: Overrides
    cards: int
    price: float | None  # of an hour

    @property
    def cost(self) -> float:
        return self.cards if self.price is None else self.price


def _slo(outcome: Outcome) -> SloDetail:
    slo = outcome["slo"]
    assert slo is not None  # a plan's scenario has bounds
    return slo


def _verdict(slo: SloDetail, target: float) -> Verdict:
    if slo["if_slower"] >= target:
        return "meets"
    return "misses" if slo["if_faster"] < target else "within the model's error"


def _why(outcome: Outcome, target: float) -> str:
    summary = outcome["summary"]
    by_bound = _slo(outcome)["by_bound"]
    ran = summary["completed"] / (summary["completed"] + summary["rejected"])
    causes = [f"{count:,} were rejected because {reason}" for reason, count in summary["rejections"].items()]
    missed = sorted((share, name) for name, share in by_bound.items() if share < ran)
    causes += [f"{ran - share:.1%} miss slo.{name}" for share, name in missed]
    if missed and summary["limited_by"] != "none":
        causes.append(f"the engine is held back by: {summary['limited_by']}")
    return f"{summary['slo_attainment']:.1%} of requests meet the SLO, against {target:.1%}: {'; '.join(causes)}."


class Planner:
    def __init__(self, scenario: Scenario, workers: Workers) -> None:
        if not scenario.slo.bounds:
            raise InputError("slo: plan needs a bound. Set one, as in --set slo.ttft_ms=2000.")
        self._assumptions: dict[str, None] = {}
        self.scenario = loading.override(scenario, {"mode": "timing", "faults": []})
        if acceptance := acceptance_across_lengths(self.scenario, scenario.plan.search):
            keys = {"acceptance": acceptance, "acceptance_length": None, "accept_ratio": None}
            self.scenario = loading.override(
                self.scenario, {f"engine.speculative_config.{k}": v for k, v in keys.items()}
            )
            self._assume(
                f"Your mean acceptance is spread over draft positions as {acceptance}. Real ones may fall faster."
            )
        self._given = {k: v for k, v in loading.given_keys(self.scenario).items() if k not in ("sweep", "plan")}
        self._file = read_engine(scenario.engine)
        self._today: Any = self.scenario.model_dump() | {"engine": self._file.engine.model_dump()}
        self._workers, self._target = workers, scenario.slo.attainment
        self._prices = {name.lower(): price for name, price in scenario.plan.prices.items()}
        self._outcomes: dict[str, Outcome] = {}

    def _assume(self, *lines: str) -> None:
        self._assumptions |= dict.fromkeys(lines)

    def _run(self, settings: list[Overrides]) -> list[Outcome]:
        new = {repr(s): s for s in settings if repr(s) not in self._outcomes}
        self._outcomes |= dict(zip(new, self._workers.run([Task(self._given, s) for s in new.values()])))
        return [self._outcomes[repr(s)] for s in settings]

    def _attainment(self, outcome: Outcome) -> float:
        if "summary" not in outcome or not passed(outcome["summary"]):
            return -1.0
        return outcome["summary"]["slo_attainment"] or 0.0

    def _meets(self, outcome: Outcome) -> bool:
        return self._attainment(outcome) >= self._target

    def _choice(self, settings: Overrides, searched: bool = True) -> _Choice:
        scenario = loading.build(self._given, settings, "scenario", "plan.search")
        engine, cluster = read_engine(scenario.engine).engine, scenario.cluster
        if searched and engine.speculation and not engine.speculation.acceptance_keys:
            self._assume("Speculation is off: no acceptance figures were given, and defaults cannot justify it.")
            settings = settings | {DRAFT_LENGTH: 0}
        cards = (cluster.replicas + cluster.prefill_replicas) * engine.tensor_parallel_size * engine.data_parallel_size
        card = load_hardware(scenario.hardware).name.lower()
        if searched and self._prices and card not in self._prices:
            raise InputError(f"plan.prices: has no price for {card}. {suggest(card, self._prices)} Or add it.")
        return _Choice(settings, cards, cards * self._prices[card] if card in self._prices else None)

    def _is_today(self, choice: _Choice) -> bool:
        def today(dotted: str) -> Any:
            return functools.reduce(lambda keys, name: (keys or {}).get(name), dotted.split("."), self._today)

        return all(today(dotted) == value for dotted, value in choice.settings.items())

    def _search(self, ladders: list[list[_Choice]]) -> _Choice | None:
        """Each ladder is one setting at rising replica counts."""
        # Of equally cheap choices, the one that needs no change comes first.
        unchanged = [choice for ladder in ladders for choice in ladder if self._is_today(choice)][:1]
        best = next((c for c, o in zip(unchanged, self._run([c.settings for c in unchanged])) if self._meets(o)), None)
        proven = [False] * len(ladders)  # the rung above what is left of the ladder is known to meet
        ladders = [list(ladder) for ladder in ladders]
        while True:
            ladders = [[c for c in ladder if best is None or c.cost < best.cost] for ladder in ladders]
            live = [n for n, ladder in enumerate(ladders) if ladder]
            if not (wave := sorted(live, key=lambda n: (not proven[n], ladders[n][0].cost))[:_WAVE]):
                return best
            rungs = [len(ladders[n]) // 2 if proven[n] else len(ladders[n]) - 1 for n in wave]
            if any(proven[n] for n in wave):  # lower the bar first, so that the others need one run each
                wave, rungs = wave[:1], rungs[:1]
            probes = [ladders[n][rung] for n, rung in zip(wave, rungs)]
            for n, rung, choice, outcome in zip(wave, rungs, probes, self._run([c.settings for c in probes])):
                if self._meets(outcome):
                    best = choice if best is None or choice.cost < best.cost else best
                    ladders[n], proven[n] = ladders[n][:rung], True
                else:
                    ladders[n] = ladders[n][rung + 1 :]

    def _fresh(self, choice: _Choice) -> list[Outcome]:
        return self._run([choice.settings | {"seed": self.scenario.seed + seed} for seed in _FRESH_SEEDS])

    def _describe(self, choice: _Choice) -> ChoiceSummary:
        (outcome,) = self._run([choice.settings])
        if "reason" in outcome:
            return ChoiceSummary(
                settings=plain(choice.settings),
                cards=choice.cards,
                price_per_hour=choice.price,
                verdict="misses",
                why=outcome["reason"],
            )
        summary = outcome["summary"]
        slo = _slo(outcome)
        meets = self._meets(outcome)
        tokens_an_hour = 3600 * summary["output_throughput"]
        return ChoiceSummary(
            settings=plain(choice.settings),
            cards=choice.cards,
            price_per_hour=choice.price,
            verdict=_verdict(slo, self._target),
            cost_per_million_output_tokens=choice.price and tokens_an_hour and 1e6 * choice.price / tokens_an_hour,
            p99_ttft_ms=summary["p99_ttft_ms"],
            p99_tpot_ms=summary["p99_tpot_ms"],
            p99_e2el_ms=summary["p99_e2el_ms"],
            output_throughput=summary["output_throughput"],
            slo_attainment=summary["slo_attainment"],
            limited_by=summary["limited_by"],
            standing=summary["standing"],
            notes=summary["notes"],
            worst_minute=slo["worst_minute"],
            blocking_bound=None if meets else min(slo["by_bound"], key=slo["by_bound"].__getitem__),
            why=None if meets else _why(outcome, self._target),
        )

    def _highest_load(self, choice: _Choice) -> HighestLoad | None:
        """Found by doubling and then bisecting: in clients for a closed loop, else in requests a second."""
        workload = self.scenario.workload
        (outcome,) = self._run([choice.settings])
        if "reason" in outcome:
            return None
        rate = _slo(outcome)["offered_rate"]

        def at(factor: float) -> Overrides:
            if workload.max_concurrency:
                return {"workload.max_concurrency": max(1, round(workload.max_concurrency * factor))}
            return {"workload.time_scale": workload.time_scale / factor} if rate else {"workload.request_rate": factor}

        low = 0.0
        high = math.inf
        factor = 1.0
        overloaded = False
        while high > low * _LOAD_PRECISION and 1 / _LOAD_RANGE <= factor <= _LOAD_RANGE:
            (outcome,) = self._run([choice.settings | (at(factor) if factor != 1 or not rate else {})])
            if self._meets(outcome):
                low = factor
                overloaded = outcome["summary"]["overloaded"]
            else:
                high = factor
            factor = 4 * low if math.isinf(high) else math.sqrt(low * high) or high / 4
        load = at(low)["workload.max_concurrency"] if workload.max_concurrency and low else low * (rate or 1)
        return HighestLoad(
            load=load,
            unit="clients" if workload.max_concurrency else "requests/s",
            times_given=low if rate else None,
            too_few_requests=math.isinf(high),
            overloaded=overloaded,
        )

    def plan(self) -> PlanSummary:
        points = grid_points(self.scenario.plan.search or _DEFAULT_SEARCH, "plan.search")
        by_setting: dict[str, dict[int, _Choice]] = {}
        for choice in map(self._choice, points):
            rest = repr({key: value for key, value in choice.settings.items() if key != _REPLICAS})
            by_setting.setdefault(rest, {})[choice.cards] = choice
        ladders = [[rungs[cards] for cards in sorted(rungs)] for rungs in by_setting.values()]
        tops = [ladder[-1] for ladder in ladders]
        unlucky = []
        while (best := self._search(ladders)) is not None:
            fresh = [self._attainment(outcome) for outcome in self._fresh(best)]
            if sum(fresh) / len(fresh) >= self._target:
                break
            unlucky.append(plain(best.settings))
            ladders = [[c for c in ladder if best not in ladder or c.cost > best.cost] for ladder in ladders]
        searched = len(self._outcomes)
        today = self._choice({}, searched=False)
        search: Search = {
            "format_version": FORMAT_VERSION,
            "kind": "plan",
            "slo": self.scenario.slo.model_dump(),
            "points": len(points),
            "search_runs": searched,
            "failed_on_fresh_seeds": unlucky,
            "today": self._describe(today) | {"highest_load": self._highest_load(today)},
        }
        if best is not None:
            return self._proposal(search, best, fresh)
        if _REPLICAS not in points[0]:
            self._assume(f"The replica count stays as it is. To search it too, add {_REPLICAS} to plan.search.")
        return self._no_proposal(search, tops)

    def _no_proposal(self, search: Search, tops: list[_Choice]) -> NoProposal:
        """`tops` has each setting at its highest replica count."""
        outcomes = self._run([top.settings for top in tops])
        if all("reason" in outcome for outcome in outcomes):
            raise InputError(f"No choice in plan.search can run. The first says: {outcomes[0]['reason']}")
        nearest = max(zip(tops, outcomes), key=lambda pair: self._attainment(pair[1]))[0]
        return {
            **search,
            "verdict": "misses",
            "proposed": None,
            "nearest": self._describe(nearest),
            "assumptions": list(self._assumptions),
        }

    def _proposal(self, search: Search, best: _Choice, fresh: list[float]) -> Proposal:
        proposed = self._describe(best)
        proposed["highest_load"] = self._highest_load(best)
        proposed["fresh_seed_attainment"] = fresh
        if min(_slo(outcome)["if_slower"] for outcome in self._fresh(best)) < self._target:
            proposed["verdict"] = "within the model's error"
        setup = resolve(loading.override(self.scenario, best.settings))
        replicas = setup.scenario.cluster.replicas
        standing = setup.standing
        (outcome,) = self._run([best.settings])
        launch, launch_notes = launch_files(setup, _slo(outcome), self._file)
        lines = [
            f"Step times: {standing['basis']}. The verdict allows {standing['ttft_error']:.0%} on TTFT and "
            f"{standing['tpot_error']:.0%} on TPOT and end-to-end time.",
            "More replicas are taken never to lower attainment.",
            *proposed["notes"],
            *launch_notes,
        ]
        self._assume(*lines)
        fewer = self._describe(self._choice(best.settings | {_REPLICAS: replicas - 1})) if replicas > 1 else None
        return {
            **search,
            "verdict": proposed["verdict"],
            "proposed": proposed,
            "one_replica_fewer": fewer,
            **launch,
            "assumptions": list(self._assumptions),
        }
