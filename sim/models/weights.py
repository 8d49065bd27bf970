"""A Llama-style model as plain arrays. Matrices are [inputs, outputs]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sim_kernels.arrays import Floats, Ints, KvFormat


@dataclass(frozen=True)
class Layer:
    attention_norm: Floats
    qkv: Floats
    out: Floats
    mlp_norm: Floats
    gate_up: Floats
    down: Floats
    qkv_bias: Floats | None = None
    qk_norm: Floats | None = None  # [q_heads + kv_heads, head_dim]
    window: int | None = None  # keys that a row sees, itself included
    k_scale: float = 1.0  # a quantised cache holds keys and values divided by these
    v_scale: float = 1.0


@dataclass(frozen=True)
class RecurrentLayer:
    """state = keep * state + (1 - keep) * value, and its output is state * silu(gate)."""

    input_norm: Floats
    value_keep_gate: Floats
    keep_bias: Floats  # `keep` is a sigmoid
    out: Floats
    mlp_norm: Floats
    gate_up: Floats
    down: Floats


@dataclass(frozen=True)
class DraftHead:
    """An MTP layer. Its residual carries the embedding alone, so the hidden state arrives only by attention."""

    embedding_norm: Floats
    hidden_norm: Floats
    join: Floats
    layer: Layer


@dataclass(frozen=True)
class Tower:
    patch: Floats
    pool: Floats
    out: Floats


@dataclass(frozen=True)
class Model:
    name: str
    embedding: Floats
    layers: list[Layer | RecurrentLayer]
    final_norm: Floats
    head: Floats
    eps: float
    inv_freq: NDArray[np.float64]
    rope_axes: Ints
    encode: Callable[[str], Sequence[int]]
    decode: Callable[[Sequence[int]], str]
    draft: DraftHead | None = None
    tower: Tower | None = None
    kv_format: KvFormat | None = None

    @property
    def attention_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    @property
    def recurrent_layers(self) -> list[RecurrentLayer]:
        return [layer for layer in self.layers if isinstance(layer, RecurrentLayer)]

    @property
    def head_dim(self) -> int:
        return 2 * len(self.inv_freq)

    def kv_heads(self, layer: Layer) -> int:
        return int(layer.qkv.shape[1] - len(layer.out)) // (2 * self.head_dim)

    @property
    def kv_values(self) -> int:
        """Cached for one token, in base and draft."""
        layers = [*self.attention_layers, self.draft.layer] if self.draft else self.attention_layers
        return 2 * self.head_dim * sum(map(self.kv_heads, layers))

    @property
    def vocab_size(self) -> int:
        return len(self.embedding)
