"""The shape of a served model: groups of equal layers, with their weights and what they keep for a request."""

from dataclasses import dataclass
from typing import Literal

from sim.cost.precision import Quantization

ANY_SPLIT = 2**30
MixerKind = Literal["full", "sliding", "chunked", "latent", "sparse", "compressed", "linear", "mamba"]


@dataclass(frozen=True)
class Matrix:
    names: tuple[str, ...]  # within its layer, in each way that checkpoints spell it
    params: int
    parts: int = ANY_SPLIT  # that tensor parallelism can split it into. Beyond that, ranks hold copies.
    quantizable: bool = True

    def params_per_rank(self, ranks: int) -> float:
        if self.parts == ANY_SPLIT:
            return self.params / ranks
        return self.params * -(-self.parts // ranks) / self.parts


@dataclass(frozen=True)
class Cache:
    """Entries that a layer keeps for a request's tokens, and the work of attending to them."""

    heads: int
    width: int  # values in one head's entry
    decode_width: int  # multiplications for one query and one entry, over all query heads
    prefill_width: int
    window: int = 0  # the tokens that it keeps; 0 is all
    chunked: bool = False  # the window starts again at each multiple of its length
    top_k: int = 0  # the most entries that a query reads; 0 is all
    tokens_per_entry: int = 1
    value_bytes: float = 0  # 0 is the KV cache's type
    scale_bytes: int = 0  # more for each entry when it is quantised
    copied: bool = False  # every rank does all the multiplications
    stored: bool = True  # false if the layer reads another layer's entries

    @property
    def is_latent(self) -> bool:
        """One wide entry is the key and the value of every query head, as in MLA."""
        return self.heads == 1 and self.width >= 512 and self.decode_width > 16 * self.width

    def bytes_per_token(self, ranks: int, kv_bytes: float) -> float:
        """On one of `ranks`."""
        value_bytes = self.value_bytes or kv_bytes
        entry_bytes = self.width * value_bytes + (self.scale_bytes if value_bytes < 2 else 0)
        return -(-self.heads // ranks) * entry_bytes / self.tokens_per_entry


@dataclass(frozen=True)
class State:
    """What a recurrent layer keeps for a request, whatever its length."""

    recurrent_values: int
    convolution_values: int
    is_float32: bool  # of the recurrent values

    def bytes_per_request(self, ranks: int, value_bytes: float) -> float:
        recurrent_bytes = self.recurrent_values * (4 if self.is_float32 else value_bytes)
        return (recurrent_bytes + self.convolution_values * value_bytes) / ranks


@dataclass(frozen=True)
class Mixer:
    """The part of a layer that mixes tokens: attention, or a recurrence."""

    kind: MixerKind
    matrices: tuple[Matrix, ...]
    heads: int
    head_dim: int
    caches: tuple[Cache, ...] = ()
    state: State | None = None
    has_qk_norm: bool = False


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    ffn: int
    width: int  # of their input and output
    matrices: tuple[Matrix, ...]  # of one expert
    vision_ffn: int = 0  # of a second set of experts, for image tokens

    @property
    def params_each(self) -> int:
        return sum(matrix.params for matrix in self.matrices)

    @property
    def params(self) -> int:
        return self.count * self.params_each * (self.ffn + self.vision_ffn) // self.ffn


@dataclass(frozen=True)
class Mlp:
    ffn: int  # that every token passes through: the dense MLP's, or the shared experts'
    matrices: tuple[Matrix, ...]  # those, and the router
    experts: Experts | None = None


@dataclass(frozen=True)
class Layer:
    mixers: tuple[Mixer, ...]
    mlp: Mlp | None
    other: tuple[Matrix, ...] = ()

    @property
    def experts(self) -> Experts | None:
        return self.mlp.experts if self.mlp else None

    @property
    def blocks(self) -> int:
        """Its parts that each have a norm, a residual and an all-reduce."""
        return bool(self.mixers) + bool(self.mlp)

    @property
    def caches(self) -> list[Cache]:
        return [cache for mixer in self.mixers for cache in mixer.caches]

    @property
    def states(self) -> list[State]:
        return [mixer.state for mixer in self.mixers if mixer.state]

    @property
    def matrices(self) -> list[Matrix]:
        """All but the routed experts'."""
        of_mixers = [matrix for mixer in self.mixers for matrix in mixer.matrices]
        return [*of_mixers, *(self.mlp.matrices if self.mlp else ()), *self.other]

    @property
    def params(self) -> int:
        return sum(matrix.params for matrix in self.matrices) + (self.experts.params if self.experts else 0)


@dataclass(frozen=True)
class LayerGroup:
    layer: Layer
    indices: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(self.indices)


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
    hidden: int
    vocab: int
    context: int
    groups: tuple[LayerGroup, ...]
    tied_head: bool
    embedding_params: int  # without the head
    rope_values: int  # in the table of sines and cosines, which has a row for each position
    mtp_layer: Layer  # of the model's own shape, even if it has none
    eagle_layer: Layer
    has_mtp: bool
    vision: VisionTower | None
    quantization: Quantization
    notes: tuple[str, ...] = ()  # what was assumed, or not understood

    @property
    def layers(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def experts(self) -> Experts | None:
        return next((group.layer.experts for group in self.groups if group.layer.experts), None)

    @property
    def caches(self) -> list[Cache]:
        """Each kind once."""
        return [cache for group in self.groups for cache in group.layer.caches]

    @property
    def head_counts(self) -> list[int]:
        """Tensor parallelism must divide each of these."""
        return sorted({mixer.heads for group in self.groups for mixer in group.layer.mixers})

    @property
    def language_params(self) -> int:
        """Without draft layers or the vision tower."""
        head = 0 if self.tied_head else self.vocab * self.hidden
        return sum(group.count * group.layer.params for group in self.groups) + self.embedding_params + head

    @property
    def params(self) -> int:
        """With the vision tower, as model cards count."""
        return self.language_params + (self.vision.params if self.vision else 0)
