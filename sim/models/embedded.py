"""The models that ship with the package. A token is an ASCII character."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sim.models.weights import DraftHead, Layer, Model, RecurrentLayer, Tower

NAMES = ("embedded", "embedded-hybrid")


def is_embedded(name: str) -> bool:
    return name.lower() in NAMES


def encode(text: str) -> list[int]:
    return list(text.encode("ascii", "replace"))


def decode(tokens: Sequence[int]) -> str:
    return "".join(chr(token) if 32 <= token < 127 else "·" for token in tokens)


@functools.cache
def load_embedded(name: str = "embedded") -> Model:
    with np.load(Path(__file__).with_name(f"{name}.npz")) as archive:
        weights = {
            key: array.astype(np.float32) if array.dtype == np.float16 else array for key, array in archive.items()
        }

    def arrays(prefix: str) -> dict[str, Any]:
        return {
            key.removeprefix(prefix): array if array.ndim else int(array)
            for key, array in weights.items()
            if key.startswith(prefix)
        }

    num_layers = sum(key.startswith("layers") and ".down" in key for key in weights)
    layers = [arrays(f"layers.{n}.") for n in range(num_layers)]
    return Model(
        name=name,
        embedding=weights["embedding"],
        layers=[Layer(**layer) if "qkv" in layer else RecurrentLayer(**layer) for layer in layers],
        final_norm=weights["final_norm"],
        head=weights["head"],
        eps=float(weights["eps"]),
        inv_freq=weights["inv_freq"],
        rope_axes=weights["rope_axes"],
        encode=encode,
        decode=decode,
        draft=DraftHead(
            weights["draft_embedding_norm"],
            weights["draft_hidden_norm"],
            weights["draft_join"],
            Layer(**arrays("draft_layer.")),
        ),
        tower=Tower(weights["vision_patch"], weights["vision_pool"], weights["vision_out"]),
    )
