"""Whether a numeric run uses the compiled kernels of the `fast` extra."""

import importlib.util
from dataclasses import replace

from sim.core.errors import InputError
from sim.executors.parts import NumericParts
from sim.models.weights import Model
from sim_kernels.attention import paged_attention
from sim_kernels.cache_write import WritePaths

_LANES = 16
_WORTH_SECONDS = 10  # of estimated work. Loading Numba takes most of a second.


def with_compiled_kernels(
    parts: NumericParts, wanted: bool | None, model: Model, seconds: float, notes: list[str]
) -> NumericParts:
    """`wanted` is `numerics.compiled`, and `seconds` the run's estimated time."""
    if wanted is False or (wanted is None and seconds < _WORTH_SECONDS):
        return parts
    if parts.attention is not paged_attention or not _suits(model):
        if wanted:
            notes.append("numerics.compiled is not used: it needs our kernel, an embedded model and unquantised KV.")
        return parts
    if not importlib.util.find_spec("numba"):
        if wanted:
            raise InputError("numerics.compiled needs the `fast` extra. Run: pip install 'mixstep[fast]'")
        return parts
    from sim_kernels import compiled, compiled_rows

    if parts.write_paths == WritePaths():  # and not a fault's
        write = compiled_rows.write_group
        parts = replace(parts, write_paths=WritePaths(prefill=write, decode=write, multi_decode=write))
    return replace(
        parts, attention=compiled.paged_attention, rms_norm=compiled_rows.rms_norm, gated_mlp=compiled_rows.gated_mlp
    )


def _suits(model: Model) -> bool:
    has_whole_vectors = all(len(layer.down) % _LANES == 0 for layer in model.layers)
    return model.head_dim == _LANES and has_whole_vectors and not model.kv_format
