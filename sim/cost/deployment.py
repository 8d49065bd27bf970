"""A model laid out on cards, with the format of each of its matrices."""

import functools
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from sim.core.errors import InputError, suggest
from sim.cost.hardware import Hardware
from sim.cost.layout import Layout
from sim.cost.precision import DTYPE_BYTES, FLOAT32, KV_BYTES, PLAIN, Format, Quantization, requested_quantization
from sim.cost.shape import Layer, Matrix, ModelShape
from sim.scenario.schema import Engine

EAGLE3_VOCAB = 32_000
Weights = tuple[tuple[Format, float], ...]
"""Parameters in each format."""


def weight_bytes(weights: Weights) -> float:
    return sum(format_.weight_bytes * params for format_, params in weights)


@dataclass(frozen=True)
class PlacedLayer:
    layer: Layer
    dense: Weights  # on one GPU, of all but the routed experts
    expert: Weights  # of one whole expert


class Kept(NamedTuple):
    """What some layers keep for a request on one GPU, in bytes."""

    per_token: float  # in the layers that keep every token
    windows: list[tuple[int, float]]  # each length, and the bytes for a token within it
    state: float


@functools.lru_cache(64)
def _placed_layers(model: ModelShape, quantization: Quantization, plain: Format, tp: int) -> tuple[PlacedLayer, ...]:
    """In order, and then the MTP layer and the EAGLE3 layer."""

    def weights(matrices: list[Matrix], prefixes: tuple[str, ...], ranks: int) -> Weights:
        params: dict[Format, float] = {}
        for matrix in matrices:
            names = [prefix + name for prefix in prefixes for name in matrix.names]
            format_ = quantization.format_of(names) if matrix.quantizable else PLAIN
            format_ = plain if format_ == PLAIN else format_
            params[format_] = params.get(format_, 0) + matrix.params_per_rank(ranks)
        return tuple(params.items())

    def place(layer: Layer, *prefixes: str) -> PlacedLayer:
        expert = weights(list(layer.experts.matrices), prefixes, 1) if layer.experts else ()
        return PlacedLayer(layer, weights(layer.matrices, prefixes, tp), expert)

    by_index = {index: group.layer for group in model.groups for index in group.indices}
    draft = (f"layers.{model.layers}.", "mtp.layers.0.")
    base = [place(by_index[index], f"layers.{index}.") for index in range(model.layers)]
    return (*base, place(model.mtp_layer, *draft), place(model.eagle_layer, *draft))


@dataclass(frozen=True)
class Deployment:
    model: ModelShape
    hardware: Hardware
    layout: Layout
    quantization: Quantization
    plain: Format  # of what is not quantised
    kv_cache_dtype: str
    draft_method: str | None
    draft_tokens: int
    draft_forwards: int

    @classmethod
    def of(cls, model: ModelShape, hardware: Hardware, engine: Engine) -> "Deployment":
        quantization = requested_quantization(engine.quantization, model.quantization, model.experts is not None)
        for name, known in (("dtype", list(DTYPE_BYTES)), ("kv_cache_dtype", ["auto", *KV_BYTES])):
            if (value := getattr(engine, name)) not in known:
                raise InputError(f"engine.{name}: '{value}' is not modelled. {suggest(value, known)}")
        plain = FLOAT32 if DTYPE_BYTES[engine.dtype] == 4 else PLAIN
        kv_cache_dtype = engine.kv_cache_dtype
        if kv_cache_dtype == "auto":
            kv_cache_dtype = quantization.kv_cache_dtype or plain.name
        draft = engine.speculation
        tokens = draft.num_speculative_tokens if draft else 0
        forwards = min(draft.num_model_steps or tokens, tokens) if draft and draft.method != "ngram" else 0
        method = draft.method if draft else None
        layout = Layout.of(engine, model)
        return cls(model, hardware, layout, quantization, plain, kv_cache_dtype, method, tokens, forwards)

    @property
    def tp(self) -> int:
        return self.layout.tp

    @property
    def dp(self) -> int:
        return self.layout.dp

    @property
    def pp(self) -> int:
        return self.layout.pp

    @property
    def cards_per_engine(self) -> int:
        return self.tp * self.pp

    @property
    def steps_together(self) -> bool:
        """A replica's data-parallel engines share their experts, so each waits for the others in every layer."""
        return self.layout.shares_experts and self.dp > 1

    @property
    def kv_bytes(self) -> float:
        """Of one cached value."""
        return KV_BYTES[self.kv_cache_dtype]

    @functools.cached_property
    def _placed(self) -> tuple[PlacedLayer, ...]:
        return _placed_layers(self.model, self.quantization, self.plain, self.tp)

    @functools.cached_property
    def layers(self) -> Counter[PlacedLayer]:
        """How many of each kind the base model has."""
        return Counter(self._placed[:-2])

    @property
    def layers_by_stage(self) -> list[int]:
        return self.layout.layers_by_stage(self.model.layers)

    @functools.cached_property
    def stages(self) -> list[list[PlacedLayer]]:
        """The layers on each pipeline stage. The draft's is on the last."""
        bounds = accumulate(self.layers_by_stage, initial=0)
        stages = [list(self._placed[first:end]) for first, end in pairwise(bounds)]
        if self.has_draft_layer:
            stages[-1].append(self.draft_layer)
        return stages

    @property
    def has_draft_layer(self) -> bool:
        return self.draft_forwards > 0

    @property
    def draft_layer(self) -> PlacedLayer:
        return self._placed[-1 if self.draft_method == "eagle3" else -2]

    @property
    def draft_input(self) -> Weights:
        """Beyond a decoder layer: MTP joins 2H to H; EAGLE3 joins 3H to H and feeds 2H to q, k and v."""
        hidden = self.model.hidden
        format_, _ = max(self.draft_layer.dense, key=lambda weights: weights[1])
        if self.draft_method != "eagle3":
            return ((format_, 2 * hidden**2 / self.tp),)
        (mixer,) = self.draft_layer.layer.mixers
        return ((format_, 3 * hidden**2 + 0.6 * sum(matrix.params_per_rank(self.tp) for matrix in mixer.matrices)),)

    @property
    def precision(self) -> str:
        """The formats that hold more than a trace of the base model's layers, the largest first."""
        params: dict[str, float] = {}
        for placed, count in self.layers.items():
            experts = self.layout.experts_per_rank(placed.layer.experts.count) if placed.layer.experts else 0
            for weights, copies in ((placed.dense, count), (placed.expert, count * experts)):
                for format_, each in weights:
                    params[format_.name] = params.get(format_.name, 0) + copies * each
        largest_first = sorted(params, key=params.__getitem__, reverse=True)
        return " and ".join(name for name in largest_first if params[name] >= 0.005 * sum(params.values()))

    @property
    def is_quantised(self) -> bool:
        return self.quantization.formats != {PLAIN}

    def transfer_bytes(self, tokens: int) -> float:
        """What a prompt leaves in the caches of all an engine's cards."""
        growing, windows, state_bytes = self.kept
        return self.tp * (tokens * growing + sum(min(tokens, window) * each for window, each in windows) + state_bytes)

    def host_load_ns(self, tokens: int) -> int:
        """To bring so many tokens' KV from host memory. Each card loads its own share, over its own link."""
        return round(self.transfer_bytes(tokens) / self.cards_per_engine / self.hardware.host_link_gb_s)

    @property
    def stored_bytes_per_token(self) -> float:
        """In host memory, for all an engine's cards. A later hit may end anywhere, so windows keep every token."""
        return self.tp * (self.kept.per_token + sum(each for _, each in self.kept.windows))

    @functools.cached_property
    def kept(self) -> Kept:
        return self.kept_by([placed for stage in self.stages for placed in stage])

    def kept_by(self, layers: list[PlacedLayer]) -> Kept:
        by_window: dict[int, float] = {}
        state_bytes = 0.0
        for placed in layers:
            for cache in placed.layer.caches:
                if cache.stored:
                    each = cache.bytes_per_token(self.tp, self.kv_bytes)
                    by_window[cache.window] = by_window.get(cache.window, 0) + each
            for state in placed.layer.states:
                state_bytes += state.bytes_per_request(self.tp, self.plain.weight_bytes)
        return Kept(by_window.pop(0, 0), list(by_window.items()), state_bytes)
