"""The tensor, expert, data and pipeline layouts that a plan tries when it is given no `plan.search`."""

from collections.abc import Iterator
from typing import NamedTuple

from sim.cost.layout import tensor_sizes
from sim.cost.precision import FP8
from sim.cost.shape import ModelShape
from sim.io.documents import Overrides
from sim.scenario.schema import Engine

_TENSOR_SIZES = (1, 2, 4, 8, 16)
_PIPELINE_SIZES = (2, 4)
_SHARING_SIZES = (2, 4, 8, 16, 32, 64)  # GPUs whose data-parallel engines share the experts
_FP8_BLOCK = 128  # a rank's slice of an expert must be whole blocks of the checkpoint's scales


class ParallelLayout(NamedTuple):
    tp: int
    dp: int = 1
    pp: int = 1
    spreads_experts: bool = False

    @property
    def gpus(self) -> int:
        return self.tp * self.dp * self.pp

    def keys(self) -> Overrides:
        """Under `engine` or `cluster.prefill`."""
        return {
            "tensor_parallel_size": self.tp,
            "data_parallel_size": self.dp,
            "pipeline_parallel_size": self.pp,
            "enable_expert_parallel": self.spreads_experts,
            "expert_parallel_size": None,
        }

    def changes_to(self, engine: Engine) -> Overrides:
        return {name: value for name, value in self.keys().items() if value != getattr(engine, name)}


def layouts_for(model: ModelShape, engine: Engine, gpus_per_node: int) -> list[ParallelLayout]:
    """Those that the engine can run this model in, if memory allows. The simplest come first."""
    return [
        layout
        for layout in _candidates(model, engine)
        if _divides_model(layout, model) and _suits_engine(layout, engine, gpus_per_node)
    ]


def _candidates(model: ModelShape, engine: Engine) -> Iterator[ParallelLayout]:
    sizes = [size for size in _TENSOR_SIZES if size in tensor_sizes(model)]
    for tp in sizes:
        yield ParallelLayout(tp)
        if model.experts and tp > 1:
            yield ParallelLayout(tp, spreads_experts=True)
    for gpus in _SHARING_SIZES if model.experts else ():
        yield from (ParallelLayout(tp, gpus // tp, spreads_experts=True) for tp in sizes if tp < gpus)
    for pp in _PIPELINE_SIZES:
        for tp in sizes:
            by_tensor = ParallelLayout(tp, pp=pp)
            spreads = (
                model.experts and tp > 1 and (engine.enable_expert_parallel or not _divides_model(by_tensor, model))
            )
            yield by_tensor._replace(spreads_experts=bool(spreads))


def _divides_model(layout: ParallelLayout, model: ModelShape) -> bool:
    if any(cache.heads % layout.tp and layout.tp % cache.heads for cache in model.caches):
        return False
    if model.experts is None:
        return True
    if layout.spreads_experts:
        return model.experts.count % (layout.tp * layout.dp) == 0
    return FP8 not in model.quantization.formats or model.experts.ffn % (layout.tp * _FP8_BLOCK) == 0


def _suits_engine(layout: ParallelLayout, engine: Engine, gpus_per_node: int) -> bool:
    if layout.gpus > gpus_per_node and layout.gpus % gpus_per_node:
        return False
    if layout.tp > gpus_per_node * (2 if layout.dp == layout.pp == 1 else 1):
        return False
    if layout.pp > 1 and (engine.scheduler == "fastdeploy" or engine.speculation):
        return False
    if engine.scheduler == "fastdeploy":  # across nodes it has no CUDA graphs, and it spreads experts only at TP 1
        return layout.gpus <= gpus_per_node and (layout.tp == 1 or not layout.spreads_experts)
    return engine.scheduler != "trtllm" or layout.dp == 1 or layout.tp == 1
