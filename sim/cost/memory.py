"""A GPU's memory, divided as the engine divides it when it starts."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from sim.cost.deployment import EAGLE3_VOCAB, Deployment, PlacedLayer, weight_bytes
from sim.scenario.schema import Engine

GIB = 2**30


class Overheads(NamedTuple):
    """From vLLM's starts on H100s. docs/accuracy.md says how well they carry to a model that was left out."""

    bytes_per_logit: float = 14.5  # the head's output, and the sampler's float32 copies and mask
    buffers_gib: float = 0.05
    outside_torch_gib: float = 0.25  # what the libraries allocate in the first forward pass
    collectives_gib: float = 1.85  # more of that with tensor parallelism
    context_gib: float = 0.5  # the CUDA context
    process_group_gib: float = 1.0  # more of that on several GPUs
    graphs_gib: float = 0.9


class Breakdown(TypedDict):
    """The memory of the GPU that limits the pool, in 10^9 bytes. The parts add up to the total."""

    total: float
    weights: float
    rope_table: float
    activations: float
    graphs: float
    outside_torch: float
    kv_cache: float
    unused: float


@dataclass(frozen=True)
class StageMemory:
    """One GPU of a pipeline stage, in bytes."""

    total: float
    weights: float
    rope_table: float
    activations: float
    graphs: float
    context: float
    libraries: float

    def kv_room(self, scheduler: str, share: float) -> float:
        """The bytes left for KV. Engines differ in what they count against their share of the memory."""
        loaded = self.weights + self.rope_table
        if scheduler == "vllm":
            return share * self.total - loaded - self.activations - self.libraries
        if scheduler == "sglang":
            return share * self.total - loaded - self.context
        used = loaded + self.activations + self.libraries + self.context
        if scheduler == "trtllm":  # its share is of what is free
            return share * (self.total - used - self.graphs)
        return share * self.total - used

    def breakdown(self, kv_bytes: float) -> Breakdown:
        outside_torch = self.context + self.libraries
        used = self.weights + self.rope_table + self.activations + self.graphs + outside_torch + kv_bytes
        return Breakdown(
            total=self.total / 1e9,
            weights=self.weights / 1e9,
            rope_table=self.rope_table / 1e9,
            activations=self.activations / 1e9,
            graphs=self.graphs / 1e9,
            outside_torch=outside_torch / 1e9,
            kv_cache=kv_bytes / 1e9,
            unused=(self.total - used) / 1e9,
        )


def stage_memories(deployment: Deployment, engine: Engine, overheads: Overheads | None = None) -> list[StageMemory]:
    overheads = overheads or Overheads()
    layout = deployment.layout
    context_gib = overheads.context_gib
    libraries_gib = overheads.outside_torch_gib
    if layout.expert_ranks > 1 or layout.pp > 1:
        context_gib += overheads.process_group_gib
    if layout.expert_ranks > 1:
        libraries_gib += overheads.collectives_gib
    return [
        StageMemory(
            total=deployment.hardware.memory_gb * 1e9,
            weights=_weights(deployment, stage),
            rope_table=deployment.model.rope_values * deployment.plain.weight_bytes,
            activations=_activations(deployment, engine, stage, overheads),
            graphs=overheads.graphs_gib * GIB,
            context=context_gib * GIB,
            libraries=libraries_gib * GIB,
        )
        for stage in range(layout.pp)
    ]


def _layer_bytes(deployment: Deployment, placed: PlacedLayer) -> float:
    dense = weight_bytes(placed.dense)
    if experts := placed.layer.experts:
        both_modalities = 1 + experts.vision_ffn / experts.ffn
        return dense + deployment.layout.experts_per_rank(experts.count) * both_modalities * weight_bytes(placed.expert)
    return dense


def _weights(deployment: Deployment, stage: int) -> float:
    """Embeddings, heads and the vision tower are not quantised."""
    model = deployment.model
    is_first = stage == 0
    is_last = stage == deployment.pp - 1
    total = sum(_layer_bytes(deployment, placed) for placed in deployment.stages[stage])
    plain_params = 0
    if is_first:
        plain_params += model.embedding_params + (model.vision.params if model.vision else 0)
    if is_last and not (model.tied_head and is_first):
        plain_params += model.vocab * model.hidden
    if is_last and deployment.has_draft_layer:
        total += weight_bytes(deployment.draft_input)
        if deployment.draft_method == "eagle3":  # it has a head of its own
            plain_params += EAGLE3_VOCAB * model.hidden
    return total + plain_params * deployment.plain.weight_bytes / deployment.tp


def _activations(deployment: Deployment, engine: Engine, stage: int, overheads: Overheads) -> float:
    """The peak of a profile run: a forward pass of the whole budget, and then sampling for every sequence."""
    assert engine.max_num_batched_tokens and engine.max_num_seqs
    model, layout = deployment.model, deployment.layout
    tokens = engine.max_num_batched_tokens
    value_bytes = deployment.plain.weight_bytes
    hidden_states = tokens * model.hidden * value_bytes
    mlps = [placed.layer.mlp for placed in deployment.stages[stage] if placed.layer.mlp]
    forward = 3.5 * hidden_states + 3 * tokens * max((mlp.ffn for mlp in mlps), default=0) / layout.tp * value_bytes

    sampling = 0.0
    if stage == layout.pp - 1:
        # Only vLLM profiles its sampler's worst case.
        per_logit = overheads.bytes_per_logit + value_bytes - 2 if engine.scheduler == "vllm" else 4
        sampling = hidden_states + min(engine.max_num_seqs, tokens) * model.vocab * per_logit

    kept = overheads.buffers_gib * GIB  # what stays allocated through both
    if experts := next((mlp.experts for mlp in mlps if mlp.experts), None):
        ffn = experts.ffn * layout.ep / layout.expert_ranks
        kept += tokens * experts.active * (max(2 * ffn, experts.width) + max(ffn, experts.width)) * value_bytes
    if model.vision and stage == 0:  # the encoder cache, and the embeddings that take the place of token ids
        kept += 2 * hidden_states
    return kept + max(forward, sampling)
