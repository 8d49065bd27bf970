"""Calls a kernel on one batch and judges the result. Needs only numpy, and is copied into each reproducer.

A batch maps names to arrays. `arg0`... and `kw_NAME` are the call, and `expected`, `allowed` and `after_argN` are what
should come of it. An argument may have `strides_NAME`, or `pool_NAME`: the places of its blocks in a large pool.
"""

import importlib
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided


def to_tensor(x: Any, tensors: str, device: str, dtype: str) -> Any:
    if x.ndim == 0 or tensors == "numpy":
        return x.copy() if x.ndim else x.item()
    library = importlib.import_module(tensors)
    floats = x.dtype.kind == "f"
    if tensors == "torch":
        return library.tensor(x, device=device, dtype=getattr(library, dtype) if floats else None)
    return library.to_tensor(x, place=device).astype(dtype if floats else "int32")


def to_numpy(x: Any) -> Any:
    if hasattr(x, "is_floating_point"):  # torch or Paddle
        wide = x.double() if hasattr(x, "is_xla") else x.astype("float32") if x.is_floating_point() else x
        return wide.detach().cpu().numpy()
    return np.asarray(x)


def _argument(batch: Any, name: str, tensors: str, device: str, dtype: str) -> Any:
    x = batch[name]
    if f"strides_{name}" in batch:
        strides = batch[f"strides_{name}"].tolist()
        memory = np.full(len(x) * strides[0], np.nan if x.dtype.kind == "f" else -1, x.dtype)
        view = as_strided(memory, x.shape, [stride * x.itemsize for stride in strides])
        view[...] = x
        return view if tensors == "numpy" else to_tensor(memory, tensors, device, dtype).as_strided(x.shape, strides)
    tensor = to_tensor(x, tensors, device, dtype)
    if f"pool_{name}" not in batch:
        return tensor
    places = batch[f"pool_{name}"].tolist()
    shape = (max(places) + 1, *x.shape[1:])
    pool = np.empty(shape, x.dtype) if tensors == "numpy" else tensor.new_empty(shape)  # untouched pages cost nothing
    pool[places] = tensor
    return pool


def arguments(batch: Any, tensors: str, device: str, dtype: str) -> dict[str, Any]:
    return {name: _argument(batch, name, tensors, device, dtype) for name in batch if name.startswith(("arg", "kw_"))}


def call(kernel: Any, given: dict[str, Any]) -> Any:
    arrays = [given[name] for name in sorted(given) if name.startswith("arg")]
    return kernel(*arrays, **{name[3:]: value for name, value in given.items() if name.startswith("kw_")})


def _wrong_write(batch: Any, name: str, value: Any) -> tuple[str, str] | None:
    after = to_numpy(value[batch[f"pool_{name}"].tolist()] if f"pool_{name}" in batch else value)
    before = batch[name]
    changed = (after != before) & ((after == after) | (before == before))  # NaN that stays NaN is no change
    if f"after_{name}" in batch:
        changed &= ~batch["written"]
        wrong = batch["written"] & ~(abs(after - batch[f"after_{name}"]) <= batch["cache_allowed"])
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            place = f"{'k' if name == 'arg1' else 'v'}_cache [block, head, offset, dim] {list(at)}"
            return "cache", f"{place} is {after[at]:.6g}, and should be {batch[f'after_{name}'][at]:.6g}"
    if changed.any():
        label = name.replace("kw_", "").replace("arg", "argument ")
        return "modified", f"it changed {label} at {np.argwhere(changed)[0].tolist()}, which it must leave alone"
    return None


def real_rows(out: Any, batch: Any) -> Any:
    """A padded batch's last rows may hold anything."""
    out = to_numpy(out)
    return out[: len(batch["expected"])] if out.shape[:1] == batch["arg0"].shape[:1] else out


def judge(batch: Any, given: dict[str, Any], out: Any) -> tuple[str, str] | None:
    """What is wrong, as a kind and a message, or None."""
    if isinstance(out, tuple) or out is None:
        return "shape", f"it returned {'None' if out is None else 'a tuple'}. Return the output alone"
    out = real_rows(out, batch)
    expected = batch["expected"]
    for name, value in given.items():
        if wrong := _wrong_write(batch, name, value):
            return wrong
    if out.shape != expected.shape or out.dtype.kind not in "fV":
        return "shape", f"it returned {out.dtype} of shape {out.shape}, not floats of shape {expected.shape}"
    out = out.astype(np.float64)
    finite = np.isfinite(out)
    if not finite.all():
        return "nan", f"it returned NaN or infinity in row {np.argwhere(~finite)[0][0]}"
    excess = abs(out - expected) / batch["allowed"]
    if excess.max() > 1:
        at = tuple(int(n) for n in np.unravel_index(excess.argmax(), excess.shape))
        right = f"{expected[at]:.6g}, within {batch['allowed'][at]:.2g}"
        return "mismatch", f"[row, head, dim] {list(at)} is {out[at]:.6g}, and should be {right}"
    return None
