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
        w = {key: v.astype(np.float32) if v.dtype == np.float16 else v for key, v in archive.items()}

    def arrays(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): v if v.ndim else int(v) for key, v in w.items() if key.startswith(prefix)}

    layers = [arrays(f"layers.{n}.") for n in range(sum(key.startswith("layers") and ".down" in key for key in w))]
    return Model(
        name=name,
        embedding=w["embedding"],
        layers=[Layer(**layer) if "qkv" in layer else RecurrentLayer(**layer) for layer in layers],
        final_norm=w["final_norm"],
        head=w["head"],
        eps=float(w["eps"]),
        inv_freq=w["inv_freq"],
        rope_axes=w["rope_axes"],
        encode=encode,
        decode=decode,
        draft=DraftHead(
            w["draft_embedding_norm"], w["draft_hidden_norm"], w["draft_join"], Layer(**arrays("draft_layer."))
        ),
        tower=Tower(w["vision_patch"], w["vision_pool"], w["vision_out"]),
    )
