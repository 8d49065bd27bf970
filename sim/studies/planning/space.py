"""The ladders of a plan that is given no `plan.search`."""

import math

from sim.core import limits
from sim.cost.hardware import load_hardware
from sim.cost.model_config import load_shape
from sim.io.documents import Document, Overrides
from sim.studies.parallel.replays import Replay
from sim.studies.planning.choices import PREFILL_REPLICAS, REPLICAS, Choice, Ladder, Setting, priced
from sim.studies.planning.judging import Judge
from sim.studies.planning.layouts import ParallelLayout, layouts_for
from sim.studies.planning.trials import Trial, Trials

_MOST_REPLICAS = 1024
_REPLICAS_OF_TODAY = 64  # without `plan.max_gpus`, the limit is the GPUs of this many of today's replicas
_PREFILL_SHARES = (0.5, 0.35, 0.65, 0.2, 0.8, 0.1)  # of a split's GPUs
_PREFILL_LAYOUTS = 2  # the quickest, which are each tried with every decode layout
_BURST = 64  # prompts for each engine, to time a layout's prefill


class Space:
    def __init__(self, given: Document, today: Choice, max_gpus: int | None) -> None:
        self._given = given
        self._today = today
        self._prices = today.prices
        scenario = today.setting.as_read
        self._engine = scenario.engine
        self.is_pinned = bool(self._engine.num_gpu_blocks_override or self._engine.kv_cache_memory_bytes)
        self._max_gpus = max_gpus or today.with_replicas(max(_REPLICAS_OF_TODAY, today.replicas)).gpus
        node = scenario.cluster.cards_per_node or load_hardware(scenario.hardware).cards_per_node
        self._layouts = [] if self.is_pinned else layouts_for(load_shape(scenario.model), self._engine, node)
        self._mixed: dict[ParallelLayout, Setting] = {}

    def unsplit(self) -> list[Ladder]:
        """Today's setting, whatever it is, and then each layout with prefill and decode together."""
        own = priced(Setting(self._given, {}, self._today.setting.is_split), self._prices)
        settings = [own]
        together: Overrides = {PREFILL_REPLICAS: 0, "cluster.prefill": {}} if own.is_split else {}
        for layout in self._layouts:
            overrides = self._engine_keys(layout) | together
            self._mixed[layout] = Setting(self._given, overrides, is_split=False) if overrides else own
            if overrides:
                settings.append(self._mixed[layout])
        counts = [{REPLICAS: replicas} for replicas in range(1, _MOST_REPLICAS + 1)]
        return [ladder for setting in settings if (ladder := self._ladder(setting, counts))]

    def splits(self, trials: Trials, best: Choice | None) -> list[Ladder]:
        """For each pair of layouts, a ladder at each of several ratios. Call `unsplit` first."""
        own = self._today.setting
        settings = [Setting(self._given, {}, is_split=True)] if own.is_split else []
        usable = {
            layout: setting
            for layout, setting in self._mixed.items()
            if layout.pp == 1 and self._leaves_room(setting, best) and not setting.started.problem
        }
        for prefill in self._quickest_prefills(trials, usable):
            for decode, setting in usable.items():
                differing = {name: value for name, value in prefill.keys().items() if value != decode.keys()[name]}
                overrides = self._engine_keys(decode)
                if differing or setting.scenario.cluster.prefill or own.is_split:
                    overrides["cluster.prefill"] = differing
                settings.append(Setting(self._given, overrides, is_split=True))
        ladders = (self._ladder(each, _split_counts(each, share)) for each in settings for share in _PREFILL_SHARES)
        return [ladder for ladder in ladders if ladder]

    def _engine_keys(self, layout: ParallelLayout) -> Overrides:
        return {f"engine.{name}": value for name, value in layout.changes_to(self._engine).items()}

    def _leaves_room(self, setting: Setting, best: Choice | None) -> bool:
        """For a replica of the other role."""
        return setting.size.gpus + 1 < (best.gpus if best else self._max_gpus + 1)

    def _quickest_prefills(self, trials: Trials, usable: dict[ParallelLayout, Setting]) -> list[ParallelLayout]:
        """By prompts a second per GPU, among those that can meet the bound on TTFT."""
        judge = Judge(trials)
        bursts = {}
        for layout, setting in usable.items():
            choice = Choice(setting, {REPLICAS: 1}, self._prices)
            if not judge.is_hopeless(choice):
                bursts[layout] = Trial(choice, workload=Replay(_BURST * layout.dp, math.inf, prefill_only=True))
        rates = {
            layout: outcome["summary"]["request_throughput"] / layout.gpus
            for layout, outcome in zip(bursts, trials.run(list(bursts.values())))
            if "summary" in outcome
        }
        return sorted(rates, key=lambda layout: -rates[layout])[:_PREFILL_LAYOUTS]

    def _ladder(self, setting: Setting, counts: list[Overrides]) -> Ladder:
        ladder = []
        for each in counts:
            choice = Choice(setting, each, self._prices)
            if choice.gpus > min(self._max_gpus, limits.ENGINES):
                break
            ladder.append(choice)
        return ladder


def _split_counts(setting: Setting, share: float) -> list[Overrides]:
    """Each adds one replica, to the role that is furthest below its share of the GPUs."""
    prefill = 1
    decode = 1
    counts: list[Overrides] = []
    while max(prefill, decode) <= _MOST_REPLICAS:
        counts.append({REPLICAS: decode, PREFILL_REPLICAS: prefill})
        prefill_gpus = (prefill + 0.5) * setting.prefill_size.gpus
        decode_gpus = (decode + 0.5) * setting.size.gpus
        if prefill_gpus / share <= decode_gpus / (1 - share):
            prefill += 1
        else:
            decode += 1
    return counts
