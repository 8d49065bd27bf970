"""Step time from measured operator tables. Collectives, the vision tower and host time stay analytic."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sim.core.errors import InputError
from sim.core.records import Chunk
from sim.cost.analytic import AnalyticCost
from sim.cost.coefficients import Coefficients
from sim.cost.deployment import Deployment, PlacedLayer
from sim.cost.graphs import Graphs
from sim.cost.terms import Times, charge, price
from sim.io import files, markup, values
from sim.io.table import number_column, plain, read_table

_ONCE_A_STEP = ("embedding", "final_layernorm")
_MLP = ("gate_up_proj", "act_fn", "down_proj")
_ATTENTION_AXES = ("prefill_chunk", "kv_prefill", "n_decode", "kv_decode")


class Grid:
    """Linear interpolation, one axis after another, over a grid that may be ragged. Past the end it extrapolates."""

    def __init__(self, points: Iterable[Sequence[float]]) -> None:
        groups: dict[float, list[Sequence[float]]] = {}
        for first, *rest in points:
            groups.setdefault(first, []).append(rest)
        self.axis = sorted(groups)
        self.inner = [groups[x][0][0] if len(groups[x][0]) == 1 else Grid(groups[x]) for x in self.axis]

    def __call__(self, x: float, *rest: float) -> float:
        def at(index: int) -> float:
            inner = self.inner[index]
            return inner(*rest) if isinstance(inner, Grid) else inner

        axis = self.axis
        high = min(bisect_left(axis, x), len(axis) - 1)
        if high == 0 or axis[high] == x:
            return at(high)
        # Neighbouring measurements are noisy, so extrapolate from a point about half as far out.
        low = high - 1 if x < axis[high] else min(high - 1, bisect_left(axis, axis[high] / 2))
        near, far = at(low), at(high)
        rise = far - near if x < axis[high] else max(0.0, far - near)
        return far + rise * (x - axis[high]) / (axis[high] - axis[low])


def _rows(path: Path, *columns: str) -> Iterator[tuple[Any, ...]]:
    """The named columns and the time in nanoseconds."""
    with files.open_text(path) as stream:
        table = read_table(path, stream, lambda names: names >= {plain(name) for name in (*columns, "time_us")})
        rows = list(table.rows)
    if not rows:
        raise InputError(f"{path}: expected rows under the columns {', '.join(columns)}, time_us.")

    def column(name: str, convert: Callable[[Any], Any]) -> Iterator[Any]:
        for line, row in rows:
            try:
                yield convert(row.get(plain(name)))
            except values.BadValue as error:
                raise InputError(f"{path}, line {line}: {name} {error}.") from None

    cells = [
        column(name, _operator if name == "layer" else partial(values.count, delimiter=table.delimiter))
        for name in columns
    ]
    times_us = number_column(path, rows, "time_us")
    for (line, _), time_us in zip(rows, times_us):
        if not 0 <= time_us < 1e12:
            raise InputError(f"{path}, line {line}: time_us is {time_us:g}. Give microseconds, 0 or more.")
    return zip(*cells, (time_us * 1e3 for time_us in times_us))


def _operator(value: Any) -> str:
    name = str(value or "").strip().lower()
    if name in ("", "total", "sum"):  # every operator's time is added, so this one's would count twice
        raise values.BadValue(f"is '{name}'. Name the operator, or remove the row")
    return name


def _by_operator(path: Path, axis: str) -> dict[str, Grid]:
    points: dict[str, list[list[float]]] = {}
    for name, *point in _rows(path, "layer", axis):
        points.setdefault(name, []).append(point)
    return {name: Grid(rows) for name, rows in points.items()}


class Tables:
    """A folder of kernel times for one layer on one card."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.meta = markup.read_mapping(folder / "meta.yaml") if (folder / "meta.yaml").exists() else {}
        self.dense = _by_operator(folder / "dense.csv", "tokens")
        self.per_sequence = _by_operator(folder / "per_sequence.csv", "sequences")
        attention = list(_rows(folder / "attention.csv", *_ATTENTION_AXES))
        self.attention = Grid(attention)
        self.attention_limits = [max(column) for column in zip(*attention)]
        moe = folder / "moe.csv"
        self.moe = Grid(_rows(moe, "tokens", "activated_experts")) if moe.exists() else None

    def skew(self, tp: int) -> float:
        """The profiler's own fit of how unequal contexts slow decode attention, where it made one."""
        try:
            per_tp = self.meta["skew_fit"]["per_tp"]
            alpha = float((per_tp.get(tp) or per_tp[str(tp)])["alpha_default"])
        except (KeyError, TypeError, ValueError, AttributeError):
            return 0.0
        return alpha if 0 <= alpha <= 1 else 0.0


def _refuse_mismatch(tables: Tables, deployment: Deployment) -> None:
    model = deployment.model
    folder = tables.folder
    if (match := re.search(r"tp(\d+)$", folder.name)) and int(match[1]) != deployment.tp:
        raise InputError(f"profile: {folder} was measured at tensor_parallel_size {match[1]}. Set that.")
    if model.experts and tables.moe is None:
        raise InputError(f"profile: {folder} has no moe.csv, which {model.name} needs. Use its own tables.")
    if any(not placed.layer.experts for placed in deployment.layers) and not tables.dense.keys() & set(_MLP):
        raise InputError(f"profile: {folder} times no dense MLP, which {model.name} has. Use its own tables.")
    if any(placed.layer.states or placed.layer.blocks < 2 for placed in deployment.layers):
        raise InputError(f"profile: {folder} times attention layers, and {model.name} has others. Remove the key.")


class TableCost(AnalyticCost):
    def __init__(self, tables: Tables, deployment: Deployment, coefficients: Coefficients, graphs: Graphs) -> None:
        super().__init__(deployment, coefficients, graphs, query_tile=1, skew=tables.skew(deployment.tp))
        self.tables = tables
        self._outside: dict[str, float] = {}
        self._notes: list[str] = []
        self._decode_layers = deployment.model.layers + deployment.draft_forwards
        self._prefill_layers = deployment.model.layers + deployment.has_draft_layer
        _refuse_mismatch(tables, deployment)
        for kind, name in (("model", deployment.model.name), ("hardware", deployment.hardware.name)):
            if (measured := tables.meta.get(kind)) and plain(name) not in plain(measured):
                self._notes.append(f"The operator tables were measured on {measured}, not {name}.")
        self.foreign = bool(self._notes)
        quantised = deployment.precision != "bf16" or deployment.kv_bytes != 2
        if quantised and tables.meta.get("variant") == "bf16":
            self._notes.append("The operator tables are for bf16; quantisation changes only KV capacity.")

    def _check_range(self, axis: str, value: float, limit: float) -> None:
        if value > limit:
            self._outside[axis] = limit

    def _look_up(self, grid: Grid, axis: str, value: int) -> float:
        self._check_range(axis, value, grid.axis[-1])
        return grid(value)

    @staticmethod
    def _split_like(analytic: Times, measured_ns: float) -> Times:
        """A table gives only a total, so the analytic model says how much of it is reading weights."""
        parts = price(analytic)
        weights_ns = measured_ns * parts.weights / (parts.weights + parts.compute)
        return charge("bandwidth_efficiency", weights_ns) + charge("compute_efficiency", measured_ns - weights_ns)

    def embedding(self, tokens: int) -> Times:
        grids = [grid for name, grid in self.tables.dense.items() if name in _ONCE_A_STEP]
        return charge("compute_efficiency", sum(self._look_up(grid, "tokens", tokens) for grid in grids))

    def layer(self, tokens: int, placed: PlacedLayer) -> Times:
        moe = placed.layer.experts is not None
        total = sum(
            self._look_up(grid, "tokens", tokens) * (2 if name == "layernorm" else 1)
            for name, grid in self.tables.dense.items()
            if name not in _ONCE_A_STEP and not (moe and name in _MLP)
        )
        if moe and self.tables.moe:
            deployment = self.deployment
            if deployment.layout.ep > 1:  # a card holds whole experts, and takes its share of all tokens
                total += self.tables.moe(max(1.0, tokens / deployment.tp), self.products.experts_read(tokens))
            else:
                total += self.tables.moe(tokens, self.products.experts_read(tokens) * deployment.tp)
        return self._split_like(super().layer(tokens, placed), total)

    def head(self, rows: int, vocab: int) -> Times:
        total = sum(self._look_up(grid, "sequences", rows) for grid in self.tables.per_sequence.values())
        return self._split_like(super().head(rows, vocab), total * vocab / self.model.vocab)

    def slopes(self) -> None:
        return None

    def decode_ns(self, fixed_ns: int, decoders: int, contexts: Sequence[int]) -> list[int]:
        return [fixed_ns + self._decode_only_ns(decoders, context) for context in contexts]

    def _decode_only_ns(self, decoders: int, context: int) -> int:
        return int(self._decode_layers * self.tables.attention(0, 0, decoders, context / decoders))

    def attention_ns(self, decoders: int, rows: int, context: int, prefills: Sequence[Chunk]) -> tuple[int, int]:
        decode_ns = self._decode_only_ns(decoders, context) if decoders else 0
        if not prefills:
            return decode_ns, 0
        # The tables hold one chunk a step. Several are priced as one with as many pairs of query and key.
        chunk = math.sqrt(sum(prefill.rows**2 for prefill in prefills))
        cached = sum(self.reach(prefill.start) * prefill.rows for prefill in prefills) / chunk
        point = (chunk, cached, decoders, context / max(decoders, 1))
        for axis, value, limit in zip(_ATTENTION_AXES[:2], point, self.tables.attention_limits):
            self._check_range(axis, value, limit)
        return decode_ns, max(0, int(self._prefill_layers * self.tables.attention(*point)) - decode_ns)

    def notes(self, decoders: int, context: int) -> list[str]:
        # Decode steps are priced ahead of time, so their range is checked here, on what really ran.
        for axis, value, limit in zip(_ATTENTION_AXES[2:], (decoders, context), self.tables.attention_limits[2:]):
            self._check_range(axis, value, limit)
        ends = ", ".join(f"{axis} {limit:,.0f}" for axis, limit in sorted(self._outside.items()))
        warning = f"Warning: the operator tables end at {ends}; times beyond are extrapolated."
        return [*self._notes, warning] if ends else self._notes
