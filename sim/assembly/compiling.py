"""Whether a numeric run uses the compiled attention kernel of the `fast` extra."""

import importlib.util
from dataclasses import replace

from sim.core.errors import InputError
from sim.executors.parts import NumericParts
from sim.models.weights import Model
from sim_kernels.attention import paged_attention

_HEAD_DIM = 16
_WORTH_SECONDS = 10  # of estimated work. Loading Numba takes most of a second.


def with_compiled_attention(
    parts: NumericParts, wanted: bool | None, model: Model, seconds: float, notes: list[str]
) -> NumericParts:
    """`wanted` is `numerics.compiled`, and `seconds` the run's estimated time."""
    if wanted is False or (wanted is None and seconds < _WORTH_SECONDS):
        return parts
    if parts.attention is not paged_attention or model.head_dim != _HEAD_DIM or model.kv_format:
        if wanted:
            notes.append("numerics.compiled is not used: it needs our kernel, an embedded model and unquantised KV.")
        return parts
    if not importlib.util.find_spec("numba"):
        if wanted:
            raise InputError("numerics.compiled needs the `fast` extra. Run: pip install 'mixstep[fast]'")
        return parts
    from sim_kernels import compiled

    return replace(parts, attention=compiled.paged_attention)
