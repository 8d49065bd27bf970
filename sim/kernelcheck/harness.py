"""Calls a kernel on one batch and judges the result. Needs only numpy, and is copied into each reproducer."""

import importlib
from typing import Any

import numpy as np


def to_tensor(x: Any, tensors: str, device: str, dtype: str) -> Any:
    if x.ndim == 0 or tensors == "numpy":
        return x.copy() if x.ndim else x.item()
    library, floats = importlib.import_module(tensors), x.dtype.kind == "f"
    if tensors == "torch":
        return library.tensor(x, device=device, dtype=getattr(library, dtype) if floats else None)
    return library.to_tensor(x, place=device).astype(dtype if floats else "int32")


def to_numpy(x: Any) -> Any:
    if hasattr(x, "is_floating_point"):  # torch or Paddle
        wide = x.double() if hasattr(x, "is_xla") else x.astype("float32") if x.is_floating_point() else x
        return wide.detach().cpu().numpy()
    return np.asarray(x)


def judge(kernel: Any, batch: Any, tensors: str, device: str, dtype: str) -> tuple[str, str] | None:
    """What is wrong, as a kind and a message, or None."""
    given = {name: to_tensor(batch[name], tensors, device, dtype) for name in batch if name.startswith(("arg", "kw_"))}
    args = [given[name] for name in sorted(given) if name.startswith("arg")]
    out = kernel(*args, **{name[3:]: value for name, value in given.items() if name.startswith("kw_")})
    if isinstance(out, tuple) or out is None:
        return "shape", f"it returned {'None' if out is None else 'a tuple'}. Return the output alone"
    out, expected = to_numpy(out), batch["expected"]
    for name, value in given.items():
        after, before, label = to_numpy(value), batch[name], name.replace("kw_", "").replace("arg", "argument ")
        changed = (after != before) & ((after == after) | (before == before))
        if f"after_{name}" in batch:
            changed &= ~batch["written"]
            if (wrong := batch["written"] & ~(abs(after - batch[f"after_{name}"]) <= batch["cache_allowed"])).any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                place = f"{'k' if name == 'arg1' else 'v'}_cache [block, head, offset, dim] {list(at)}"
                return "cache", f"{place} is {after[at]:.6g}, and should be {batch[f'after_{name}'][at]:.6g}"
        if changed.any():
            return "modified", f"it changed {label} at {np.argwhere(changed)[0].tolist()}, which it must leave alone"
    if out.shape != expected.shape or out.dtype.kind not in "fV":
        return "shape", f"it returned {out.dtype} of shape {out.shape}, not floats of shape {expected.shape}"
    if not (finite := np.isfinite(out := out.astype(np.float64))).all():
        return "nan", f"it returned NaN or infinity in row {np.argwhere(~finite)[0][0]}"
    if (excess := abs(out - expected) / batch["allowed"]).max() > 1:
        at = tuple(int(n) for n in np.unravel_index(excess.argmax(), excess.shape))
        return "mismatch", f"[row, head, dim] {list(at)} is {out[at]:.6g}, and should be {expected[at]:.6g}"
    return None
