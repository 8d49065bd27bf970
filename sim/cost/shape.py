"""The shape of a served model, and the parameters and KV that follow from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    ffn: int
    shared_ffn: int
    layers: int
    vision_ffn: int  # a second set of experts, for image tokens


@dataclass(frozen=True)
class LatentAttention:
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class VisionTower:
    layers: int
    full_attention_layers: int
    window_patches: int
    width: int
    patches_per_token: int
    params: int


@dataclass(frozen=True)
class ModelShape:
    name: str
    layers: int
    hidden: int
    q_heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    context: int
    tied_head: bool
    experts: Experts | None
    latent: LatentAttention | None
    window: int
    window_layers: int
    vision: VisionTower | None
    has_mtp: bool
    quantization: str | None

    @property
    def moe_layers(self) -> int:
        return self.experts.layers if self.experts else 0

    def attention_params(self, ranks: int = 1) -> float:
        """Of one layer, on one of `ranks`. KV heads and latent projections are copied, not split."""
        heads = self.q_heads / ranks
        if mla := self.latent:
            query = heads * (mla.nope_dim + mla.rope_dim) * (mla.q_rank or self.hidden)
            up = heads * (mla.kv_rank * (mla.nope_dim + mla.value_dim) + mla.value_dim * self.hidden)
            return self.hidden * (mla.q_rank + mla.kv_rank + mla.rope_dim) + query + up
        return 2 * self.hidden * self.head_dim * (heads + self._kv_heads(ranks))

    def kv_values(self, ranks: int = 1) -> int:
        """Cached values for one token in one layer, on one of `ranks`."""
        if self.latent:
            return self.latent.kv_rank + self.latent.rope_dim
        return 2 * self._kv_heads(ranks) * self.head_dim

    def _kv_heads(self, ranks: int) -> int:
        return -(-self.kv_heads // ranks)

    def dense_params(self, moe: bool, ranks: int = 1) -> float:
        """What every token of a layer passes through: attention, and the MLP or shared experts and router."""
        experts = self.experts if moe else None
        ffn, router = (experts.shared_ffn, experts.count) if experts else (self.ffn, 0)
        return self.attention_params(ranks) + self.hidden * (3 * ffn / ranks + router)

    @property
    def routed_params(self) -> int:
        """Of one MoE layer."""
        experts = self.experts
        return 3 * self.hidden * experts.count * (experts.ffn + experts.vision_ffn) if experts else 0

    @property
    def embedding_params(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied_head else 2)

    @property
    def params(self) -> int:
        """Without any MTP layer, as model cards count."""
        dense = (self.layers - self.moe_layers) * self.dense_params(False)
        sparse = self.moe_layers * (self.dense_params(True) + self.routed_params)
        return round(dense + sparse + self.embedding_params + (self.vision.params if self.vision else 0))
