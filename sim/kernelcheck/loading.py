"""Loads a kernel, as a function that takes a batch's arguments. This runs in the kernel's own process."""

import functools
import importlib
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from sim.core.errors import InputError, suggest
from sim.io.usercode import load_function
from sim.kernelcheck.adapters import flashinfer, sglang, triton_engine, vllm
from sim.kernelcheck.adapters.calling import Callee, parameters_of
from sim.kernelcheck.adapters.triton_engine import Preset
from sim.kernelcheck.harness import to_tensor
from sim.kernelcheck.options import KEYWORDS, Abilities, Options

PRESETS = vllm.PRESETS | sglang.PRESETS
Kernel = Callable[..., Any]
_PAGED_BLOCK_SIZES = (16, 32, 64, 128, 256)
_ODD_BLOCK_SIZE = 24


def load(options: Options) -> tuple[Kernel, Abilities]:
    if options.target in PRESETS:
        return _preset(PRESETS[options.target], options)
    return _users_kernel(options._replace(dtype=options.dtype or "float32", device=options.device or "cpu"))


def checkout_for(target: str, given: str | None) -> str | None:
    """The folder to import a preset's package from: the one given, or the working folder if it is a checkout."""
    package = PRESETS[target].package
    root = Path(given or ".").expanduser().resolve()
    folders = [root, root / "python", *([root.parent] if given and root.name == package else [])]
    found = next((str(folder) for folder in folders if (folder / package / "__init__.py").is_file()), None)
    if given and not found:
        raise InputError(f"--checkout {given}: has no package {package}. Name the root of its repository.")
    return found


def _tested(supported: Collection[str], features: Collection[str]) -> frozenset[str]:
    return frozenset(name for name in supported if ("keywords" if name in KEYWORDS else name) in features)


def _check_arguments(options: Options, *functions: Kernel) -> None:
    if not options.arguments:
        return
    names = [name for function in functions for name in parameters_of(function)]
    takes_any = not names or any(inspect.getfullargspec(function).varkw for function in functions)
    for name in options.arguments:
        if name not in names and not takes_any:
            raise InputError(f"--arg {name}: {options.target} has no such argument. {suggest(name, names)}")


def _preset(preset: Preset, options: Options) -> tuple[Kernel, Abilities]:
    device = triton_engine.choose_device(options.device or None)
    dtype = options.dtype or ("float32" if device == "cpu" else "float16")
    if (device, dtype) == ("cpu", "bfloat16"):
        raise InputError("--dtype bfloat16: Triton's interpreter multiplies it wrongly. Use float16 or float32.")
    options = options._replace(device=device, dtype=dtype, tensors="torch")
    _check_tensors(options)
    callee = Callee(triton_engine.import_kernel(preset, options.checkout, device), options.arguments)
    _check_arguments(options, callee.function)

    block_sizes: tuple[int, ...] | None = None
    if preset.odd_blocks_need:  # with tensor descriptors, a tile is at most a block and must be a power of two
        takes_odd = callee.takes(preset.odd_blocks_need) and not options.arguments.get("use_td")
        block_sizes = (*_PAGED_BLOCK_SIZES, _ODD_BLOCK_SIZE) if takes_odd else _PAGED_BLOCK_SIZES
    features = preset.features + (preset.features_on_gpus if device != "cpu" else ())
    supported = frozenset([*features, *(ours for ours, name in preset.keywords.items() if callee.takes(name))])
    return preset.kernel(callee), Abilities(
        options=options,
        source=inspect.getfile(inspect.unwrap(callee.function)),
        supported=supported,
        tested=supported if options.features is None else _tested(supported, options.features),
        bound={},
        is_preset=True,
        decodes_only=preset.decodes_only,
        head_tile=preset.head_tile,
        least_window=preset.least_window,
        block_sizes=block_sizes,
    )


def _users_kernel(options: Options) -> tuple[Kernel, Abilities]:
    function: Any = load_function(options.target)
    _check_tensors(options)
    supported = _features_of(options)
    is_flashinfer = options.convention.startswith("flashinfer")
    if flashinfer.is_wrapper(function):
        if not is_flashinfer:
            raise InputError(f"{options.target}: is a class with plan and run. Add --convention flashinfer.")
        _check_arguments(options, function, function.plan, function.run)
        supported |= set(flashinfer.keywords_of(function))
        kernel = flashinfer.plan_then_run(function, options.convention == "flashinfer-hnd", options.arguments)
        tested = _tested(supported, options.features or ())
        return kernel, Abilities(options, options.target, supported, tested, bound={}, plans_then_runs=True)

    _check_arguments(options, function)
    named = parameters_of(function)
    if (options.op, options.convention) == ("attention", "paddle"):
        supported |= {name for name in KEYWORDS if name in named and name not in options.arguments}
    tested = _tested(supported, options.features or ())
    bound: dict[str, Any] = {name: value for name, value in KEYWORDS.items() if name in tested}
    if is_flashinfer and "causal" in named:
        bound["causal"] = True
    bound |= options.arguments
    return functools.partial(function, **bound), Abilities(options, options.target, supported, tested, bound)


def _features_of(options: Options) -> frozenset[str]:
    """Those that the operation, the convention and the library of tensors can express."""
    features = {"wide-groups"}
    if options.op == "attention" and options.tensors != "paddle":
        features |= {"strided", "big-pool"}
    if options.op == "attention" and not options.convention.startswith("flashinfer"):
        features |= {"mla", "padding"}
    return frozenset(features)


def _check_tensors(options: Options) -> None:
    try:
        importlib.import_module(options.tensors)
        to_tensor(np.zeros(1, np.float32), options.tensors, options.device, options.dtype)
    except Exception as error:
        raise InputError(
            f"--tensors {options.tensors} --device {options.device}: {error}. Install it, or choose another."
        ) from None
