"""How a replica's GPUs divide a model."""

from dataclasses import dataclass

from sim.core.errors import InputError
from sim.cost.shape import ModelShape
from sim.scenario.schema import Engine


@dataclass(frozen=True)
class Layout:
    tp: int
    pp: int
    dp: int
    shares_experts: bool  # the data-parallel engines hold one copy of the experts between them
    ep: int  # sets of GPUs that each hold whole experts, split by tensor within the set

    @classmethod
    def of(cls, engine: Engine, model: ModelShape) -> "Layout":
        tp, dp = engine.tensor_parallel_size, engine.data_parallel_size
        is_shared = model.experts is not None and bool(engine.enable_expert_parallel or engine.expert_parallel_size)
        ep = (engine.expert_parallel_size or tp * dp) if is_shared else 1
        layout = cls(tp, engine.pipeline_parallel_size, dp, is_shared, ep)
        layout._check(model)
        return layout

    def _check(self, model: ModelShape) -> None:
        if heads := next((heads for heads in model.head_counts if heads % self.tp), None):
            sizes = [str(size) for size in tensor_sizes(model) if size <= 16]
            raise InputError(
                f"engine.tensor_parallel_size: {self.tp} does not divide the {heads} attention heads of "
                f"{model.name}. Use {', '.join(sizes)}."
            )
        if self.pp > model.layers:
            raise InputError(
                f"engine.pipeline_parallel_size: {self.pp} stages cannot share the {model.layers} layers of "
                f"{model.name}. Use at most {model.layers}."
            )
        if self.expert_ranks % self.ep:
            raise InputError(
                f"engine.expert_parallel_size: {self.ep} does not divide the {self.expert_ranks} GPUs that hold the "
                "experts (tensor_parallel_size times data_parallel_size). Use a divisor, or raise one of those."
            )

    @property
    def expert_ranks(self) -> int:
        """GPUs that hold one copy of a layer's experts."""
        return self.tp * self.dp if self.shares_experts else self.tp

    def experts_per_rank(self, count: int) -> float:
        """Experts' worth of weights on the fullest GPU."""
        return -(-count // self.ep) * self.ep / self.expert_ranks

    def layers_by_stage(self, layers: int) -> list[int]:
        """As vLLM divides them: the stages before the last take one more each, from the back."""
        each, left = divmod(layers, self.pp)
        return [each + (self.pp - 1 - left <= stage < self.pp - 1) for stage in range(self.pp)]


def tensor_sizes(model: ModelShape) -> list[int]:
    """The tensor-parallel sizes that divide its heads."""
    counts = model.head_counts
    return [size for size in range(1, min(counts[0], 1024) + 1) if not any(heads % size for heads in counts)]
