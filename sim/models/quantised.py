"""A model that keeps its KV in 8 bits."""

from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from sim.models.weights import Layer, Model, RecurrentLayer
from sim_kernels.arrays import KvFormat

T = TypeVar("T")
_LARGEST = {"fp8": 448, "int8": 127}
_DEVIATIONS = 6  # of a typical key or value, that the format has room for


def with_quantised_kv(model: Model, format_: KvFormat) -> Model:
    """It computes in float64. In float32 the worker and the reference would now and then round a key to different
    neighbours, and a tolerance wide enough for that would hide a wrong scale.
    """

    def convert(layer: Layer) -> Layer:
        k_scale, v_scale = (_DEVIATIONS * size / _LARGEST[format_] for size in _typical_sizes(model, layer))
        return replace(_in_float64(layer), k_scale=k_scale, v_scale=v_scale)

    return replace(
        _in_float64(model),
        layers=[_in_float64(layer) if isinstance(layer, RecurrentLayer) else convert(layer) for layer in model.layers],
        draft=model.draft and replace(_in_float64(model.draft), layer=convert(model.draft.layer)),
        tower=model.tower and _in_float64(model.tower),
        kv_format=format_,
    )


def _typical_sizes(model: Model, layer: Layer) -> tuple[float, float]:
    """Of the largest channel of its keys, and of its values, for an input of unit variance."""
    sizes = np.linalg.norm(layer.attention_norm[:, None].astype(np.float64) * layer.qkv, axis=0)
    if layer.qkv_bias is not None:
        sizes += np.abs(layer.qkv_bias) / 2
    width = model.kv_heads(layer) * model.head_dim
    keys = sizes[-2 * width : -width] if layer.qk_norm is None else np.abs(layer.qk_norm[-model.kv_heads(layer) :])
    return float(keys.max()), float(sizes[-width:].max())


def _in_float64(weights: T) -> T:
    record: Any = weights
    arrays = {field.name: getattr(record, field.name) for field in fields(record)}
    wide = {name: x.astype(np.float64) for name, x in arrays.items() if getattr(x, "dtype", None) == np.float32}
    converted: T = replace(record, **wide)
    return converted
