"""The cheapest deployment that meets an SLO, how sure that is, and how to start and test it."""

import functools
from collections.abc import Callable
from contextlib import suppress

from sim.assembly.setup import resolve
from sim.core.errors import InputError
from sim.results.slowdown import MEANS, Slowdown
from sim.results.summary import FORMAT_VERSION
from sim.scenario import loading
from sim.scenario.schema import ENGINE_NAMES, Scenario
from sim.studies.parallel.tasks import captured_log
from sim.studies.parallel.workers import Workers
from sim.studies.planning.cheapest import Search
from sim.studies.planning.choices import REPLICAS, Choice, Ladder, Setting, grid_ladders
from sim.studies.planning.deciding import doubt, thresholds
from sim.studies.planning.describing import describe, too_many_miss_alone
from sim.studies.planning.frontier import frontier
from sim.studies.planning.judging import Judge, fresh_outcomes
from sim.studies.planning.launch.benchmark import benchmark_of, long_benchmark_of
from sim.studies.planning.launch.commands import Command
from sim.studies.planning.launch.files import launching
from sim.studies.planning.load import highest_load
from sim.studies.planning.losers import losers
from sim.studies.planning.space import Space
from sim.studies.planning.summary import ChoiceSummary, Findings, NoProposal, PlanSummary, Proposal
from sim.studies.planning.today import Today
from sim.studies.planning.trials import Trial, Trials, attainment
from sim.studies.search.points import plain
from sim.studies.search.sweep import DRAFT_LENGTH, acceptance_across_lengths, grid_points

# Where each stage starts and ends on the progress bar, in percent.
_STAGES = {"layouts": (0, 15), "splits": (15, 35), "pipelines": (35, 60), "grid": (0, 60)}
_STAGES |= {"safe": (60, 75), "loads": (75, 90), "frontier": (90, 100)}
_SAFE_COST = 4  # times the proposed choice's; no dearer choice is tried
_CURVES = 8
_NEAREST_TRIED = 4
_TIES_TRIED = 6


class Planner:
    def __init__(
        self, scenario: Scenario, workers: Workers, progress: Callable[[int, int], None] | None = None
    ) -> None:
        if not scenario.slo.bounds:
            raise InputError("slo: plan needs a bound. Set one, as in --set slo.ttft_ms=2000.")
        self._assumptions: list[str] = []
        self.scenario = self._with_acceptance_by_position(loading.override(scenario, {"mode": "timing", "faults": []}))
        self._given = {k: v for k, v in loading.given_keys(self.scenario).items() if k not in ("sweep", "plan")}
        self._trials = Trials(self._given, workers, scenario.slo.attainment)
        self._judge = Judge(self._trials)
        prices = {name.lower(): price for name, price in scenario.plan.prices.items()}
        as_given = Setting(self._given, {}, scenario.cluster.prefill_replicas > 0, as_given=True)
        self._today = Today(Choice(as_given, {}, prices))
        self._progress = progress
        self._percent = 0

    def plan(self) -> PlanSummary:
        self._trials.traffic(self._today.choice.setting)  # a bad workload is refused here, and its notes are given once
        with suppress(InputError):  # only for its warnings: another choice may run where today's cannot
            resolve(self.scenario)
        search = Search(self._judge)
        ladders, best = self._search_grid(search) if self.scenario.plan.search else self._search_layouts(search)
        best = best and self._least_changed(self._judge, best, ladders)
        findings: Findings = {
            "format_version": FORMAT_VERSION,
            "kind": "plan",
            "slo": self.scenario.slo.model_dump(),
            "points": sum(map(len, ladders)),
            "search_runs": self._trials.made,
            "searched_keys": list(self.scenario.plan.search),
            "failed_on_fresh_seeds": [plain(c.overrides) for c in search.unconfirmed if self._judge.sustains(c)],
            "not_sustained": [plain(c.overrides) for c in search.unconfirmed if not self._judge.sustains(c)],
            "today": self._with_highest_load(self._today.choice),
            "refused_today": [each.removeprefix("engine: ") for each in self._today.choice.setting.started.refused],
            "frontier": [],
            "candidates": [],
            "assumptions": [],
        }
        safe = best and self._safe(best, ladders)
        if best and safe and safe.cost == best.cost:
            best = safe
        chosen = best or self._nearest(ladders)
        summary = self._proposal(findings, best, safe) if best else self._no_proposal(findings, chosen)
        winner = summary["nearest"] if summary["proposed"] is None else summary["proposed"]
        summary["candidates"] = losers(self._trials, search, ladders, best, winner["settings"])
        searched = {size.hardware for first, *_ in ladders for size in (first.setting.size, first.setting.prefill_size)}
        if unsearched := sorted(self._today.choice.prices.keys() - searched):
            self._assumptions.append(
                f"{', '.join(unsearched)} has a price and was not searched. To compare GPUs, list them in plan.search."
            )
        self._advance("frontier", 0)
        summary["frontier"] = frontier(self._trials, self._curves(chosen, ladders))
        summary["assumptions"] = list(dict.fromkeys(self._assumptions))
        self._advance("frontier", 1)
        return summary

    def _stage(self, stage: str) -> Callable[[float], None]:
        return functools.partial(self._advance, stage)

    def _advance(self, stage: str, share: float) -> None:
        start, end = _STAGES[stage]
        while self._progress and self._percent < int(start + share * (end - start)):
            self._percent += 1
            self._progress(self._percent, 100)

    def _with_acceptance_by_position(self, scenario: Scenario) -> Scenario:
        acceptance = acceptance_across_lengths(scenario, scenario.plan.search)
        if not acceptance:
            return scenario
        self._assumptions.append(
            f"Your mean acceptance is spread over draft positions as {acceptance}. Real ones may fall faster."
        )
        keys = {
            "acceptance": acceptance,
            "acceptance_length": None,
            "accept_ratio": None,
            "accept_ratio_per_head": None,
        }
        return loading.override(scenario, {f"engine.speculative_config.{name}": value for name, value in keys.items()})

    def _search_grid(self, search: Search) -> tuple[list[Ladder], Choice | None]:
        plan = self.scenario.plan
        ladders = grid_ladders(self._given, grid_points(plan.search, "plan.search"), self._today.choice.prices)
        ladders = [[c for c in ladder if c.gpus <= (plan.max_gpus or c.gpus)] for ladder in ladders]
        ladders = sorted(filter(None, ladders), key=lambda ladder: ladder[0].cost)
        return ladders, search.cheapest(ladders, self._unchanged(ladders), self._stage("grid"))

    def _search_layouts(self, search: Search) -> tuple[list[Ladder], Choice | None]:
        space = Space(self._given, self._today.choice, self.scenario.plan.max_gpus)
        if space.is_pinned:
            self._assumptions.append("The layout stays as it is, since the scenario fixes the size of the KV pool.")
        ladders = space.unsplit()
        best = self._unchanged(ladders)
        quick = [ladder for ladder in ladders if not ladder[0].setting.is_pipeline]
        best = search.cheapest(quick, best, self._stage("layouts"))
        splits = space.splits(self._trials, best)
        best = search.cheapest(splits, best, self._stage("splits"))
        pipelines = [ladder for ladder in ladders if ladder[0].setting.is_pipeline]  # the slowest to simulate
        return ladders + splits, search.cheapest(pipelines, best, self._stage("pipelines"))

    def _unchanged(self, ladders: list[Ladder]) -> Choice | None:
        """Today's choice, if it is in the search and meets the SLO. Then only a cheaper one replaces it."""
        if not ladders:
            raise InputError(f"plan.max_gpus: no choice has as few as {self.scenario.plan.max_gpus} GPUs. Raise it.")
        if any(ladder[0].setting.drops_speculation for ladder in ladders):
            self._assumptions.append(
                "Speculation is off: no acceptance figures were given, and defaults cannot justify it."
            )
        unchanged = next(filter(self._today.is_same, (choice for ladder in ladders for choice in ladder)), None)
        is_enough = unchanged and self._judge.passes([unchanged])[0] and self._judge.confirms(unchanged)
        return unchanged if is_enough else None

    def _with_highest_load(self, choice: Choice) -> ChoiceSummary:
        described = describe(self._trials, choice)
        if "slo_attainment" not in described:
            return described | {"highest_load": None}
        requests = len(self._trials.traffic(choice.setting).specs)
        is_hopeless = too_many_miss_alone(described["missed_alone"], requests, self._trials.target)
        return described | {"highest_load": highest_load(self._trials, choice, is_hopeless)}

    def _curves(self, chosen: Choice, ladders: list[Ladder]) -> list[Choice]:
        """The chosen setting, and the smallest others whose replica takes no more GPUs than it or today's.

        A pipeline is slow to simulate, so it has a curve only if it was chosen or asked for.
        """
        most = max(chosen.gpus, self._today.choice.setting.size.gpus)
        firsts = {ladder[0].setting: ladder[0] for ladder in ladders if not ladder[0].prefill_replicas}
        others = [c for setting, c in firsts.items() if setting is not chosen.setting and setting.size.gpus <= most]
        if not self.scenario.plan.search:
            others = [choice for choice in others if not (choice.setting.is_pipeline and choice.setting.overrides)]
        others.sort(key=lambda choice: (bool(choice.setting.overrides), choice.setting.size.gpus))
        curves: list[Choice] = []
        for choice in [chosen, *others]:
            if len(curves) < _CURVES and not choice.setting.started.problem:
                curves.append(choice)
        return curves

    def _nearest(self, ladders: list[Ladder]) -> Choice:
        """Of the settings at their highest replica counts. Those that looked best before they stopped are run whole."""
        tops = [ladder[-1] for ladder in ladders if not ladder[-1].setting.started.problem]

        def promise(top: Choice) -> tuple[float, float]:
            outcome = self._trials.known(Trial(top, stop_at=Slowdown())) or {}
            return outcome.get("stopped_at", attainment(outcome)), -self._judge.prompt_ms(top)

        tried = sorted(tops, key=promise, reverse=True)[:_NEAREST_TRIED] or [ladders[0][-1]]
        outcomes = self._trials.run([Trial(top) for top in tried])
        if all("reason" in outcome for outcome in outcomes):
            where = " in plan.search" if self.scenario.plan.search else ""
            raise InputError(f"No choice{where} can run. The first says: {outcomes[0]['reason']}")
        return max(zip(tried, outcomes), key=lambda pair: attainment(pair[1]))[0]

    def _no_proposal(self, findings: Findings, nearest: Choice) -> NoProposal:
        if self.scenario.plan.search and REPLICAS not in self.scenario.plan.search:
            self._assumptions.append(
                f"The replica count stays as it is. To search it too, add {REPLICAS} to plan.search."
            )
        described = describe(self._trials, nearest)
        return {**findings, "answer": "misses", "verdict": "misses", "proposed": None, "nearest": described}

    def _safe(self, best: Choice, ladders: list[Ladder]) -> Choice | None:
        """The cheapest that meets the SLO at the bad end of its interval."""
        strict = Judge(self._trials, self._trials.one(Trial(best))["slo"]["bad_end"])
        if strict.passes([best])[0] and strict.confirms(best):
            return best

        own_first = sorted(ladders, key=lambda ladder: (best not in ladder, ladder[0].setting.is_split))
        open_ladders = [
            [choice for choice in ladder if best.cost <= choice.cost <= _SAFE_COST * best.cost and choice is not best]
            for ladder in own_first
        ]
        safe = Search(strict).cheapest(open_ladders, None, self._stage("safe"))
        return safe and self._least_changed(strict, safe, ladders)

    def _least_changed(self, judge: Judge, best: Choice, ladders: list[Ladder]) -> Choice:
        """Of the choices that cost what `best` does, the nearest to today's that the judge passes too."""
        changes = self._today.count_changes
        ties = [c for ladder in ladders for c in ladder if c.cost == best.cost and changes(c) < changes(best)]
        tried = sorted((tie for tie in ties if not tie.setting.started.problem), key=changes)[:_TIES_TRIED]
        return next((tie for tie in tried if judge.passes([tie])[0] and judge.confirms(tie)), best)

    def _commands(self, choice: Choice) -> list[Command]:
        scenario = loading.override(self.scenario, choice.overrides)
        with captured_log():
            return launching(resolve(scenario), scenario.engine).launch["commands"]

    def _proposal(self, findings: Findings, best: Choice, safe: Choice | None) -> Proposal:
        self._advance("loads", 0)
        proposed = self._with_highest_load(best)
        self._advance("loads", 0.8)
        fresh = fresh_outcomes(self._trials, best)
        proposed["fresh_seed_attainment"] = [attainment(outcome) for outcome in fresh]
        if safe is not best:
            proposed["answer"] = "may meet"
            proposed["verdict"] = "within the model's error"
        scenario = loading.override(self.scenario, best.overrides)
        with captured_log():
            setup = resolve(scenario)
        outcome = self._trials.one(Trial(best))
        launch, model, port, launch_notes = launching(setup, scenario.engine)
        benchmark = benchmark_of(setup.scenario, self._trials.traffic(best.setting).clients, outcome["slo"])
        predicted = self._trials.one(Trial(best, benchmark.overrides))
        ttft_ms, tpot_ms = (predicted["summary"][name] or 0 for name in MEANS)
        long = None if safe is best else long_benchmark_of(benchmark, outcome["slo"])
        bad_end = outcome["slo"]["bad_end"]
        self._assumptions += [
            f"Step times: {setup.standing['basis']}. At the bad end of the prediction interval, TTFT is "
            f"{bad_end.ttft - 1:.0%} higher and TPOT {bad_end.tpot - 1:.0%} higher.",
            "Adding replicas never lowers attainment.",
            *proposed["notes"],
            *_change_notes(best, ENGINE_NAMES[launch["scheduler"]]),
            *launch_notes,
        ]
        fewer = best.with_replicas(best.replicas - 1) if best.replicas > 1 else None
        return {
            **findings,
            "answer": proposed["answer"],
            "verdict": proposed["verdict"],
            "proposed": proposed,
            "changes": self._today.changes(best),
            "one_replica_fewer": describe(self._trials, fewer) if fewer else None,
            "safe": self._with_highest_load(safe) if safe and safe is not best else None,
            "safe_commands": self._commands(safe) if safe and safe is not best else [],
            "doubt": None if safe is best else doubt(self._trials, best),
            "to_measure": [] if safe is best else thresholds(self._trials, best, benchmark, long),
            **launch,
            "benchmark": benchmark.line(scenario, model, port),
            "benchmark_note": f"{benchmark.what}, as text of its mean lengths. That is smoother than real traffic, so "
            f"compare it with the prediction: mean TTFT {ttft_ms:,.0f} ms, mean TPOT {tpot_ms:,.1f} ms.",
            "long_benchmark": long.line(scenario, model, port) if long else None,
            "long_benchmark_note": f"{long.what}." if long else None,
            "benchmark_settings": plain(benchmark.overrides),
        }


def _change_notes(choice: Choice, engine_name: str) -> list[str]:
    changes = dict(choice.setting.started.changes)
    if choice.setting.drops_speculation:
        del changes[DRAFT_LENGTH]
    numbers = {key.removeprefix("engine."): value for key, value in changes.items() if type(value) is int and value > 1}
    others = {key: value for key, value in changes.items() if key.removeprefix("engine.") not in numbers}
    notes = []
    if numbers:
        lowered = " and ".join(f"{key} to {value:,}" for key, value in numbers.items())
        notes.append(f"The plan lowers {lowered}, since {engine_name} would not start with more.")
    if others:
        changed = " and ".join(f"{key} to {str(value).lower()}" for key, value in others.items())
        notes.append(f"The plan sets {changed}, since {engine_name} runs only so.")
    return notes
