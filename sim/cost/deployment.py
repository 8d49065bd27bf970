"""A model laid out on cards: its precision, the memory that it takes, and what is left for KV."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from sim.core.errors import InputError, suggest
from sim.cost.hardware import Hardware
from sim.cost.shape import ModelShape
from sim.scenario.schema import Engine

EAGLE3_VOCAB = 32_000
_RUNTIME_BYTES = 0.2e9


class Precision(NamedTuple):
    weight_bytes: float
    arithmetic: str  # of the matrix products: 16, fp8 or int8


_PRECISIONS = {
    Precision(2, "16"): "none bf16 bfloat16 fp16 float16",
    Precision(1, "fp8"): "fp8 block_wise_fp8 wfp8afp8 tensor_wise_fp8 fbgemm_fp8",
    Precision(1, "int8"): "w8a8 int8",
    Precision(1, "16"): "wint8 w8a16",
    Precision(0.52, "16"): "wint4 int4 w4a16 awq awq_marlin gptq gptq_marlin mxfp4",
    Precision(0.52, "int8"): "w4a8",
    Precision(0.52, "fp8"): "w4afp8 nvfp4 fp4",
    Precision(0.28, "16"): "wint2",
}
QUANTIZATIONS = {name: precision for precision, names in _PRECISIONS.items() for name in names.split()}
KV_BYTES = dict.fromkeys(("auto", "bf16", "bfloat16", "fp16", "float16"), 2.0)
KV_BYTES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "int8"), 1.0) | {"int4": 0.5}


@dataclass(frozen=True)
class Deployment:
    model: ModelShape
    hardware: Hardware
    precision: Precision
    kv_bytes: float
    tp: int
    dp: int
    pp: int
    expert_parallel: bool
    draft_method: str | None
    draft_tokens: int

    @classmethod
    def of(cls, model: ModelShape, hardware: Hardware, engine: Engine) -> "Deployment":
        quantization, tp = engine.quantization or model.quantization or "none", engine.tensor_parallel_size
        for name, value, known in (
            ("quantization", quantization, QUANTIZATIONS),
            ("kv_cache_dtype", engine.kv_cache_dtype, KV_BYTES),
        ):
            if value not in known:
                raise InputError(f"engine.{name}: '{value}' is not modelled. {suggest(value, known)}")
        if model.q_heads % tp:
            sizes = [str(n) for n in range(1, 17) if model.q_heads % n == 0]
            raise InputError(
                f"engine.tensor_parallel_size: {tp} does not divide the {model.q_heads} attention heads of "
                f"{model.name}. Use {', '.join(sizes)}."
            )
        draft = engine.speculation
        return cls(
            model,
            hardware,
            QUANTIZATIONS[quantization],
            KV_BYTES[engine.kv_cache_dtype],
            tp,
            engine.data_parallel_size,
            engine.pipeline_parallel_size,
            engine.enable_expert_parallel and model.experts is not None,
            draft.method if draft else None,
            draft.num_speculative_tokens if draft else 0,
        )

    @property
    def cards_per_engine(self) -> int:
        return self.tp * self.pp

    @property
    def steps_together(self) -> bool:
        """A replica's data-parallel engines share their experts, so each waits for the others in every layer."""
        return self.expert_parallel and self.dp > 1

    @property
    def layers_by_stage(self) -> list[int]:
        """As vLLM divides them: the stages before the last take one more each, from the back."""
        each, left = divmod(self.model.layers, self.pp)
        return [each + (self.pp - 1 - left <= stage < self.pp - 1) for stage in range(self.pp)]

    def transfer_bytes(self, tokens: int) -> float:
        """What a prompt leaves in the caches of all an engine's cards."""
        return tokens * self.kv_bytes_per_token * self.tp

    @property
    def has_draft_layer(self) -> bool:
        return self.draft_method in ("mtp", "eagle3")

    @property
    def draft_is_moe(self) -> bool:
        return self.draft_method == "mtp" and self.model.moe_layers > 0

    @property
    def draft_extra_params(self) -> float:
        """Beyond a decoder layer: MTP joins 2H to H; EAGLE3 joins 3H to H and feeds 2H to q, k and v."""
        hidden = self.model.hidden
        if self.draft_method == "eagle3":
            return 3 * hidden**2 + self.model.attention_params(self.tp) * 0.6
        return 2 * hidden**2 / self.tp

    @property
    def expert_ranks(self) -> int:
        return self.tp * self.dp if self.expert_parallel else self.tp

    @property
    def kv_bytes_per_token(self) -> float:
        """On one card, base and draft together."""
        return self.model.kv_values(self.tp) * self.kv_bytes * (self.model.layers + self.has_draft_layer)

    @property
    def weight_bytes(self) -> float:
        """On one card. Embeddings, heads and the vision tower stay in 16 bits."""
        model = self.model

        def layer(moe: bool) -> float:
            return model.dense_params(moe, self.tp) + moe * model.routed_params / self.expert_ranks

        quantised = (model.layers - model.moe_layers) * layer(False) + model.moe_layers * layer(True)
        plain = model.embedding_params + (model.vision.params if model.vision else 0)
        if self.has_draft_layer:
            quantised += layer(self.draft_is_moe) + self.draft_extra_params
            plain += EAGLE3_VOCAB * model.hidden * (self.draft_method == "eagle3")
        return quantised * self.precision.weight_bytes + 2 * plain / self.tp

    def kv_room_bytes(self, utilization: float, budget: int, seqs: int) -> float:
        """What the profile run would find free: the card, less weights, peak activations and the runtime."""
        model = self.model
        activations = 2 * budget * (4 * model.hidden + 3 * model.ffn / self.tp)
        logits = 4 * min(seqs, budget) * model.vocab
        usable = self.hardware.memory_gb * 1e9 * utilization
        return usable - self.weight_bytes - activations - logits - _RUNTIME_BYTES

    def too_large(self, utilization: float, budget: int, seqs: int) -> InputError:
        usable = self.hardware.memory_gb * utilization
        sizes = [n for n in range(self.tp + 1, self.model.q_heads + 1) if self.model.q_heads % n == 0]
        fits = next((n for n in sizes if replace(self, tp=n).kv_room_bytes(utilization, budget, seqs) > 1e8), None)
        cure = f"The smallest engine.tensor_parallel_size that fits is {fits}" if fits else "Use a larger card"
        if self.weight_bytes < usable * 1e9:
            cure = f"Activations take the rest, so lower engine.max_num_batched_tokens ({budget}). {cure}"
        return InputError(
            f"model: {self.model.name} needs {self.weight_bytes / 1e9:.1f} GB of weights on each card, which "
            f"leaves no room for KV: {self.hardware.name} offers {usable:.1f} GB of its "
            f"{self.hardware.memory_gb:g} GB. {cure}, or set engine.quantization."
        )
