"""What a plan chooses among: settings, each at some number of replicas."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from sim.assembly.refusals import WOULD_REFUSE
from sim.assembly.setup import Setup, resolve
from sim.assembly.sources import apply_engine_file
from sim.core.errors import InputError, suggest
from sim.cost.hardware import load_hardware
from sim.io.documents import Document, Overrides
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Engine
from sim.studies.parallel.tasks import captured_log
from sim.studies.planning.launch.startable import needed_changes, obstacles
from sim.studies.search.sweep import DRAFT_LENGTH

REPLICAS = "cluster.replicas"
PREFILL_REPLICAS = "cluster.prefill_replicas"
_ROUNDS_OF_CHANGES = 5


class ReplicaSize(NamedTuple):
    gpus: int
    hardware: str  # its name, in lower case
    layout: str  # in words


class Started(NamedTuple):
    """A setting as the real engine would start. It has a setup or a problem."""

    changes: Overrides  # without which the engine would refuse it
    setup: Setup | None = None
    problem: str | None = None
    refused: tuple[str, ...] = ()  # why the engine would not start a setting that is kept as given


class Setting:
    """All of a deployment but the number of its replicas."""

    def __init__(self, given: Document, overrides: Overrides, is_split: bool, as_given: bool = False) -> None:
        """With `as_given` nothing is changed, even if the engine would refuse it."""
        self._given = given
        self._as_given = as_given
        self.is_split = is_split
        self.scenario = loading.build(given, overrides, "scenario", "plan.search")
        self.as_read = self.scenario.model_copy(deep=True)  # with what its engine file says
        with captured_log():
            apply_engine_file(self.as_read)
        engine = self.as_read.engine
        draft = engine.speculation
        self.drops_speculation = draft is not None and not draft.acceptance_keys and not as_given
        self.overrides = overrides
        self.is_pipeline = engine.pipeline_parallel_size > 1
        self.size = _size(engine, self.as_read.hardware)
        self.prefill_size = self._prefill_size(engine) if is_split else self.size

    def _prefill_size(self, decode: Engine) -> ReplicaSize:
        keys = dict(self.scenario.cluster.prefill)
        hardware = keys.pop("hardware", self.as_read.hardware)
        if keys.get("file"):
            return _size(read_engine(Engine.model_validate(keys)).engine, hardware)
        return _size(decode.model_copy(update=keys), hardware)

    @functools.cached_property
    def started(self) -> Started:
        changes: Overrides = {DRAFT_LENGTH: 0} if self.drops_speculation else {}
        counts = {PREFILL_REPLICAS: int(self.is_split)}
        with captured_log() as messages:
            try:
                for _ in range(_ROUNDS_OF_CHANGES):
                    setup = resolve(loading.build(self._given, self.overrides | changes | counts, "scenario"))
                    if self._as_given:
                        return Started({}, setup, refused=tuple(each for each in messages if WOULD_REFUSE in each))
                    if not (more := needed_changes(setup)):
                        break
                    changes |= more
            except InputError as error:
                return Started(changes, problem=" ".join(str(error).split()))
        if found := obstacles(setup):
            return Started(changes, problem=found[0])
        return Started(changes, setup)


def _size(engine: Engine, hardware: str) -> ReplicaSize:
    tp, dp, pp = engine.tensor_parallel_size, engine.data_parallel_size, engine.pipeline_parallel_size
    ep = engine.expert_parallel_size or (tp * dp if engine.enable_expert_parallel else 1)
    others = [f"{name}{size}" for name, size in (("DP", dp), ("EP", ep), ("PP", pp)) if size > 1]
    return ReplicaSize(tp * dp * pp, load_hardware(hardware).name.lower(), " ".join([f"TP{tp}", *others]))


@dataclass(frozen=True, eq=False)
class Choice:
    setting: Setting
    counts: Overrides  # the keys for the numbers of replicas that differ from the setting's own
    prices: dict[str, float]  # by hardware, in lower case

    @property
    def replicas(self) -> int:
        return int(self.counts.get(REPLICAS, self.setting.as_read.cluster.replicas))

    @property
    def prefill_replicas(self) -> int:
        return int(self.counts.get(PREFILL_REPLICAS, self.setting.scenario.cluster.prefill_replicas))

    @property
    def overrides(self) -> Overrides:
        return self.setting.overrides | self.counts | self.setting.started.changes

    @property
    def gpus(self) -> int:
        return self.replicas * self.setting.size.gpus + self.prefill_replicas * self.setting.prefill_size.gpus

    @property
    def price(self) -> float | None:
        """Of an hour."""
        roles = ((self.replicas, self.setting.size), (self.prefill_replicas, self.setting.prefill_size))
        if any(size.hardware not in self.prices for _, size in roles):
            return None
        return sum(count * size.gpus * self.prices[size.hardware] for count, size in roles)

    @functools.cached_property
    def cost(self) -> float:
        """Rounded, so that equal prices are equal however they were added up."""
        return self.gpus if self.price is None else round(self.price, 9)

    @property
    def layout(self) -> str:
        decode = f"{self.replicas} x {self.setting.size.layout}"
        if not self.prefill_replicas:
            return decode
        return f"{self.prefill_replicas} x {self.setting.prefill_size.layout} prefill + {decode} decode"

    def with_replicas(self, replicas: int, prefill_replicas: int | None = None) -> "Choice":
        counts = self.counts | {REPLICAS: replicas}
        if prefill_replicas is not None and prefill_replicas != self.prefill_replicas:
            counts[PREFILL_REPLICAS] = prefill_replicas
        return Choice(self.setting, counts, self.prices)

    def smallest(self) -> "Choice":
        """One replica of each role."""
        return self.with_replicas(1, min(1, self.prefill_replicas))

    def smallest_in_ratio(self) -> "Choice":
        copies = math.gcd(self.replicas, self.prefill_replicas)
        return self.with_replicas(self.replicas // copies, self.prefill_replicas // copies)


Ladder = list[Choice]
"""Choices of one setting. Each has at least as many replicas of each role as the one before."""


def grid_ladders(given: Document, points: list[Overrides], prices: dict[str, float]) -> list[Ladder]:
    """A ladder for each of a grid's settings and numbers of prefill replicas."""
    settings: dict[tuple[str, bool], Setting] = {}
    ladders: dict[tuple[Setting, int], dict[int, Choice]] = {}
    for point in points:
        counts = {key: _count(key, value) for key, value in point.items() if key in (REPLICAS, PREFILL_REPLICAS)}
        rest = {key: value for key, value in point.items() if key not in counts}
        cluster = rest.get("cluster", given.get("cluster")) or {}
        is_split = bool(counts.get(PREFILL_REPLICAS, isinstance(cluster, dict) and cluster.get("prefill_replicas")))
        if (repr(rest), is_split) not in settings:
            settings[repr(rest), is_split] = priced(Setting(given, rest, is_split), prices)
        choice = Choice(settings[repr(rest), is_split], counts, prices)
        ladders.setdefault((choice.setting, choice.prefill_replicas), {})[choice.replicas] = choice
    return [[rungs[replicas] for replicas in sorted(rungs)] for rungs in ladders.values()]


def _count(dotted: str, value: object) -> int:
    cluster = loading.build({}, {dotted: value}, "scenario", "plan.search").cluster
    return cluster.replicas if dotted == REPLICAS else cluster.prefill_replicas


def priced(setting: Setting, prices: dict[str, float]) -> Setting:
    """Refuses a setting whose hardware lacks a price while others have one."""
    for size in (setting.size, setting.prefill_size):
        if prices and size.hardware not in prices:
            hint = suggest(size.hardware, prices)
            raise InputError(f"plan.prices: has no price for {size.hardware}. {hint} Or add it.")
    return setting
