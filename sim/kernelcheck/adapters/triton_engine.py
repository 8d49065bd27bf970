"""Imports an engine's Triton kernel, for a GPU or for Triton's interpreter, and lays tensors out for it."""

import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sim.kernelcheck.adapters.calling import AdapterError, Callee, Inputs, Tensor

_SMALL_POOL_VALUES = 2**26


class Preset(NamedTuple):
    modules: tuple[str, ...]  # the kernel's, in the newest release first
    function: str
    attend: Callable[[Callee, Inputs], Tensor]
    keywords: Mapping[str, str]  # for each of ours, the argument that a release must have to be tested on it
    features: tuple[str, ...]
    prepare: Callable[[Path, str], None]  # gets the package's folder and the device, before the import
    features_on_gpus: tuple[str, ...] = ()
    decodes_only: bool = False
    head_tile: int | None = None  # with several KV heads, a wide group must be a multiple of this
    least_window: int = 1
    odd_blocks_need: str | None = None  # if set, blocks are of 16 or more, and powers of two without this argument

    @property
    def package(self) -> str:
        return self.modules[0].partition(".")[0]

    def kernel(self, callee: Callee) -> Callable[..., Tensor]:
        return lambda *arrays, **keywords: self.attend(callee, Inputs(*arrays, **keywords))


def choose_device(wanted: str | None) -> str:
    """Triton reads its variables as it is imported, so this comes first."""
    for package in ("torch", "triton"):
        if not importlib.util.find_spec(package):
            raise AdapterError(f"needs {package}. Run: python -m sim.scheduling.vllm_install")
    import torch

    if wanted is None and os.environ.get("TRITON_INTERPRET") != "1":
        wanted = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else None
    device = wanted or "cpu"
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # TF32 has the precision of float16
    if device == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        torch.set_num_threads(1)
    return device


def import_kernel(preset: Preset, checkout: str | None, device: str) -> Callable[..., Any]:
    """From `checkout`, or else from the installed package."""
    package = preset.package
    if checkout:
        sys.path.insert(0, checkout)
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        raise AdapterError(f"needs {package}. Install it, or name a copy of its source with --checkout DIR.")
    folder = Path(spec.origin).parent
    present = [name for name in preset.modules if folder.joinpath(*name.split(".")[1:]).with_suffix(".py").is_file()]
    if not present:
        raise AdapterError(
            f"{folder} has no module {' or '.join(preset.modules)}. If the kernel has moved, write a wrapper and "
            "name it as FILE.py:FUNC."
        )
    preset.prepare(folder, device)
    try:
        function: Callable[..., Any] = getattr(importlib.import_module(present[0]), preset.function)
    except Exception as error:
        raise AdapterError(
            f"importing {preset.function} from {present[0]} in {folder} raised {type(error).__name__}: {error}. "
            "Fix that, or install what it lacks."
        ) from error
    return function


def stand_in(name: str, **attributes: Any) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(attributes)


def repacked(cache: Tensor, table: Tensor, arrange: Callable[[Tensor], Tensor], dtype: Any = None) -> Tensor:
    """A pool with each block in another layout, and the same gap between blocks.

    Of a large pool only the blocks in `table` are copied, so that the others take no memory.
    """
    import torch

    is_small = cache.numel() <= _SMALL_POOL_VALUES
    blocks = torch.arange(len(cache), device=cache.device) if is_small else table[table >= 0].unique().long()
    arranged = arrange(cache[blocks])
    size = arranged[0].numel()
    memory = torch.empty((len(cache), max(size, cache.stride(0))), dtype=cache.dtype, device=cache.device)
    if is_small:
        memory.fill_(torch.nan)
    memory[blocks, :size] = arranged.flatten(1)
    return memory.to(dtype or cache.dtype)[:, :size].unflatten(1, arranged.shape[1:])


def tokens_first(cache: Tensor, table: Tensor, dtype: Any = None) -> Tensor:
    """As [blocks, block_size, kv_heads, head_dim]. A strided cache keeps its strides."""
    if not cache.is_contiguous() and dtype is None:
        return cache.transpose(1, 2)
    return repacked(cache, table, lambda blocks: blocks.transpose(1, 2), dtype)


def slots_of(inputs: Inputs, starts: Tensor, ends: Tensor) -> Tensor:
    """The slot of each sequence's tokens from its start up to its end, end to end."""
    import torch

    size = inputs.k_cache.shape[2]
    slots = []
    for table, start, end in zip(inputs.block_table.long(), starts.tolist(), ends.tolist()):
        at = torch.arange(start, end, device=table.device)
        slots.append(table[at // size] * size + at % size)
    return torch.cat(slots)


def new_rows(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """This step's keys and values, for a kernel that takes them beside the cache. Padded rows get zeros."""
    size = inputs.k_cache.shape[2]
    slots = slots_of(inputs, inputs.seq_lens - inputs.cu_seqlens_q.diff(), inputs.seq_lens)
    both = []
    for cache, scale in ((inputs.k_cache, inputs.k_scale), (inputs.v_cache, inputs.v_scale)):
        rows = cache.new_zeros((len(inputs.q), cache.shape[1], cache.shape[3]))
        rows[: len(slots)] = cache[slots // size, :, slots % size] * scale
        both.append(rows)
    return both[0], both[1]


def unwritten(like: Tensor, *shape: int, float32: bool = False) -> Tensor:
    """NaN, so that a value shows if the kernel reads it without having written it."""
    tensor = like.new_full(shape, float("nan"))
    return tensor.float() if float32 else tensor


def output_for(inputs: Inputs) -> Tensor:
    return unwritten(inputs.q, *inputs.q.shape[:2], inputs.v_cache.shape[3])
