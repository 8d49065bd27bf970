"""The model that ships with the package. A token is an ASCII character."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sim.models.weights import DraftHead, Layer, Model, Tower


def encode(text: str) -> list[int]:
    return list(text.encode("ascii", "replace"))


def decode(tokens: Sequence[int]) -> str:
    return "".join(chr(token) if 32 <= token < 127 else "·" for token in tokens)


@functools.cache
def load_embedded() -> Model:
    with np.load(Path(__file__).with_name("embedded.npz")) as archive:
        w = {name: v.astype(np.float32) if v.dtype == np.float16 else v for name, v in archive.items()}

    def layer(prefix: str) -> Layer:
        return Layer(**{name.removeprefix(prefix): v for name, v in w.items() if name.startswith(prefix)})

    return Model(
        name="embedded",
        embedding=w["embedding"],
        layers=[layer(name.removesuffix("qkv")) for name in sorted(w) if name[:6] == "layers" and name[-3:] == "qkv"],
        final_norm=w["final_norm"],
        head=w["head"],
        eps=float(w["eps"]),
        inv_freq=w["inv_freq"],
        rope_axes=w["rope_axes"],
        encode=encode,
        decode=decode,
        draft=DraftHead(w["draft_embedding_norm"], w["draft_hidden_norm"], w["draft_join"], layer("draft_layer.")),
        tower=Tower(w["vision_patch"], w["vision_pool"], w["vision_out"]),
    )
